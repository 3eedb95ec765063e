// A hyper-connection's second product. A block takes the same columns of every stream, and writes their gated mean.
#include <matrix.cuh>
#include <product.cuh>

KERNEL mix(const half* __restrict__ normed, const half* __restrict__ hidden, const Stored* __restrict__ up,
           const half* __restrict__ scales, const Step* __restrict__ steps, half* out, int tokens) {
  constexpr int COLUMNS = ROWS / STREAMS;
  const int first = blockIdx.x * COLUMNS, skipped = blockIdx.y * TOKENS;
  hidden += i64(skipped) * RANK;
  normed += i64(skipped) * STREAMS * HIDDEN + first;
  out += i64(skipped) * HIDDEN + first;
  product<COLUMNS>(
      shared<Product>(), min(TOKENS, tokens - skipped), 0, RANK, [&](int token) { return hidden + token * RANK; },
      Plain(0, [&](int row, int k) {
        const int column = first + row % COLUMNS;
        return load_columns(up, steps, (row / COLUMNS * HIDDEN + column) * RANK + k, column < HIDDEN && k < RANK);
      }),
      [&](int token, int column, const float* logits) {
        if (HIDDEN % COLUMNS != 0 && first + column >= HIDDEN) return;
        float total = 0;
        UNROLLED(stream, STREAMS) {
          const float x = widen(load(normed + ((token * STREAMS + stream) * HIDDEN + column)));
          const half* scale = scales + (stream * HIDDEN + first + column);
          total += sigmoid(row_scaled(logits[stream * COLUMNS + column], scale, steps)) * x;
        }
        store(out + (token * HIDDEN + column), total * (1.f / STREAMS));
      });
}
