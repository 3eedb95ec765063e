"""One layer: a mixer and the experts, each between hyper-connections."""

from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import BlockOutput, StreamWeights
from flashover.model.blocks import DeltaNet, Experts, SparseAttention
from flashover.model.loading import Loader
from flashover.model.ple import Ple
from flashover.plan.types import Capacity
from flashover.spec.shapes import layer_mixer, layer_module

_MOST_UNDEFERRED = 256  # tokens. Their streams stay in the card's cache, where writing them costs little


class HyperConnection:
    """Reads a block's input from the streams, and the gate with which its output returns to them."""

    def __init__(self, load: Loader, prefix: str, gated: bool = True) -> None:
        self.kernels = load.kernels
        self.weights = StreamWeights(
            load.config.epsilon,
            norm=load.norm(prefix + "hc_norm").view(load.config.streams, -1),
            down=load.matrix(prefix, "input_mix_weight_down", *(["block_inject_weight"] if gated else [])),
            up=load.matrix(prefix, "input_mix_weight_up"),
        )

    def __call__(self, streams: Tensor, update: BlockOutput | None) -> tuple[Tensor, Tensor]:
        """The block before's update is applied here, in the pass that has to read the streams anyway."""
        kernels, weights = self.kernels, self.weights
        if len(streams) == 1:
            return kernels.read_token(streams, update, weights)
        normed = kernels.inject_and_norm(streams, update, weights.norm, weights.epsilon, weights.up.dtype)
        return kernels.mix_streams(normed, kernels.linear_parts(normed.flatten(1), weights.down), weights.up)


class Layer:
    """The MTP layer counts as the one after the last."""

    def __init__(self, load: Loader, index: int, capacity: Capacity, expert_counts: Tensor) -> None:
        self.kernels, self.sum = load.kernels, load.group.sum
        module, mixer = layer_module(load.config, index), layer_mixer(load.config, index)
        self.ple = Ple(load, index, capacity) if index in load.config.ple.layers else None
        self.read_for_mixer = HyperConnection(load, f"{module}.attn_hyper_connection.")
        self.mixer = (DeltaNet if mixer == "deltanet" else SparseAttention)(load, index, capacity)
        self.read_for_experts = HyperConnection(load, f"{module}.mlp_hyper_connection.")
        self.experts = Experts(load, index, expert_counts)

    def __call__(self, streams: Tensor, update: BlockOutput | None, batch: Batch) -> BlockOutput:
        return self.finish(streams, *self.start(streams, update, batch), batch)

    def start(self, streams: Tensor, update: BlockOutput | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Apply the update, whose memory is then free. Return the mixer's input and gate."""
        if self.ple is not None:
            if update is not None:
                self.kernels.inject(streams, update)
            self.ple.add_to(streams, batch)
            update = None
        return self.read_for_mixer(streams, update)

    def finish(self, streams: Tensor, x: Tensor, gate: Tensor, batch: Batch) -> BlockOutput:
        mixed = BlockOutput(gate, self.sum(self.mixer(x, batch)), deferred=len(x) > _MOST_UNDEFERRED)
        x, gate = self.read_for_experts(streams, mixed)
        return BlockOutput(gate, self.sum(self.experts(x, batch)), earlier=mixed if mixed.deferred else None)
