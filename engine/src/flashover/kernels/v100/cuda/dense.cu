// A dense product of a few tokens. Each blockIdx.y sums `span` of the columns into its own part.
#include <int8.cuh>
#include <product.cuh>

KERNEL dense(const half* __restrict__ x, const Stored* __restrict__ weight, const half* __restrict__ scales, Out* out,
             int tokens, int rows, int columns, int span) {
  const int first = blockIdx.x * ROWS, start = blockIdx.y * span;
  weight += i64(first) * columns;
  out += i64(blockIdx.y) * tokens * rows + first;
  product<ROWS>(
      shared<Product>(), tokens, start, min(start + span, columns), [&](int token) { return x + token * columns; },
      Plain(start, [&](int row, int k) {
        return load_eight(weight + (row * columns + k), first + row < rows && k < columns);
      }),
      [&](int token, int row, const float* sums) {
        if (first + row < rows) store(out + i64(token) * rows + row, scaled(sums[row], scales + first + row));
      });
}
