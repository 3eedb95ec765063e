// DeltaNet for one head of a row of COUNT tokens, with the state in registers: a thread has four values of a band
// of keys. When TRYING, the state stays, and what the tokens would write goes to `corrections`, with room for MOST.
#include <tiles.cuh>

constexpr int ACROSS = VALUE_WIDTH / 4, BANDS = THREADS / ACROSS, EACH = KEY_WIDTH / BANDS;
constexpr int OWN_CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH;
constexpr int TURNS = TRYING && COUNT <= 8 ? 2 : 1;  // two save a barrier, but a long row needs their room

constexpr int BANDS_AT_ONCE = TRYING ? 4 : BANDS;  // with more in flight, drafts would spill the registers
#define OVER_BANDS(b) _Pragma("unroll BANDS_AT_ONCE") for (int b = 0; b < BANDS; ++b)

struct alignas(16) Four { float at[4]; };
struct Memory {
  Four recalled[TURNS][BANDS][ACROSS], answered[TURNS][BANDS][ACROSS];
  float mixed[COUNT][OWN_CHANNELS], outputs[COUNT][VALUE_WIDTH], norm[VALUE_WIDTH];
  float betas[COUNT], decays[COUNT], overlaps[COUNT];
  half gates[COUNT][VALUE_WIDTH];
};

KERNEL step(const half* __restrict__ projected, half* ring, float* states, float* corrections,
            const float* __restrict__ taps, const float* __restrict__ rate, const float* __restrict__ bias,
            const float* __restrict__ norm, half* out, const int* __restrict__ slots, const int* __restrict__ positions,
            int key_heads, int length, int kept_width) {
  const int head = blockIdx.x, heads = gridDim.x, group = heads / key_heads, first = blockIdx.y * COUNT;
  const int channels = 2 * key_heads * KEY_WIDTH + heads * VALUE_WIDTH, stride = channels + heads * (VALUE_WIDTH + 2);
  const int start = load(positions + first), band = thread() / ACROSS, own = thread() % ACROSS;
  const i64 slot = load(slots + first);
  projected += i64(first) * stride, ring += slot * length * channels;
  Four* state = (Four*)states + ((slot * heads + head) * KEY_WIDTH + band * EACH) * ACROSS + own;
  Four m[EACH] = {};
  if (start > 0) UNROLLED(i, EACH) m[i] = load(state + i * ACROSS);

  Memory& memory = shared<Memory>();
  if (thread() < COUNT) {
    const half* logits = projected + (thread() + 1) * stride - 2 * heads + head;
    memory.betas[thread()] = sigmoid(widen(load(logits)));
    memory.decays[thread()] = __expf(-load(rate + head) * softplus(widen(load(logits + heads)) + load(bias + head)));
  }
  for (int i = thread(); i < OWN_CHANNELS + VALUE_WIDTH; i += THREADS) {
    const int value = i - 2 * KEY_WIDTH;
    int channel = (i / KEY_WIDTH * key_heads + head / group) * KEY_WIDTH + i % KEY_WIDTH;  // of a query or a key
    if (value >= 0) channel = 2 * key_heads * KEY_WIDTH + head * VALUE_WIDTH + value;
    if (value >= VALUE_WIDTH) channel += (heads - 1) * VALUE_WIDTH;  // the values' gate
    if (value >= VALUE_WIDTH) {
      memory.norm[value - VALUE_WIDTH] = load(norm + value - VALUE_WIDTH);
      UNROLLED(t, COUNT) memory.gates[t][value - VALUE_WIDTH] = load(projected + t * stride + channel);
      continue;
    }
    float x[TAPS - 1 + COUNT] = {}, weights[TAPS];
    float* fresh = x + TAPS - 1;
    UNROLLED(t, COUNT) fresh[t] = widen(load(projected + t * stride + channel));
    UNROLLED(tap, TAPS) {
      const int position = start - (TAPS - 1) + tap;
      weights[tap] = load(taps + tap * channels + channel);
      if (tap < TAPS - 1 && position >= 0) x[tap] = widen(load(ring + (position & length - 1) * channels + channel));
    }
    UNROLLED(t, COUNT) {
      float total = 0;
      UNROLLED(tap, TAPS) total += weights[tap] * x[t + tap];
      memory.mixed[t][i] = value < 0 ? total * sigmoid(total) : rounded(total * sigmoid(total));
      // The ring is too long for this to meet the read of another head of the group.
      if (value >= 0 || head % group == 0) store(ring + (start + t & length - 1) * channels + channel, fresh[t]);
    }
  }
  __syncthreads();

  for (int t = warp(); t < COUNT; t += WARPS) {  // rounded as in prefill, so that the lanes agree
    float *q = memory.mixed[t], *k = q + KEY_WIDTH, qq = 0, kk = 0, qk = 0;
    for (int i = lane(); i < KEY_WIDTH; i += 32) qq += q[i] * q[i], kk += k[i] * k[i];
    qq = rsqrtf(warp_sum(qq) + 1e-6f), kk = rsqrtf(warp_sum(kk) + 1e-6f);
    for (int i = lane(); i < KEY_WIDTH; i += 32) {
      q[i] = rounded(q[i] * qq), k[i] = rounded(k[i] * kk);
      qk += q[i] * k[i];
    }
    qk = warp_sum(qk);
    if (lane() == 0) memory.overlaps[t] = qk;
  }
  __syncthreads();

  _Pragma("unroll 1") for (int t = 0; t < COUNT; ++t) {
    const float *q = memory.mixed[t], *k = q + KEY_WIDTH, *v = k + KEY_WIDTH, decay = memory.decays[t];
    Four recalled = {}, answered = {}, correction = {};
    UNROLLED(i, EACH) UNROLLED(j, 4) {
      m[i].at[j] *= decay;
      recalled.at[j] += k[band * EACH + i] * m[i].at[j], answered.at[j] += q[band * EACH + i] * m[i].at[j];
    }
    memory.recalled[t % TURNS][band][own] = recalled, memory.answered[t % TURNS][band][own] = answered;
    __syncthreads();
    OVER_BANDS(b) UNROLLED(j, 4) correction.at[j] += memory.recalled[t % TURNS][b][own].at[j];
    UNROLLED(j, 4) correction.at[j] = memory.betas[t] * (v[4 * own + j] - correction.at[j]);
    UNROLLED(i, EACH) UNROLLED(j, 4) m[i].at[j] += k[band * EACH + i] * correction.at[j];
    if (band == 0) {
      answered = {};
      OVER_BANDS(b) UNROLLED(j, 4) answered.at[j] += memory.answered[t % TURNS][b][own].at[j];
      UNROLLED(j, 4) answered.at[j] += memory.overlaps[t] * correction.at[j];
      UNROLLED(j, 4) memory.outputs[t][4 * own + j] = answered.at[j] * (1 / sqrtf(KEY_WIDTH));
    }
    if (TRYING) {
      float* written = corrections + ((slot * MOST + t) * heads + head) * kept_width;
      if (thread() < KEY_WIDTH) store(written + thread(), k[thread()]);
      if (band == 1) UNROLLED(j, 4) store(written + KEY_WIDTH + 4 * own + j, correction.at[j]);
      if (thread() == 0) store(written + KEY_WIDTH + VALUE_WIDTH, decay);
      if (TURNS == 1) __syncthreads();
    }
  }
  if (!TRYING) UNROLLED(i, EACH) store(state + i * ACROSS, m[i]);
  __syncthreads();

  for (int t = warp(); t < COUNT; t += WARPS) {
    float squares = 0;
    for (int i = lane(); i < VALUE_WIDTH; i += 32) squares += memory.outputs[t][i] * memory.outputs[t][i];
    const float scale = rsqrtf(warp_sum(squares) / VALUE_WIDTH + EPSILON);
    for (int i = lane(); i < VALUE_WIDTH; i += 32) {
      const float logit = widen(memory.gates[t][i]), gate = memory.norm[i] * sigmoid(logit) * (SILU ? logit : 1);
      store(out + (i64(first + t) * heads + head) * VALUE_WIDTH + i, memory.outputs[t][i] * scale * gate);
    }
  }
}
