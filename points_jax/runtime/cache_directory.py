"""The user's cache directory. Its entries are trusted, so only the user may have write access."""

import os
import pathlib
import stat

_SHARED_WRITE_BITS = stat.S_IWGRP | stat.S_IWOTH


def create_private_directory() -> pathlib.Path | None:
    """Creates the cache directory. Returns None if that fails, or if others can write to it or replace it."""
    try:
        cache_home = pathlib.Path(os.environ.get("XDG_CACHE_HOME", ""))
        cache_home = cache_home if cache_home.is_absolute() else pathlib.Path.home() / ".cache"
        cache_home.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = cache_home.resolve() / "points-jax"
        directory.mkdir(mode=0o700, exist_ok=True)
        status, parent_statuses = directory.lstat(), [parent.stat() for parent in directory.parents]
    except (OSError, RuntimeError):  # the home directory is missing or read-only
        return None
    if not hasattr(os, "getuid"):  # Windows protects the user profile with ACLs
        return directory
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        return None
    is_replaceable = any(
        parent.st_uid not in (0, os.getuid())
        or (parent.st_mode & _SHARED_WRITE_BITS and not parent.st_mode & stat.S_ISVTX)
        for parent in parent_statuses
    )
    return None if is_replaceable or status.st_mode & _SHARED_WRITE_BITS else directory
