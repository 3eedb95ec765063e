// A hyper-connection's way up for many tokens. A block keeps the weights for 32 columns of the four streams, and takes
// tiles of 64 tokens past them, straight from memory to registers. `hidden` is in the order of those registers.
#include <warpgroup.cuh>

constexpr int STREAMS = 4, COLUMNS = 32, ROWS = STREAMS * COLUMNS, STEPS = RANK / 16;

INLINE uint4 load_uncached(const bf16* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

KERNEL many_mix(const bf16* normed, const bf16* hidden, const bf16* up, bf16* out, int tokens) {
  extern __shared__ __align__(1024) Panel<ROWS> weights[];
  UNROLLED(i, ROWS * 8 / THREADS) {
    // This order gives a thread the sums of 8 neighbouring columns.
    const int row = (i * THREADS + threadIdx.x) / 8, piece = lane() % 8;
    const int column = row % 8 / 2 * 8 + row / 8 % 4 * 2 + row % 2;
    const bf16* from = up + (row / COLUMNS * HIDDEN + COLUMNS * blockIdx.x + column) * RANK + 8 * piece;
    UNROLLED(panel, RANK / 64) copy(weights[panel].at(row, piece), from + 64 * panel);
  }
  begin();
  await_copies();
  show_copies();
  __syncthreads();

  const int column = COLUMNS * blockIdx.x + lane() % 4 * 8, stride = 64 * gridDim.y, band = warp();
  u32 low[STEPS][4];
  const auto load_low = [&](int first) {
    const bf16* from = hidden + min(first / 16 + band, (tokens - 1) / 16) * 16 * RANK + 8 * lane();
    UNROLLED(step, STEPS) {
      const uint4 words = load_uncached(from + 256 * step);
      UNROLLED(i, 4) low[step][i] = word(words, i);
    }
  };
  load_low(64 * blockIdx.y);
  for (int first = 64 * blockIdx.y; first < tokens; first += stride) {
    const i64 own = first + 16 * band + lane() / 4;
    uint4 x[2][STREAMS];
    UNROLLED(stream, STREAMS) UNROLLED(second, 2) {
      const i64 token = min(own + 8 * second, tokens - 1ll);
      x[second][stream] = load_uncached(normed + (token * STREAMS + stream) * HIDDEN + column);
    }
    __syncwarp();  // keeps the compiler from putting off any of those loads
    float logits[ROWS / 2] = {};
    pin(logits);
    start_products();
    UNROLLED(step, STEPS) add_product(logits, low[step], weights[step / 4].along(step % 4));
    commit_products();
    await_products();
    pin(logits);
    if (first + stride < tokens) load_low(first + stride);
    __syncwarp();

    UNROLLED(second, 2) if (const i64 token = own + 8 * second; token < tokens) {
      u32 means[4];
      UNROLLED(pair, 4) {
        float totals[2] = {};
        UNROLLED(stream, STREAMS) UNROLLED(odd, 2) {
          const float logit = logits[16 * stream + 4 * pair + 2 * second + odd];
          totals[odd] += sigmoid(logit) * widen(word(x[second][stream], pair), odd);
        }
        means[pair] = narrow(totals[0] / STREAMS, totals[1] / STREAMS);
      }
      *(uint4*)(out + token * HIDDEN + column) = {means[0], means[1], means[2], means[3]};
    }
  }
}
