"""The routed experts: two grouped products that unpack their weights in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, silu
from flashover.kernels.gpu.unpack import RUN, load_weights, nvfp4_shortfall
from flashover.kernels.operands import Routing
from flashover.weights.packed import Packed


@triton.jit
def _find_group(
    experts: Ptr, counts: Ptr, members: Ptr, tokens: Val, FIRST: constexpr, COUNT: constexpr, PAIRS: constexpr
) -> tuple[Val, Val, Val]:
    """Return this program's expert among those held, and its (token, choice) pairs with their number, maybe none."""
    group, lane = tl.program_id(1), tl.arange(0, PAIRS)
    if members is None:
        expert = tl.load(experts + group) - FIRST
        size = ((expert >= 0) & (expert < COUNT)).to(tl.int32)
        pair = group + tl.zeros_like(lane)
    else:
        every = tl.arange(0, triton.next_power_of_2(COUNT))
        groups = tl.cdiv(tl.load(counts + FIRST + every, every < COUNT, 0), PAIRS)
        passed = tl.cumsum(groups, 0) <= group
        expert = tl.sum(passed.to(tl.int32))
        skipped = (group - tl.sum(tl.where(passed, groups, 0))) * PAIRS
        size = tl.load(counts + FIRST + expert, expert < COUNT, 0) - skipped
        pair = tl.load(members + (FIRST + expert) * tokens + skipped + lane, lane < size, 0)
    return expert.to(tl.int64), pair.to(tl.int64), size


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    CARD: constexpr, x: Ptr, out: Ptr, codes: Ptr, scales: Ptr, zeros: Ptr, factor: Ptr, experts: Ptr, weights: Ptr,
    counts: Ptr, members: Ptr, tokens: Val, FORMAT: constexpr, N: constexpr, K: constexpr, FIRST: constexpr,
    COUNT: constexpr, ACTIVE: constexpr, GATED: constexpr, PAIRS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """When GATED, a tile is half gate rows and half the same up rows, and the result is [pairs, N]."""
    begin(CARD)
    expert, pair, size = _find_group(experts, counts, members, tokens, FIRST, COUNT, PAIRS)
    if size > 0:
        outputs: constexpr = ROWS // 2 if GATED else ROWS
        lane, live = tl.arange(0, ROWS), tl.arange(0, PAIRS) < size
        matrix, row = expert * (ROWS // outputs) + lane // outputs, tl.program_id(0) * outputs + lane % outputs
        if N % outputs != 0:
            row = tl.minimum(row, N - 1)
        own = x + (pair // ACTIVE if GATED else pair)[:, None] * K
        total = tl.zeros((ROWS, PAIRS), tl.float32)
        for first in range(0, K, DEPTH):
            k = first + tl.arange(0, DEPTH)[None, :]
            inputs = tl.load(own + k, live[:, None] & ((K % DEPTH == 0) | (k < K)), 0.0)
            w = load_weights(CARD, codes, scales, zeros, matrix, row, first, FORMAT, N, K, DEPTH, inputs.dtype)
            total = dot(CARD, w, inputs.T, total)
        if FORMAT.kind == "nvfp4":
            total *= tl.load(factor + matrix)[:, None] * nvfp4_shortfall(CARD, x.dtype.element_ty)

        column = tl.program_id(0) * outputs + tl.arange(0, outputs)[:, None]
        if GATED:
            gate, up = tl.split(tl.permute(tl.reshape(total, (2, outputs, PAIRS)), (1, 2, 0)))
            result, place = silu(gate) * up, pair
        else:
            result, place = total * tl.load(weights + pair)[None, :], pair % ACTIVE * tokens + pair // ACTIVE
        tl.store(out + place[None, :] * N + column, result, live[None, :] & (column < N))


def run_experts(
    card: Card, x: Tensor, routing: Routing, held: range, gate_up: Packed, down: Packed, out: Tensor
) -> None:
    if len(held) < len(routing.counts):
        out.zero_()
    hidden = x.new_empty(routing.experts.numel(), gate_up.codes.shape[1])
    _product(card, x, gate_up, hidden, routing, held, gated=True)
    _product(card, hidden, down, out, routing, held, gated=False)


def expected_load(routing: Routing) -> float:
    """Tokens to an expert. The fewest that have lists count as 8, so a warm-up by powers of two meets every tile."""
    tokens, active = routing.experts.shape
    return (tokens if routing.members is None else max(tokens, 8)) * active / len(routing.counts)


def expert_tile(card: Card, dtype: torch.dtype, load: float, gated: bool) -> tuple[int, int, int, int, int]:
    """Pairs, rows, depth, warps and stages, for a mean of `load` tokens to an expert."""
    if not card.roomy(dtype):
        return 8, 32, 64, 4, 1
    if load < 8:
        return 8 if load < 2 else 16, 64, 256 if gated else 128, 4, 3 if load < 0.1 or not gated else 5
    if load < 32:
        return 32, 128, 128, 4, 3
    return (64, 128, 128, 4, 3) if gated else (64, 128, 64, 4, 4)


def _product(card: Card, x: Tensor, weights: Packed, out: Tensor, routing: Routing, held: range, gated: bool) -> None:
    (tokens, active), width, columns = routing.experts.shape, out.shape[-1], x.shape[1]
    pairs, rows, depth, warps, stages = expert_tile(card, x.dtype, expected_load(routing), gated)
    bytes_each = {"dense": x.itemsize, "fp8": 1}.get(weights.format.kind, 0.75)
    depth = min(depth, 128) if bytes_each >= 1 else depth
    while triton.cdiv(columns, RUN) * RUN % depth:
        depth //= 2
    groups = tokens * active if routing.members is None else min(tokens * active, tokens * active // pairs + len(held))
    stages = card.stages(stages, int(depth * (rows * bytes_each + pairs * x.itemsize)))
    card.launch(
        _grouped, (triton.cdiv(width * (1 + gated), rows), groups), x, out, *weights.tensors(), routing.experts,
        routing.weights, routing.counts, routing.members, tokens, weights.format, width, columns, held.start, len(held),
        active, gated, pairs, rows, depth, warps=warps, stages=stages,
    )  # fmt: skip
