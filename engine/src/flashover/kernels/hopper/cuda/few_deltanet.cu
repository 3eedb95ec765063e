// `try_deltanet` for rows of COUNT tokens, up to 8. A block takes a head of a row. At both ends a warp has a token, and
// in between it has 16 values of the state.
//
// The state is multiplied only once, by all the queries and keys. What the row's own tokens add follows from their
// overlaps, one token after another, so that a draft which is not finite spares those before it.
#include <warp.cuh>

constexpr int WIDTH = 128, KEYS = KEY_HEADS * WIDTH, VALUES = HEADS * WIDTH, CHANNELS = 2 * KEYS + VALUES;
constexpr int STRIDE = CHANNELS + VALUES + 2 * HEADS;
enum { QUERY, KEY, VALUE };

struct Memory {
  alignas(16) bf16 mixed[3][COUNT][WIDTH + 32];  // the spare ones put the next token in other banks
  alignas(16) float outputs[COUNT][WIDTH], recalled[2][8][WIDTH + 4], overlaps[WARPS][2][8][8];
  float betas[COUNT], decays[COUNT];
};

INLINE float quarter_of(const uint2& four, int i) { return widen(i < 2 ? four.x : four.y, i % 2); }
INLINE uint2 narrow_four(const float (&x)[4], float factor) {
  return {narrow(factor * x[0], factor * x[1]), narrow(factor * x[2], factor * x[3])};
}
INLINE float squares_of(const float (&x)[4]) {
  float total = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
  UNROLLED(level, 5) total += __shfl_xor_sync(~0u, total, 1 << level);
  return total;
}

// As in `gates` of gpu/deltanet_parts.py.
INLINE float softplus(float x) {
  const float small = power_of_2(-LOG2_E * fabsf(x));
  return fmaxf(x, 0) + (small < 0.01f ? small * (1 - small * (0.5f - small * (1 / 3.f))) : __logf(1 + small));
}

// A thread has two values of the state, for eight keys from this one on in each step.
INLINE int first_key(int step) { return 32 * step + lane() % 4 * 8; }

// Tensor cores get four of its keys in two halves, a high and a low one, with twice the type's digits.
INLINE void split(const float2* state, int value, uint2& high, uint2& low) {
  float x[4];
  UNROLLED(i, 4) x[i] = (&state[i].x)[value];
  high = narrow_four(x, 1);
  UNROLLED(i, 4) x[i] -= quarter_of(high, i);
  low = narrow_four(x, 1);
}

KERNEL few_deltanet(const bf16* projected, bf16* ring, const float* states, float* corrections, const float* taps,
                    const float* rate, const float* bias, const float4* norm, bf16* out, const int* slots,
                    const int* positions) {
  __shared__ Memory memory;
  const int head = blockIdx.x, first = blockIdx.y * COUNT, part = warp(), token = min(part, COUNT - 1);
  const i64 slot = slots[first];
  const int start = positions[first], position = start + token, pair = 16 * part + lane() / 4 * 2;
  const int keyed = head / (HEADS / KEY_HEADS) * WIDTH + 4 * lane();
  const int channels[3] = {keyed, KEYS + keyed, 2 * KEYS + head * WIDTH + 4 * lane()};
  ring += slot * LENGTH * CHANNELS, states += (slot * HEADS + head) * WIDTH * WIDTH + pair;
  corrections += (slot * MOST * HEADS + head) * CORRECTION;
  const auto in_ring = [&](int back, int i) {
    return (uint2*)(ring + (position - back & LENGTH - 1) * CHANNELS + channels[i]);
  };

  uint2 raw[TAPS][3] = {};
  float4 weights[TAPS][3];
  UNROLLED(back, TAPS) UNROLLED(i, 3) {
    weights[back][i] = *(const float4*)(taps + (TAPS - 1 - back) * CHANNELS + channels[i]);
    if (back > token && back <= position) raw[back][i] = *in_ring(back, i);
  }
  const float4 scale = norm[lane()];
  const float head_rate = rate[head], head_bias = bias[head];
  float2 state[4][8] = {};
  if (start > 0) UNROLLED(step, 4) UNROLLED(i, 8) {
    state[step][i] = *(const float2*)(states + (first_key(step) + i) * WIDTH);
  }
  begin();

  const bf16* own = projected + (i64)(first + token) * STRIDE;
  UNROLLED(back, TAPS) UNROLLED(i, 3) {
    if (back <= token) raw[back][i] = *(const uint2*)(own - back * STRIDE + channels[i]);
  }
  const uint2 gate = *(const uint2*)(own + VALUES + channels[VALUE]);
  const bf16 logits[2] = {own[CHANNELS + VALUES + head], own[CHANNELS + VALUES + HEADS + head]};
  __syncwarp();  // keeps the compiler from putting off any of those loads
  if (part < COUNT) {
    const float beta = sigmoid(widen(logits[0]));
    const float decay = power_of_2(-LOG2_E * head_rate * softplus(widen(logits[1]) + head_bias));
    uint2 mixed[3];
    UNROLLED(i, 3) {
      float x[4] = {};
      UNROLLED(n, 4) {
        UNROLLED(back, TAPS) x[n] += quarter_of(raw[back][i], n) * (&weights[back][i].x)[n];
        x[n] = silu(x[n]);
      }
      mixed[i] = narrow_four(x, i == VALUE ? 1 : rsqrtf(squares_of(x) + 1e-6f));
    }
    UNROLLED(i, 3) {
      ((uint2*)memory.mixed[i][token])[lane()] = mixed[i];
      // Of the heads that share a query and a key, the first writes them. No other block reads this part of the ring.
      if (i == VALUE || head % (HEADS / KEY_HEADS) == 0) *in_ring(0, i) = raw[0][i];
    }
    memory.betas[token] = beta, memory.decays[token] = decay;
    float* written = corrections + token * HEADS * CORRECTION;
    const uint2 key = mixed[KEY];
    ((float4*)written)[lane()] = {quarter_of(key, 0), quarter_of(key, 1), quarter_of(key, 2), quarter_of(key, 3)};
    written[2 * WIDTH] = decay;
  }
  __syncthreads();

  uint4 inputs[2][4];
  UNROLLED(i, 2) UNROLLED(step, 4) {
    inputs[i][step] = *(const uint4*)(memory.mixed[i][min(lane() / 4, COUNT - 1)] + first_key(step));
  }
  Sums recalled[2][2] = {}, overlaps = {};
  UNROLLED(step, 4) UNROLLED(half, 2) {
    const uint2 both[2] = {half_of(inputs[QUERY][step], half), half_of(inputs[KEY][step], half)};
    overlaps.add_product(both[QUERY], both[KEY], both[KEY]);
    uint2 halves[2][2];
    UNROLLED(value, 2) split(state[step] + 4 * half, value, halves[0][value], halves[1][value]);
    UNROLLED(i, 2) UNROLLED(low, 2) recalled[i][low].add_product(halves[low][0], halves[low][1], both[i]);
  }
  UNROLLED(i, 2) {
    recalled[i][0] += recalled[i][1];
    UNROLLED(odd, 2) {
      const int column = lane() % 4 * 2 + odd;
      *(float2*)(memory.recalled[i][column] + pair) = {recalled[i][0].at[0][odd], recalled[i][0].at[1][odd]};
      memory.overlaps[part][i][lane() / 4][column] = overlaps.at[i][odd];
    }
  }
  __syncwarp();

  const int value = 16 * part + lane() % 16;
  float updates[COUNT], faded[COUNT], outputs[COUNT], kept = 1;
  UNROLLED(t, COUNT) {
    kept *= memory.decays[t];
    float found[2] = {kept * memory.recalled[QUERY][t][value], kept * memory.recalled[KEY][t][value]};
    UNROLLED(s, t) {
      faded[s] *= memory.decays[t];
      UNROLLED(i, 2) found[i] += memory.overlaps[part][i][t][s] * faded[s];
    }
    updates[t] = faded[t] = memory.betas[t] * (widen(memory.mixed[VALUE][t][value]) - found[KEY]);
    outputs[t] = found[QUERY] + memory.overlaps[part][QUERY][t][t] * updates[t];
  }
  UNROLLED(t, COUNT) {
    memory.outputs[t][value] = outputs[t] * rsqrtf(WIDTH);
    corrections[t * HEADS * CORRECTION + WIDTH + value] = updates[t];
  }
  __syncthreads();

  if (part < COUNT) {
    float x[4];
    *(float4*)x = ((const float4*)memory.outputs[token])[lane()];
    const float factor = rsqrtf(squares_of(x) / WIDTH + EPSILON);
    UNROLLED(n, 4) x[n] *= (&scale.x)[n] * (SILU ? silu(quarter_of(gate, n)) : sigmoid(quarter_of(gate, n)));
    ((uint2*)(out + (i64)(first + token) * VALUES + head * WIDTH))[lane()] = narrow_four(x, factor);
  }
}
