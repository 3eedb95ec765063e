// All that the kernels ask of the hardware. It is PTX, so that NVRTC needs none of the CUDA toolkit's headers.
// The tests replace this one file to run the kernels on a CPU.
#pragma once

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
struct half { unsigned short bits; };

template <class T> INLINE T& shared() {
  __shared__ T memory;
  return memory;
}
template <class T> INLINE T load(const T* global) { return *global; }
template <class T> INLINE void store(T* global, T value) { *global = value; }
template <class T> INLINE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }

INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
INLINE float widen(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
INLINE half narrow(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

// Arithmetic on two halves in a word.
INLINE u32 multiply2(u32 a, u32 b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 multiply_add2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
INLINE u32 subtract2(u32 a, u32 b) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// WMMA on matrices of 16 x 16 in shared memory. Which lane holds which element differs from card to card.
enum Order { BY_ROW, BY_COLUMN };
template <Order> struct Left { u32 at[8]; };
template <Order> struct Right { u32 at[8]; };
struct Sum { float at[8]; };

#define EIGHT(kind, x) \
  kind(x.at[0]), kind(x.at[1]), kind(x.at[2]), kind(x.at[3]), kind(x.at[4]), kind(x.at[5]), kind(x.at[6]), kind(x.at[7])
#define READ(Fragment, Element, kind, which, type)                                                                    \
  INLINE void read(Fragment& x, const Element* from, int stride) {                                                    \
    asm volatile("wmma.load." which ".m16n16k16.shared." type " {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"          \
                 : EIGHT(kind, x) : "l"(__cvta_generic_to_shared(from)), "r"(stride) : "memory");                     \
  }
#define MULTIPLY_ADD(left, right, orders)                                                                             \
  INLINE void multiply_add(Sum& sum, const Left<left>& a, const Right<right>& b) {                                    \
    asm volatile("wmma.mma.sync.aligned." orders ".m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "              \
                 "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, "                 \
                 "{%0, %1, %2, %3, %4, %5, %6, %7};" : EIGHT("+f", sum) : EIGHT("r", a), EIGHT("r", b));              \
  }

READ(Left<BY_ROW>, half, "=r", "a.sync.aligned.row", "f16")
READ(Left<BY_COLUMN>, half, "=r", "a.sync.aligned.col", "f16")
READ(Right<BY_ROW>, half, "=r", "b.sync.aligned.row", "f16")
READ(Right<BY_COLUMN>, half, "=r", "b.sync.aligned.col", "f16")
READ(Sum, float, "=f", "c.sync.aligned.row", "f32")
MULTIPLY_ADD(BY_ROW, BY_COLUMN, "row.col")
MULTIPLY_ADD(BY_ROW, BY_ROW, "row.row")
MULTIPLY_ADD(BY_COLUMN, BY_ROW, "col.row")

INLINE void write(const Sum& x, float* to, int stride) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7}, %9;"
               : : EIGHT("f", x), "l"(__cvta_generic_to_shared(to)), "r"(stride) : "memory");
}
