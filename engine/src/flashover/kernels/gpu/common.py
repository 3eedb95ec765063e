"""Device functions that several kernels share."""

from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.sizes import cdiv

Ptr: TypeAlias = tl.tensor
Val: TypeAlias = tl.tensor

# Tokens in the smallest tile for which Triton takes Hopper's own products.
_LEAST_OVERLAPPED = constexpr(16 if triton.__version__.startswith(("3.6.", "3.7.")) else 8)


@triton.jit
def begin(CARD: constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start its own wait.

    Before this call a kernel may read anything that its immediate predecessor does not write, and may write nothing.
    """
    if CARD.chains:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def prefetch(CARD: constexpr, pointers: Ptr) -> None:
    """Start the 128-byte lines at `pointers` on their way to the L2 cache."""
    if CARD.chains:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def dot(CARD: constexpr, a: Val, b: Val, total: Val = None) -> Val:
    if CARD.tensor_cores and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    return total


@triton.jit
def await_products(CARD: constexpr, TOKENS: constexpr) -> None:
    """End each turn of a loop with this, if it multiplies what it has unpacked in registers.

    Before CUDA 13.3, the assembler lets the next turn overwrite those registers while the product still reads them.
    """
    if CARD.overlaps and TOKENS >= _LEAST_OVERLAPPED and tl.extra.cuda.num_warps() >= 4:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def sigmoid(x: Val) -> Val:
    """As exact as Triton's own, which spends as many instructions again on ranges that cannot occur here."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def silu(x: Val) -> Val:
    return x * sigmoid(x)


@triton.jit
def inverse_rms(x: Val, WIDTH: constexpr, EPSILON: constexpr) -> Val:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit
def sum_parts(pointers: Ptr, mask: Val, stride: Val, PARTS: constexpr) -> Val:
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        pointers += stride
        total += tl.load(pointers, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def decode_e4m3(codes: Val) -> Val:
    """Return the float32 values of e4m3 bytes, by way of float16, whose exponent is one bit wider."""
    wide = codes.to(tl.int16)
    return ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.constexpr_function
def member(constant: object, name: str) -> Any:
    """Return an attribute of a constant, as a constant that can be passed on."""
    return getattr(constant, name)


@triton.jit
def decode_scale(bits: Val, TYPE: constexpr) -> Val:
    """Return the float32 values of a block type's scales, given as int32."""
    if TYPE == "float16":
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "e4m3":
        scale = decode_e4m3(bits)
    else:
        scale = (bits if TYPE == "float32" else tl.maximum(bits << 23, 1 << 22)).to(tl.float32, bitcast=True)
    return scale


@triton.constexpr_function
def _byte_moves(power: int, *selectors: int) -> str:
    """One instruction for each output word, where the compiler would spend two on each code."""
    moves = " ".join(f"prmt.b32 ${word}, codes, {power}, {selector};" for word, selector in enumerate(selectors))
    return f"{{ .reg .b32 codes; mov.b32 codes, ${len(selectors)}; {moves} }}"


@triton.jit
def unscaled(CARD: constexpr, rows: Val, DTYPE: constexpr) -> Val:
    """Return values as they are, and `Int8` codes as the whole numbers that they stand for, which every type holds.

    A code becomes the low bits of a large power of two, since the units that convert could not keep up with memory.
    Masked codes must meet a factor of zero. Triton 3.6 would fill a vector of them with 0x80, 0xFF, 0xFF, 0xFF if asked
    for zero's code.
    """
    if rows.dtype != tl.uint8:
        numbers = rows
    elif DTYPE == tl.float16:
        if CARD.ptx:
            bits = tl.inline_asm_elementwise(_byte_moves(0x6400, 0x5150, 0x5352), "=r,=r,r", [rows], tl.int16, True, 4)
        else:
            bits = rows.to(tl.int16) | 0x6400
        numbers = bits.to(tl.float16, bitcast=True) - (2.0**10 + 128)
    else:
        if CARD.ptx:
            moves: constexpr = _byte_moves(0x4B000000, 0x7440, 0x7441, 0x7442, 0x7443)
            bits = tl.inline_asm_elementwise(moves, "=r,=r,=r,=r,r", [rows], tl.int32, True, 4)
        else:
            bits = rows.to(tl.int32) | 0x4B000000
        numbers = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
        if DTYPE == tl.bfloat16:
            numbers = (numbers.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return numbers.to(DTYPE)


@triton.jit
def scaled(x: Val, scales: Ptr, rows: Val, mask: Val) -> Val:
    """Apply the scales of `Int8` rows, if there are any."""
    if scales is not None:
        x *= tl.load(scales + rows, mask, 0.0).to(x.dtype)
    return x


@triton.jit
def ordered_bits(x: Val) -> Val:
    """Map float32 to int32 in the same order. Applied to the bits that it returns, it undoes itself."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def earlier(
    own: Ptr, stride: Val, ring: Ptr, position: Val, before: Val, back: Val, mask: Val, LENGTH: constexpr,
    WIDTH: constexpr,
) -> Val:  # fmt: skip
    """Load a value from `back` positions ago. `own` points at the token's own, and `ring` into its slot's first row."""
    fresh = tl.load(own - back * stride, mask & (before >= back), 0.0)
    kept = tl.load(ring + (position - back & LENGTH - 1) * WIDTH, mask & (before < back) & (position >= back), 0.0)
    return fresh.to(tl.float32) + kept.to(tl.float32)


@triton.jit
def _remember(
    CARD: constexpr, values: Ptr, ring: Ptr, rows: Ptr, slots: Ptr, positions: Ptr, STRIDE: constexpr,
    LENGTH: constexpr, WIDTH: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    first, count = tl.load(rows + 2 * tl.program_id(1)), tl.load(rows + 2 * tl.program_id(1) + 1)
    offsets = count - 1 - tl.arange(0, LENGTH)[:, None]
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    mask = (offsets >= 0) & (columns < WIDTH)
    places = tl.load(slots + first).to(tl.int64) * LENGTH + (tl.load(positions + first) + offsets & LENGTH - 1)
    tl.store(
        ring + places * WIDTH + columns, tl.load(values + (first + offsets).to(tl.int64) * STRIDE + columns, mask), mask
    )


def remember(card: Card, values: Tensor, ring: Tensor, batch: Batch) -> None:
    """Keep each row's last values in its ring. This is a launch of its own, since the row's first tokens read it."""
    _, length, width = ring.shape
    grid = cdiv(width, 256), len(batch.rows)
    card.launch(
        _remember, grid, values, ring, batch.rows, batch.slots, batch.positions, values.stride(0), length, width, 256
    )
