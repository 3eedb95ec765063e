// A dense product of a few tokens. Each blockIdx.y sums `span` of the columns into its own part.
// The matrix has `width` rows. Where these are only some of them, `order` says which.
#include <matrix.cuh>
#include <product.cuh>

KERNEL dense(const half* __restrict__ x, const Stored* __restrict__ weight, const half* __restrict__ scales,
             const Step* __restrict__ steps, const int* __restrict__ order, Out* out, int tokens, int rows, int width,
             int columns, int span) {
  const int first = blockIdx.x * ROWS, start = blockIdx.y * span;
  out += i64(blockIdx.y) * tokens * width;
  product<ROWS>(
      shared<Product>(), tokens, start, min(start + span, columns), [&](int token) { return x + token * columns; },
      Plain(start, [&](int row, int k) {
        return load_columns(weight, steps, (first + row) * columns + k, first + row < rows && k < columns);
      }),
      [&](int token, int row, const float* sums) {
        if (first + row >= rows) return;
        const int place = order ? load(order + first + row) : first + row;
        store(out + i64(token) * width + place, row_scaled(sums[row], scales + first + row, steps));
      });
}
