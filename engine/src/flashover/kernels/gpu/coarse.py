"""A draft's logits from a `Coarse` copy of the head, and the highest of them again from the head itself.

A nibble becomes the top of the mantissa of 16, by a shift and one logical instruction. That adds the same number to
every weight, which the sum of the inputs takes out again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.coarse import MIDDLE, Coarse
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, await_products, begin, dot, ordered_bits, prefetch, scaled
from flashover.kernels.gpu.dense import Tile
from flashover.kernels.gpu.matrices import numbers_of, tensors_of
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import Matrix
from flashover.kernels.twins.coarse import BEST, HANDS

_ADDED = constexpr(16 + MIDDLE)
_LOWEST = constexpr(-(2**31))


@triton.jit
def _rotate(
    CARD: constexpr, x: Ptr, spread: Ptr, centre: Ptr, inputs: Ptr, sums: Ptr, K: constexpr, QUARTER: constexpr,
    BITS: constexpr,
) -> None:  # fmt: skip
    """Write a token's inputs, rotated in blocks of 2**BITS, their sum, and its own product with the centre."""
    token, k = tl.program_id(0), tl.arange(0, triton.next_power_of_2(4 * QUARTER))
    factors, means = tl.load(spread + k, k < K, 0.0), tl.load(centre + k, k < K, 0.0)
    begin(CARD)
    own = tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)
    turned = own * factors * 2.0 ** (-BITS / 2)
    for bit in tl.static_range(BITS):
        turned = tl.gather(turned, k ^ (1 << bit), 0) + tl.where(k & (1 << bit) == 0, turned, -turned)
    rounded = turned.to(inputs.dtype.element_ty)
    tl.store(inputs + token * 4 * QUARTER + k, rounded, k < 4 * QUARTER)
    tl.store(sums + 2 * token, tl.sum(rounded.to(tl.float32)))
    tl.store(sums + 2 * token + 1, tl.sum(own * means))


@triton.constexpr_function
def _pair_moves(shift: int, mask: int, sixteen: int) -> str:
    """What the shift carries from one half of a word into the other falls outside the mask."""
    move = f"{'shl' if shift > 0 else 'shr'}.b32 $0, $1, {abs(shift)};"
    return f"{move} lop3.b32 $0, $0, {mask * 0x10001}, {sixteen * 0x10001}, 0xEA;"


@triton.jit
def _in_place(bits: Val, NIBBLE: constexpr, PLACE: constexpr) -> Val:
    shift: constexpr = PLACE - 4 * NIBBLE
    return (bits << shift if shift > 0 else bits >> -shift) & (15 << PLACE)


@triton.jit
def _sixteen_plus(CARD: constexpr, codes: Val, NIBBLE: constexpr, DTYPE: constexpr) -> Val:
    place: constexpr = 6 if DTYPE == tl.float16 else 3
    sixteen: constexpr = 0x4C00 if DTYPE == tl.float16 else 0x4180
    if CARD.ptx:
        moves: constexpr = _pair_moves(place - 4 * NIBBLE, 15 << place, sixteen)
        bits = tl.inline_asm_elementwise(moves, "=r,r", [codes], tl.int16, True, 2)
    else:
        bits = _in_place(codes, NIBBLE, place) | sixteen
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def _by_tiles(
    CARD: constexpr, inputs: Ptr, codes: Ptr, rows: Val, token: Val, tokens: Val, QUARTER: constexpr, DEPTH: constexpr
) -> Val:
    codes += rows[:, None] * QUARTER
    inputs += token[:, None] * 4 * QUARTER
    prefetch(CARD, codes + tl.minimum(64 * tl.arange(0, 2)[None, :], QUARTER - 1))
    begin(CARD)
    total = tl.zeros((rows.shape[0], token.shape[0]), tl.float32)
    for step in range(0, QUARTER, DEPTH):
        k = step + tl.arange(0, DEPTH)[None, :]
        inside = (QUARTER % DEPTH == 0) | (k < QUARTER)
        words = tl.load(codes + k, inside, 0)
        for nibble in tl.static_range(4):
            x = tl.load(inputs + nibble * QUARTER + k, (token[:, None] < tokens) & inside, 0.0)
            total = dot(CARD, _sixteen_plus(CARD, words, nibble, x.dtype), x.T, total)
        await_products(CARD, token.shape[0])
    return total


@triton.jit
def _by_lanes(
    CARD: constexpr, inputs: Ptr, codes: Ptr, rows: Val, token: Val, tokens: Val, QUARTER: constexpr, DEPTH: constexpr
) -> Val:
    """A warp's threads all lie along the columns, with 4 of each row and token, so that nothing moves between them."""
    codes += rows[:, None, None] * QUARTER
    inputs += tl.minimum(token, tokens - 1)[None, :, None] * 4 * QUARTER
    sixteen = tl.where(tokens > 0, 0x41800000, 0)  # a second constant would take a second instruction
    begin(CARD)
    total = tl.zeros((rows.shape[0], token.shape[0], DEPTH), tl.float32)
    for step in range(0, QUARTER, DEPTH):
        k = tl.max_contiguous(step + tl.arange(0, DEPTH), 4)[None, None, :]
        inside = (QUARTER % DEPTH == 0) | (k < QUARTER)
        words = tl.load(codes + k, inside, 0)
        for nibble in tl.static_range(4):
            x = tl.load(inputs + nibble * QUARTER + k, inside, 0.0)
            total += (_in_place(words.to(tl.int32), nibble, 19) | sixteen).to(tl.float32, bitcast=True) * x.to(
                tl.float32
            )
    return tl.sum(total, 2)


@triton.jit(do_not_specialize=["tokens"])
def _coarse_product(
    CARD: constexpr, inputs: Ptr, sums: Ptr, codes: Ptr, scales: Ptr, out: Ptr, tokens: Val, N: constexpr,
    QUARTER: constexpr, TOKENS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Programs that read the same rows are neighbours, so that all but the first find them in the cache."""
    groups = tl.cdiv(tokens, TOKENS)
    rows = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    token, own = tl.program_id(0) % groups * TOKENS + tl.arange(0, TOKENS), tl.minimum(rows, N - 1).to(tl.int64)
    scale = tl.load(scales + own)[:, None]
    if TOKENS >= 8:
        total = _by_tiles(CARD, inputs, codes, own, token, tokens, QUARTER, DEPTH)
    else:
        total = _by_lanes(CARD, inputs, codes, own, token, tokens, QUARTER, DEPTH)
    token = token[None, :]
    total -= _ADDED * tl.load(sums + 2 * token, token < tokens, 0.0)
    total = total * scale + tl.load(sums + 2 * token + 1, token < tokens, 0.0)
    tl.store(out + token * N + rows[:, None], total, (token < tokens) & (rows[:, None] < N))


@triton.jit
def _rescore(
    CARD: constexpr, logits: Ptr, x: Ptr, weight: Ptr, scales: Ptr, steps: Ptr, N: constexpr, K: constexpr,
    HANDS: constexpr, BEST: constexpr,
) -> None:  # fmt: skip
    """Logits are compared as integers, so NaN is one like any other. A hand that is too small repeats its first row."""
    hand, token = tl.program_id(0), tl.program_id(1)
    place, pick = tl.arange(0, triton.next_power_of_2(triton.cdiv(N, HANDS))), tl.arange(0, BEST)
    logits += token * N
    dealt = hand + HANDS * place
    begin(CARD)
    keys = tl.where(dealt < N, ordered_bits(tl.load(logits + dealt, dealt < N, 0.0)), _LOWEST)
    rows = tl.zeros((BEST,), tl.int64)
    for each in tl.static_range(BEST):
        best = tl.argmax(keys, 0)
        keys, rows = tl.where(place == best, _LOWEST, keys), tl.where(pick == each, hand + HANDS * best, rows)
    k = tl.arange(0, triton.next_power_of_2(K))[None, :]
    w = numbers_of(CARD, tl.load(weight + rows[:, None] * K + k, k < K, 0), steps, rows, 0, K, 8, tl.float32)
    total = tl.sum(w * tl.load(x + token * K + k, k < K, 0.0).to(tl.float32), 1)
    tl.store(logits + rows, scaled(total, scales, rows, True))


def choose_tile(card: Card, x: Tensor) -> Tile:
    tokens = power_of_2(len(x))
    if card.roomy(x.dtype):  # with fewer than 4 warps, Hopper takes the older products, which suit so few tokens
        return Tile(min(max(8, tokens), 32), 64, 128 if tokens <= 8 else 64, 2, 3)
    return Tile(min(tokens, 4), 8 if tokens <= 2 else 4, 128, 1, 1)


def linear_coarse(card: Card, x: Tensor, weight: Coarse, out: Tensor) -> Tensor:
    (tokens, columns), (rows, quarter), tile = x.shape, weight.codes.shape, choose_tile(card, x)
    inputs, sums = x.new_empty(tokens, 4 * quarter), x.new_empty(tokens, 2, dtype=torch.float32)
    bits = (4 * quarter & -4 * quarter).bit_length() - 1
    card.launch(_rotate, (tokens,), x, weight.spread, weight.centre, inputs, sums, columns, quarter, bits, warps=8)
    stages = card.stages(tile.stages, 2 * (4 * tile.tokens + tile.rows) * tile.depth)
    card.launch(
        _coarse_product, (cdiv(rows, tile.rows) * cdiv(tokens, tile.tokens),), inputs, sums, weight.codes,
        weight.scales, out, tokens, rows, quarter, tile.tokens, tile.rows, tile.depth, warps=tile.warps, stages=stages,
    )  # fmt: skip
    return out


def rescore(card: Card, logits: Tensor, x: Tensor, weight: Matrix) -> None:
    rows, columns = weight.shape
    grid = min(HANDS, rows), len(x)
    card.launch(_rescore, grid, logits, x, *tensors_of(weight)[:3], rows, columns, HANDS, BEST, warps=8)
