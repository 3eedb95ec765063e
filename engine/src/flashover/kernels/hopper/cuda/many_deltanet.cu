// `_across_chunks` of gpu/deltanet.py. One warpgroup takes 64 values of a head through the chunks, and another copies.
//
// All is transposed, with a row for each value. Each result is then the left factor of the next product, and so stays
// in its registers.
#include <ring.cuh>
#include <warpgroup.cuh>

static_assert(CHUNK == 64);  // a chunk's tokens are the columns of one product

constexpr int WIDTH = 128, STAGES = 4;
constexpr int KEYS = KEY_HEADS * WIDTH, VALUES = HEADS * WIDTH, CHANNELS = 2 * KEYS + VALUES;

using Square = Panel<CHUNK>;
using Stage = Ring<STAGES>::Place;

// A row is a token. The output takes the place of the values.
struct Chunk {
  Square queries[2], keys[2], values, solver, reader;
};
struct Memory {
  Chunk chunks[STAGES];
  alignas(8) float decays[STAGES][CHUNK];
  Ring<STAGES> stages;
};
static_assert(sizeof(Memory) <= SHARED);

INLINE int head() { return blockIdx.y; }
INLINE int first_value() { return head() * WIDTH + 64 * blockIdx.x; }

// Each turn first stores the output that its stage holds, and so there are some turns after the last chunk.
INLINE void copy_chunks(Memory& memory, int count, const bf16* mixed, const bf16* solvers, const bf16* readers,
                        const float* decays, bf16* out) {
  const int thread = threadIdx.x % 128, piece = thread % 8, keyed = head() / (HEADS / KEY_HEADS) * WIDTH;
  Stage stage;
  ROLLED for (int done = 0; done < count + STAGES * CHUNK; done += CHUNK) {
    memory.stages.await_empty(stage);
    Chunk& chunk = memory.chunks[stage.at];
    UNROLLED(i, 4) {
      const int row = 16 * i + thread / 8, token = done + row - STAGES * CHUNK;
      if ((u32)token >= count) continue;
      *(uint4*)(out + (i64)token * VALUES + first_value() + 8 * piece) = *(const uint4*)chunk.values.at(row, piece);
    }
    if (done < count) {
      UNROLLED(i, 4) {
        const int row = 16 * i + thread / 8, real = done + row < count;
        const i64 token = min(done + row, count - 1), square = (token * HEADS + head()) * CHUNK + 8 * piece;
        const bf16* own = mixed + token * CHANNELS + 8 * piece;
        UNROLLED(half, 2) {
          copy_or_clear(chunk.queries[half].at(row, piece), own + keyed + 64 * half, real);
          copy_or_clear(chunk.keys[half].at(row, piece), own + KEYS + keyed + 64 * half, real);
        }
        copy_or_clear(chunk.values.at(row, piece), own + 2 * KEYS + first_value(), real);
        copy_or_clear(chunk.solver.at(row, piece), solvers + square, real);
        copy_or_clear(chunk.reader.at(row, piece), readers + square, real);
      }
      const i64 token = min(done + thread, count - 1);
      if (thread < CHUNK) copy_word(memory.decays[stage.at] + thread, decays + token * HEADS + head());
    }
    memory.stages.publish_copies(stage);
  }
  await_copies();
}

// These move a warp's values of 16 tokens between a square and the registers of a left factor.
INLINE u32 line_of(Square& square, int step) {
  return shared_address(square.at(16 * step + lane() / 16 * 8 + lane() % 8, threadIdx.x / 32 * 2 + lane() / 8 % 2));
}
INLINE void load_transposed(u32 (&to)[4], Square& square, int step) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(line_of(square, step)) : "memory");
}
INLINE void store_transposed(const u32 (&from)[4], Square& square, int step) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(line_of(square, step)) : "memory");
}

// The column of a thread's sum.
INLINE int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

template <int STEPS, class Sum> INLINE void make_left(u32 (&left)[STEPS][4], Sum sum) {
  UNROLLED(i, 4 * STEPS) left[i / 4][i % 4] = narrow(sum(2 * i), sum(2 * i + 1));
  pin(left);
}

template <int STEPS> INLINE void start_product(float (&sums)[32], const u32 (&left)[STEPS][4], const Square* right) {
  start_products();
  UNROLLED(i, STEPS) add_product(sums, left[i], right->along(i % 4) + i / 4 * sizeof(Square) / 16);
  commit_products();
}

INLINE void advance(Memory& memory, Stage& stage, float (&state)[WIDTH / 2]) {
  u32 before[8][4], values[4][4], errors[4][4], updates[4][4], faded[4][4];
  float recalled[32] = {}, output[32] = {}, solved[32] = {}, decays[16], kept[16];
  const auto of_token = [](int i) { return i / 4 * 2 + i % 2; };
  make_left(before, [&](int i) { return state[i]; });
  pin(recalled), pin(output), pin(solved);
  memory.stages.await_full(stage);
  show_copies();
  Chunk& chunk = memory.chunks[stage.at];
  start_product(recalled, before, chunk.keys);
  UNROLLED(step, 4) load_transposed(values[step], chunk.values, step);
  UNROLLED(i, 16) decays[i] = memory.decays[stage.at][column(i / 2 * 4 + i % 2)];
  UNROLLED(i, 16) kept[i] = power_of_2(LOG2_E * decays[i]);
  const float last = memory.decays[stage.at][CHUNK - 1];
  await_products();
  pin(recalled);

  start_product(output, before, chunk.queries);
  make_left(errors, [&](int i) { return widen(values[i / 8][i / 2 % 4], i % 2) - kept[of_token(i)] * recalled[i]; });
  start_product(solved, errors, &chunk.solver);
  UNROLLED(i, WIDTH / 2) state[i] *= power_of_2(LOG2_E * last);
  UNROLLED(i, 16) decays[i] = power_of_2(LOG2_E * (last - decays[i]));
  pin(state), pin(decays);
  await_products();
  pin(output), pin(solved), pin(before), pin(errors);

  make_left(faded, [&](int i) { return solved[i] * decays[of_token(i)]; });
  start_products();
  UNROLLED(i, 4) add_product<1>(state, faded[i], chunk.keys[0].across() + 128 * i);
  commit_products();
  make_left(updates, [&](int i) { return solved[i]; });
  UNROLLED(i, 32) output[i] *= kept[of_token(i)];
  pin(output);
  start_product(output, updates, &chunk.reader);
  await_products();
  pin(state), pin(output), pin(updates), pin(faded);

  make_left(values, [&](int i) { return output[i]; });
  UNROLLED(step, 4) store_transposed(values[step], chunk.values, step);
  memory.stages.release(stage);
}

KERNEL many_deltanet(const bf16* mixed, const bf16* solvers, const bf16* readers, const float* decays, float* states,
                     bf16* out, const int* rows, const int* slots, const int* positions) {
  extern __shared__ __align__(1024) u8 bytes[];
  Memory& memory = *(Memory*)bytes;
  if (threadIdx.x == 0) memory.stages.start(128, 4);
  __syncthreads();
  begin();
  const i64 first = rows[2 * blockIdx.z], squares = first * HEADS * CHUNK;
  const int count = __shfl_sync(~0u, rows[2 * blockIdx.z + 1], 0);
  if (warp() >= 4) {
    return copy_chunks(memory, count, mixed + first * CHANNELS, solvers + squares, readers + squares,
                       decays + first * HEADS, out + first * VALUES);
  }
  states += ((i64)slots[first] * HEADS + head()) * WIDTH * WIDTH + 64 * blockIdx.x + 16 * warp() + lane() / 4;
  const auto stored = [&](int i) -> float& { return states[column(i) * WIDTH + i / 2 % 2 * 8]; };
  const bool fresh = positions[first] == 0;
  float state[WIDTH / 2];
  UNROLLED(i, WIDTH / 2) state[i] = fresh ? 0 : stored(i);
  Stage stage;
  ROLLED for (int done = 0; done < count; done += CHUNK) advance(memory, stage, state);
  UNROLLED(i, WIDTH / 2) stored(i) = state[i];
}
