"""A hyper-connection for one token, in two launches, since each costs about as long as reading the weights.

The first product takes the streams before their norm, whose factor is the same for a whole stream. So a program needs
only its own columns of the update, and the second kernel applies the factors to the sums.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, scaled, silu, sum_parts, unscaled
from flashover.kernels.gpu.matrices import load_steps, placed, programs_for, stepped_sums, tensors_of
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.operands import BlockOutput, StreamWeights

_LINE = constexpr(64)
_PLAIN_ROWS = 16  # of a `Stepped` matrix, in one program


@triton.jit
def _load_lines(
    weight: Ptr, steps: Ptr, rows: Val, first: Val, count: Val, K: constexpr, LINES: constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Return the rows in narrow tiles, and any steps. Few threads then share a row, so its sum needs few shuffles."""
    lines, their_steps = (), ()
    for line in tl.static_range(LINES):
        k = line * _LINE + tl.arange(0, _LINE)[None, :]
        lines += (tl.load(weight + rows[:, None] * K + first + k, k < count, 0),)  # type: ignore[assignment]
        if steps is not None:
            own = load_steps(steps, rows, first + line * _LINE, first + count, K, _LINE, 16)
            their_steps += (own,)  # type: ignore[assignment]
    return lines, their_steps


@triton.jit
def _multiply(CARD: constexpr, lines: tl.tuple, steps: tl.tuple, x: Val) -> Val:
    """`x` is zero wherever the lines were masked."""
    total = tl.zeros(steps[0].shape if len(steps) > 0 else lines[0].shape, tl.float32)
    for line in tl.static_range(constexpr(len(lines))):
        inputs = tl.gather(x, line * _LINE + tl.arange(0, _LINE), 0)[None, :]
        if len(steps) > 0:
            total += stepped_sums(CARD, lines[line], steps[line], inputs)
        else:
            total += unscaled(CARD, lines[line], tl.float32) * inputs
    return tl.sum(total, 1)


@triton.jit
def _lower_rows(
    CARD: constexpr, streams: Ptr, gate: Ptr, parts: Ptr, norm: Ptr, down: Ptr, scales: Ptr, steps: Ptr, order: Ptr,
    updated: Ptr, squares: Ptr, lowered: Ptr, block: Val, COUNT: constexpr, PARTS: constexpr, STREAMS: constexpr,
    HIDDEN: constexpr, WIDTH: constexpr, ROWS: constexpr, SPAN: constexpr,
) -> None:  # fmt: skip
    span, stream = tl.program_id(1), tl.program_id(2)
    rows, part = block * ROWS + tl.arange(0, ROWS), stream * tl.num_programs(1) + span
    columns, first = span * SPAN + tl.arange(0, SPAN), stream * HIDDEN + span * SPAN
    features, inside = stream * HIDDEN + columns, (HIDDEN % SPAN == 0) | (columns < HIDDEN)
    count = SPAN if HIDDEN % SPAN == 0 else HIDDEN - span * SPAN
    own = tl.minimum(rows, COUNT - 1)
    lines, their_steps = _load_lines(down, steps, own, first, count, STREAMS * HIDDEN, SPAN // _LINE)
    weight = tl.load(norm + features, inside, 0.0)
    scale = scaled(tl.full((ROWS,), 1.0, tl.float32), scales, rows, rows < COUNT)
    places = placed(order, rows, rows < COUNT)
    if parts is None:
        begin(CARD)
    x = tl.load(streams + features, inside, 0.0)
    if parts is not None:
        share = tl.load(gate + stream)
        begin(CARD)
        x += share * sum_parts(parts + columns, inside, HIDDEN, PARTS)
    tl.store(lowered + part * WIDTH + places, scale * _multiply(CARD, lines, their_steps, x * weight), rows < COUNT)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(updated + features, x, inside)
        tl.store(squares + part, tl.sum(x * x))


@triton.jit
def _lower(
    CARD: constexpr, streams: Ptr, gate: Ptr, parts: Ptr, norm: Ptr, down: Ptr, scales: Ptr, steps: Ptr, plain: Ptr,
    order: Ptr, updated: Ptr, squares: Ptr, lowered: Ptr, OWN: constexpr, PARTS: constexpr, STREAMS: constexpr,
    HIDDEN: constexpr, WIDTH: constexpr, ROWS: constexpr, PLAIN_ROWS: constexpr, SPAN: constexpr,
) -> None:  # fmt: skip
    """Other programs are still reading the streams, so their new values wait in `updated`."""
    block = tl.program_id(0)
    later = block - triton.cdiv(OWN, ROWS)
    if plain is not None and later >= 0:
        _lower_rows(
            CARD, streams, gate, parts, norm, plain, None, None, order + OWN, updated, squares, lowered, later,
            WIDTH - OWN, PARTS, STREAMS, HIDDEN, WIDTH, PLAIN_ROWS, SPAN,
        )  # fmt: skip
    else:
        _lower_rows(
            CARD, streams, gate, parts, norm, down, scales, steps, order, updated, squares, lowered, block, OWN, PARTS,
            STREAMS, HIDDEN, WIDTH, ROWS, SPAN,
        )  # fmt: skip


@triton.jit
def _lift(
    CARD: constexpr, updated: Ptr, squares: Ptr, lowered: Ptr, norm: Ptr, up: Ptr, scales: Ptr, steps: Ptr,
    streams: Ptr, out: Ptr, gate: Ptr, SPANS: constexpr, STREAMS: constexpr, HIDDEN: constexpr, RANK: constexpr,
    GATES: constexpr, EPSILON: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program takes the same columns of every stream, and activates the low-rank values for itself."""
    lanes: constexpr = triton.next_power_of_2(STREAMS)
    wide: constexpr = triton.next_power_of_2(max(RANK + GATES, _LINE))
    both, k = tl.arange(0, COLUMNS * lanes), tl.arange(0, wide)
    stream, column = both % lanes, tl.program_id(0) * COLUMNS + both // lanes
    real = (stream < STREAMS) & (column < HIDDEN)
    features = tl.where(real, stream * HIDDEN + column, 0)
    lines, their_steps = _load_lines(up, steps, features, 0, RANK, RANK, triton.cdiv(RANK, _LINE))
    weight = tl.load(norm + features, real, 0.0)
    scale = scaled(tl.full(both.shape, 1.0, tl.float32), scales, features, real)
    begin(CARD)
    x, low = tl.load(updated + features), tl.zeros((wide,), tl.float32)
    for each in tl.static_range(STREAMS):
        factor = tl.rsqrt(sum_parts(squares + each * SPANS, True, 1, SPANS) / HIDDEN + EPSILON)
        low += factor * sum_parts(lowered + each * SPANS * (RANK + GATES) + k, k < RANK + GATES, RANK + GATES, SPANS)
        weight *= tl.where(stream == each, factor, 1.0)
    low /= STREAMS
    logits = scale * _multiply(CARD, lines, their_steps, tl.where(k < RANK, silu(low), 0.0))
    mean = tl.sum(tl.reshape(tl.sigmoid(logits) * x * weight, (COLUMNS, lanes)), 1) / STREAMS
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + columns, mean, columns < HIDDEN)
    tl.store(streams + features, x, real)
    if GATES > 0 and tl.program_id(0) == 0:
        tl.store(gate + k - RANK, 2 * tl.sigmoid(low), (k >= RANK) & (k < RANK + GATES))


def read_token(
    card: Card, streams: Tensor, update: BlockOutput | None, weights: StreamWeights
) -> tuple[Tensor, Tensor]:
    (_, count, hidden), width, rank = streams.shape, len(weights.down), weights.up.shape[1]
    rows, columns = 32 if isinstance(weights.down, Tensor) else 64, 8
    programs, own = programs_for(weights.down, rows, _PLAIN_ROWS)
    span = min(512, max(_LINE.value, power_of_2(hidden)))
    spans = cdiv(hidden, span)
    between = streams.new_empty(count, hidden), streams.new_empty(count, spans), streams.new_empty(count, spans, width)
    before, parts = (update.gate, update.parts) if update else (None, None)
    card.launch(
        _lower, (programs, spans, count), streams, before, parts, weights.norm, *tensors_of(weights.down),
        *between, own, 0 if parts is None else len(parts), count, hidden, width, rows, _PLAIN_ROWS, span,
    )  # fmt: skip
    out, gate = streams.new_empty(1, hidden, dtype=weights.up.dtype), streams.new_empty(1, width - rank)
    card.launch(
        _lift, (cdiv(hidden, columns),), *between, weights.norm, *tensors_of(weights.up)[:3], streams, out, gate,
        spans, count, hidden, rank, width - rank, weights.epsilon, columns, registers=160,
    )  # fmt: skip
    return out, gate
