"""Reads checkpoints into tensors."""

import torch

from flashover.checkpoint.opening import Checkpoint
from flashover.spec.errors import CheckpointError
from flashover.weights.from_files import FileWeights
from flashover.weights.from_gguf import GgufWeights
from flashover.weights.reader import Held
from flashover.weights.source import WeightSource
from flashover.weights.synthetic import SyntheticWeights

__all__ = ["WeightSource", "open_weights"]


def open_weights(checkpoint: Checkpoint, device: torch.device, held: Held = None) -> WeightSource:
    if checkpoint.inventory is None:
        return SyntheticWeights(checkpoint, device)
    if checkpoint.folder is None:
        raise CheckpointError(f"{checkpoint.name} was opened without its weights. Open it again with download=True.")
    kind = GgufWeights if checkpoint.inventory.container == "gguf" else FileWeights
    return kind(checkpoint.folder, checkpoint.inventory, checkpoint.config, device, held)
