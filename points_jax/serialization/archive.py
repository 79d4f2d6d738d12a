"""An uncompressed `.npz` archive, whose checksums are verified as it is read."""

import pathlib
import zipfile
from collections.abc import Iterable

import numpy as np


def write_archive(path: pathlib.Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes (name, array) pairs to `path`, one at a time. Raises ValueError for object arrays."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads the arrays at `path` into memory, by name. Raises `zipfile.BadZipFile` if one is damaged."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # `zipfile` verifies the checksum only at the end of a member
                    raise zipfile.BadZipFile(f"{name} is longer than its shape")
    return arrays
