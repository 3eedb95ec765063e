"""Experts of a block type on the card: laying them out as `spec/planes.py` says, and turning a tile into numbers.

Until the last moment, a tile is int32 [rows, runs, 8], and each word holds two neighbouring columns in 16 bits each.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, decode_scale, member
from flashover.spec.blocks import BlockType
from flashover.spec.formats import Format
from flashover.spec.planes import RUN, Plane, Planes, planes_of
from flashover.weights.blocks import grid_of, read_field, read_signs
from flashover.weights.packed import Packed
from flashover.weights.shuffle import Shuffle

_SHARED_GRID = 16 << 10  # bytes. Only the 1-bit types have a larger grid


def arrange_blocks(packed: Packed) -> Packed:
    """Return int32 [count, out, words]. Only a weight's size is as that shape says, since it is plane after plane."""
    blocks, type = packed.codes, packed.format.block_type
    count, rows, columns = *blocks.shape[:2], blocks.shape[2] // type.bytes * type.columns
    planes = planes_of(type, columns)
    words = blocks.new_empty(count, rows * planes.words, dtype=torch.int32)

    def put(plane: Plane, elements: Tensor) -> None:
        own = words[:, rows * plane.start : rows * (plane.start + plane.words(columns))]
        _fill(own.unflatten(1, (-1, rows, plane.lanes)), plane, elements)

    codes = read_field(blocks, type, type.codes)
    if planes.low.per == 2:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    put(planes.low, codes & (1 << planes.low.bits) - 1 if planes.high.bits else codes)
    if planes.high.bits:
        put(planes.high, codes >> planes.low.bits)
    if type.signs:
        put(planes.signs, read_signs(blocks, type))
    for name in "scale", "multipliers", "minimums", "offset_scale":
        if field := getattr(type, name):
            put(getattr(planes, name), read_field(blocks, type, field))
    return Packed(packed.format, words.view(count, rows, -1))


@cache
def shuffle_of(format: Format, columns: int) -> Shuffle:
    """`arrange_blocks` for one weight on the CPU, at ten times the speed. A card waits for that of a missing expert."""
    type = format.block_type
    bands = planes_of(type, columns).bands(columns)
    return Shuffle(
        lambda rows: arrange_blocks(Packed(format, rows[:, None])).codes[:, 0], type.row_bytes(columns), bands
    )


def _fill(words: Tensor, plane: Plane, elements: Tensor) -> None:
    """`words` is [count, spans, rows, lanes]. Elements are gathered into bytes, and the bytes then put in order."""
    count, spans, rows, lanes = words.shape
    narrow = torch.uint8 if plane.bits <= 8 else torch.int16 if plane.bits == 16 else torch.int32
    halves, together = 2 if plane.per == 1 else 1, max(1, 8 // plane.bits)
    elements = elements.to(narrow)
    if missing := spans * plane.span // plane.per - elements.shape[2]:
        elements = pad(elements, (0, missing))
    first, *others = elements.reshape(count, rows, spans, -1, together, lanes, halves).unbind(4)
    for place, other in enumerate(others, 1):
        first = first | other << place * plane.bits
    words.view(narrow).unflatten(3, (lanes, halves, -1)).copy_(first.permute(0, 2, 1, 4, 5, 3))


class Reading(NamedTuple):
    """What a kernel needs besides the words of arranged weights.

    Triton unpacks a tile where the tensor cores want it only if all that goes into it is a load or a constant. So the
    `guide` holds what the kernel could otherwise compute: each of 8 lanes' address in the grid's first entry, and then,
    in int32, the lanes' offsets there and each run's first column.
    """

    planes: Planes | None = None
    grid: Tensor | None = None
    guide: Tensor | None = None


def reading(packed: Packed, columns: int, dtype: torch.dtype) -> Reading:
    if packed.format.kind != "blocks":
        return Reading()
    return _reading(packed.format.block_type, columns, dtype, packed.codes.device)


@cache
def _reading(type: BlockType, columns: int, dtype: torch.dtype, device: torch.device) -> Reading:
    planes, grid = planes_of(type, columns), _grid_pairs(type, dtype, device) if type.grid else None
    lanes = torch.arange(8, dtype=torch.int32, device=device) % (8 // planes.low.lanes) * 4
    runs = torch.arange(0, columns + -columns % (2 * RUN), RUN, dtype=torch.int32, device=device)
    starts = lanes.long() + (0 if grid is None else grid.data_ptr())
    return Reading(planes, grid, torch.cat((starts, torch.cat((lanes, runs)).view(torch.int64))))


def _grid_pairs(type: BlockType, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return each code's levels, two to a word. They are whole numbers below 128, which both 16-bit types hold."""
    levels = grid_of(type.grid, device)
    if levels.shape[1] == 1:
        levels = torch.stack((levels.T.expand(16, 16), levels.expand(16, 16)), -1)
    return levels.to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).flatten().view(torch.int32)


@triton.constexpr_function
def _twice(number: int, dtype: tl.dtype) -> int:
    """The int32 that holds a whole number in both halves."""
    exponent = abs(number).bit_length() - 1
    digits, bias = (7, 127) if dtype == tl.bfloat16 else (10, 15)
    bits = (bias + exponent - 1 << digits) + (abs(number) << digits >> exponent) if number else 0x8000
    return ((bits | 0x8000 * (number < 0)) * 0x10001 ^ 1 << 31) - (1 << 31)


@triton.constexpr_function
def _fma_assembly(dtype: tl.dtype) -> str:
    return f"fma.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2, $3;"


@triton.constexpr_function
def shared_bytes(card: Card, planes: Planes | None) -> int:
    """The size of a kernel's copy of the grid, if it makes one."""
    return planes.grid_bytes if card.ptx and planes is not None and planes.grid_bytes <= _SHARED_GRID else 0


@triton.constexpr_function
def _declaration(size: int) -> str:
    """It has no braces, so that later assembly sees the name."""
    return f".shared .align 16 .b8 shared_grid[{size}]; mov.b32 $0, 0;"


@triton.constexpr_function
def _look_up_assembly(words: int, shared: bool) -> str:
    if shared:
        place = f"mov.u32 a, shared_grid; add.u32 a, a, $1; mad.lo.u32 a, $2, {4 * words}, a"
        return f"{{ .reg .b32 a; {place}; ld.shared.b32 $0, [a]; }}"
    return f"{{ .reg .b64 a; mad.wide.u32 a, $2, {4 * words}, $1; ld.global.nc.b32 $0, [a]; }}"


@triton.constexpr_function
def _look_up_four_assembly() -> str:
    return "{ .reg .b32 a; mov.u32 a, shared_grid; mad.lo.u32 a, $2, 8, a; ld.shared.v2.b32 {$0, $1}, [a]; }"


@triton.jit
def declare_grid(CARD: constexpr, P: constexpr) -> None:
    """Call this once, at a kernel's start. Triton has no shared memory for the asking.

    A look-up in the L1 cache takes a cycle for each line that a warp touches, and makes the kernel a fifth slower.
    """
    if shared_bytes(CARD, P) > 0:
        tl.inline_asm_elementwise(_declaration(P.grid_bytes), "=r", [], tl.int32, False, 1)


@triton.jit
def share_grid(CARD: constexpr, grid: Ptr, P: constexpr) -> None:
    if shared_bytes(CARD, P) > 0:
        word = tl.arange(0, P.grid_bytes // 4)
        tl.inline_asm_elementwise(
            "{ .reg .b32 a; mov.u32 a, shared_grid; add.u32 a, a, $1; st.shared.b32 [a], $2; mov.b32 $0, 0; }",
            "=r,r,r", [4 * word, tl.load(grid + word)], tl.int32, False, 1,
        )  # fmt: skip
        tl.debug_barrier()


@triton.jit
def _fma(a: Val, b: Val, c: Val, DTYPE: constexpr) -> Val:
    return tl.inline_asm_elementwise(_fma_assembly(DTYPE), "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _constant(NUMBER: constexpr, DTYPE: constexpr) -> Val:
    return tl.full((1, 1, 1), _twice(NUMBER, DTYPE), tl.int32)


@triton.jit
def _both(x: Val, DTYPE: constexpr) -> Val:
    kind: constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if DTYPE == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(kind, "=r,f", [x], tl.int32, True, 1)


@triton.jit
def _halves(pairs: Val) -> Val:
    return tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (pairs.shape[0], pairs.shape[1], 16))


@triton.jit
def _words(weights: Ptr, row: Val, column: Val, loaded: Val, PLANE: constexpr, AHEAD: constexpr, N: constexpr) -> Val:
    """Return [rows, runs, lanes], whose low bits serve the 16 columns that lie AHEAD of each run's first."""
    inside: constexpr = PLANE.span % 64 == 0  # a run's four sixteenths then share their words, which are loaded once
    if not inside:
        column, loaded = column + AHEAD, loaded + AHEAD
    span = (column // PLANE.span).to(tl.int32)
    lane = tl.arange(0, PLANE.lanes)[None, None, :]
    words = tl.load(
        weights[:, None, None] + (N * PLANE.start + (span * N + row[:, None]) * PLANE.lanes)[:, :, None] + lane
    )
    if PLANE.span != PLANE.step and (PLANE.span != 64 or not inside):
        words >>= (loaded % PLANE.span // PLANE.step * PLANE.bits).to(tl.int32)[:, :, None]
    return words >> AHEAD // PLANE.step * PLANE.bits if inside else words


@triton.jit
def _elements(
    weights: Ptr, row: Val, column: Val, loaded: Val, PLANE: constexpr, AHEAD: constexpr, N: constexpr
) -> Val:
    words = _words(weights, row, column, loaded, PLANE, AHEAD, N)
    return words if PLANE.bits == 32 else words & ((1 << PLANE.bits) - 1) * (0x10001 if PLANE.per == 1 else 1)


@triton.jit
def _look_up(CARD: constexpr, grid: Ptr, guide: Ptr, codes: Val, P: constexpr, FEW: constexpr) -> Val:
    """Triton would move a plain load's result between threads, and try to start it in an earlier step."""
    rows: constexpr = codes.shape[0]
    runs: constexpr = codes.shape[1]
    each: constexpr = 8 // codes.shape[2]
    whole: constexpr = FEW and each == 2 and shared_bytes(CARD, P) > 0  # a thread then needs all of an entry
    if each > 1 and not whole:
        codes = tl.reshape(tl.broadcast_to(codes[:, :, :, None], (rows, runs, 8 // each, each)), (rows, runs, 8))
    lane = tl.arange(0, 8)[None, None, :]
    if whole:
        a, b = tl.inline_asm_elementwise(_look_up_four_assembly(), "=r,=r,r", [codes], (tl.int32, tl.int32), True, 1)
        pairs = tl.reshape(tl.join(a, b), (rows, runs, 8))
    elif shared_bytes(CARD, P) > 0:
        offsets = tl.load(guide.to(tl.pointer_type(tl.int32)) + 16 + lane)
        pairs = tl.inline_asm_elementwise(_look_up_assembly(each, True), "=r,r,r", [offsets, codes], tl.int32, True, 1)
    elif CARD.ptx:
        starts = tl.load(guide + lane)
        pairs = tl.inline_asm_elementwise(_look_up_assembly(each, False), "=r,l,r", [starts, codes], tl.int32, True, 1)
    else:
        pairs = tl.load(grid + codes * each + lane % each)
    return pairs


@triton.jit
def _sixteen(
    CARD: constexpr, weights: Ptr, grid: Ptr, guide: Ptr, row: Val, column: Val, loaded: Val, P: constexpr,
    AHEAD: constexpr, N: constexpr, DTYPE: constexpr, FEW: constexpr,
) -> Val:  # fmt: skip
    """Return [rows, runs, 16]."""
    scale = decode_scale(_elements(weights, row, column, loaded, member(P, "scale"), AHEAD, N), member(P, "scale_type"))
    step = scale * P.factor
    if P.multipliers.bits:
        step *= (
            _elements(weights, row, column, loaded, member(P, "multipliers"), AHEAD, N) * P.slope + P.intercept
        ).to(tl.float32)
    shifted: constexpr = P.minimums.bits + P.offset_scale.bits > 0
    if shifted:
        offset = scale
        if P.offset_scale.bits:
            offset = decode_scale(
                _elements(weights, row, column, loaded, member(P, "offset_scale"), AHEAD, N), member(P, "scale_type")
            )
        if P.minimums.bits:
            offset *= -_elements(weights, row, column, loaded, member(P, "minimums"), AHEAD, N).to(tl.float32)
        offset += step * P.centre

    low = _elements(weights, row, column, loaded, member(P, "low"), AHEAD, N)
    codes = low
    if P.high.bits:
        high = _elements(weights, row, column, loaded, member(P, "high"), AHEAD, N)
        codes |= high << P.low.bits
    if P.grid_bytes:
        levels = _look_up(CARD, grid, guide, codes, P, FEW)
        if P.signs.bits:
            levels ^= _words(weights, row, column, loaded, member(P, "signs"), AHEAD, N) << 15 & -0x7FFF8000

    if CARD.ptx and DTYPE != tl.float32:
        # A code in the low bits of a power of two, less that power, is its number. bfloat16 has room for 7 bits.
        large: constexpr = 128 if DTYPE == tl.bfloat16 else 1024
        one, power = _constant(1, DTYPE), _constant(large, DTYPE)
        if not P.grid_bytes:
            if DTYPE == tl.bfloat16 and P.low.bits + P.high.bits == 8:
                levels = _fma(high | power, one, _constant(-144, DTYPE), DTYPE)
                levels = _fma(levels, _constant(16, DTYPE), low | power, DTYPE)
            else:
                levels = _fma(codes | power, one, _constant(-large - P.centre, DTYPE), DTYPE)
        pairs = _fma(levels, _both(step, DTYPE), _both(offset, DTYPE) if shifted else _constant(0, DTYPE), DTYPE)
        values = _halves(pairs).to(DTYPE, bitcast=True)
    else:
        if P.grid_bytes:
            numbers = _halves(levels).to(tl.bfloat16 if DTYPE == tl.bfloat16 else tl.float16, bitcast=True)
        else:
            numbers = _halves(codes) - P.centre
        values = numbers.to(tl.float32) * step
        values = (values + offset if shifted else values).to(DTYPE)
    return values


@triton.jit
def load_planes(
    CARD: constexpr, words: Ptr, grid: Ptr, guide: Ptr, matrix: Val, row: Val, first: Val, P: constexpr,
    N: constexpr, DEPTH: constexpr, DTYPE: constexpr, FEW: constexpr,
) -> Val:  # fmt: skip
    """Return DEPTH columns from `first` on, for the given row of each given matrix. `first` may be [rows, 1]."""
    weights = words + matrix * (N * P.words)
    run = first // 64 + tl.arange(0, DEPTH // 64)[None, :]
    column = 64 * run.to(tl.uint32)  # dividing a signed one is slower
    loaded = tl.load(guide.to(tl.pointer_type(tl.uint32)) + 24 + run)
    a = _sixteen(CARD, weights, grid, guide, row, column, loaded, P, 0, N, DTYPE, FEW)
    b = _sixteen(CARD, weights, grid, guide, row, column, loaded, P, 16, N, DTYPE, FEW)
    c = _sixteen(CARD, weights, grid, guide, row, column, loaded, P, 32, N, DTYPE, FEW)
    d = _sixteen(CARD, weights, grid, guide, row, column, loaded, P, 48, N, DTYPE, FEW)
    return tl.reshape(tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), (0, 1, 4, 3, 2)), (row.shape[0], DEPTH))
