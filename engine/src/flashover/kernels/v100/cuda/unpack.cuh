// Packed experts, [count, N, K] in the layout of gpu/unpack.py, and unpacking them two halves at a time.
#pragma once
#include <tiles.cuh>

enum { DENSE, FP8, NVFP4, INT4, BLOCKS };
constexpr int RUNS = ceiling(K, 64);

// An expert's hidden values are a product of two sums, and the likeliest to pass 65,504. They are divided by this.
constexpr float HEADROOM = 16;

template <class T> INLINE const T* moved(const T* part, i64 place) { return part + place * i64(RECORD_UNIT / sizeof(T)); }

struct Stack {
  const Code* __restrict__ codes;
  const Scale* __restrict__ scales;
  const u32* __restrict__ zeros;
  const float* __restrict__ factor;
  const u32* __restrict__ grid;

  // With a RECORD_UNIT, each expert is a stack of its own, which lies `places[expert]` units from this one.
  INLINE Stack holding(const i64* __restrict__ places, int expert) const {
    if constexpr (RECORD_UNIT == 0) return *this;
    const i64 place = load(places + expert);
    return {moved(codes, place), moved(scales, place), moved(zeros, place), moved(factor, place), grid};
  }
  static INLINE int number(int expert) { return RECORD_UNIT ? 0 : expert; }  // in the stack that holds it

  // What the unpacked values fall short by. NVFP4's scales cannot take all of the exponent's bias.
  INLINE float shortfall(int matrix) const { return FORMAT == NVFP4 ? 128 * load(factor + matrix) : 1; }
};

INLINE float activate(float gate, float up) { return gate * sigmoid(gate) * up * (1 / HEADROOM); }

#ifdef Low
#include <planes.cuh>
#else
// Word i of a unit's Vector j. The scale's type tells the formats apart: FP8, NVFP4 and INT4.
INLINE u32 unpack_pair(Vector codes, float scale, u8, int j, int i) {
  const u32 two = __byte_perm(codes.words[j % 2 * 2 + i / 2], 0, i % 2 ? 0x3424 : 0x1404);
  // An e4m3 byte, moved into a half's fields, is 256 times too small.
  return multiply2((two & 0x80008000) | (two >> 1 & 0x3F803F80), pair_of(256 * scale, 256 * scale));
}
INLINE u32 unpack_pair(Vector codes, u32 scales, u8, int j, int i) {
  // Four codes at once become the high bytes of halves, which are 2^14 too small. The scale is 2^7 too large.
  const u32 word = codes.words[i], scale = multiply2((scales >> 8 * j & 0x7F) * 0x00800080, 0x78007800);
  const u32 four = j % 2 ? (word & 0x80808080) | (word >> 3 & 0x0E0E0E0E)
                         : (word << 4 & 0x80808080) | (word << 1 & 0x0E0E0E0E);
  return multiply2(__byte_perm(four, 0, j / 2 ? 0x3414 : 0x2404), scale);
}
INLINE u32 unpack_pair(Vector codes, half scale, u8 zero, int j, int i) {
  // A code in the low bits of 1,024, less the zero point spelled the same way.
  const u32 two = (codes.words[i] >> 4 * j & 0x000F000F) | 0x64006400;
  return multiply2(subtract2(two, (zero | 0x6400) * 0x10001), scale.bits * 0x10001u);
}

// Where one of a row's `count` scales, or pairs of zeros, lies.
template <class T> INLINE const T* in_words(const void* words, int count, i64 matrix, int row, u32 which) {
  constexpr int EACH = 4 / sizeof(T);
  return (const T*)((const u32*)words + matrix * (ceiling(count, EACH) * N) + (which / EACH * N + row)) + which % EACH;
}

// One of the two sides of a run of 64 columns in one row: four Vectors, still packed.
// Columns past the end repeat earlier ones, since they only meet inputs of zero.
struct Unit {
  static constexpr int LOADS = FORMAT == DENSE ? 4 : FORMAT == FP8 ? 2 : 1;
  static constexpr int GROUPS = FORMAT == FP8 ? 2 : FORMAT == INT4 ? ceiling(64, BLOCK_COLUMNS) : 1;
  Vector codes[LOADS];
  Scale scales[GROUPS];
  u8 zeros = 0, later_zeros = 0;  // two to a byte
  int odd = 0;                    // whether the first group's is in the high nibble

  static INLINE int column(int side, int j) {
    return FORMAT == FP8 ? j / 2 * 32 + side * 16 + j % 2 * 8 : 16 * j + 8 * side;
  }

  INLINE void fetch(const Stack& stack, i64 matrix, int row, int run, int side) {
    run = min(run, RUNS - 1);
    if constexpr (FORMAT == DENSE || FORMAT == FP8) {
      UNROLLED(i, LOADS) {
        const int k = min(64 * run + column(side, i * 4 / LOADS), K - 32 / LOADS);
        codes[i] = load_vector(stack.codes + (matrix * N + row) * K + k);
        if constexpr (FORMAT == FP8) {
          const i64 band = matrix * ceiling(N, BLOCK_ROWS) + row / BLOCK_ROWS;
          scales[i] = load(stack.scales + band * ceiling(K, BLOCK_COLUMNS) + k / BLOCK_COLUMNS);
        }
      }
    } else {
      codes[0] = load_vector(stack.codes + (matrix * N + row) * (16 * RUNS) + (16 * run + 8 * side));
      constexpr int COVERED = FORMAT == NVFP4 ? 64 : BLOCK_COLUMNS, ALL = ceiling(64 * RUNS, COVERED);
      const u32 group = u32(64 * run) / COVERED;
      UNROLLED(i, GROUPS) scales[i] = load(in_words<Scale>(stack.scales, ALL, matrix, row, group + i));
      if constexpr (FORMAT == INT4) {
        zeros = load(in_words<u8>(stack.zeros, ceiling(ALL, 2), matrix, row, group / 2));
        if (GROUPS == 4) later_zeros = load(in_words<u8>(stack.zeros, ceiling(ALL, 2), matrix, row, group / 2 + 1));
        odd = group % 2;
      }
    }
  }

  INLINE Vector unpack(int j) const {
    Vector out = codes[j * LOADS / 4];
    if constexpr (FORMAT != DENSE) {
      const Vector packed = out;
      const int group = j * GROUPS / 4;
      const u8 zero = (group < 2 ? zeros : later_zeros) >> 4 * (GROUPS == 1 ? odd : group % 2) & 15;
      UNROLLED(i, 4) out.words[i] = unpack_pair(packed, scales[group], zero, j, i);
    }
    return out;
  }
};
#endif
