// A block's product of up to TOKENS inputs with ROWS rows of weights, DEPTH columns at a time. Warps share the rows.
#pragma once
#include <tiles.cuh>

union Product {
  struct {
    Tile<TOKENS, DEPTH> inputs;
    Tile<ROWS, DEPTH> weights;
  } tiles;
  Matrix<float, 16, ROWS> strip;
};

// Weights whose scales, if any, wait for the sums. `source(row, column)` gives eight of them.
template <class Source> struct Plain {
  Source source;
  Staged<ROWS, DEPTH, decltype(source(0, 0))> staged;
  INLINE Plain(int start, Source source) : source(source) { fetch(start); }
  INLINE void fetch(int first) {
    staged.fetch([&](int row, int column) { return source(row, first + column); });
  }
  INLINE void put(Tile<ROWS, DEPTH>& tile) { staged.put(tile); }
};

// `input(token)` points at a token's values, of which the columns from `start` to `stop` are summed. The first
// of those are already on their way for `weights`.
// `finish(token, column, sums)` is called for each live token and each of OUTPUTS columns, with all the token's sums.
template <int OUTPUTS, class Input, class Weights, class Finish>
INLINE void product(Product& memory, int live, int start, int stop, Input input, Weights weights, Finish finish) {
  constexpr int STRIPS = TOKENS / 16, WIDE = ROWS / WARPS / 16;
  Sum sums[STRIPS][WIDE] = {};
  Staged<TOKENS, DEPTH> inputs;
  auto fetch = [&](int first) {
    inputs.fetch([&](int token, int column) {
      return load_vector(input(token) + first + column, token < live && first + column < stop);
    });
  };
  fetch(start);
  _Pragma("unroll 1") for (int next = start + DEPTH; next < stop + DEPTH; next += DEPTH) {
    inputs.put(memory.tiles.inputs);
    weights.put(memory.tiles.weights);
    if (next < stop) weights.fetch(next), fetch(next);
    __syncthreads();
    multiply<STRIPS>(sums, memory.tiles.inputs, memory.tiles.weights, 16 * WIDE * warp(), live);
    __syncthreads();
  }
  UNROLLED(i, STRIPS) {
    if (16 * i >= live) break;
    UNROLLED(j, WIDE) memory.strip.put(0, 16 * (WIDE * warp() + j), sums[i][j]);
    __syncthreads();
    _Pragma("unroll 4") for (int place = thread(); place < min(16, live - 16 * i) * OUTPUTS; place += THREADS)
      finish(16 * i + place / OUTPUTS, place % OUTPUTS, memory.strip.at[place / OUTPUTS]);
    __syncthreads();
  }
}
