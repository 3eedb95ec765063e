// A block's product of up to TOKENS inputs with ROWS rows of weights, DEPTH columns at a time. Warps share the rows.
// The next AHEAD tiles of each are on their way to registers.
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
  Staged<ROWS, DEPTH, decltype(source(0, 0))> staged[AHEAD];
  INLINE Plain(int start, Source source) : source(source) { fetch(0, start); }
  INLINE void fetch(int stage, int first) {
    staged[stage].fetch([&](int row, int column) { return source(row, first + column); });
  }
  INLINE void put(int stage, Tile<ROWS, DEPTH>& tile) { staged[stage].put(tile); }
};

// `input(token)` points at a token's values, of which the columns from `start` to `stop` are summed. The first
// of those are already on their way for `weights`.
// `finish(token, column, sums)` is called for each live token and each of OUTPUTS columns, with all the token's sums.
template <int OUTPUTS, class Input, class Weights, class Finish>
INLINE void product(Product& memory, int live, int start, int stop, Input input, Weights weights, Finish finish) {
  constexpr int STRIPS = TOKENS / 16, WIDE = ROWS / WARPS / 16;
  Sum sums[STRIPS][WIDE] = {};
  Staged<TOKENS, DEPTH> inputs[AHEAD];
  auto fetch = [&](int stage, int first) {
    inputs[stage].fetch([&](int token, int column) {
      return load_vector(input(token) + first + column, token < live && first + column < stop);
    });
  };
  UNROLLED(stage, AHEAD) {
    const int first = start + stage * DEPTH;
    if (stage > 0 && first < stop) weights.fetch(stage, first);
    fetch(stage, first);
  }
  _Pragma("unroll 1") for (; start < stop; start += AHEAD * DEPTH) UNROLLED(stage, AHEAD) {
    const int next = start + (stage + AHEAD) * DEPTH;
    if (start + stage * DEPTH >= stop) break;
    inputs[stage].put(memory.tiles.inputs);
    weights.put(stage, memory.tiles.weights);
    if (next < stop) weights.fetch(stage, next), fetch(stage, next);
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
