"""The least work that a step can do, from which its fastest possible time follows."""

from collections.abc import Sequence

from flashover.plan import sizes
from flashover.plan.memory import Share
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig


def step_bytes(census: Census, itemsize: int, sequences: int, context: int, experts_read: Sequence[float]) -> float:
    """Bytes that a step must read and write. `experts_read` is the number of distinct experts in each layer."""
    config, attention = census.config, census.config.attention
    experts = zip(experts_read, census.experts, strict=True)
    weights = sum(count * sizes.expert_bytes(config, formats, itemsize) for count, formats in experts)
    keys = min(context, attention.budget) * 2 * attention.key_heads * attention.width
    index = context // attention.block * attention.index_width if context > attention.budget else 0
    sequence = 2 * sizes.memory_bytes(config) + config.mixers.count("attention") * (keys + index) * itemsize
    dense = sizes.layer_parameters(config) + sizes.head_parameters(config)
    return dense * itemsize + weights + sequences * sequence


def decode_bytes(share: Share) -> float:
    """One rank's part of a step of one sequence with a short context, if its experts fall evenly on the ranks."""
    experts = share.expert_bytes * share.config.experts.active / share.width
    return share.dense_bytes + experts + 2 * sizes.memory_bytes(share.config)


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
