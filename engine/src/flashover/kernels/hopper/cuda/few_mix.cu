// A hyper-connection's activation and its way up, for up to TOKENS of 8. A warp takes four columns of the four streams.
// Every block activates the low-rank values for itself, which takes less time than a launch.
#include <band.cuh>

constexpr int STREAMS = 4, FOURS = (RANK + GATES) / 4, TURNS = (TOKENS * FOURS + THREADS - 1) / THREADS;

KERNEL few_mix(const bf16* normed, const float4* lowered, const Stored* up, const bf16* scales, bf16* out, float4* gate,
               int tokens) {
  __shared__ uint4 hidden[8][RANK / 8 + (INT8 ? 1 : 4)];  // the spare ones put the next token in other banks
  const int column = 4 * (blockIdx.x * WARPS + warp()) + lane() / 8, stream = lane() / 4 % 2, token = lane() % 4 * 2;
  const int features[2] = {stream * HIDDEN + column, (stream + 2) * HIDDEN + column};
  const Band<RANK> band(up + features[0] * RANK, up + features[1] * RANK);
  const float scale[2] = {scale_of(scales, features[0]), scale_of(scales, features[1])};
  begin();

  bf16 x[2][2];
  UNROLLED(i, 2) UNROLLED(odd, 2) x[i][odd] = normed[min(token + odd, tokens - 1) * STREAMS * HIDDEN + features[i]];
  const int count = tokens * FOURS;
  float4 parts[TURNS][PARTS];
  UNROLLED(i, TURNS) UNROLLED(part, PARTS) {
    parts[i][part] = lowered[part * count + min(i * THREADS + (int)threadIdx.x, count - 1)];
  }
  __syncthreads();  // keeps the compiler from putting off any of those loads
  UNROLLED(i, TURNS) if (const int at = i * THREADS + threadIdx.x; at < count) {
    float low[4] = {}, share[4];
    UNROLLED(n, 4) {
      UNROLLED(part, PARTS) low[n] += (&parts[i][part].x)[n];
      low[n] /= STREAMS, share[n] = sigmoid(low[n]), low[n] *= share[n];
    }
    const int own = at / FOURS, four = at % FOURS;
    if (four < RANK / 4) ((uint2*)hidden[own])[four] = {narrow(low[0], low[1]), narrow(low[2], low[3])};
    else if (blockIdx.x == 0) gate[own] = {2 * share[0], 2 * share[1], 2 * share[2], 2 * share[3]};
  }
  __syncthreads();

  const Sums logits = band.times((const bf16*)hidden[lane() / 4]);
  UNROLLED(odd, 2) {
    float total = 0;
    UNROLLED(i, 2) total += sigmoid(scale[i] * logits.at[i][odd]) * widen(x[i][odd]);
    total += __shfl_xor_sync(~0u, total, 4);
    if (stream == odd && token + odd < tokens) out[(token + odd) * HIDDEN + column] = narrow(total / STREAMS);
  }
}
