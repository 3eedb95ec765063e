"""Checks a checkpoint from its headers, and reports what planning needs."""

from flashover.checkpoint import hub
from flashover.checkpoint.files import Files
from flashover.checkpoint.opening import open_files
from flashover_operator.api.records import Inspection


def inspect(files: Files, quant: str = "") -> Inspection:
    checkpoint = open_files(files.origin, files, quant)
    assert checkpoint.inventory is not None
    size = sum(files.size(name) or 0 for name in hub.needed(files, checkpoint.inventory.files))
    return Inspection.of(checkpoint.census, checkpoint.raw_config, size, getattr(files, "revision", None))
