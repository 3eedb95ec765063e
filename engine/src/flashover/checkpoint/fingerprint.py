"""Tells whether two hosts hold the same checkpoint, wherever each keeps it."""

import hashlib
import json

from flashover.checkpoint.files import Folder
from flashover.checkpoint.opening import Checkpoint
from flashover.checkpoint.safetensors import INDEX

_SAMPLED = 1 << 25  # bytes of tensors in all, which tell two fine-tunes of one model apart
_PIECES = 16  # in each file


def fingerprint(checkpoint: Checkpoint) -> str:
    """A digest of the configuration, every header, and evenly spaced samples of the tensors."""
    digest = hashlib.sha256(json.dumps(checkpoint.raw_config, sort_keys=True, default=str).encode())
    if checkpoint.folder is None or checkpoint.inventory is None:
        digest.update(checkpoint.location.encode())
    else:
        folder, files = Folder(checkpoint.folder), checkpoint.inventory.files
        if "unindexed" in checkpoint.inventory.skipped:  # the same files then give other weights under another index
            digest.update(folder.read(INDEX, 0, folder.size(INDEX) or 0))
        for name, size in sorted(files.items()):
            header, stride = (folder.size(name) or 0) - size, size // _PIECES + 1
            digest.update(folder.read(name, 0, header))
            for start in range(header, header + size, stride):
                digest.update(folder.read(name, start, min(stride, _SAMPLED // _PIECES // len(files))))
    return digest.hexdigest()[:16]


def last_changes(checkpoint: Checkpoint) -> list[int]:
    """When each file of weights was written. On one host, this tells apart what differs only between the samples."""
    if checkpoint.folder is None or checkpoint.inventory is None:
        return []
    return [(checkpoint.folder / name).stat().st_mtime_ns for name in sorted(checkpoint.inventory.files)]
