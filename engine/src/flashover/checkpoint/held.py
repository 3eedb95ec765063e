"""A checkpoint's file that is read for as long as the server runs."""

import os
import weakref
from pathlib import Path

from flashover.checkpoint.files import unreadable
from flashover.spec.errors import CheckpointError


class HeldFile:
    """It stays open, so moving, replacing or deleting it changes nothing. Only a write in place can, and is noticed."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from None
        weakref.finalize(self, os.close, self.descriptor)
        self._opened = os.fstat(self.descriptor)

    def check(self) -> None:
        now = os.fstat(self.descriptor)
        if now.st_size < self._opened.st_size:
            raise CheckpointError(f"{self.path} was truncated while the server was reading it. Download it again.")
        if now.st_mtime_ns != self._opened.st_mtime_ns:
            raise CheckpointError(
                f"{self.path} was written to while the server was reading it. Start again once the file is whole."
            )
