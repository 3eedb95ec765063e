"""The layout of packed experts on the device, and turning a tile of them into numbers.

Four-bit codes are int16 words, [count, out, in / 4]. In each run of 64 columns, nibble j of word i is column
16 j + i. One shift and mask of a tile's words then gives 16 whole columns with one scale, already in the registers
where the tensor cores want them. A row's scales and zeros are packed in int32 words, the least that a card copies in
the background, and are transposed, [count, words, out], so that a tile reads neighbouring ones:

    nvfp4  a word has the four e4m3 scales of a run
    int4   a word has the scales of two groups in the activations' type, or of one in float32, or the zeros of eight

Columns are padded with zeros to whole runs. Dense and FP8 weights keep the layout of `Packed`, and
`planes.py` has that of the block types.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, decode_e4m3
from flashover.kernels.gpu.planes import arrange_blocks
from flashover.kernels.twins import experts as twin
from flashover.weights.packed import Packed

RUN = 64


def arrange_experts(packed: Packed, dtype: torch.dtype) -> Packed:
    match packed.format.kind:
        case "dense" | "fp8":
            return twin.arrange_experts(packed, dtype)
        case "blocks":
            return arrange_blocks(packed)
        case "nvfp4":
            words, groups = _code_words(packed)
            return Packed(packed.format, words, _in_words(packed.part("scales"), groups), factor=packed.factor)
        case "int4":
            words, groups = _code_words(packed)
            zeros = _widen(packed.part("zeros"), groups + groups % 2)
            zeros = _in_words(zeros[..., ::2] | zeros[..., 1::2] << 4, zeros.shape[2] // 2)
            return Packed(packed.format, words, _in_words(packed.part("scales").to(dtype), groups), zeros)


def _code_words(packed: Packed) -> tuple[Tensor, int]:
    """Return 4-bit codes as int16 words, and the number of groups of columns in a row that is padded to whole runs."""
    runs = triton.cdiv(2 * packed.codes.shape[2], RUN)
    # A run is four quarters of four words. Each int64 takes one word of every quarter, and its nibbles are transposed.
    quarters = _widen(packed.codes, runs * RUN // 2).contiguous().view(torch.int16).unflatten(2, (runs, 4, 4))
    square = torch.stack(quarters.unbind(3), -1).flatten(2).view(torch.int64)
    for distance, mask in (12, 0x0000F0F00000F0F0), (24, 0x00000000FF00FF00):
        differing = (square >> distance).bitwise_xor_(square).bitwise_and_(mask)
        square.bitwise_xor_(differing).bitwise_xor_(differing.bitwise_left_shift_(distance))
    words = square.view(torch.int16)
    return words, triton.cdiv(runs * RUN, packed.format.block[1])


def _in_words(x: Tensor, least: int) -> Tensor:
    each = 4 // x.itemsize
    rows = _widen(x, triton.cdiv(least, each) * each)
    return rows.flatten().view(torch.int32).view(*x.shape[:2], -1).mT.contiguous()


def _widen(x: Tensor, columns: int) -> Tensor:
    return x if x.shape[2] == columns else pad(x, (0, columns - x.shape[2]))


@triton.constexpr_function
def nvfp4_shortfall(card: Card, dtype: tl.dtype) -> float:
    """What `load_weights` leaves NVFP4 values short by. The largest scale could not take all of the exponent's bias."""
    return {tl.float16: 2.0**7, tl.bfloat16: 2.0**8}.get(dtype, 1.0) if card.ptx else 1.0


@triton.constexpr_function
def _scale_assembly(dtype: tl.dtype) -> str:
    """Four e4m3 bytes to four 16-bit scales, times 2^7 in float16 and 2^118 in bfloat16."""
    if dtype == tl.float16:
        move = "shl.b32 a, $4, 7; shr.b32 b, $4, 1; and.b32 a, a, 0x3F803F80; and.b32 b, b, 0x3F803F80;"
        grow = "mov.b32 m, 0x78007800; mul.f16x2 a, a, m; mul.f16x2 b, b, m;"
    else:
        move = "shl.b32 a, $4, 4; shr.b32 b, $4, 4; and.b32 a, a, 0x07F007F0; and.b32 b, b, 0x07F007F0;"
        grow = (
            "mov.b32 m, 0x7B007B00; mov.b32 z, 0x80008000;" + 2 * "fma.rn.bf16x2 a, a, m, z; fma.rn.bf16x2 b, b, m, z;"
        )
    return f"{{ .reg .b32 a, b, m, z; {move} {grow} mov.b32 {{$0, $2}}, a; mov.b32 {{$1, $3}}, b; }}"


@triton.constexpr_function
def _e2m1_assembly(dtype: tl.dtype, nibble: int) -> str:
    """Two codes at once: put the sign and the three other bits where the type has them, and scale.

    In bfloat16 the two places do not overlap, so one product copies a code to both.
    """
    if dtype == tl.float16:
        move = f"shl.b32 m, $1, {9 - 4 * nibble}" if nibble < 3 else "shr.b32 m, $1, 3"
        place = f"shl.b32 s, $1, {12 - 4 * nibble}; and.b32 s, s, 0x80008000; lop3.b32 m, m, 0x0E000E00, s, 0xEA"
    else:
        move = f"shr.b32 s, $1, {8 * (nibble // 2)}; and.b32 s, s, {0x000F000F << 4 * (nibble % 2)}"
        place = f"mul.lo.u32 m, s, {0x1040 >> 4 * (nibble % 2)}; and.b32 m, m, 0x81C081C0"
    kind = "f16x2" if dtype == tl.float16 else "bf16x2"
    return f"{{ .reg .b32 s, m, z; {move}; {place}; mov.b32 z, 0x80008000; fma.rn.{kind} $0, m, $2, z; }}"


@triton.constexpr_function
def _int4_assembly(dtype: tl.dtype, nibble: int) -> str:
    """Two codes at once: as the low bits of a large power of two, less the zero point spelled the same way."""
    large, minus_one, kind = ("6400", "BC00", "f16x2") if dtype == tl.float16 else ("4300", "BF80", "bf16x2")
    return (
        f"{{ .reg .b32 q, p, c; shr.b32 q, $1, {4 * nibble}; lop3.b32 q, q, 0x000F000F, 0x{large * 2}, 0xEA; "
        f"or.b32 p, $3, 0x{large * 2}; mov.b32 c, 0x{minus_one * 2}; fma.rn.{kind} q, p, c, q; "
        f"mov.b32 c, 0x80008000; fma.rn.{kind} $0, q, $2, c; }}"
    )


@triton.jit
def _nvfp4_columns(CARD: constexpr, words: Val, scales: Val, NIBBLE: constexpr, DTYPE: constexpr) -> Val:
    if CARD.ptx and DTYPE != tl.float32:
        scale = tl.inline_asm_elementwise(_scale_assembly(DTYPE), "=h,=h,=h,=h,r", [scales], (tl.int16,) * 4, True, 1)[
            NIBBLE
        ]
        values = tl.inline_asm_elementwise(
            _e2m1_assembly(DTYPE, NIBBLE), "=r,r,r", [words, scale[:, :, None]], DTYPE.value, True, 2
        )
    else:
        code = words >> 4 * NIBBLE
        tiny = ((code & 8) << 12 | (code & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32)
        values = (tiny * (decode_e4m3(scales >> 8 * NIBBLE & 0xFF) * 2.0**14)[:, :, None]).to(DTYPE)
    return values


@triton.jit
def _group_field(
    packed: Ptr, matrix: Val, row: Val, run: Val, NIBBLE: constexpr, BITS: constexpr, WIDE: constexpr, N: constexpr,
    RUNS: constexpr,
) -> Val:  # fmt: skip
    """Return words whose low BITS are a scale or a zero. The compiler makes one load for nibbles that share a word."""
    covered: constexpr = 32 // BITS * WIDE
    column = 64 * run.to(tl.uint32)  # dividing a signed one takes several instructions
    word = matrix[:, None] * triton.cdiv(64 * RUNS, covered) + (column // covered).to(tl.int32) + 16 * NIBBLE // covered
    shift = (column + 16 * NIBBLE) % covered // WIDE * BITS
    return tl.load(packed + word * N + row[:, None]) >> shift.to(tl.int32)


@triton.jit
def _int4_columns(
    CARD: constexpr, words: Val, scales: Ptr, zeros: Ptr, matrix: Val, row: Val, run: Val, NIBBLE: constexpr,
    WIDE: constexpr, N: constexpr, RUNS: constexpr, DTYPE: constexpr,
) -> Val:  # fmt: skip
    bits: constexpr = 32 if DTYPE == tl.float32 else 16
    scale = _group_field(scales, matrix, row, run, NIBBLE, bits, WIDE, N, RUNS)
    scale = scale.to(tl.int16 if bits == 16 else tl.int32).to(DTYPE, bitcast=True)[:, :, None]
    zero = (_group_field(zeros, matrix, row, run, NIBBLE, 4, WIDE, N, RUNS) & 15).to(tl.int16)[:, :, None]
    if CARD.ptx and DTYPE != tl.float32:
        values = tl.inline_asm_elementwise(
            _int4_assembly(DTYPE, NIBBLE), "=r,r,r,r", [words, scale, zero], DTYPE.value, True, 2
        )
    else:
        values = (((words >> 4 * NIBBLE & 15) - zero).to(tl.float32) * scale.to(tl.float32)).to(DTYPE)
    return values


@triton.jit
def load_weights(
    CARD: constexpr, codes: Ptr, scales: Ptr, zeros: Ptr, matrix: Val, row: Val, first: Val, FORMAT: constexpr,
    N: constexpr, K: constexpr, DEPTH: constexpr, DTYPE: constexpr,
) -> Val:  # fmt: skip
    """Return DEPTH columns from `first` on, for the given row of each given matrix. `first` may be [rows, 1]."""
    tall: constexpr = FORMAT.block[0]
    wide: constexpr = FORMAT.block[1]
    if FORMAT.kind == "dense" or FORMAT.kind == "fp8":
        k = first + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(codes + (matrix * N + row)[:, None] * K + k, (K % DEPTH == 0) | (k < K), 0)
        if FORMAT.kind == "fp8":
            own = scales + ((matrix * triton.cdiv(N, tall) + row // tall) * triton.cdiv(K, wide))[:, None]
            if wide % DEPTH == 0 or wide >= K:
                scale = tl.load(own + first // wide)
            else:
                scale = tl.load(own + k // wide, k < K, 0.0)
            if CARD.fp8:
                weights = weights.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
            else:
                weights = decode_e4m3(weights)
            weights = (weights * scale).to(DTYPE)
    else:
        runs: constexpr = triton.cdiv(K, 64)
        run = first // 64 + tl.arange(0, DEPTH // 64)[None, :]
        words = tl.load(
            codes + (matrix * N + row)[:, None] * (16 * runs) + first // 64 * 16 + tl.arange(0, DEPTH // 4)[None, :]
        )
        words = tl.reshape(words, (row.shape[0], DEPTH // 64, 16))
        if FORMAT.kind == "nvfp4":
            four = tl.load(scales + (matrix[:, None] * runs + run) * N + row[:, None])
            a, b = _nvfp4_columns(CARD, words, four, 0, DTYPE), _nvfp4_columns(CARD, words, four, 1, DTYPE)
            c, d = _nvfp4_columns(CARD, words, four, 2, DTYPE), _nvfp4_columns(CARD, words, four, 3, DTYPE)
        else:
            a = _int4_columns(CARD, words, scales, zeros, matrix, row, run, 0, wide, N, runs, DTYPE)
            b = _int4_columns(CARD, words, scales, zeros, matrix, row, run, 1, wide, N, runs, DTYPE)
            c = _int4_columns(CARD, words, scales, zeros, matrix, row, run, 2, wide, N, runs, DTYPE)
            d = _int4_columns(CARD, words, scales, zeros, matrix, row, run, 3, wide, N, runs, DTYPE)
        weights = tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), (0, 1, 4, 3, 2))
        weights = tl.reshape(weights, (row.shape[0], DEPTH))
    return weights
