// Experts of a block type, in the planes of spec/planes.py. The launcher gives each plane's five numbers as a type.
#pragma once
#include <tiles.cuh>

enum { FLOAT16, FLOAT32, E8M0, E4M3 };

template <int BITS, int PER, int LANES, int SPAN, int START> struct Plane {
  static constexpr int bits = BITS, STEP = PER > 16 ? PER : 16;
  static constexpr int OWN = LANES > 1 ? LANES / 2 : 1;         // the lanes of one side
  static constexpr int SPANS = SPAN % 64 == 0 ? 1 : SPAN == 32 ? 2 : 4;  // that a run's words may come from
  struct alignas(4 * OWN) Words { u32 at[OWN]; } words[SPANS];
  u32 first;  // the run's first column

  INLINE void fetch(const int* __restrict__ weights, int row, int run, int side) {
    first = 64 * run;
    if constexpr (BITS > 0) {
      UNROLLED(i, SPANS) {
        const int span = (first + 64 / SPANS * i) / SPAN, lane = LANES > 1 ? OWN * side : 0;
        words[i] = load((const Words*)(weights + (N * START + (span * N + row) * LANES + lane)));
      }
    }
  }
  // The word whose low bits serve pair i of the run's sixteenth j.
  INLINE u32 word(int j, int i = 0) const {
    const u32 own = words[j * SPANS / 4].at[i * OWN / 4];
    if constexpr (SPAN == STEP) return own;
    else if constexpr (SPAN % 64 == 0 && 64 % STEP == 0) return own >> first % SPAN / STEP * BITS >> 16 * j / STEP * BITS;
    else return own >> (first + 16 * j) % SPAN / STEP * BITS;
  }
  INLINE u32 element(int j, int i = 0) const {
    if constexpr (BITS == 0) return 0;
    else return BITS == 32 ? word(j, i) : word(j, i) & ((1u << BITS % 32) - 1) * (PER == 1 ? 0x10001 : 1);
  }
};

INLINE float decode_scale(u32 bits) {
  if (SCALE_TYPE == FLOAT16) return widen({(unsigned short)bits});
  if (SCALE_TYPE == E4M3) return 256 * widen({(unsigned short)(bits << 7)});
  return float_of(SCALE_TYPE == FLOAT32 ? bits : bits ? bits << 23 : 1 << 22);
}

// One of the two sides of a run of 64 columns in one row, as in unpack.cuh.
struct Unit {
  Low low;
  High high;
  Signs signs;
  BlockScale scale;
  Multipliers multipliers;
  Minimums minimums;
  OffsetScale offset_scale;
  const u32* __restrict__ grid;

  static INLINE int column(int side, int j) { return 16 * j + 8 * side; }

  INLINE void fetch(const Stack& stack, i64 matrix, int row, int run, int side) {
    const int* weights = stack.codes + matrix * (N * WORDS);
    const auto each = [&](auto&... planes) { (planes.fetch(weights, row, min(run, RUNS - 1), side), ...); };
    each(low, high, signs, scale, multipliers, minimums, offset_scale);
    grid = stack.grid;
  }

  INLINE Vector unpack(int j) const {
    const float own = decode_scale(scale.element(j));
    float step = FACTOR * own, offset = 0;
    if constexpr (Multipliers::bits > 0) step *= SLOPE * int(multipliers.element(j)) + INTERCEPT;
    constexpr bool SHIFTED = Minimums::bits + OffsetScale::bits > 0;
    if constexpr (SHIFTED) {
      offset = OffsetScale::bits ? decode_scale(offset_scale.element(j)) : own;
      offset = (Minimums::bits ? -offset * minimums.element(j) : offset) + CENTRE * step;
    }
    const auto code = [&](int i) { return low.element(j, i) | high.element(j, i) << Low::bits; };
    Vector out;
    if constexpr (GRID) {
      struct alignas(16 / Low::OWN) Levels { u32 at[4 / Low::OWN]; };
      UNROLLED(entry, Low::OWN) ((Levels*)&out)[entry] = load((const Levels*)grid + code(entry * 4 / Low::OWN));
    }
    UNROLLED(i, 4) {
      // A code in the low bits of 1,024, less the centre spelled the same way.
      u32 levels = GRID ? out.words[i] : subtract2(code(i) | 0x64006400, (CENTRE | 0x6400) * 0x10001);
      if constexpr (Signs::bits > 0) levels ^= signs.word(j, i) << 15 & 0x80008000;
      out.words[i] = SHIFTED ? multiply_add2(levels, pair_of(step, step), pair_of(offset, offset))
                             : multiply2(levels, pair_of(step, step));
    }
    return out;
  }
};
