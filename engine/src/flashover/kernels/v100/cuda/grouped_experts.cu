// One projection of the routed experts, for many tokens. A job is up to TOKENS of an expert's (token, choice) pairs and
// a tile of its rows, and blocks take jobs in turn. When GATED, a tile is half gate rows and half the same up rows.
#include <product.cuh>
#include <unpack.cuh>

constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS, TILES = ceiling(N, OUTPUTS), SHARE = ceiling(EXPERTS, 32);

struct Memory {
  Product product;
  Count ends[32 * SHARE];  // the groups of pairs that the experts up to each one have
  Count counts[32 * SHARE];
  int sources[TOKENS], targets[TOKENS];
  float weights[TOKENS], scale, up;  // the last two would not fit the registers
};

struct Unpacked {
  static_assert(DEPTH == 64, "a tile is one run deep");
  static constexpr int AT_ONCE = THREADS / 2, EACH = ROWS / AT_ONCE;  // rows
  static_assert(OUTPUTS % AT_ONCE == 0, "a thread's rows lie a fixed way apart, so one address serves them all");
  Stack stack;
  int expert, first_row;
  Unit units[AHEAD][EACH];

  // Eight threads in a row take both sides of every other row, which puts their stores in different banks.
  template <class Visit> INLINE void each(int stage, Visit visit) {
    const u32 place = threadIdx.x, band = place / 8;
    UNROLLED(i, EACH) visit(units[stage][i], i * AT_ONCE, band / 2 * 8 + (place & 6) + band % 2, place % 2);
  }
  INLINE void fetch(int stage, int first) {
    each(stage, [&](Unit& unit, int above, int row, int side) {
      row += first_row + above % OUTPUTS;
      const i64 matrix = GATED ? i64(2 * expert) + above / OUTPUTS : expert;
      unit.fetch(stack, matrix, N % OUTPUTS ? min(row, N - 1) : row, first / 64, side);
    });
  }
  INLINE void put(int stage, Tile<ROWS, DEPTH>& tile) {
    each(stage, [&](Unit& unit, int above, int row, int side) {
      UNROLLED(j, 4) tile.put(above + row, unit.column(side, j), unit.unpack(j));
    });
  }
};

INLINE void count_groups(Memory& memory, const int* __restrict__ counts, int held) {
  int own[SHARE], total = 0;
  UNROLLED(i, SHARE) {
    const int expert = lane() * SHARE + i;
    own[i] = expert < held ? load(counts + expert) : 0;
  }
  UNROLLED(i, SHARE) memory.counts[lane() * SHARE + i] = own[i], own[i] = total += ceiling(own[i], TOKENS);
  int through = total;
  UNROLLED(level, 5) {
    const int earlier = shuffle(through, max(lane() - (1 << level), 0));
    if (lane() >= 1 << level) through += earlier;
  }
  UNROLLED(i, SHARE) memory.ends[lane() * SHARE + i] = through - total + own[i];
}

KERNEL grouped_experts(const half* __restrict__ x, Out* out, const Code* codes, const Word* scales, const u32* zeros,
                       const float* factor, const u32* grid, const i64* __restrict__ places,
                       const float* __restrict__ weights, const int* __restrict__ counts,
                       const int* __restrict__ members, int tokens, int first_held, int held) {
  Memory& memory = shared<Memory>();
  if (warp() == 0) count_groups(memory, counts + first_held, held);
  __syncthreads();

  for (int job = blockIdx.x; job < memory.ends[held - 1] * TILES; job += gridDim.x) {
    const int group = job / TILES, first_row = job % TILES * OUTPUTS;
    int expert = 0;
    for (int last = held - 1; expert < last;) {
      const int middle = (expert + last) / 2;
      if (memory.ends[middle] > group) last = middle;
      else expert = middle + 1;
    }
    const int skipped = (group - (expert ? memory.ends[expert - 1] : 0)) * TOKENS;
    const int live = min(TOKENS, memory.counts[expert] - skipped);
    const Stack stack = Stack{codes, (const Scale*)scales, zeros, factor, grid}.holding(places, expert);
    const int number = Stack::number(expert);
    Unpacked unpacked{stack, number, first_row};
    unpacked.fetch(0, 0);
    if (thread() < TOKENS) {
      const int pair = load(members + i64(first_held + expert) * tokens + skipped + min(thread(), live - 1));
      memory.sources[thread()] = GATED ? pair / ACTIVE : pair;
      memory.targets[thread()] = GATED ? pair : pair % ACTIVE * tokens + pair / ACTIVE;
      if (!GATED) memory.weights[thread()] = HEADROOM * load(weights + pair);
      memory.scale = stack.shortfall(GATED ? 2 * number : number);
      if (GATED) memory.up = stack.shortfall(2 * number + 1);
    }
    __syncthreads();
    product<OUTPUTS>(
        memory.product, live, 0, K, [&](int pair) { return x + i64(memory.sources[pair]) * K; },
        unpacked, [&](int pair, int row, const float* sums) {
          const float sum = memory.scale * sums[row];
          if (N % OUTPUTS == 0 || first_row + row < N)
            store(out + i64(memory.targets[pair]) * N + first_row + row,
                  GATED ? activate(sum, memory.up * sums[OUTPUTS + row]) : sum * memory.weights[pair]);
        });
  }
}
