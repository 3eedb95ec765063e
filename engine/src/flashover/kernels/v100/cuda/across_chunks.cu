// The sequential part of chunked DeltaNet, for VALUES features of one head of one row. The state stays in float32 Sums.
//
//     R = V - exp(G) K M        O = exp(G) Q M + readers R        M = exp(G[-1]) M + writers' R
#include <tiles.cuh>

constexpr int OWN = ceiling(KEY_WIDTH / 16, 4);  // a warp has 16 tokens by 16 values, and this many Sums of the state

struct Memory {
  union {
    struct { Tile<CHUNK, KEY_WIDTH> queries, keys; } early;
    struct { Tile<CHUNK, CHUNK> readers; Tile<CHUNK, KEY_WIDTH> writers; } late;
    Matrix<float, 16, 16> scratch;
  };
  Tile<VALUES, KEY_WIDTH> state;  // transposed
  Tile<CHUNK, VALUES> values;     // V, and then R
  float decays[CHUNK];            // exp(G)
};

KERNEL across_chunks(const half* __restrict__ mixed, const half* __restrict__ readers, const half* __restrict__ writers,
                     const float* __restrict__ decays, float* states, half* out, const int* __restrict__ rows,
                     const int* __restrict__ slots, const int* __restrict__ positions, int key_heads) {
  const int head = blockIdx.y, heads = gridDim.y, channels = 2 * key_heads * KEY_WIDTH + heads * VALUE_WIDTH;
  const int start = load(rows + 2 * blockIdx.z), stop = start + load(rows + 2 * blockIdx.z + 1);
  const int strip = warp() % 4, own_value = warp() / 4 * 16, first_value = blockIdx.x * VALUES;
  const int own_queries = head / (heads / key_heads) * KEY_WIDTH;
  auto tile_of = [&](const half* tokens, int first, int stride) {
    tokens += i64(first) * stride;
    return [=](int row, int column) { return load_vector(tokens + (row * stride + column), first + row < stop); };
  };
  Staged<CHUNK, KEY_WIDTH> q, k, w;
  Staged<CHUNK, VALUES> v;
  Staged<CHUNK, CHUNK> p;
  float total;
  auto fetch = [&](int first) {
    q.fetch(tile_of(mixed + own_queries, first, channels));
    k.fetch(tile_of(mixed + key_heads * KEY_WIDTH + own_queries, first, channels));
    v.fetch(tile_of(mixed + 2 * key_heads * KEY_WIDTH + head * VALUE_WIDTH + first_value, first, channels));
    total = load(decays + i64(min(first + thread() % CHUNK, stop - 1)) * heads + head);
  };
  fetch(start);

  Memory& memory = shared<Memory>();
  const Places places(memory.scratch);
  Sum m[OWN] = {};
  auto each_of_state = [&](auto visit) {
    UNROLLED(j, OWN) if (16 * (strip + 4 * j) < KEY_WIDTH) UNROLLED(i, 8)
      visit(m[j].at[i], 16 * (strip + 4 * j) + places.rows[i], own_value + places.columns[i]);
  };
  states += (i64(load(slots + start)) * heads + head) * KEY_WIDTH * VALUE_WIDTH + first_value;
  if (load(positions + start) > 0)
    each_of_state([&](float& x, int key, int value) { x = load(states + (key * VALUE_WIDTH + value)); });

  for (int first = start; first < stop; first += CHUNK) {
    q.put(memory.early.queries), k.put(memory.early.keys), v.put(memory.values);
    if (thread() < CHUNK) memory.decays[thread()] = __expf(total);
    p.fetch(tile_of(readers + head * CHUNK, first, heads * CHUNK));
    w.fetch(tile_of(writers + head * KEY_WIDTH, first, heads * KEY_WIDTH));
    each_of_state([&](float& x, int key, int value) { memory.state.at[value][key] = narrow(x); });
    __syncthreads();

    Sum o = {}, recalled = {};
    UNROLLED(j, KEY_WIDTH / 16) {
      const auto b = memory.state.get<Right<BY_COLUMN>>(own_value, 16 * j);
      multiply_add(o, memory.early.queries.get<Left<BY_ROW>>(16 * strip, 16 * j), b);
      multiply_add(recalled, memory.early.keys.get<Left<BY_ROW>>(16 * strip, 16 * j), b);
    }
    UNROLLED(i, 8) {
      const int token = 16 * strip + places.rows[i];
      half& value = memory.values.at[token][own_value + places.columns[i]];
      value = narrow(widen(value) - memory.decays[token] * recalled.at[i]);
      o.at[i] *= memory.decays[token];
    }
    UNROLLED(j, OWN) UNROLLED(i, 8) m[j].at[i] *= memory.decays[CHUNK - 1];
    __syncthreads();

    p.put(memory.late.readers), w.put(memory.late.writers);
    if (first + CHUNK < stop) fetch(first + CHUNK);
    __syncthreads();

    UNROLLED(t, CHUNK / 16) {
      const auto b = memory.values.get<Right<BY_ROW>>(16 * t, own_value);
      multiply_add(o, memory.late.readers.get<Left<BY_ROW>>(16 * strip, 16 * t), b);
      UNROLLED(j, OWN)
        multiply_add(m[j], memory.late.writers.get<Left<BY_COLUMN>>(16 * t, 16 * (strip + 4 * j) % KEY_WIDTH), b);
    }
    UNROLLED(i, 8) {
      const i64 token = first + 16 * strip + places.rows[i];
      const int value = first_value + own_value + places.columns[i];
      if (token < stop) store(out + (token * heads + head) * VALUE_WIDTH + value, o.at[i]);
    }
    __syncthreads();
  }
  each_of_state([&](float& x, int key, int value) { store(states + (key * VALUE_WIDTH + value), x); });
}
