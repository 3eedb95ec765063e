// A dense product for up to 8 tokens. A block takes 16 rows, and each of its warps SPAN columns of them.
#include <band.cuh>

KERNEL few_dense(const bf16* x, const Stored* weight, const bf16* scales, Out* out, int tokens) {
  __shared__ Sums found[WARPS][32];
  const int part = warp(), first = (blockIdx.y * WARPS + part) * SPAN, row = 16 * blockIdx.x + lane() / 4;
  const Band<SPAN> band(weight + (i64)min(row, N - 1) * K + first, weight + (i64)min(row + 8, N - 1) * K + first);
  const int token = threadIdx.x / 16, written = 16 * blockIdx.x + threadIdx.x % 16;
  const float scale = scale_of(scales, min(written, N - 1));
  begin();
  found[part][lane()] = band.times(x + min(lane() / 4, tokens - 1) * K + first);
  __syncthreads();
  if (token < tokens && written < N) {
    float sum = 0;
    UNROLLED(i, WARPS) sum += found[i][written % 8 * 4 + token / 2].at[written / 8 % 2][token % 2];
    out += (i64)(blockIdx.y * tokens + token) * N + written;
    if constexpr (sizeof(Out) == 4) *out = scale * sum;
    else *out = narrow(scale * sum);
  }
}
