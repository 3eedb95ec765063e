// Rows that may be `Int8`. The launcher's `Stored` is u8 for those, and half for the others.
#pragma once
#include <tiles.cuh>

constexpr bool INT8 = sizeof(Stored) == 1;

// Eight codes.
struct alignas(8) Codes { u32 words[2]; };

INLINE Vector load_eight(const half* global, bool wanted) { return load_vector(global, wanted); }
INLINE Codes load_eight(const u8* global, bool wanted) {
  Codes found = {0x80808080, 0x80808080};
  if (wanted) found = load((const Codes*)global);
  return found;
}
using Eight = decltype(load_eight((const Stored*)nullptr, true));

// A code in the low bits of 1,024, less 128 spelled the same way, is exactly the whole number that it stands for.
INLINE Vector halves(Codes codes) {
  Vector out;
  UNROLLED(i, 4)
    out.words[i] = subtract2(__byte_perm(codes.words[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140), 0x64806480);
  return out;
}

INLINE float scaled(float x, const half* scale) { return INT8 ? x * widen(load(scale)) : x; }
