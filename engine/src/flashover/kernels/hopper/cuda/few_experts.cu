// One projection of the routed experts for up to 8 tokens. The blocks of an expert's first pair serve all its pairs.
//
// A warp asks for all of its 16 rows and STEPS x 128 columns at once. When GATED, half of the rows are the
// gate's, and a block's warps share out the columns. Otherwise each warp has rows of its own.
//
// When AHEAD, the routing is older than the kernel before. The first projection then waits for that kernel only to
// store, and the second starts beside the first, and waits only for its inputs.
#include <nvfp4.cuh>
#include <warp.cuh>

constexpr int STEPS = RUNS / (GATED ? 2 * WARPS : 2);

struct Memory {
  uint4 scales[2 * STEPS][4];  // a run's, for 16 rows
  float factors[32], unused[32];
  Sums sums[32];
};

// Return the pair by which the token `lane / 4` chose this expert, or -1.
INLINE int pair_with(const int* experts, int chosen, int tokens) {
  const int token = lane() / 4;
  int pair = -1;
  UNROLLED(i, (ACTIVE + 3) / 4) {
    const int other = min(token, tokens - 1) * ACTIVE + min(4 * i + lane() % 4, ACTIVE - 1);
    if (experts[other] == chosen && token < tokens) pair = other;
  }
  UNROLLED(level, 2) pair = max(pair, __shfl_xor_sync(~0u, pair, 1 << level));
  return pair;
}

KERNEL few_experts(const bf16* x, bf16* out, const u8* codes, const u32* scales, const float* factor, const i64* places,
                   const float* shares, const i64* sources, const int* experts, int tokens, int first_held) {
  __shared__ Memory all[WARPS];
  if (!AHEAD) begin();
  else if (GATED) let_next_start();
  const u32 leader = blockIdx.y, row = lane() / 4u, quarter = lane() % 4u, part = threadIdx.x / 32;
  const int chosen = experts[leader], expert = chosen - first_held;
  const int pair = !ALONE ? pair_with(experts, chosen, tokens) : row == 0 ? leader : -1;
  if ((u32)expert >= HELD || __any_sync(~0u, (u32)pair < leader)) {
    if (leader == 0) begin();  // so that this kernel never ends before the one before it
    return;
  }
  if (RECORD_UNIT && AHEAD && places[expert] != sources[expert]) begin();  // its record is still on its way

  Memory& memory = all[part];
  const Stack stack = Stack{codes, scales, factor}.of(expert, places);
  const u32 read = pair < 0 ? leader : pair;  // a token without a pair repeats another, and is not stored
  const u32 first_row = GATED ? 8 * blockIdx.x : 16 * (blockIdx.x * WARPS + part);
  const u32 first_run = GATED ? 2 * STEPS * part : 0;
  UNROLLED(i, (STEPS + 3) / 4) if (const u32 run = 8 * i + row; run < 2 * STEPS) {
    const u32 within = quarter / 2 * (GATED ? RUNS * N : 8) + quarter % 2 * 4;
    copy_once(&memory.scales[run][quarter], stack.scales + (first_run + run) * N + first_row + within);
  }
  copy_word(memory.factors + lane(), GATED ? stack.factor + quarter % 2 : quarter % 2 ? shares + read : stack.factor);

  // Registers have no room for the inputs, so a word of each of their sectors brings them to the L1 cache.
  x += source_of(read) * K + (first_run + quarter / 2) * RUN + quarter % 2 * 8;
  const auto bring_inputs = [&] {
    if (pair >= 0) UNROLLED(i, 2 * STEPS) {
      copy_word(memory.unused + lane(), x + i / 2 * 2 * RUN + i % 2 * 32 + quarter % 2 * 8);
    }
  };
  if (GATED) bring_inputs();
  const u8* own = stack.codes + (first_row + row) * ROW_BYTES + first_run * RUN_BYTES + 16 * quarter;
  uint4 words[STEPS][2];
  UNROLLED(i, STEPS) UNROLLED(second, 2) {
    words[i][second] = load_once(own + second * (GATED ? N : 8) * ROW_BYTES + 2 * RUN_BYTES * i);
  }
  if (!GATED) {
    __syncwarp();  // keeps the compiler from putting off any of those loads
    if (AHEAD) begin();
    bring_inputs();
  }
  await_copies();
  __syncwarp();

  Sums sums = {};
  UNROLLED(i, STEPS) {
    const u32* of_run = (const u32*)memory.scales[2 * i + quarter / 2];
    const Scales scales[2] = {of_run[row], of_run[row + 8]};
    UNROLLED(nibble, 4) {
      const uint4 inputs = *(const uint4*)(x + 2 * RUN * i + 16 * nibble);
      UNROLLED(half, 2) {
        const auto four = [&](int second) -> uint2 {
          const uint2 two = half_of(words[i][second], half);
          return {scales[second].unpack(two.x, nibble), scales[second].unpack(two.y, nibble)};
        };
        sums.add_product(four(0), four(1), half_of(inputs, half));
      }
    }
  }
  if (GATED) {
    memory.sums[lane()] = sums;
    __syncthreads();
    if (part > 0) return;
    UNROLLED(i, WARPS - 1) sums += all[1 + i].sums[lane()];
    if (AHEAD) begin();
  }

  UNROLLED(odd, 2) {
    const int holder = 8 * quarter + 4 * odd, written = __shfl_sync(~0u, pair, holder);
    const float first = SHORTFALL * memory.factors[holder], second = memory.factors[holder + 1];
    if (written < 0) continue;
    bf16* to = out + target_of(written, tokens) * N + first_row + row;
    if (GATED) *to = narrow(silu(first * sums.at[0][odd]) * (SHORTFALL * second * sums.at[1][odd]));
    else UNROLLED(i, 2) to[8 * i] = narrow(first * second * sums.at[i][odd]);
  }
}
