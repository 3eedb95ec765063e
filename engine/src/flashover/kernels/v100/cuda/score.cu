// The indexer's scores. A block holds the heads of some of a sequence's queries, and takes its turn among the tiles of
// their compressed keys. In decoding every token is a chunk, and the first of a sequence's drafts scores for all.
#include <tiles.cuh>

constexpr int KEYS = 64, QUERIES = 64 / HEADS;

struct Memory {
  Tile<64, WIDTH> queries;
  union {
    Tile<KEYS, WIDTH> keys;
    Matrix<float, 64, KEYS> products;
  };
};

KERNEL score(const half* __restrict__ queries, const half* __restrict__ blocks, float* scores,
             const int* __restrict__ chunks, const int* __restrict__ slots, const int* __restrict__ positions,
             const int* __restrict__ page_table, int table_width, int first_chunk, int stride, int size) {
  const int chunk = blockIdx.z, skipped = blockIdx.y * QUERIES;
  const int first = load(chunks + 2 * (first_chunk + chunk)) + skipped;
  int count = min(load(chunks + 2 * (first_chunk + chunk) + 1) - skipped, QUERIES);
  if (count <= 0) return;
  const int slot = load(slots + first);
  int last = load(positions + first) + count - 1;
  if (size == 1) {
    if (chunk % QUERIES != 0 && load(slots + first - 1) == slot) return;
    for (; (chunk + count) % QUERIES != 0 && chunk + count < gridDim.z && load(slots + first + count) == slot; ++count)
      last = max(last, load(positions + first + count));
  }
  const int complete = (last + 1) / BLOCK;
  if (complete <= BLOCKS || blockIdx.x * KEYS >= complete) return;

  page_table += i64(slot) * table_width;
  scores += (i64(chunk) * size + skipped) * stride;
  Staged<KEYS, WIDTH> keys;
  auto fetch = [&](int start) {
    keys.fetch([&](int row, int column) {
      const u32 block = min(start + row, complete - 1);
      const i64 place = i64(load(page_table + block / PAGE_BLOCKS)) * PAGE_BLOCKS + block % PAGE_BLOCKS;
      return load_vector(blocks + place * WIDTH + column);
    });
  };
  fetch(blockIdx.x * KEYS);
  Memory& memory = shared<Memory>();
  Staged<64, WIDTH> own;
  own.fetch([&](int row, int column) {
    return load_vector(queries + (i64(first) * HEADS + row) * WIDTH + column, row < count * HEADS);
  });
  own.put(memory.queries);

  for (int start = blockIdx.x * KEYS; start < complete; start += gridDim.x * KEYS) {
    keys.put(memory.keys);
    if (start + gridDim.x * KEYS < complete) fetch(start + gridDim.x * KEYS);
    __syncthreads();
    Sum sums[4][1] = {};
    multiply<4>(sums, memory.queries, memory.keys, 16 * warp(), count * HEADS);
    __syncthreads();
    UNROLLED(i, 4) if (16 * i < count * HEADS) memory.products.put(16 * i, 16 * warp(), sums[i][0]);
    __syncthreads();
    for (int query = thread() / KEYS; query < count; query += THREADS / KEYS) {
      float total = 0;
      UNROLLED(head, HEADS) total += fmaxf(memory.products.at[query * HEADS + head][thread() % KEYS], 0);
      store(scores + i64(query) * stride + start + thread() % KEYS, total);
    }
    __syncthreads();
  }
}
