"""Atomic file writes, with permissions no wider than those of the inputs."""

import contextlib
import os
import pathlib
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator

OWNER_ONLY = 0o600
_FULL_ACCESS = 0o777
_NEW_FILE_MODE = 0o666


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str], *, max_mode: int = _FULL_ACCESS) -> Iterator[pathlib.Path]:
    """Yields a temporary file that replaces `path` if the block succeeds, and is deleted otherwise.

    Args:
      path: the destination. An existing file passes on its mode, and a new file gets the default mode.
      max_mode: the permission bits that the file may have, from its creation on.
    """
    target = pathlib.Path(path).resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    target_exists = target.exists()
    mode = max_mode & (target.stat().st_mode if target_exists else _NEW_FILE_MODE)
    try:
        partial.touch(mode)
        if target_exists:  # the umask may have cleared some bits
            partial.chmod(mode)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def compute_max_mode(output: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> int:
    """Computes the permissions that make an output readable only by users who can read every input.

    Args:
      output: the file to be written. Its directory must exist.
      inputs: files or directories. Those that do not exist are ignored, since the reader reports them.

    Returns:
      The `max_mode` for `write_atomically`.
    """
    mode = _FULL_ACCESS
    if not hasattr(os, "getegid"):  # Windows has no POSIX modes
        return mode
    target = pathlib.Path(output).resolve()
    parent = target.parent.stat()
    group_id = parent.st_gid if parent.st_mode & stat.S_ISGID or sys.platform != "linux" else os.getegid()
    for source in (pathlib.Path(path).resolve() for path in inputs):
        # A private directory protects its files, unless it contains the output too.
        entries = (
            root / name for root, _, names in source.walk(follow_symlinks=True) for name in (".", *names)
        )
        files = {source, *(entry.resolve() for entry in entries)}
        paths = files.union(*(file.parents for file in files)).difference(target.parents)
        for status in (path.stat() for path in paths if path.exists()):
            access_bit = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
            is_public = status.st_mode & access_bit
            if not is_public:
                mode &= ~stat.S_IRWXO
            if not (status.st_mode >> 3 & access_bit and (is_public or status.st_gid == group_id)):
                mode &= ~stat.S_IRWXG
    return mode
