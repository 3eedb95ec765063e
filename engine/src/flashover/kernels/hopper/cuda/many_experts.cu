// One projection of the routed experts for many tokens.
//
// A job is 256 rows of an expert, for up to MOST of its pairs. Its products are as wide as those pairs need, so a
// weight is unpacked once. A block stays for many jobs: one warp plans them, three copy operands, and eight multiply.
#include <nvfp4.cuh>
#include <ring.cuh>
#include <warpgroup.cuh>

constexpr int ROWS = 256, OUTPUTS = GATED ? ROWS / 2 : ROWS, TILES = N / OUTPUTS;
constexpr int MOST = 176, MOST_OVERLAPPED = 144;  // pairs whose sums fit the registers, beside one band's values or two
constexpr int STAGES = 7, JOBS = GATED ? 2 : 3;   // a short job is planned further ahead
constexpr int EACH = (HELD + 31) / 32;

using Stage = Ring<STAGES>::Place;

struct Job {
  struct alignas(8) Target {
    int row;
    float factor;
  };
  int size, first;  // its number of pairs, which is 0 after the last job, and its first output
  Stack stack;
  float gate_factor;
  int sources[MOST];
  Target targets[MOST];
};

struct Memory {
  Panel<MOST> inputs[STAGES];
  uint4 codes[STAGES][2][ROWS + 4];  // the spare ones put a row's second half in other banks
  alignas(16) u32 scales[STAGES][ROWS];
  Job job[JOBS];
  Ring<STAGES> stages;
  Ring<JOBS> jobs;
  int groups[EACH][32];  // of pairs, up to and with those of the expert `lane * EACH + i`
};
static_assert(sizeof(Memory) <= SHARED);

// A warp multiplies two bands of 16 seats, and a thread has the seats 8 apart. This order gives it neighbouring
// outputs, and a gate's sum beside its up's.
INLINE constexpr int row_at(int seat) {
  const int warp = seat / 32, band = seat / 16 % 2, second = seat / 8 % 2, thread = seat % 8;
  return GATED ? band * OUTPUTS + 16 * warp + 2 * thread + second : 32 * warp + 4 * thread + 2 * band + second;
}

// Fill `groups`, and return the number of jobs.
INLINE int count_jobs(Memory& memory, const int* counts) {
  int own = 0;
  UNROLLED(i, EACH) {
    const int expert = lane() * EACH + i;
    memory.groups[i][lane()] = own += expert < HELD ? (counts[expert] + MOST - 1) / MOST : 0;
  }
  int through = own;
  UNROLLED(level, 5) {
    const int before = __shfl_up_sync(~0u, through, 1 << level);
    through += lane() >= 1 << level ? before : 0;
  }
  UNROLLED(i, EACH) memory.groups[i][lane()] += through - own;
  __syncwarp();
  return TILES * __shfl_sync(~0u, through, 31);
}

// Blocks draw their jobs as they come to need them. A result does not depend on who computes it, or beside which pairs.
INLINE void plan(Memory& memory, Stack all, const i64* places, const float* shares, const int* counts,
                 const int* members, int* drawn, int tokens) {
  const int total = count_jobs(memory, counts);
  for (Ring<JOBS>::Place place;; memory.jobs.publish(place)) {
    memory.jobs.await_empty(place);
    const int number = __shfl_sync(~0u, lane() == 0 ? atomicAdd(drawn, 1) : 0, 0);
    Job& job = memory.job[place.at];
    if (number >= total) {
      job.size = 0;
      return memory.jobs.publish(place);
    }
    int group = number / TILES, passed = 0;
    UNROLLED(i, EACH) passed += memory.groups[i][lane()] <= group;
    const int expert = __reduce_add_sync(~0u, passed), count = counts[expert], first = number % TILES * OUTPUTS;
    if (expert > 0) group -= memory.groups[(expert - 1) % EACH][(expert - 1) / EACH];
    const int groups = (count + MOST - 1) / MOST, even = (count + 16 * groups - 1) / (16 * groups) * 16;
    const int size = min(even, count - group * even);
    const Stack stack = all.of(expert, places);
    const float factor = SHORTFALL * stack.factor[GATED];
    if (lane() == 0) {
      job.size = size, job.first = first, job.stack = stack, job.gate_factor = SHORTFALL * stack.factor[0];
      // The longer rows of the first projection would crowd the cache.
      const u8* rows = stack.codes + first * ROW_BYTES;
      if (!GATED) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(rows), "n"(ROWS * ROW_BYTES));
    }
    constexpr int TURNS = (MOST + 31) / 32;
    int pairs[TURNS];
    float own_shares[TURNS];
    UNROLLED(i, TURNS) pairs[i] = members[(i64)expert * tokens + group * even + min(32 * i + lane(), size - 1)];
    UNROLLED(i, TURNS) own_shares[i] = GATED ? 1 : shares[pairs[i]];
    UNROLLED(i, TURNS) if (const int at = 32 * i + lane(); at < size) {
      job.sources[at] = source_of(pairs[i]);
      job.targets[at] = {target_of(pairs[i], tokens), factor * own_shares[i]};
    }
  }
}

template <class Work> INLINE void for_each_job(Memory& memory, Work work) {
  Stage stage;
  for (Ring<JOBS>::Place place;; memory.jobs.release(place)) {
    memory.jobs.await_full(place);
    const Job& job = memory.job[place.at];
    if (job.size == 0) return;
    work(job, stage);
  }
}

INLINE void copy_weights(Memory& memory, const Job& job, Stage& stage) {
  const auto offset = [](int seat) { return (row_at(seat) / OUTPUTS * N + row_at(seat) % OUTPUTS) * ROW_BYTES; };
  const int half = lane() % 2, seat = lane() / 2;
  const u8* codes = job.stack.codes + job.first * ROW_BYTES + offset(seat) + 16 * half;
  const u32* scales = job.stack.scales + job.first + 4 * lane();
  ROLLED for (int run = 0; run < RUNS; ++run, codes += RUN_BYTES, scales += N) {
    memory.stages.await_empty(stage);
    UNROLLED(i, ROWS / 16) copy(&memory.codes[stage.at][half][seat + 16 * i], codes + offset(16 * i));
    UNROLLED(i, 2) {
      copy(&memory.scales[stage.at][i * ROWS / 2 + 4 * lane()], scales + i * (GATED ? RUNS * N : ROWS / 2));
    }
    memory.stages.publish_copies(stage);
  }
}

// Rows past the job's size keep what they held, which reaches only sums that are not stored.
INLINE void copy_inputs(Memory& memory, const Job& job, Stage& stage, const bf16* x) {
  const int piece = lane() % 8, first = threadIdx.x % 64 / 8, size = job.size;
  x += 8 * piece;
  ROLLED for (int run = 0; run < RUNS; ++run, x += RUN) {
    memory.stages.await_empty(stage);
    ROLLED for (int row = first; row < size; row += 32) {
      int sources[4];
      UNROLLED(i, 4) sources[i] = job.sources[min(row + 8 * i, MOST - 1)];
      UNROLLED(i, 4) if (row + 8 * i < size) {
        copy(memory.inputs[stage.at].at(row + 8 * i, piece), x + (i64)sources[i] * K);
      }
    }
    memory.stages.publish_copies(stage);
  }
}

template <int PAIRS> INLINE void multiply(Memory& memory, const Job& job, Stage& stage, bf16* out) {
  if constexpr (PAIRS > 16) {
    if (job.size <= PAIRS - 16) return multiply<PAIRS - 16>(memory, job, stage, out);
  }
  const int seat = threadIdx.x / 32 * 32, row = row_at(seat + lane() / 4);
  float sums[2][PAIRS / 2] = {};
  ROLLED for (int run = 0; run < RUNS; ++run, memory.stages.release(stage)) {
    memory.stages.await_full(stage);
    show_copies();
    UNROLLED(band, 2) {
      u32 codes[4], values[4][4];
      const u32 from = shared_address(&memory.codes[stage.at][lane() / 16][seat + 16 * band + lane() % 16]);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes[0]), "=r"(codes[1]), "=r"(codes[2]), "=r"(codes[3]) : "r"(from) : "memory");
      const uint2 words = (const uint2&)memory.scales[stage.at][row + row_at(16 * band)];
      const Scales scales[2] = {words.x, words.y};
      UNROLLED(nibble, 4) UNROLLED(i, 4) values[nibble][i] = scales[i % 2].unpack(codes[i], nibble);
      pin(values);
      if (band == 0 || PAIRS > MOST_OVERLAPPED) pin(sums[band]);
      take_turn();
      start_products();
      UNROLLED(nibble, 4) add_product(sums[band], values[nibble], memory.inputs[stage.at].along(nibble));
      commit_products();
      pass_turn();
      if (band == 1 || PAIRS > MOST_OVERLAPPED) await_products();
    }
    pin(sums);
  }

  const float gate_factor = job.gate_factor;
  const int size = job.size;
  out += job.first + row;
  UNROLLED(eighth, PAIRS / 8) UNROLLED(odd, 2) if (const int at = 8 * eighth + lane() % 4 * 2 + odd; at < size) {
    const Job::Target target = job.targets[at];
    const auto sum = [&](int band, int second) { return sums[band][4 * eighth + 2 * second + odd]; };
    const auto scaled = [&](int band, int second) { return target.factor * sum(band, second); };
    const auto gated = [&](int second) { return silu(gate_factor * sum(0, second)) * scaled(1, second); };
    bf16* to = out + (i64)target.row * N;
    if (GATED) *(u32*)to = narrow(gated(0), gated(1));
    else *(uint2*)to = {narrow(scaled(0, 0), scaled(0, 1)), narrow(scaled(1, 0), scaled(1, 1))};
  }
}

// `counts` and `members` start at the first expert that is held, and `drawn` is zero.
KERNEL many_experts(const bf16* x, bf16* out, const u8* codes, const u32* scales, const float* factor,
                    const i64* places, const float* shares, const int* counts, const int* members, int* drawn,
                    int tokens) {
  extern __shared__ __align__(1024) u8 bytes[];
  Memory& memory = *(Memory*)bytes;
  if (threadIdx.x == 0) memory.stages.start(3 * 32, 8), memory.jobs.start(32, 3 + 8);
  __syncthreads();
  begin();
  const int role = warp();
  if (role < 8) {
    become_multiplier();
    for_each_job(memory, [&](const Job& job, Stage& stage) { multiply<MOST>(memory, job, stage, out); });
  } else {
    become_copier();
    if (role == 8) plan(memory, {codes, scales, factor}, places, shares, counts, members, drawn, tokens);
    else if (role == 9) for_each_job(memory, [&](const Job& job, Stage& stage) { copy_weights(memory, job, stage); });
    else for_each_job(memory, [&](const Job& job, Stage& stage) { copy_inputs(memory, job, stage, x); });
    await_copies();
  }
}
