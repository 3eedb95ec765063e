// The part of chunked DeltaNet that no state enters. In the terms of gpu/deltanet.py, with T for the solver,
//
//     readers = tril(Q K' * D) T        writers = (K' D[-1] T)'
//
// T's entries cancel when keys repeat, which would magnify their rounding to float16. Those of these two do not, and
// are at most 1. So T is never formed: each thread solves for one row of them, in float32.
#include <tiles.cuh>

struct Memory {
  union {
    struct { Tile<CHUNK, KEY_WIDTH> queries, keys; } tiles;
    struct { Matrix<float, CHUNK, CHUNK> reading, lower; } squares;
  };
  float betas[CHUNK], logs[CHUNK], totals[CHUNK];
};

KERNEL within_chunks(const half* __restrict__ projected, const half* __restrict__ mixed, const float* __restrict__ rate,
                     const float* __restrict__ bias, const int* __restrict__ chunks, half* readers, half* writers,
                     float* decays, int key_heads) {
  const int head = blockIdx.x, heads = gridDim.x, count = load(chunks + 2 * blockIdx.y + 1);
  const int channels = 2 * key_heads * KEY_WIDTH + heads * VALUE_WIDTH;
  const i64 first = load(chunks + 2 * blockIdx.y);
  const half* queries = mixed + first * channels + head / (heads / key_heads) * KEY_WIDTH;
  const half* keys = queries + key_heads * KEY_WIDTH;
  Memory& memory = shared<Memory>();
  Staged<CHUNK, KEY_WIDTH> q, k;
  q.fetch([&](int row, int column) { return load_vector(queries + (row * channels + column), row < count); });
  k.fetch([&](int row, int column) { return load_vector(keys + (row * channels + column), row < count); });
  if (thread() < CHUNK) {
    float beta = 0, log_decay = 0;  // past the end, which leaves the state as it is
    if (thread() < count) {
      const int stride = channels + heads * (VALUE_WIDTH + 2);
      const half* logits = projected + (first + thread() + 1) * stride - 2 * heads + head;
      beta = sigmoid(widen(load(logits)));
      log_decay = -load(rate + head) * softplus(widen(load(logits + heads)) + load(bias + head));
    }
    memory.betas[thread()] = beta, memory.logs[thread()] = log_decay;
  }
  q.put(memory.tiles.queries), k.put(memory.tiles.keys);
  __syncthreads();

  Sum qk[4][1] = {}, kk[4][1] = {};
  if (warp() < 4) {
    multiply<4>(qk, memory.tiles.queries, memory.tiles.keys, 16 * warp(), CHUNK);
    multiply<4>(kk, memory.tiles.keys, memory.tiles.keys, 16 * warp(), CHUNK);
  }
  if (thread() < CHUNK) {
    float total = 0;
    for (int i = 0; i <= thread(); ++i) total += memory.logs[i];
    memory.totals[thread()] = total;
    if (thread() < count) store(decays + (first + thread()) * heads + head, total);
  }
  __syncthreads();
  auto& [reading, lower] = memory.squares;
  if (warp() < 4) UNROLLED(i, 4) reading.put(16 * i, 16 * warp(), qk[i][0]), lower.put(16 * i, 16 * warp(), kk[i][0]);
  __syncthreads();
  for (int place = thread(); place < CHUNK * CHUNK; place += THREADS) {
    const int i = place / CHUNK, j = place % CHUNK;
    const float decay = i >= j ? __expf(memory.totals[i] - memory.totals[j]) : 0;
    reading.at[i][j] *= decay, lower.at[i][j] *= decay * memory.betas[i];
  }
  __syncthreads();

  const int feature = thread() - CHUNK;  // the first threads take the readers' rows, and the others a key feature each
  if (feature >= KEY_WIDTH) return;
  float y[CHUNK];
  if (feature < 0) {
    UNROLLED(j, CHUNK) y[j] = reading.at[thread()][j];
  } else {
    UNROLLED(j, CHUNK) y[j] = j < count ? widen(load(keys + (j * channels + feature))) : 0;
    UNROLLED(j, CHUNK) y[j] *= __expf(memory.totals[CHUNK - 1] - memory.totals[j]);
  }
  UNROLLED(step, CHUNK) {
    const int i = CHUNK - 1 - step;
    UNROLLED(j, CHUNK) if (j < i) y[j] -= y[i] * lower.at[i][j];
    y[i] *= memory.betas[i];
  }
  if (feature >= 0) {
    writers += (first * heads + head) * KEY_WIDTH + feature;
    UNROLLED(j, CHUNK) if (j < count) store(writers + j * heads * KEY_WIDTH, y[j]);
  } else if (thread() < count) {
    readers += ((first + thread()) * heads + head) * CHUNK;
    UNROLLED(j, CHUNK / 8) store((Vector*)readers + j, vector_of(y + 8 * j));
  }
}
