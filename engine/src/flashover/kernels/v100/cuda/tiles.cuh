// Tiles in shared memory, and their way there. Names in capitals that no file defines come from the launcher.
#pragma once
#include <device.cuh>

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int WARPS = THREADS / 32;
INLINE constexpr int ceiling(int count, int each) { return (count + each - 1) / each; }
INLINE int thread() { return threadIdx.x; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }
INLINE float rounded(float x) { return widen(narrow(x)); }
INLINE float warp_sum(float x) {
  UNROLLED(level, 5) x += shuffle(x, lane() ^ 1 << level);
  return x;
}
INLINE void store(half* global, float value) { store(global, narrow(value)); }

// Eight halves, the most that a thread moves at once.
struct alignas(16) Vector {
  u32 words[4];
  INLINE float operator[](int i) const { return widen({(unsigned short)(words[i / 2] >> i % 2 * 16)}); }
};
INLINE u32 pair_of(float low, float high) { return narrow(low).bits | u32(narrow(high).bits) << 16; }
INLINE Vector vector_of(const float* x) {
  return {pair_of(x[0], x[1]), pair_of(x[2], x[3]), pair_of(x[4], x[5]), pair_of(x[6], x[7])};
}
INLINE Vector load_vector(const void* global, bool wanted = true) {
  Vector found = {};
  if (wanted) found = load((const Vector*)global);
  return found;
}
INLINE Vector halves(Vector values) { return values; }

// Rows are 16 bytes longer than their contents, so that eight of them start in different banks.
template <class T, int HEIGHT, int WIDTH> struct alignas(32) Matrix {
  static constexpr int STRIDE = WIDTH + 16 / sizeof(T);
  T at[HEIGHT][STRIDE];
  INLINE void put(int row, int column, Vector values) { *(Vector*)&at[row][column] = values; }
  INLINE void put(int row, int column, const Sum& sum) { write(sum, &at[row][column], STRIDE); }
  template <class Fragment> INLINE Fragment get(int row, int column) const {
    Fragment fragment;
    read(fragment, &at[row][column], STRIDE);
    return fragment;
  }
};
template <int HEIGHT, int WIDTH> using Tile = Matrix<half, HEIGHT, WIDTH>;

// These cards cannot copy to shared memory in the background, so the next tile waits in registers instead.
template <int HEIGHT, int WIDTH, class Held = Vector> struct Staged {
  static constexpr int ACROSS = WIDTH / 8, ALL = HEIGHT * ACROSS, EACH = ceiling(ALL, THREADS);
  Held held[EACH];

  template <class Visit> INLINE void each(Visit visit) {
    UNROLLED(i, EACH) {
      const u32 place = i * THREADS + threadIdx.x;
      if (ALL % THREADS == 0 || place < ALL) visit(held[i], place / ACROSS, place % ACROSS * 8);
    }
  }
  template <class Source> INLINE void fetch(Source source) {
    UNROLLED(i, EACH) {  // spare threads repeat a load, since a branch would make each wait for the one before
      const u32 place = (i * THREADS + threadIdx.x % THREADS) % ALL;
      held[i] = source(place / ACROSS, place % ACROSS * 8);
    }
  }
  INLINE void put(Tile<HEIGHT, WIDTH>& tile) {
    each([&](Held& values, int row, int column) { tile.put(row, column, halves(values)); });
  }
};

// Add `left` times the transpose of `right`'s rows from `first` on to `sums`, but for strips of 16 past `live` rows.
// Each number of strips has its own code, so that no branch lies between a fragment's load and its use.
template <int STRIPS, int HEIGHT, int WIDE, int ROWS, int DEPTH>
INLINE void multiply(Sum (*sums)[WIDE], const Tile<HEIGHT, DEPTH>& left, const Tile<ROWS, DEPTH>& right, int first,
                     int live) {
  if constexpr (STRIPS > 1) {
    if (live <= 16 * (STRIPS - 1)) return multiply<STRIPS - 1>(sums, left, right, first, live);
  }
  UNROLLED(k, DEPTH / 16) {
    Right<BY_COLUMN> b[WIDE];
    UNROLLED(j, WIDE) b[j] = right.template get<Right<BY_COLUMN>>(first + 16 * j, 16 * k);
    UNROLLED(i, STRIPS) {
      const auto a = left.template get<Left<BY_ROW>>(16 * i, 16 * k);
      UNROLLED(j, WIDE) multiply_add(sums[i][j], a, b[j]);
    }
  }
}

// Where this lane's elements of a Sum lie, found by reading a matrix of their own numbers.
struct Places {
  int rows[8], columns[8];
  template <int HEIGHT, int WIDTH> INLINE Places(Matrix<float, HEIGHT, WIDTH>& scratch) {
    for (int i = thread(); i < 256; i += THREADS) scratch.at[i / 16][i % 16] = i;
    __syncthreads();
    const Sum numbers = scratch.template get<Sum>(0, 0);
    UNROLLED(i, 8) rows[i] = int(numbers.at[i]) >> 4, columns[i] = int(numbers.at[i]) & 15;
    __syncthreads();
  }
};
