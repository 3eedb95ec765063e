// `_attend_together` of gpu/attention.py. Each of two warpgroups takes four heads of half a party, and a third copies
// the keys and values of their list. A thread's two rows are heads of one token, and so share their mask.
#include <ring.cuh>
#include <warpgroup.cuh>

constexpr int WIDTH = 256, KEYS = 64, STAGES = 5;
constexpr float FACTOR = LOG2_E / 16, LOWEST = -1e30f;  // finite, since a query may see nothing of its first tiles

using Tile = Panel<64>[WIDTH / 64];
using Stage = Ring<STAGES>::Place;

struct Memory {
  Tile queries[2], tiles[STAGES];  // of keys and of values, in turn
  alignas(16) u32 seers[STAGES][KEYS];
  Ring<STAGES> stages;
};
static_assert(sizeof(Memory) <= SHARED);

struct Party {
  int first, count, length;  // its first token, its number of tokens, and that of the keys in its list

  // The row of a token's head in `queries` and in `out`, for a warp's row in its warpgroup's tile.
  INLINE i64 token(int warp, int row) const { return first + min(4 * warp + row % 8 / 2, count - 1); }
  INLINE static int head(int row) { return blockIdx.y * (HEADS / KEY_HEADS) + 4 * blockIdx.x + row % 2 + row / 8 * 2; }
};

INLINE void copy_row(Tile& tile, int row, const bf16* from) {
  copy(tile[lane() / 8].at(row, lane()), from + 8 * lane());
}

// One more tile of keys follows the last, from the list's padding, so that every turn of `attend` is alike.
INLINE void copy_tiles(Memory& memory, Party party, const bf16* queries, const bf16* keys, const bf16* values,
                       const int* places, const u32* seers) {
  const int own = warp() % 4;
  places += 16 * own + lane() % 16;
  int next = places[0];
  UNROLLED(half, 2) UNROLLED(row, 16) {
    const bf16* from = queries + (party.token(4 * half + own, row) * HEADS + party.head(row)) * WIDTH;
    copy_row(memory.queries[half], 16 * own + row, from);
  }
  Stage stage;
  for (int done = 0; done < party.length + KEYS; done += KEYS) {
    const int place = next * KEY_HEADS + blockIdx.y, real = done < party.length;
    if (real) next = places[done + KEYS];
    ROLLED for (int second = 0; second <= real; ++second) {
      memory.stages.await_empty(stage);
      const bf16* cache = second ? values : keys;
      UNROLLED(row, 16) {
        copy_row(memory.tiles[stage.at], 16 * own + row, cache + (i64)__shfl_sync(~0u, place, row) * WIDTH);
      }
      const int four = 4 * lane();
      if (!second && own == 0 && four < KEYS) copy(memory.seers[stage.at] + four, seers + done + four);
      memory.stages.publish_copies(stage);
    }
  }
  await_copies();
}

INLINE void attend(Memory& memory, Party party, const bf16* projected, bf16* out) {
  const int own = warp(), member = 4 * own + lane() / 8, quarter = lane() % 4;
  float scores[KEYS / 2], totals[2][WIDTH / 4] = {}, peak[2] = {LOWEST, LOWEST}, mass[2] = {};
  Stage stage;
  const auto start_scores = [&] {
    memory.stages.await_full(stage);
    show_copies();
    start_products();
    const i64 queries = memory.queries[own / 4][0].along(0), keys = memory.tiles[stage.at][0].along(0);
    UNROLLED(i, WIDTH / 16) {
      const int further = i / 4 * sizeof(Panel<64>) / 16 + i % 4 * 2;
      add_product(scores, queries + further, keys + further, i == 0);
    }
    commit_products();
  };
  start_scores();
  await_products();

  ROLLED for (int done = 0; done < party.length; done += KEYS) {
    uint2 seers[KEYS / 8];
    UNROLLED(i, KEYS / 8) seers[i] = ((const uint2*)memory.seers[stage.at])[4 * i + quarter];
    pin(scores);
    UNROLLED(i, KEYS / 2) {
      const bool seen = (i % 2 ? seers[i / 4].y : seers[i / 4].x) & 1 << member;
      scores[i] = seen ? scores[i] : __uint_as_float(0xFF800000);  // minus infinity
    }
    memory.stages.release(stage);

    u32 weights[KEYS / 16][4];
    float fade[2];
    UNROLLED(row, 2) {
      float top = scores[2 * row];
      UNROLLED(i, KEYS / 4) top = fmaxf(top, scores[i / 2 * 4 + 2 * row + i % 2]);
      UNROLLED(level, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << level));
      top = fmaxf(peak[row], top * FACTOR);
      fade[row] = power_of_2(peak[row] - top);
      peak[row] = top, mass[row] *= fade[row];
      UNROLLED(i, KEYS / 8) {
        float two[2];
        UNROLLED(odd, 2) two[odd] = power_of_2(scores[4 * i + 2 * row + odd] * FACTOR - top);
        mass[row] += two[0] + two[1], weights[i / 2][i % 2 * 2 + row] = narrow(two[0], two[1]);
      }
    }
    UNROLLED(half, 2) UNROLLED(i, WIDTH / 4) totals[half][i] *= fade[i / 2 % 2];
    pin(totals), pin(weights);

    memory.stages.await_full(stage);
    show_copies();
    take_turn();
    start_products();
    const i64 values = memory.tiles[stage.at][0].across();
    UNROLLED(i, KEYS / 16) UNROLLED(half, 2) {
      add_product<1>(totals[half], weights[i], values + 128 * i + half * sizeof(Tile) / 32);
    }
    commit_products();
    Stage of_values = stage;
    stage.advance();
    start_scores();
    pass_turn();
    await_products<1>();
    memory.stages.release(of_values);
    await_products();
    pin(totals);
  }

  UNROLLED(row, 2) UNROLLED(level, 2) mass[row] += __shfl_xor_sync(~0u, mass[row], 1 << level);
  if (member < party.count) UNROLLED(row, 2) {
    const i64 token = party.first + member, head = party.head(lane() / 4 + 8 * row);
    const u32* own_gates = (const u32*)(projected + token * STRIDE + (2 * head + 1) * WIDTH);
    u32 gates[WIDTH / 8];
    UNROLLED(i, WIDTH / 8) gates[i] = own_gates[4 * i + quarter];
    const float share = 1 / mass[row];
    UNROLLED(i, WIDTH / 8) {
      const float* two = totals[i / 16] + i % 16 * 4 + 2 * row;
      const auto gated = [&](int odd) { return two[odd] * share * sigmoid(widen(gates[i], odd)); };
      ((u32*)(out + (token * HEADS + head) * WIDTH))[4 * i + quarter] = narrow(gated(0), gated(1));
    }
  }
}

// Later parties have longer lists, and so start first.
KERNEL many_attend(const bf16* queries, const bf16* projected, const bf16* keys, const bf16* values, const int* chunks,
                   const int* lengths, const int* places, const u32* seers, bf16* out, int longest) {
  extern __shared__ __align__(1024) u8 bytes[];
  Memory& memory = *(Memory*)bytes;
  if (threadIdx.x == 0) memory.stages.start(128, 8);
  __syncthreads();
  begin();
  const int number = gridDim.z - 1 - blockIdx.z, skipped = number % PARTIES * PARTY;
  chunks += number / PARTIES * 2;
  const int first = chunks[0] + skipped, count = min(chunks[1] - skipped, PARTY);
  const Party party = {first, count, count > 0 ? lengths[first] : 0};
  if (party.length == 0) return;
  if (warp() < 8) {
    become_multiplier();
    attend(memory, party, projected, out);
  } else {
    become_copier();
    copy_tiles(memory, party, queries, keys, values, places + (i64)number * longest, seers + (i64)number * longest);
  }
}
