"""The router's top-k, and the shared expert's activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, begin, ordered_bits, silu, sum_parts
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.operands import Routing
from flashover.kernels.twins.experts import LEAD
from flashover.spec.config import ExpertsConfig

_LEAD = constexpr(LEAD)
_UNGROUPED = 4  # so few tokens rarely share an expert, and are faster without the lists of members


@triton.jit(do_not_specialize_on_alignment=["favoured"])
def _route(
    CARD: constexpr, parts: Ptr, experts: Ptr, weights: Ptr, shared: Ptr, counts: Ptr, members: Ptr, favoured: Ptr,
    C: constexpr, PARTS: constexpr, STRIDE: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    """A token's first program routes it, and the others take a tile of the shared expert each."""
    token, tokens, job = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    parts += token * STRIDE
    if job == 0:
        expert, choice = tl.arange(0, triton.next_power_of_2(C.count)), tl.arange(0, triton.next_power_of_2(C.active))
        if favoured is not None:
            leads = tl.zeros(expert.shape, tl.float32)
            for place in tl.static_range(constexpr(C.active)):
                leads = tl.where(expert == tl.load(favoured + token * C.active + place), _LEAD, leads)
        begin(CARD)
        logits = sum_parts(parts + expert, expert < C.count, tokens * STRIDE, PARTS)
        if favoured is not None:
            logits += leads
        # Comparing integers gives distinct, valid experts even if a logit is NaN. Minus zero ties with zero.
        taken: constexpr = -(2**31)
        ranks = tl.where(logits == 0, 0, tl.maximum(ordered_bits(logits), taken + 1))
        ranks = tl.where(expert < C.count, ranks, taken)
        chosen, top = tl.zeros_like(choice), tl.zeros_like(choice)
        for place in tl.static_range(constexpr(C.active)):
            best = tl.max(ranks)
            which = tl.min(tl.where(ranks == best, expert, C.count))
            chosen, top = tl.where(choice == place, which, chosen), tl.where(choice == place, best, top)
            ranks = tl.where(expert == which, taken, ranks)
        real = choice < C.active
        kept = tl.where(real, ordered_bits(top).to(tl.float32, bitcast=True), -float("inf"))
        peak = tl.max(kept)
        mass = (
            tl.sum(tl.exp(kept - peak))
            if C.renormalise
            else tl.sum(tl.where(expert < C.count, tl.exp(logits - peak), 0.0))
        )
        pair = token * C.active + choice
        tl.store(experts + pair, chosen, real)
        tl.store(weights + pair, tl.exp(kept - peak) / mass, real)
        arrival = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
        if members is not None:
            tl.store(members + chosen * tokens + arrival, pair, real)
    else:
        begin(CARD)
        columns = (job - 1) * TILE + tl.arange(0, TILE)
        inside = columns < C.shared_width
        gate = sum_parts(parts + C.count + columns, inside, tokens * STRIDE, PARTS)
        up = sum_parts(parts + C.count + C.shared_width + columns, inside, tokens * STRIDE, PARTS)
        share = tl.sigmoid(sum_parts(parts + C.count + 2 * C.shared_width, job > 0, tokens * STRIDE, PARTS))
        tl.store(shared + token * C.shared_width + columns, share * silu(gate) * up, inside)


def route(
    card: Card, parts: Tensor, config: ExpertsConfig, counts: Tensor, dtype: torch.dtype, favoured: Tensor | None = None
) -> Routing:
    tokens = parts.shape[1]
    tile = 128 if tokens <= 256 else min(1024, power_of_2(config.shared_width))
    routing = Routing(
        experts=counts.new_empty(tokens, config.active),
        weights=parts.new_empty(tokens, config.active),
        shared=parts.new_empty(tokens, config.shared_width, dtype=dtype),
        counts=counts,
        members=counts.new_empty(config.count, tokens) if tokens > _UNGROUPED else None,
    )
    card.launch(
        _route, (tokens, 1 + cdiv(config.shared_width, tile)), parts, routing.experts, routing.weights,
        routing.shared, counts, routing.members, favoured, config, len(parts), parts.stride(1), tile, warps=1,
    )  # fmt: skip
    return routing
