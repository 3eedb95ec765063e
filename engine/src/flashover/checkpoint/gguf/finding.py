"""Chooses a model among the GGUF files of a folder or a repository, and reads the headers of all its parts."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from flashover.checkpoint.files import Files
from flashover.checkpoint.gguf.header import read_header
from flashover.checkpoint.safetensors import Stored
from flashover.spec.errors import CheckpointError

ARCHITECTURE = "qwen4exp"
SUFFIX = ".gguf"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:I?Q\d|TQ\d|B?F\d\d|MXFP\d|NVFP\d)\w*)$", re.IGNORECASE)
_SIDE_FILE = re.compile(r"^(mtp|eagle3|dflash)-|mmproj|imatrix", re.IGNORECASE)
_DEPTHS = 1, 3  # in folders. The second is searched only if the first has no such model


@dataclass(frozen=True)
class Gguf:
    """A model in one file, or in several parts."""

    first: str
    keys: dict[str, Any]
    tensors: dict[str, Stored]
    sizes: dict[str, int]  # of each part, after its header


def choose_model(files: Files, wanted: str = "") -> str | None:
    """Return the first part of the model that `wanted` names: by its path, or by its quant, as llama.cpp does.

    Without a name it must be the only one. Return None if these files are a safetensors checkpoint, or nothing.
    """
    if wanted.lower().endswith(SUFFIX) and files.size(wanted) is not None:
        return first_part(wanted)
    if not wanted and any(name.endswith((".safetensors", ".safetensors.index.json")) for name in files.names()):
        return None
    tag = re.compile(rf"(^|[-./]){re.escape(wanted)}[.-]", re.IGNORECASE)
    for depth in _DEPTHS:
        models = [path for path in _first_parts(files, depth) if not _SIDE_FILE.search(PurePosixPath(path).name)]
        if found := [path for path in models if not wanted or tag.search(path)]:
            break
    if not models and not wanted:
        return None
    found = [path for path in found if _quant(path).lower() == wanted.lower()] or found
    if len(found) == 1:
        return found[0]
    if not models:
        raise CheckpointError(f"{files.origin} has no GGUF model, and so no quant {wanted}. Leave out :{wanted}.")
    quants = [_quant(path) for path in found or models]
    choices = quants if len(set(quants)) == len(quants) and all(quants) else found or models
    problem = f"has no quant {wanted}" if not found else f"has {len(found)} GGUF models"
    raise CheckpointError(
        f"{files.origin} {problem}. Name one, as in {files.origin}:{choices[0]}. The choices are {', '.join(choices)}."
    )


def side_files(files: Files, model: str, start: str) -> list[str]:
    """Return the files that go with a model and whose names `start` with a pattern, best first.

    That is the nearest, then one of the model's own quant, then Q8_0, and then the smallest.
    """

    def rank(path: str) -> tuple[bool, bool, bool, int]:
        far = PurePosixPath(path).parent != PurePosixPath(model).parent
        return far, _quant(path) != _quant(model), _quant(path).upper() != "Q8_0", files.size(path) or 0

    paths = map(PurePosixPath, _first_parts(files, max(1, model.count("/"))))
    near = (path for path in paths if len(path.parts) <= 2 or path.parent in PurePosixPath(model).parents)
    return sorted((str(path) for path in near if re.match(start, path.name.lower())), key=rank)


def read_model(files: Files, first: str, architecture: str = ARCHITECTURE) -> Gguf:
    match = _PART.fullmatch(first)
    names = [_part(match, number) for number in range(1, max(1, int(match[3])) + 1)] if match else [first]
    if missing := [name for name in names if files.size(name) is None]:
        raise CheckpointError(
            f"{files.origin} is missing {len(missing):,} of the model's {len(names):,} parts, such as {missing[0]}. "
            "Finish the download or the copy, and keep the parts in one folder."
        )
    with ThreadPoolExecutor(16) as pool:  # on a network, the wait for each file is most of the time
        headers = list(pool.map(lambda name: read_header(files, name, architecture), names))
    tensors: dict[str, Stored] = {}
    for number, (name, header) in enumerate(zip(names, headers, strict=True)):
        place = header.keys.get("split.no", number), header.keys.get("split.count") or len(names)
        if place != (number, len(names)):
            raise CheckpointError(
                f"{name} is named as part {number + 1} of {len(names)}, but its header says otherwise. Give the parts "
                "their first names again, which end like -00001-of-00003.gguf, or download them again."
            )
        if repeated := tensors.keys() & header.tensors:
            raise _mixed(f"The tensor {min(repeated)} is in both {tensors[min(repeated)].file} and {name}.")
        tensors |= header.tensors
    keys = headers[0].keys
    if "general.architecture" not in keys:
        raise CheckpointError(f"{first} names no architecture. Name a GGUF of Qwen3.8-Flash-Next.")
    if keys.get("split.tensors.count", len(tensors)) != len(tensors):
        raise _mixed(f"The parts of {first} hold {len(tensors):,} tensors, which is not what the first one says.")
    return Gguf(first, keys, tensors, {name: header.data_bytes for name, header in zip(names, headers, strict=True)})


def is_quant(name: str) -> bool:
    return _QUANT.search(name) is not None


def split_location(location: str) -> tuple[str, str]:
    """Return the folder of a path or an address, and the GGUF model that its end names there, if it names any."""
    before, colon, end = location.rpartition(":")
    if colon and not end.startswith("/") and (end.lower().endswith(SUFFIX) or _QUANT.fullmatch(end)):
        return before, end
    folder, _, name = location.rpartition("/")
    return (folder or "/", name) if name.lower().endswith(SUFFIX) else (location, "")


def first_part(path: str) -> str:
    return _part(match, 1) if (match := _PART.fullmatch(path)) else path


def _part(match: re.Match[str], number: int) -> str:
    return f"{match[1]}-{number:05}-of-{match[3]}{match[4]}"


def _first_parts(files: Files, depth: int) -> list[str]:
    paths = (path for path in files.paths(depth) if path.lower().endswith(SUFFIX))
    return sorted({first_part(path) for path in paths if not PurePosixPath(path).name.startswith(".")})


def _quant(path: str) -> str:
    stem = match[1] if (match := _PART.fullmatch(path)) else path[: -len(SUFFIX)]
    return found[1] if (found := _QUANT.search(PurePosixPath(stem).name)) else ""


def _mixed(problem: str) -> CheckpointError:
    return CheckpointError(f"{problem} They are from different releases, so download them all again.")
