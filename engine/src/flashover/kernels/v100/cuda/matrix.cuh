// A dense matrix: halves, `Int8` or `Stepped`. The launcher's `Step` is void unless it is the last.
#pragma once
#include <int8.cuh>

// Eight codes with their step. weights/stepped.py says what its bits mean.
template <class T> struct SteppedCodes {
  Codes codes;
  T step;
  bool later;  // whether they lie in the last 16 of their 32 columns
};

INLINE Eight load_columns(const Stored* weight, const void*, int place, bool wanted) {
  return load_eight(weight + place, wanted);
}
template <class T> INLINE SteppedCodes<T> load_columns(const u8* weight, const T* steps, int place, bool wanted) {
  SteppedCodes<T> found = {load_eight(weight + place, wanted), {}, (place & 16) != 0};
  if (wanted) found.step = load(steps + place / 32);
  return found;
}

struct Line { float step, offset; };
INLINE Line line_of(half step, bool) { return {widen(step), 0}; }
INLINE Line line_of(float step, bool) { return {step, 0}; }
INLINE Line line_of(i64 step, bool later) {
  const u32 a = step, b = step >> 32, own = later ? b : a;
  return b & 1 ? Line{float_of(a & ~31), float_of(b & ~31) * (own >> 1 & 15)} : Line{float_of(own), 0};
}

template <class T> INLINE Vector halves(SteppedCodes<T> held) {
  Vector numbers = halves(held.codes);
  if constexpr (E4M3) {  // NVRTC 12 needs these braces around a pragma
    UNROLLED(i, 4) {  // moved into a half's fields, such a byte is 256 times too small
      const u32 two = __byte_perm(held.codes.words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
      numbers.words[i] = (two & 0x80008000) | (two >> 1 & 0x3F803F80);
    }
  }
  const Line line = line_of(held.step, held.later);
  if constexpr (sizeof(T) == 2) {
    UNROLLED(i, 4) numbers.words[i] = multiply2(numbers.words[i], pair_of(line.step, line.step));
    return numbers;
  }
  float values[8];
  UNROLLED(i, 8) values[i] = numbers[i] * ((E4M3 ? 256 : 1) * line.step) + line.offset;
  return vector_of(values);
}

// Only `Int8` has a scale for each row.
INLINE float row_scaled(float x, const half* scale, const void*) { return scaled(x, scale); }
template <class T> INLINE float row_scaled(float x, const half*, const T*) { return x; }
