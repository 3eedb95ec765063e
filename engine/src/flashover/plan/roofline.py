"""The least work that a step can do, from which its fastest possible time follows."""

from collections.abc import Sequence
from dataclasses import replace

from flashover.plan import sizes
from flashover.plan.memory import RankFootprint
from flashover.plan.types import StagePlan
from flashover.spec.config import ModelConfig


def step_bytes(footprint: RankFootprint, sequences: int, context: int, experts_read: Sequence[float]) -> float:
    """Bytes that a step must read and write. `experts_read` is the number of distinct experts in each layer."""
    footprint = replace(footprint, drafts=0)
    config, experts = footprint.config, zip(experts_read, footprint.layers, strict=True)
    weights = sum(count * _expert_bytes(footprint, layer) for count, layer in experts)
    sequence = 2 * sizes.memory_bytes(config) + config.mixers.count("attention") * _attended_bytes(footprint, context)
    return footprint.dense_bytes + weights + sequences * sequence


def round_bytes(footprint: RankFootprint, context: int, experts_read: Sequence[float]) -> float:
    """One sequence's round: the pass that verifies, the state read again to keep what stands, and each draft."""
    drafts = footprint.drafts * draft_bytes(footprint, context)
    return step_bytes(footprint, 1, context, experts_read) + sizes.memory_bytes(footprint.config) + drafts


def draft_bytes(footprint: RankFootprint, context: int) -> float:
    """One pass of the MTP layer, for one sequence."""
    dense = footprint.dense_bytes - replace(footprint, drafts=0).dense_bytes
    experts = footprint.config.experts.active / footprint.width * _expert_bytes(footprint, footprint.layers.stop)
    return dense + experts + _attended_bytes(footprint, context) + footprint.draft_head_bytes


def decode_bytes(footprint: RankFootprint) -> float:
    """One rank's part of a step of one sequence with a short context, if its experts fall evenly on the ranks."""
    experts = footprint.expert_bytes * footprint.config.experts.active / footprint.width
    return footprint.dense_bytes + experts + 2 * sizes.memory_bytes(footprint.config)


def layer_operations(config: ModelConfig, tokens: int, width: int = 1) -> float:
    """Floating-point operations in the products of a prompt, on one of `width` ranks."""
    attention, delta, experts = config.attention, config.deltanet, config.experts
    weights = (
        sizes.layer_parameters(config) + config.layers * experts.active * 3 * config.hidden * experts.width / width
    )
    recurrence = config.mixers.count("deltanet") * 3 * delta.values * delta.key_width
    dense = min(tokens, attention.budget)
    seen = dense * dense / 2 + (tokens - dense) * attention.budget
    scored = (tokens * tokens - dense * dense) / 2 / attention.block
    sparse = seen * 2 * attention.heads * attention.width + scored * attention.index_heads * attention.index_width
    return 2 * (tokens * (weights + recurrence) + config.mixers.count("attention") * sparse)


def token_operations(config: ModelConfig, stage: StagePlan) -> float:
    """About those of one token of a prompt, on one rank of a stage."""
    return layer_operations(config, 1) * stage.layer_count / config.layers / len(stage.ranks)


def _expert_bytes(footprint: RankFootprint, layer: int) -> int:
    return sizes.expert_bytes(footprint.config, footprint.census.formats_of(layer), footprint.itemsize)


def _attended_bytes(footprint: RankFootprint, context: int) -> int:
    """The keys, values and index keys that one layer reads for one sequence."""
    attention = footprint.config.attention
    keys = min(context, attention.budget) * sizes.key_bytes(footprint.config, footprint.itemsize, footprint.int8_keys)
    index = context // attention.block * attention.index_width if context > attention.budget else 0
    return keys + index * footprint.itemsize
