// 16 rows of a dense matrix, which a warp loads while the kernel before it still runs.
// `Stored` is bf16, or u8 for `Int8`.
#pragma once
#include <warp.cuh>

constexpr bool INT8 = sizeof(Stored) == 1;

INLINE float scale_of(const bf16* scales, int row) { return INT8 ? widen(scales[row]) : 1; }

template <int COLUMNS> struct Band {
  static constexpr int EACH = 16 / sizeof(Stored), STEPS = COLUMNS / (4 * EACH);
  uint4 stored[STEPS][2];

  INLINE static int column(int step) { return (4 * step + lane() % 4) * EACH; }

  INLINE Band(const Stored* first, const Stored* second) {
    UNROLLED(i, STEPS) stored[i][0] = load_once(first + column(i)), stored[i][1] = load_once(second + column(i));
  }

  // As `unscaled` in gpu/common.py.
  INLINE static uint2 four(const uint4& stored, int which) {
    if (!INT8) return half_of(stored, which);
    u32 wide[4];
    UNROLLED(i, 4) {
      const u32 large = __byte_perm(word(stored, which), 0x4B000000, 0x7440 + i);
      wide[i] = __float_as_uint(__uint_as_float(large) - ((1 << 23) + 128));
    }
    return {__byte_perm(wide[0], wide[1], 0x7632), __byte_perm(wide[2], wide[3], 0x7632)};
  }

  // `x` is the token `lane / 4`.
  INLINE Sums times(const bf16* x) const {
    uint4 inputs[STEPS][EACH / 8];
    UNROLLED(i, STEPS) UNROLLED(j, EACH / 8) inputs[i][j] = *(const uint4*)(x + column(i) + 8 * j);
    __syncwarp();  // keeps the compiler from putting off any of those loads
    Sums sums[2] = {};
    UNROLLED(i, STEPS) UNROLLED(j, EACH / 4) {
      sums[j % 2].add_product(four(stored[i][0], j), four(stored[i][1], j), half_of(inputs[i][j / 2], j % 2));
    }
    sums[0] += sums[1];
    return sums[0];
  }
};
