// What all the kernels share. It is PTX, so that NVRTC needs none of the CUDA toolkit's headers.
#pragma once

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#define INLINE __device__ __forceinline__
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using bf16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

constexpr int WARPS = THREADS / 32;
constexpr float LOG2_E = 1.4426950408889634f;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // a shuffle's result is known to be uniform
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// As `begin` in gpu/common.py.
INLINE void begin() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Before `begin`, if the next kernel reads nothing early that the one before this writes. It can then load its weights.
INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// For weights that a step reads once, so that they push nothing useful out of the L2 cache.
INLINE i64 first_to_leave() {
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
INLINE uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from), "l"(first_to_leave()) : "memory");
  return v;
}

// Copies of 16 bytes to shared memory, in the background. The last takes 4, by way of the L1 cache.
INLINE void copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void copy_or_clear(void* to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(16 * real) : "memory");
}
INLINE void copy_once(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "l"(first_to_leave()) : "memory");
}
INLINE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE u32 word(const uint4& words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }
INLINE float widen(u32 two, int which = 0) { return __uint_as_float(which ? two & 0xFFFF0000 : two << 16); }
INLINE u32 narrow(float first, float second = 0) {
  u32 two;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(two) : "f"(second), "f"(first));
  return two;
}

INLINE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float sigmoid(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + power_of_2(-LOG2_E * x)));
  return x;
}
INLINE float silu(float x) { return x * sigmoid(x); }
