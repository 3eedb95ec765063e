"""The blocks of a layer. Each maps its input, [tokens, hidden], to its output in parts, [parts, tokens, hidden].

A rank holds a share of each block, as `model.slices` lists, and the stage adds the ranks' parts.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import AttentionState, AttentionWeights, DeltaNetState, DeltaNetWeights
from flashover.model.loading import Loader
from flashover.model.slices import deltanet_channels
from flashover.plan.sizes import correction_width, ring_length
from flashover.plan.types import Capacity
from flashover.spec.shapes import layer_module


class DeltaNet:
    def __init__(self, load: Loader, layer: int, capacity: Capacity) -> None:
        prefix, config = f"layers.{layer}.linear_attn.", load.own.deltanet
        self.kernels = load.kernels
        channels, heads = deltanet_channels(load.config, load.group), load.group.share(load.config.deltanet.value_heads)
        self.project = load.matrix(prefix + "in_proj_", "qkv", "z", "b", "a")
        self.output = load.matrix(prefix, "out_proj")
        self.weights = DeltaNetWeights(
            config,
            load.config.epsilon,
            taps=load.taps(prefix + "conv1d")[:, [channel for which in channels for channel in which]].contiguous(),
            rate=load.vector(prefix + "A_log")[heads].exp(),
            bias=load.vector(prefix + "dt_bias")[heads],
            norm=load.vector(prefix + "norm.weight"),  # the one norm that is not centred on zero
        )
        new, slots = load.zeros, capacity.slots
        self.state = DeltaNetState(
            ring=new(slots, ring_length(config.taps - 1, capacity.depth), config.channels),
            memory=new(slots, config.value_heads, config.key_width, config.value_width, dtype=torch.float32),
        )
        tried = capacity.depth + 1 if capacity.depth else 0
        self.corrections = self.state.memory.new_zeros(slots, tried, config.value_heads, correction_width(config))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        projected = kernels.linear(x, self.project)
        if batch.verifying:
            mixed = kernels.try_deltanet(projected, self.weights, self.state, self.corrections, batch)
        elif batch.round:
            mixed = kernels.deltanet(projected, self.weights, self.state, batch.without_round)
            tried = projected[: len(batch.round.slots)]
            mixed[: len(tried)] = kernels.try_deltanet(tried, self.weights, self.state, self.corrections, batch.round)
        else:
            mixed = kernels.deltanet(projected, self.weights, self.state, batch)
        return kernels.linear_parts(mixed, self.output)


class SparseAttention:
    def __init__(self, load: Loader, layer: int, capacity: Capacity) -> None:
        prefix, config = f"{layer_module(load.config, layer)}.self_attn.", load.own.attention
        self.kernels = load.kernels
        self.project = load.matrix(prefix, "q_proj", "k_proj", "v_proj", "indexer.index_qk_proj")
        self.output = load.matrix(prefix, "o_proj")
        norms = (
            load.norm(prefix + name) for name in ("q_norm", "k_norm", "indexer.q_layernorm", "indexer.k_layernorm")
        )
        self.weights = AttentionWeights(config, load.config.epsilon, *norms)
        new, tokens = load.zeros, capacity.pages * capacity.page_size
        self.state = AttentionState(
            keys=load.key_cache(tokens, config.key_heads, config.width),
            values=load.key_cache(tokens, config.key_heads, config.width),
            blocks=new(tokens // config.block, config.index_width),
            ring=new(capacity.slots, ring_length(config.block - 1, capacity.depth), config.index_width),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, config = self.kernels, self.weights.config
        projected, queries, index_queries = self.store(x, batch)
        visible = kernels.choose_blocks(index_queries, self.state, config, batch)
        return kernels.linear_parts(kernels.attend(queries, projected, visible, self.state, config, batch), self.output)

    def store(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Store the tokens' keys. Return their projections, queries and index queries."""
        projected = self.kernels.linear(x, self.project)
        return projected, *self.kernels.store_keys(projected, self.weights, self.state, batch)


class Experts:
    def __init__(self, load: Loader, layer: int, counts: Tensor) -> None:
        prefix = f"{layer_module(load.config, layer)}.mlp."
        self.kernels, self.config, self.counts = load.kernels, load.own.experts, counts
        self.held = load.group.share(self.config.count)
        self.project = load.matrix(
            prefix, "gate", "shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert_gate"
        )
        self.shared_down = load.matrix(prefix, "shared_expert.down_proj")
        self.layer, self.cache = layer, load.cache_of(layer)
        self.gate_up, self.down = load.cached_experts(self.cache, layer) if self.cache else load.experts(layer)
        self.output_type = torch.promote_types(load.dtype, torch.bfloat16)  # float16 lacks the range

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        routing = kernels.route(kernels.linear_parts(x, self.project), self.config, self.counts, x.dtype)
        parts = x.new_empty(1 + self.config.active, *x.shape, dtype=self.output_type)
        kernels.linear(routing.shared, self.shared_down, parts[0])
        sources, places = self.cache.locate(self.layer, routing, batch) if self.cache else (None, None)
        routing = replace(routing, places=places, sources=sources, settled=True)
        kernels.run_experts(x, routing, self.held, self.gate_up, self.down, parts[1:])
        return parts
