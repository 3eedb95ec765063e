// A warp's product of 16 rows with 8 tokens, all in registers.
#pragma once
#include <common.cuh>

// A thread has the rows `lane / 4` and 8 further on, for the token `lane % 4 * 2` and the next.
struct alignas(16) Sums {
  float at[2][2];  // row, token

  INLINE void operator+=(const Sums& other) { UNROLLED(i, 4) at[i / 2][i % 2] += other.at[i / 2][i % 2]; }

  // A thread brings any four columns of its two rows, and the same columns of the token `lane / 4`.
  INLINE void add_product(uint2 first, uint2 second, uint2 inputs) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(at[0][0]), "+f"(at[0][1]), "+f"(at[1][0]), "+f"(at[1][1])
        : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y), "r"(inputs.x), "r"(inputs.y));
  }
};

INLINE uint2 half_of(const uint4& words, int which) { return {word(words, 2 * which), word(words, 2 * which + 1)}; }
