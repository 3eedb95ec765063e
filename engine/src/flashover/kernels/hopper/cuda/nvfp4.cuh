// One projection of NVFP4 experts, in the layout of gpu/unpack.py. When GATED, gate and up matrices alternate.
#pragma once
#include <common.cuh>

constexpr int RUN = 64, RUN_BYTES = 32;  // columns that share a word of scales, and their codes
constexpr int RUNS = K / RUN, ROW_BYTES = RUNS * RUN_BYTES;
constexpr float SHORTFALL = 256;  // what `unpack` leaves a value short by

struct Stack {
  const u8* codes;      // [matrices, N, ROW_BYTES]
  const u32* scales;    // [matrices, RUNS, N]
  const float* factor;  // [matrices]

  // Where experts are records, the stack has one, and the others lie at their `places` from it.
  INLINE Stack of(int expert, const i64* places) const {
    if constexpr (RECORD_UNIT) {
      const i64 words = places[expert] * (RECORD_UNIT / 4);
      return {codes + 4 * words, scales + words, factor + words};
    }
    const i64 matrix = (1 + GATED) * expert;
    return {codes + matrix * (N * ROW_BYTES), scales + matrix * (N * RUNS), factor + matrix};
  }
};

INLINE u32 multiply2(u32 a, u32 b) {
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The four scales of a run, times 2^118.
struct Scales {
  u32 pairs[2];  // those of the even nibbles, and of the odd

  INLINE Scales(u32 word) : pairs{word << 4, word >> 4} {
    UNROLLED(i, 2) pairs[i] = multiply2(multiply2(pairs[i] & 0x07F007F0, 0x7B007B00), 0x7B007B00);
  }

  // Return a nibble's two values. One product puts a code both at the sign and at the exponent's lowest bits.
  INLINE u32 unpack(u32 codes, int nibble) const {
    const u32 two = codes >> 8 * (nibble / 2) & 0x000F000F << 4 * (nibble % 2);
    bf16 halves[2];
    u32 scale;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pairs[nibble % 2]));
    asm("mov.b32 %0, {%1, %1};" : "=r"(scale) : "h"(halves[nibble / 2]));
    return multiply2(two * (0x1040 >> 4 * (nibble % 2)) & 0x81C081C0, scale);
  }
};

// The rows of a pair's input and output.
INLINE int source_of(u32 pair) { return GATED ? pair / ACTIVE : pair; }
INLINE int target_of(u32 pair, int tokens) { return GATED ? pair : pair % ACTIVE * tokens + pair / ACTIVE; }
