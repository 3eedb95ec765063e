"""Finds every tensor of a checkpoint from its safetensors headers, and checks that each file is whole."""

import contextlib
import json
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import PurePosixPath

import msgspec

from flashover.checkpoint.files import Files, read_json, truncated
from flashover.spec.errors import CheckpointError

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"

_BITS = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
_LARGEST_HEADER = 100_000_000  # bytes, by the format's own limit
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_LATER_EXPERT = re.compile(rb"\.experts\.[1-9]")


class Stored(msgspec.Struct, gc=False):
    """One tensor. `data_offsets` counts from the end of the header, and `start` from the start of the file."""

    dtype: str = ""  # the defaults let `__metadata__` pass through the same decoder
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)
    file: str = ""
    start: int = 0

    @property
    def bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def read_headers(files: Files, skim: bool = False) -> tuple[dict[str, Stored], dict[str, int]]:
    """Return the tensors by name, and how many bytes follow the header in each file.

    Where there is an index, it decides. A file may also hold tensors that the index gives to another file or to none,
    as when a quantised release reuses the original's files for its table. Those are left out.

    To `skim` is to pass over all but each layer's first expert. That cannot show the files to be whole.
    """
    index = _read_index(files)
    names = sorted(set(index.values())) if index else _unindexed_files(files)
    _check_inside(names)
    if index and _SINGLE not in names and files.size(_SINGLE) is not None:
        # Saving over a checkpoint can leave its index or its single file behind, and transformers reads the latter.
        if all(files.size(name) is None for name in names):
            index, names = {}, [_SINGLE]
        elif repeated := index.keys() & _decode(_SINGLE, _header_bytes(files, _SINGLE)):
            raise _in_both(min(repeated), index[min(repeated)], _SINGLE)
    _check_present(files, names)
    with ThreadPoolExecutor(16) as pool:  # on a network, the wait for each file is most of the time
        headers = list(pool.map(lambda name: _header_bytes(files, name), names))
    tensors: dict[str, Stored] = {}
    sizes = {}
    for name, header in zip(names, headers, strict=True):
        sizes[name] = (files.size(name) or 0) - 8 - len(header)
        found = _decode(name, _without_later_experts(header)) if skim else _parse(name, header, sizes[name])
        if index:
            found = {key: tensor for key, tensor in found.items() if index.get(key) == name}
        elif repeated := tensors.keys() & found:
            raise _in_both(min(repeated), tensors[min(repeated)].file, name)
        tensors.update(found)
    if not skim and len(tensors) < len(index):
        absent = min(index.keys() - tensors.keys())
        raise CheckpointError(
            f"The tensor {absent} is missing from {index[absent]}, where {INDEX} says it is. "
            "Download both files again, from one revision."
        )
    return tensors, sizes


def _read_index(files: Files) -> dict[str, str]:
    index = read_json(files, INDEX)
    if index is None:
        return {}
    places = index.get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise CheckpointError(f"{INDEX} has no weight_map from tensors to files. Download it again.")
    return places


def _unindexed_files(files: Files) -> list[str]:
    """Return the safetensors files that are there, and those that their numbers say should be."""
    names = {name for name in files.names() if name.endswith(".safetensors") and not name.startswith(".")}
    if not names:
        raise CheckpointError(
            f"{files.origin} has no .safetensors or .gguf file. Flashover does not read pickled .bin weights: "
            "use a checkpoint in one of those two formats, or finish its download."
        )
    for match in [match for name in names if (match := _NUMBERED.fullmatch(name))]:
        stem, number, total = match.groups()
        first = 0 if f"{stem}-{0:0{len(number)}}-of-{total}.safetensors" in names else 1
        numbers = range(first, first + min(int(total), 100_000))
        names.update(f"{stem}-{other:0{len(number)}}-of-{total}.safetensors" for other in numbers)
    return sorted(names)


def _check_inside(names: list[str]) -> None:
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise CheckpointError(f"{INDEX} names {name!r}, which is outside the checkpoint. Correct the index.")


def _check_present(files: Files, names: list[str]) -> None:
    missing = [name for name in names if files.size(name) is None]
    if missing:
        listed = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
        raise CheckpointError(
            f"{files.origin} is missing {len(missing)} of its {len(names)} weight files: {listed}. "
            "Finish the download or the copy."
        )


def _header_bytes(files: Files, name: str) -> bytes:
    size = files.size(name) or 0
    if size < 8:
        raise truncated(name, size, "at least 8")
    opening = files.read(name, 0, 8)
    if opening == b"version ":
        raise CheckpointError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull` in {files.origin}.")
    length = int.from_bytes(opening, "little")
    if not 2 <= length <= _LARGEST_HEADER:
        raise _corrupt(name, f"it claims to be {length:,} bytes long")
    if 8 + length > size:
        raise truncated(name, size, f"at least {8 + length:,}")
    return files.read(name, 8, length)


def _without_later_experts(header: bytes) -> bytes:
    """Cut the text between entries, far faster than it can be decoded. The outer two keep the header's braces."""
    entries = header.split(b"},")
    entries[1:-1] = [each for each in entries[1:-1] if not _LATER_EXPERT.search(each)]
    return b"},".join(entries)


def _parse(file: str, header: bytes, data_bytes: int) -> dict[str, Stored]:
    tensors, data, end = _decode(file, header), 8 + len(header), 0
    lengths: dict[tuple[str, tuple[int, ...]], int | None] = {}
    for tensor in sorted(tensors.values(), key=attrgetter("data_offsets")):
        kind = tensor.dtype, tensor.shape
        if kind not in lengths:
            lengths[kind] = _length(*kind)
        first, last = tensor.data_offsets
        if first != end or last - first != lengths[kind]:
            raise _misplaced(file, header, next(name for name, other in tensors.items() if other is tensor), tensor)
        tensor.file, tensor.start, end = file, data + first, last
    if data_bytes < end:
        raise truncated(file, data + data_bytes, f"{data + end:,}")
    if data_bytes > end:
        raise _corrupt(file, _repetition(header) or f"it accounts for {end:,} of the {data_bytes:,} bytes after it")
    return tensors


def _decode(file: str, header: bytes) -> dict[str, Stored]:
    """Decode the header at one go or, should that fail, an entry at a time to learn which one is wrong."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        tensors = msgspec.json.decode(header, type=dict[str, Stored])
        tensors.pop("__metadata__", None)
        return tensors
    tensors, name = {}, None
    try:
        for name, entry in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                tensors[name] = msgspec.json.decode(entry, type=Stored)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _corrupt(file, f"the entry of {name} is wrong ({error})" if name else str(error)) from None
    return tensors


def _length(dtype: str, shape: tuple[int, ...]) -> int | None:
    return math.prod(shape) * _BITS[dtype] // 8 if dtype in _BITS and min(shape, default=0) >= 0 else None


def _misplaced(file: str, header: bytes, name: str, tensor: Stored) -> CheckpointError:
    if tensor.bytes != _length(tensor.dtype, tensor.shape):
        return _corrupt(file, f"{name} has {tensor.bytes:,} bytes, which does not suit {tensor.describe()}")
    return _corrupt(file, _repetition(header) or f"{name} does not start where the tensor before it ends")


def _repetition(header: bytes) -> str | None:
    """A decoder keeps the last of two entries with one name, so the first shows only as bytes that nothing owns."""
    counts = Counter(name for name, _ in json.loads(header, object_pairs_hook=list))
    return next((f"the tensor {name} is repeated" for name, count in counts.items() if count > 1), None)


def _in_both(tensor: str, first: str, second: str) -> CheckpointError:
    return CheckpointError(
        f"The tensor {tensor} is in both {first} and {second}. "
        "Remove the file that belongs to another checkpoint, or download this one again."
    )


def _corrupt(name: str, reason: str) -> CheckpointError:
    return CheckpointError(f"The header of {name} is corrupt: {reason}. Download the file again.")
