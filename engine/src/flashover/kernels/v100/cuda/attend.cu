// Attention of one token's query heads that share a key head, over `span` of the tokens that it sees, 64 at a time.
// Keys and values take turns in one tile, so that two blocks fit a V100's processor.
#include <int8.cuh>

constexpr int KEYS = 64, ACROSS = WIDTH / 8, OWN = ceiling(WIDTH / 16, WARPS);
constexpr float LOG2_E = 1.4426950408889634f;

struct Memory {
  union {
    Tile<KEYS, WIDTH> tile;
    Matrix<float, 16, WIDTH> totals;
  };
  Tile<16, WIDTH> queries;
  Matrix<float, 16, KEYS> scores;
  Tile<16, KEYS> weights;
  float fades[16];
};

// A warp gathers 16 rows. Each lane knows where one of them is stored, or has -1 past the end.
struct Gathered {
  Eight held[ACROSS / 2];
  u32 own_scale = 0;
  INLINE void fetch(const Stored* rows, const half* scales, int own_place) {
    if (INT8) own_scale = own_place >= 0 ? load(scales + i64(own_place) * KEY_HEADS + blockIdx.y).bits : 0;
    UNROLLED(i, ACROSS / 2) {
      const int place = shuffle(own_place, (32 * i + lane()) / ACROSS);
      held[i] = load_eight(rows + i64(place) * (KEY_HEADS * WIDTH) + lane() % ACROSS * 8, place >= 0);
    }
  }
  INLINE void put(Tile<KEYS, WIDTH>& tile) {
    UNROLLED(i, ACROSS / 2) {
      const int row = (32 * i + lane()) / ACROSS;
      Vector values = halves(held[i]);
      if (INT8) {
        const u32 scale = shuffle(own_scale, row) * 0x10001;
        UNROLLED(j, 4) values.words[j] = multiply2(values.words[j], scale);
      }
      tile.put(16 * warp() + row, lane() % ACROSS * 8, values);
    }
  }
};

KERNEL attend(const half* __restrict__ queries, const half* __restrict__ projected, const int* __restrict__ visible,
              const Stored* __restrict__ keys, const half* __restrict__ key_scales, const Stored* __restrict__ values,
              const half* __restrict__ value_scales, const int* __restrict__ positions, half* out,
              float* pieces, float* masses, int group, int stride, int span) {
  const i64 token = blockIdx.x;
  const int length = load(positions + token) + 1, start = blockIdx.z * span;
  const int stop = min(min(length / BLOCK, BLOCKS) * BLOCK + length % BLOCK, start + span);
  if (start >= stop) return;
  auto place_from = [&](int first) {
    const int entry = first + 16 * warp() + lane() % 16;
    return entry < stop ? load(visible + token * (BLOCKS + 1) + entry / BLOCK) * BLOCK + entry % BLOCK : -1;
  };
  keys += blockIdx.y * WIDTH, values += blockIdx.y * WIDTH;
  const i64 first_head = (token * KEY_HEADS + blockIdx.y) * group;
  int place = place_from(start);
  Staged<16, WIDTH> own;
  own.fetch([&](int row, int k) { return load_vector(queries + (first_head + row) * WIDTH + k, row < group); });
  Gathered rows;
  rows.fetch(keys, key_scales, place);

  Memory& memory = shared<Memory>();
  const Places places(memory.scores);
  own.put(memory.queries);
  const int head = thread() / 8, column = thread() % 8 * 8;  // this thread's eight scores
  float peak = -3e38f, mass = 0;
  Sum totals[OWN] = {};
  for (int first = start; first < stop; first += KEYS) {
    rows.put(memory.tile);
    rows.fetch(values, value_scales, place);
    place = place_from(first + KEYS);
    __syncthreads();
    Sum scores[1][1] = {};
    multiply<1>(scores, memory.queries, memory.tile, 16 * warp(), 16);
    memory.scores.put(0, 16 * warp(), scores[0][0]);
    __syncthreads();

    rows.put(memory.tile);
    if (first + KEYS < stop) rows.fetch(keys, key_scales, place);
    float weights[8], higher = peak;
    UNROLLED(i, 8) {
      weights[i] = first + column + i < stop ? memory.scores.at[head][column + i] * (LOG2_E / sqrtf(WIDTH)) : -3e38f;
      higher = fmaxf(higher, weights[i]);
    }
    UNROLLED(level, 3) higher = fmaxf(higher, shuffle(higher, lane() ^ 1 << level));
    const float fade = exp2f(peak - higher);
    peak = higher, mass *= fade;
    UNROLLED(i, 8) mass += weights[i] = exp2f(weights[i] - peak);
    memory.weights.put(head, column, vector_of(weights));
    if (column == 0) memory.fades[head] = fade;
    __syncthreads();

    UNROLLED(i, 8) UNROLLED(j, OWN) totals[j].at[i] *= memory.fades[places.rows[i]];
    UNROLLED(k, KEYS / 16) {
      const auto a = memory.weights.get<Left<BY_ROW>>(0, 16 * k);
      UNROLLED(j, OWN)
        multiply_add(totals[j], a, memory.tile.get<Right<BY_ROW>>(16 * k, 16 * (OWN * warp() + j) % WIDTH));
    }
    __syncthreads();
  }

  UNROLLED(level, 3) mass += shuffle(mass, lane() ^ 1 << level);
  UNROLLED(j, OWN) if (16 * OWN * warp() < WIDTH) memory.totals.put(0, 16 * (OWN * warp() + j), totals[j]);
  __syncthreads();
  if (head >= group) return;
  const float share = __fdividef(1, mass);
  if (pieces) {  // gpu/attention.py joins them
    const i64 piece = (first_head + head) * gridDim.z + blockIdx.z;
    UNROLLED(i, ACROSS) {
      const int feature = 8 * i + thread() % 8;
      store(pieces + piece * WIDTH + feature, memory.totals.at[head][feature] * share);
    }
    if (column == 0) store(masses + piece, peak + log2f(mass));
    return;
  }
  const half* gates = projected + token * stride + (2 * (blockIdx.y * group + head) + 1) * WIDTH;
  for (int feature = column; feature < WIDTH; feature += 64) {
    const Vector gate = load_vector(gates + feature);
    float gated[8];
    UNROLLED(i, 8) gated[i] = memory.totals.at[head][feature + i] * share * sigmoid(gate[i]);
    store((Vector*)(out + (first_head + head) * WIDTH + feature), vector_of(gated));
  }
}
