// One projection of the routed experts, for so few tokens that each (token, choice) pair streams its expert by itself.
// A block takes 16 rows, two to a thread, and its warps share out the columns. Sums are float32, so none overflows.
#include <unpack.cuh>

constexpr int OUTPUTS = GATED ? 8 : 16, STRIDE = 2 * WARPS;
constexpr int PADDED = ceiling(RUNS, AT_ONCE * STRIDE) * AT_ONCE * STRIDE;

struct Memory {
  Vector inputs[PADDED][10];  // a run takes 8, and the rest puts the next one in other banks
  float sums[WARPS][16];
};

KERNEL single_experts(const half* __restrict__ x, Out* out, const Code* codes, const Word* scales, const u32* zeros,
                      const float* factor, const u32* grid, const i64* __restrict__ places,
                      const float* __restrict__ weights, const int* __restrict__ experts, int tokens, int first_held,
                      int held) {
  const int pair = blockIdx.y, chosen = load(experts + pair) - first_held, first_row = blockIdx.x * OUTPUTS;
  const bool writes = thread() < OUTPUTS && first_row + thread() < N;
  x += (GATED ? pair / ACTIVE : pair) * K;
  out += (GATED ? pair : pair % ACTIVE * tokens + pair / ACTIVE) * N + first_row + thread();
  Memory& memory = shared<Memory>();
  Staged<PADDED, 64> staged;
  staged.fetch([&](int run, int k) { return load_vector(x + 64 * run + k, 64 * run + k < K); });
  staged.each([&](Vector& values, int run, int k) { memory.inputs[run][k / 8] = values; });
  if (chosen < 0 || chosen >= held) {
    if (!GATED && writes) store(out, 0.f);
    return;
  }
  const Stack stack = Stack{codes, (const Scale*)scales, zeros, factor, grid}.holding(places, chosen);
  const int expert = Stack::number(chosen);
  const float scale = stack.shortfall(GATED ? 2 * expert : expert);
  const float other = GATED ? stack.shortfall(2 * expert + 1) : HEADROOM * load(weights + pair);

  const int side = lane() % 2, own = 2 * warp() + lane() / 2 % 2, row = lane() / 4;
  float sums[2] = {};
  _Pragma("unroll 1") for (int start = 0; start < RUNS; start += AT_ONCE * STRIDE) {
    Unit units[AT_ONCE][2];
    UNROLLED(i, AT_ONCE) UNROLLED(which, 2) {
      const int matrix = GATED ? 2 * expert + which : expert, wanted = first_row + (8 * which + row) % OUTPUTS;
      units[i][which].fetch(stack, matrix, min(wanted, N - 1), start + own + i * STRIDE, side);
    }
    __syncthreads();  // for the inputs. Here, it also keeps the compiler from putting off any of the loads above
    UNROLLED(i, AT_ONCE) UNROLLED(j, 4) {
      const Vector inputs = memory.inputs[start + own + i * STRIDE][Unit::column(side, j) / 8];
      UNROLLED(which, 2) {
        const Vector values = units[i][which].unpack(j);
        UNROLLED(n, 8) sums[which] += values[n] * inputs[n];
      }
    }
  }

  UNROLLED(which, 2) {
    UNROLLED(level, 2) sums[which] += shuffle(sums[which], lane() ^ 1 << level);
    if (lane() % 4 == 0) memory.sums[warp()][8 * which + row] = sums[which];
  }
  __syncthreads();
  if (writes) {
    float sum = 0, up = 0;
    UNROLLED(i, WARPS) sum += memory.sums[i][thread()], up += GATED ? memory.sums[i][8 + thread()] : 0;
    store(out, GATED ? activate(scale * sum, other * up) : scale * sum * other);
  }
}
