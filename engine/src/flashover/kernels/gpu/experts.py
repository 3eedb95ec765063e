"""The routed experts: two grouped products that unpack their weights in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, await_products, begin, dot
from flashover.kernels.gpu.planes import declare_grid, load_planes, reading, share_grid, shared_bytes
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.gpu.unpack import RUN, load_weights, nvfp4_shortfall
from flashover.kernels.operands import Routing
from flashover.spec.formats import RECORD_UNIT
from flashover.spec.planes import Planes
from flashover.weights.packed import Packed

# The shared memory that a tile allows for each quantised weight, with its scales. It decides the depth and the stages.
_SHARED_BYTES = {"fp8": 1, "nvfp4": 0.75, "int4": 0.75}
_UNIT = constexpr(RECORD_UNIT)
_BAND = constexpr(8)  # rows. A thread of a tensor core has rows 8 apart, and so a gate's sum beside its up's
_MOST_AHEAD = 8  # tokens. With more, one short kernel's time is not worth having the next one start late


class Tile(NamedTuple):
    pairs: int
    rows: int
    depth: int
    warps: int
    stages: int
    pieces: int = 1
    halvings: int = 0  # of `pairs`, that a group with fewer may take


@triton.jit
def _find_group(
    experts: Ptr, counts: Ptr, tokens: Val, first_held: Val, COUNT: constexpr, PAIRS: constexpr, LISTED: constexpr
) -> tuple[Val, Val, Val]:
    """Return this program's expert among those held, its first entry in the lists of members, and how many follow."""
    group = tl.program_id(1)
    if LISTED:
        every = tl.arange(0, triton.next_power_of_2(COUNT))
        groups = tl.cdiv(tl.load(counts + first_held + every, every < COUNT, 0), PAIRS)
        passed = tl.cumsum(groups, 0) <= group
        both = tl.sum(tl.where(passed, groups * (2 * every.shape[0]) + 1, 0))  # one sum counts groups and experts
        expert, skipped = both % (2 * every.shape[0]), (group - both // (2 * every.shape[0])) * PAIRS
        size = tl.load(counts + first_held + expert, expert < COUNT, 0) - skipped
        first = (first_held + expert) * tokens + skipped
    else:
        expert, first = tl.load(experts + group) - first_held, group
        size = ((expert >= 0) & (expert < COUNT)).to(tl.int32)
    return expert.to(tl.int64), first, size


@triton.jit
def _moved(part: Ptr, place: Val) -> Ptr:
    return part + place * (8 * _UNIT // part.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _spread(tile: Val) -> Val:
    """Reorder the columns, so that each of the four threads that share a row takes them from only one run.

    A thread then decodes fewer scales. `_input_columns` gives the same order.
    """
    rows: constexpr = tile.shape[0]
    depth: constexpr = tile.shape[1]
    if depth == 256:
        tile = tl.permute(tl.reshape(tile, (rows, 4, 16, 4)), (0, 2, 1, 3))
    else:
        tile = tl.permute(tl.reshape(tile, (rows, 2, 4, 2, 2, 4)), (0, 2, 4, 1, 3, 5))
    return tl.reshape(tile, (rows, depth))


@triton.jit
def _input_columns(DEPTH: constexpr, SPREAD: constexpr) -> Val:
    """Inputs are loaded in that order. Reordered afterwards, they would collide in the banks of shared memory."""
    k = tl.arange(0, DEPTH)
    if SPREAD and DEPTH == 256:
        k = (k & 12) << 4 | (k & 240) >> 2 | k & 3
    elif SPREAD:
        k = (k & 8) << 3 | (k & 96) >> 1 | (k & 4) << 1 | (k & 16) >> 2 | k & 3
    return (tl.max_contiguous(tl.multiple_of(k, 4), 4) if SPREAD else k)[None, :]


@triton.jit
def _multiply(
    CARD: constexpr, x: Ptr, out: Ptr, codes: Ptr, scales: Ptr, zeros: Ptr, factor: Ptr, weights: Ptr, members: Ptr,
    tokens: Val, matrix: Val, row: Val, first: Val, size: Val, FORMAT: constexpr, PLANES: constexpr, grid: Ptr,
    guide: Ptr, N: constexpr, K: constexpr, ACTIVE: constexpr, GATED: constexpr, PAIRS: constexpr, DEPTH: constexpr,
    PIECES: constexpr, SPREAD: constexpr,
) -> None:  # fmt: skip
    """A lone pair would leave most warps without work, so it cuts each row into PIECES, which become rows of the tile.

    The lanes that have no pair then take the pieces of its input, and the wanted sums lie on the diagonal.
    """
    rows: constexpr = row.shape[0]
    whole: constexpr = rows // PIECES
    outputs: constexpr = whole // 2 if GATED else whole
    piece, lane = tl.arange(0, rows)[:, None] // whole, tl.arange(0, PAIRS)
    live = lane < size
    pair = first + 0 * lane if members is None else tl.load(members + first + lane, live, 0)
    if FORMAT.kind == "nvfp4":
        scale = tl.load(factor + matrix)[:, None] * nvfp4_shortfall(CARD, x.dtype.element_ty)
    if not GATED:
        share = tl.load(weights + pair)
        begin(CARD)
    own = x + (pair // ACTIVE if GATED else pair)[:, None] * K
    if PIECES > 1:
        own += (lane * (K // PIECES))[:, None]
    read = lane < PIECES if PIECES > 1 else live
    total = tl.zeros((rows, PAIRS), tl.float32)
    for step in range(0, K // PIECES, DEPTH):
        k, start = step + _input_columns(DEPTH, SPREAD), step + piece * (K // PIECES) if PIECES > 1 else step
        inputs = tl.load(own + k, read[:, None] & ((K % DEPTH == 0) | (k < K)), 0.0)
        if PLANES is None:
            w = load_weights(CARD, codes, scales, zeros, matrix, row, start, FORMAT, N, K, DEPTH, inputs.dtype)
        else:
            w = load_planes(CARD, codes, grid, guide, matrix, row, start, PLANES, N, DEPTH, inputs.dtype, PAIRS <= 8)
        total = dot(CARD, _spread(w) if SPREAD else w, inputs.T, total)
        if FORMAT.kind != "dense":
            await_products(CARD, PAIRS)
    if FORMAT.kind == "nvfp4":
        total *= scale
    if PIECES > 1:
        diagonal = tl.sum(tl.where(piece == lane[None, :], total, 0.0), 1)
        total = tl.broadcast_to(tl.sum(tl.reshape(diagonal, (PIECES, whole)), 0)[:, None], (whole, PAIRS))

    column = tl.program_id(0) * outputs + tl.arange(0, outputs)[:, None]
    if GATED:
        pairs = tl.permute(tl.reshape(total, (outputs // _BAND, 2, _BAND, PAIRS)), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(pairs, (outputs, PAIRS, 2)))
        # With our shorter sigmoid, the assembler runs out of registers, and lets no two products overlap.
        result, target = gate * tl.sigmoid(gate) * up, pair
        begin(CARD)
    else:
        result, target = total * share[None, :], pair % ACTIVE * tokens + pair // ACTIVE
    tl.store(out + target[None, :].to(tl.int64) * N + column, result, live[None, :] & (column < N))


@triton.jit(do_not_specialize=["tokens", "first_held"])
def _grouped(
    CARD: constexpr, x: Ptr, out: Ptr, codes: Ptr, scales: Ptr, zeros: Ptr, factor: Ptr, experts: Ptr, weights: Ptr,
    counts: Ptr, members: Ptr, places: Ptr, sources: Ptr, tokens: Val, first_held: Val, FORMAT: constexpr,
    PLANES: constexpr, grid: Ptr, guide: Ptr, N: constexpr, K: constexpr, COUNT: constexpr, ACTIVE: constexpr,
    GATED: constexpr, AHEAD: constexpr, PAIRS: constexpr, ROWS: constexpr, DEPTH: constexpr, PIECES: constexpr,
    HALVINGS: constexpr, SPREAD: constexpr,
) -> None:  # fmt: skip
    """When GATED, a tile has bands of gate rows and the same up rows in turn, and the result is [pairs, N].

    That product may run AHEAD of the kernel before it, up to its store. The other follows it, and so always finds the
    routing finished.
    """
    declare_grid(CARD, PLANES)
    if members is None:  # nearly every program then has work
        share_grid(CARD, grid, PLANES)
    if GATED and not AHEAD:
        begin(CARD)
    expert, first, size = _find_group(experts, counts, tokens, first_held, COUNT, PAIRS, members is not None)
    if places is not None:
        place = tl.load(places + expert, size > 0, 0)
        if AHEAD and place != tl.load(sources + expert, size > 0, 0):  # its record is still on its way
            begin(CARD)
        expert, codes = tl.zeros_like(expert), _moved(codes, place)
        if scales is not None:
            scales = _moved(scales, place)
        if zeros is not None:
            zeros = _moved(zeros, place)
        if factor is not None:
            factor = _moved(factor, place)
    lane = tl.arange(0, ROWS) % (ROWS // PIECES)
    if GATED:
        matrix, row = 2 * expert + lane // _BAND % 2, lane // (2 * _BAND) * _BAND + lane % _BAND
    else:
        matrix, row = expert + 0 * lane, lane
    outputs: constexpr = ROWS // PIECES // (1 + GATED)
    row += tl.program_id(0) * outputs
    if N % outputs != 0:
        row = tl.minimum(row, N - 1)
    if size > 0:
        if members is not None:
            share_grid(CARD, grid, PLANES)
        for halved in tl.static_range(HALVINGS + 1):
            if (halved == 0 or size <= PAIRS >> halved) and (halved == HALVINGS or size > PAIRS >> halved + 1):
                _multiply(
                    CARD, x, out, codes, scales, zeros, factor, weights, members, tokens, matrix, row, first, size,
                    FORMAT, PLANES, grid, guide, N, K, ACTIVE, GATED, PAIRS >> halved, DEPTH, PIECES, SPREAD,
                )  # fmt: skip
    else:
        begin(CARD)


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
        return Tile(8, 64, 128, 2, 3, pieces=4) if gated else Tile(8, 32, 128, 2, 3)
    if load < 2 and gated:
        return Tile(8, 64, 128, 2, 4) if planes and planes.grid_bytes else Tile(8, 64, 256, 4, 3)
    if load < 2:
        return Tile(8, 128, 128, 4, 3)
    if load < 8:
        return Tile(16, 64, 128 if planes else 256, 4, 5) if gated else Tile(16, 64, 128, 4, 3)
    if load < 16:
        return Tile(32, 128, 128, 4, 3)
    if load < 64:
        return Tile(64, 128, 64, 4, 4, halvings=1 if gated else 2)
    return Tile(128, 128, 64, 4, 4, halvings=2)


def _product(card: Card, x: Tensor, weights: Packed, out: Tensor, routing: Routing, held: range, gated: bool) -> None:
    (tokens, active), width, columns = routing.experts.shape, out.shape[-1], x.shape[1]
    planes, grid, guide = reading(weights, columns, x.dtype)
    pairs, rows, depth, warps, stages, pieces, halvings = expert_tile(card, x.dtype, routing, gated, planes)
    if planes:
        bytes_each = 4 * planes.words / columns + 0.2
    else:
        bytes_each = x.itemsize if weights.format.kind == "dense" else _SHARED_BYTES[weights.format.kind]
    depth, pieces = min(depth, 128) if bytes_each >= 1 else depth, 1 if columns % (pieces * RUN) else pieces
    while cdiv(columns, RUN) * RUN // pieces % depth:
        depth //= 2
    groups = tokens * active if routing.members is None else min(tokens * active, tokens * active // pairs + len(held))
    stages = card.stages(stages, int(depth * (rows * bytes_each + pairs * x.itemsize)))
    spread = pairs == 8 and depth >= 128 and weights.format.kind not in ("dense", "fp8")
    ahead = gated and routing.settled and card.chains and card.roomy(x.dtype) and tokens <= _MOST_AHEAD
    card.launch(
        _grouped, (cdiv(width * (1 + gated), rows // pieces), groups), x, out, *weights.tensors(), routing.experts,
        routing.weights, routing.counts, routing.members, routing.places, routing.sources if ahead else None, tokens,
        held.start, weights.format, planes, grid, guide, width, columns, len(held), active, gated, ahead, pairs, rows,
        depth, pieces, halvings, spread, warps=warps, stages=stages,
        early=ahead or pieces == 1, own_shared=shared_bytes(card, planes),
    )  # fmt: skip
