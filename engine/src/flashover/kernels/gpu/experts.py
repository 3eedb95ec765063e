"""The routed experts: two grouped products that unpack their weights in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, await_products, begin, dot, silu
from flashover.kernels.gpu.planes import declare_grid, load_planes, reading, share_grid, shared_bytes
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.gpu.unpack import RUN, load_weights, nvfp4_shortfall, prefetch_weights
from flashover.kernels.operands import Routing
from flashover.spec.formats import RECORD_UNIT
from flashover.spec.planes import Planes
from flashover.weights.packed import Packed

# The shared memory that a tile allows for each quantised weight, with its scales. It decides the depth and the stages.
_SHARED_BYTES = {"fp8": 1, "nvfp4": 0.75, "int4": 0.75}
_UNIT = constexpr(RECORD_UNIT)


class Tile(NamedTuple):
    pairs: int
    rows: int
    depth: int
    warps: int
    stages: int
    pieces: int = 1
    prefetches: bool = False  # its weights, while the kernel before it ends


@triton.jit
def _find_group(
    experts: Ptr, counts: Ptr, members: Ptr, tokens: Val, first_held: Val, COUNT: constexpr, PAIRS: constexpr
) -> tuple[Val, Val, Val]:
    """Return this program's expert among those held, and its (token, choice) pairs with their number, maybe none."""
    group, lane = tl.program_id(1), tl.arange(0, PAIRS)
    if members is None:
        expert = tl.load(experts + group) - first_held
        size = ((expert >= 0) & (expert < COUNT)).to(tl.int32)
        pair = group + tl.zeros_like(lane)
    else:
        every = tl.arange(0, triton.next_power_of_2(COUNT))
        groups = tl.cdiv(tl.load(counts + first_held + every, every < COUNT, 0), PAIRS)
        passed = tl.cumsum(groups, 0) <= group
        expert = tl.sum(passed.to(tl.int32))
        skipped = (group - tl.sum(tl.where(passed, groups, 0))) * PAIRS
        size = tl.load(counts + first_held + expert, expert < COUNT, 0) - skipped
        pair = tl.load(members + (first_held + expert) * tokens + skipped + lane, lane < size, 0)
    return expert.to(tl.int64), pair.to(tl.int64), size


@triton.jit
def _moved(part: Ptr, place: Val) -> Ptr:
    return part + place * (8 * _UNIT // part.dtype.element_ty.primitive_bitwidth)


@triton.jit(do_not_specialize=["tokens", "first_held"])
def _grouped(
    CARD: constexpr, x: Ptr, out: Ptr, codes: Ptr, scales: Ptr, zeros: Ptr, factor: Ptr, experts: Ptr, weights: Ptr,
    counts: Ptr, members: Ptr, places: Ptr, tokens: Val, first_held: Val, FORMAT: constexpr, PLANES: constexpr,
    grid: Ptr, guide: Ptr, N: constexpr, K: constexpr, COUNT: constexpr, ACTIVE: constexpr, GATED: constexpr,
    PAIRS: constexpr, ROWS: constexpr, DEPTH: constexpr, PIECES: constexpr, PREFETCHES: constexpr,
) -> None:  # fmt: skip
    """When GATED, a tile is half gate rows and half the same up rows, and the result is [pairs, N].

    A lone pair would leave most warps without work, so it cuts each row into PIECES, which become rows of the tile. The
    lanes that have no pair take the pieces of its input, and the wanted sums lie on the diagonal.
    """
    declare_grid(CARD, PLANES)
    if members is None:  # nearly every program then has work
        share_grid(CARD, grid, PLANES)
    if GATED:  # the other projection follows this one, and so finds the routing finished
        begin(CARD)
    expert, pair, size = _find_group(experts, counts, members, tokens, first_held, COUNT, PAIRS)
    if places is not None:
        place = tl.load(places + expert, size > 0, 0)
        expert, codes = tl.zeros_like(expert), _moved(codes, place)
        if scales is not None:
            scales = _moved(scales, place)
        if zeros is not None:
            zeros = _moved(zeros, place)
        if factor is not None:
            factor = _moved(factor, place)
    whole: constexpr = ROWS // PIECES
    outputs: constexpr = whole // 2 if GATED else whole
    lane, piece, own_piece = tl.arange(0, ROWS) % whole, tl.arange(0, ROWS)[:, None] // whole, tl.arange(0, PAIRS)
    matrix, row = expert * (whole // outputs) + lane // outputs, tl.program_id(0) * outputs + lane % outputs
    if N % outputs != 0:
        row = tl.minimum(row, N - 1)
    if PREFETCHES and size > 0:
        prefetch_weights(CARD, codes, scales, matrix, row, FORMAT, N, K)
    if not GATED:
        begin(CARD)
    if size > 0:
        if members is not None:
            share_grid(CARD, grid, PLANES)
        live = own_piece < size
        own = x + (pair // ACTIVE if GATED else pair)[:, None] * K
        if PIECES > 1:
            own += (own_piece * (K // PIECES))[:, None]
        read = own_piece < PIECES if PIECES > 1 else live
        total = tl.zeros((ROWS, PAIRS), tl.float32)
        for step in range(0, K // PIECES, DEPTH):
            k, first = step + tl.arange(0, DEPTH)[None, :], step + piece * (K // PIECES) if PIECES > 1 else step
            inputs = tl.load(own + k, read[:, None] & ((K % DEPTH == 0) | (k < K)), 0.0)
            if PLANES is None:
                w = load_weights(CARD, codes, scales, zeros, matrix, row, first, FORMAT, N, K, DEPTH, inputs.dtype)
            else:
                w = load_planes(CARD, codes, grid, guide, matrix, row, first, PLANES, N, DEPTH, inputs.dtype)
            total = dot(CARD, w, inputs.T, total)
            if FORMAT.kind != "dense" and PAIRS > 8:
                await_products(CARD)
        if FORMAT.kind == "nvfp4":
            total *= tl.load(factor + matrix)[:, None] * nvfp4_shortfall(CARD, x.dtype.element_ty)
        if PIECES > 1:
            diagonal = tl.sum(tl.where(piece == own_piece[None, :], total, 0.0), 1)
            total = tl.broadcast_to(tl.sum(tl.reshape(diagonal, (PIECES, whole)), 0)[:, None], (whole, PAIRS))

        column = tl.program_id(0) * outputs + tl.arange(0, outputs)[:, None]
        if GATED:
            gate, up = tl.split(tl.permute(tl.reshape(total, (2, outputs, PAIRS)), (1, 2, 0)))
            result, target = silu(gate) * up, pair
        else:
            result, target = total * tl.load(weights + pair)[None, :], pair % ACTIVE * tokens + pair // ACTIVE
        tl.store(out + target[None, :] * N + column, result, live[None, :] & (column < N))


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


def expert_tile(card: Card, dtype: torch.dtype, routing: Routing, gated: bool, planes: Planes | None = None) -> Tile:
    load = expected_load(routing)
    if not card.roomy(dtype):
        return Tile(8, 32, 64, 4, 1)
    if len(routing.experts) == 1:
        return Tile(8, 64, 128, 4, 2 if planes else 3, pieces=4) if gated else Tile(8, 32, 128, 2, 3)
    if load < 8:
        pairs, grouped = 8 if load < 2 else 16, routing.members is not None
        if gated:
            return Tile(pairs, 64, 128 if planes else 256, 4, 5 if grouped else 3)
        return Tile(pairs, 64, 128, 4, 3, prefetches=grouped and load < 0.4)
    if load < 32:
        return Tile(32, 128, 128, 4, 3)
    if planes and (planes.signs.bits or planes.high.bits) and load >= 96:  # these take longest to unpack, once a tile
        return Tile(128, 128, 64, 4, 3)
    return Tile(64, 128, 128, 4, 3) if gated and not planes else Tile(64, 128, 64, 4, 4)


def _product(card: Card, x: Tensor, weights: Packed, out: Tensor, routing: Routing, held: range, gated: bool) -> None:
    (tokens, active), width, columns = routing.experts.shape, out.shape[-1], x.shape[1]
    planes, grid, guide = reading(weights, columns, x.dtype)
    pairs, rows, depth, warps, stages, pieces, prefetches = expert_tile(card, x.dtype, routing, gated, planes)
    if planes:
        bytes_each = 4 * planes.words / columns + 0.2
    else:
        bytes_each = x.itemsize if weights.format.kind == "dense" else _SHARED_BYTES[weights.format.kind]
    depth, pieces = min(depth, 128) if bytes_each >= 1 else depth, 1 if columns % (pieces * RUN) else pieces
    while cdiv(columns, RUN) * RUN // pieces % depth:
        depth //= 2
    groups = tokens * active if routing.members is None else min(tokens * active, tokens * active // pairs + len(held))
    stages = card.stages(stages, int(depth * (rows * bytes_each + pairs * x.itemsize)))
    card.launch(
        _grouped, (cdiv(width * (1 + gated), rows // pieces), groups), x, out, *weights.tensors(),
        routing.experts, routing.weights, routing.counts, routing.members, routing.places, tokens, held.start,
        weights.format, planes, grid, guide, width, columns, len(held), active, gated, pairs, rows, depth, pieces,
        prefetches, warps=warps, stages=stages, early=pieces == 1, own_shared=shared_bytes(card, planes),
    )  # fmt: skip
