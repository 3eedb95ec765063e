"""The files of a checkpoint, wherever they are."""

import contextlib
import glob
import io
import json
import os
from pathlib import Path
from typing import Any, Protocol

import msgspec

from flashover.spec.errors import CheckpointError, SettingsError

_LARGEST_TEXT = 1 << 20  # bytes


class Files(Protocol):
    origin: str  # where they are, for messages

    def names(self) -> list[str]:
        """Return the names at the top level."""

    def paths(self, depth: int) -> list[str]:
        """Return the files at the top level, and at least those up to so many folders down."""

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None when there is no such file."""

    def read(self, name: str, start: int, length: int) -> bytes: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.origin = path, str(path)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except OSError as error:
            raise unreadable(self.path, error) from None

    def paths(self, depth: int) -> list[str]:
        below = (glob.glob("*/" * down + "*", root_dir=self.path) for down in range(1, depth + 1))
        return [*self.names(), *sorted(path for level in below for path in level)]

    def size(self, name: str) -> int | None:
        path = self.path / name
        try:
            return path.stat().st_size
        except FileNotFoundError:
            if path.is_symlink():
                raise CheckpointError(
                    f"{path} is a link to {path.readlink()}, which does not exist. "
                    "Copy or mount the folder together with the files that it links to."
                ) from None
            return None
        except OSError as error:
            raise unreadable(path, error) from None

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise unreadable(self.path / name, error) from None


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {error.strerror}. Check its permissions and its storage.")


def truncated(name: str, size: int, needed: str) -> CheckpointError:
    return CheckpointError(f"{name} is truncated: it has {size:,} bytes and needs {needed}. Download it again.")


def read_text(files: Files, name: str) -> str | None:
    """Return a file's text, or None when there is no such file."""
    if (size := files.size(name)) is None:
        return None
    try:
        return io.TextIOWrapper(io.BytesIO(files.read(name, 0, size)), "utf-8-sig").read()
    except ValueError as error:
        raise CheckpointError(f"{files.origin}/{name} cannot be read ({error}). Download it again.") from None


def read_small(path: str, noun: str) -> bytes:
    """Return a file that a person wrote and named."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise SettingsError(f"The {noun} {path} cannot be read: {error.strerror}. Check its path.") from None
    if len(data) > _LARGEST_TEXT:
        raise SettingsError(f"The {noun} {path} is larger than 1 MiB. Check that it is the right file.")
    return data


def read_json(files: Files, name: str) -> dict[str, Any] | None:
    """Return the object in a JSON file, or None when there is no such file."""
    size = files.size(name)
    if size is None:
        return None
    data = files.read(name, 0, size)
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(data, type=dict[str, Any])
    try:
        value = json.loads(data)  # slower, but it takes a byte order mark, UTF-16 and Infinity, and it names the line
        if not isinstance(value, dict):
            raise ValueError(f"it holds {type(value).__name__}")
    except ValueError as error:
        raise CheckpointError(
            f"{name} in {files.origin} is not a valid JSON object ({error}). Correct it, or download it again."
        ) from None
    return value
