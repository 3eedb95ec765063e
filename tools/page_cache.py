"""Empties the page cache of some files, so that a timing reads them from the disk."""

import os
from collections.abc import Iterable
from pathlib import Path


def forget(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())  # pages that are not yet written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
