"""The least work that a step can do, from which its fastest possible time follows."""

from collections.abc import Sequence
from dataclasses import replace

from flashover.plan import sizes
from flashover.plan.memory import Share
from flashover.spec.config import ModelConfig


def step_bytes(share: Share, sequences: int, context: int, experts_read: Sequence[float]) -> float:
    """Bytes that a step must read and write. `experts_read` is the number of distinct experts in each layer."""
    share = replace(share, drafts=0)
    config, experts = share.config, zip(experts_read, share.layers, strict=True)
    weights = sum(count * _expert_bytes(share, layer) for count, layer in experts)
    sequence = 2 * sizes.memory_bytes(config) + config.mixers.count("attention") * _attended_bytes(share, context)
    return share.dense_bytes + weights + sequences * sequence


def round_bytes(share: Share, context: int, experts_read: Sequence[float]) -> float:
    """One sequence's round: the pass that verifies, the state read again to keep what stands, and each draft."""
    plain, config = replace(share, drafts=0), share.config
    experts = config.experts.active / share.width * _expert_bytes(share, share.layers.stop)
    draft = share.dense_bytes - plain.dense_bytes + experts + _attended_bytes(share, context) + share.draft_head_bytes
    return step_bytes(plain, 1, context, experts_read) + sizes.memory_bytes(config) + share.drafts * draft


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


def _expert_bytes(share: Share, layer: int) -> int:
    return sizes.expert_bytes(share.config, share.census.formats_of(layer), share.itemsize)


def _attended_bytes(share: Share, context: int) -> int:
    """The keys, values and index keys that one layer reads for one sequence."""
    attention = share.config.attention
    keys = min(context, attention.budget) * sizes.key_bytes(share.config, share.itemsize, share.int8_keys)
    index = context // attention.block * attention.index_width if context > attention.budget else 0
    return keys + index * share.itemsize
