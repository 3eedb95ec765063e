// Stands in for the kernels' device.cuh on a CPU. A block's threads are fibers, and a warp runs on to the next barrier
// before another starts, in an order that changes from barrier to barrier, so a missing barrier gives wrong numbers.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

#define KERNEL static void
#define INLINE inline

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
struct half { unsigned short bits; };
struct Triple { u32 x, y, z; };
static Triple threadIdx, blockIdx, gridDim;

namespace emulator {
enum State { RUNNING, SHUFFLING, WAITING, ENDED };
struct Fiber {
  jmp_buf paused;
  State state;
  u32 offered, received;
  int wanted;
  uint64_t trace;  // of its WMMA calls, which must be the same across a warp
  alignas(64) char stack[1 << 16];
};
struct Argument { char* value; i64 bytes, item; };  // an int has item -1, and a null pointer 0

static Fiber fibers[THREADS];
static jmp_buf scheduler, failed;
static const char* failure;
static const Argument* arguments;
static int argument_count, others;  // the last `others` are not passed, and may only be reached by their addresses
static void (*body)();
alignas(128) static char memory[48 << 10];
static size_t memory_used;

static void require(bool holds, const char* otherwise) {
  if (!holds) failure = otherwise, _longjmp(failed, 1);
}
static Fiber& own() { return fibers[threadIdx.x]; }
static void pause(State state) {
  own().state = state;
  if (!_setjmp(own().paused)) _longjmp(scheduler, 1);
}
static void live() {
  for (;;) pause(ENDED), body();
}
static void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(own().paused, 1);
}

static State run_warp(int first) {
  for (Fiber* warp = fibers + first;;) {
    int counts[4] = {};
    for (int lane = 0; lane < 32; ++lane) {
      if (warp[lane].state != ENDED) resume(first + lane);
      ++counts[warp[lane].state];
      require(warp[lane].trace == warp->trace, "the lanes of a warp differ in their WMMA calls");
    }
    if (counts[WAITING] == 32 || counts[ENDED] == 32) return warp->state;
    require(counts[SHUFFLING] == 32, "only some lanes of a warp reach a shuffle or a barrier");
    for (int lane = 0; lane < 32; ++lane) warp[lane].received = warp[warp[lane].wanted].offered;
  }
}
static void run_block() {
  static u32 turn;
  memset(memory, 0xFF, sizeof memory);  // NaN in both widths
  for (Fiber& fiber : fibers) fiber.state = RUNNING, fiber.trace = 0;
  for (int waiting = 1; waiting;) {
    turn = turn * 1664525 + 1013904223, waiting = 0;
    for (int i = 0; i < THREADS; i += 32) waiting += run_warp(turn >> 31 ? i : THREADS - 32 - i) == WAITING;
    require(waiting == 0 || waiting == THREADS / 32, "only some warps reach a barrier");
  }
}

static void check_global(const void* place, size_t size) {
  require(uintptr_t(place) % size == 0, "a global access is misaligned");
  for (const Argument* a = arguments; a < arguments + argument_count; ++a)
    if (place >= a->value && (char*)place + size <= a->value + a->bytes) return;
  require(false, "a global access lies outside every tensor");
}
template <class T> static void check_matrix(const T* first, int stride) {
  require(uintptr_t(first) % 32 == 0 && stride * sizeof(T) % 16 == 0, "a WMMA access is misaligned");
  require((char*)first >= memory && (char*)(first + 15 * stride + 16) <= memory + memory_used,
          "a WMMA access lies outside shared memory");
  own().trace = own().trace * 1000003 + uintptr_t(first) + stride;
}
// A lane has two rows and four columns of a Sum. No card has this layout, so a kernel that assumes any will fail.
static int row(int i) { return ((threadIdx.x * 13 % 32 / 4 * 2 + i) * 7 + 3) % 16; }
static int column(int j) { return ((threadIdx.x * 13 % 4 * 4 + j) * 11 + 6) % 16; }

template <class T> struct Parameter {
  static T from(const Argument& a) {
    return require(a.item == -1, "a pointer is passed for an int"), intptr_t(a.value);
  }
};
template <class T> struct Parameter<T*> {
  static T* from(const Argument& a) {
    return require(a.item == 0 || a.item == sizeof(T), "an argument has the wrong type"), (T*)a.value;
  }
};
template <class... Parameters> static void call(void (*kernel)(Parameters...)) {
  require(sizeof...(Parameters) == argument_count - others, "the number of arguments is wrong");
  struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
  const Argument* next = arguments;
  InOrder{kernel, Parameter<Parameters>::from(*next++)...};
}

static const char* launch(void (*kernel)(), Triple grid, const Argument* given, int count, int unpassed) {
  body = kernel, gridDim = grid, arguments = given, argument_count = count, others = unpassed;
  if (_setjmp(failed)) return failure;
  require(grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536, "the driver would refuse this grid");
  for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {own().stack, 0, sizeof own().stack};
    makecontext(&context, live, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  return nullptr;
}
}  // namespace emulator

// What -fsanitize=bounds calls.
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) {
  emulator::require(false, "an index is outside its array");
}

template <class T> T& shared() {
  static_assert(sizeof(T) <= sizeof emulator::memory, "a block may declare only 48 KiB of shared memory");
  emulator::memory_used = sizeof(T);
  return *(T*)emulator::memory;
}
template <class T> T load(const T* global) { return emulator::check_global(global, sizeof(T)), *global; }
template <class T> void store(T* global, T value) { emulator::check_global(global, sizeof(T)), *global = value; }
template <class T> T shuffle(T value, int lane) {
  emulator::require(lane >= 0 && lane < 32, "a shuffle names no lane");
  emulator::own().offered = __builtin_bit_cast(u32, value), emulator::own().wanted = lane;
  emulator::pause(emulator::SHUFFLING);
  return __builtin_bit_cast(T, emulator::own().received);
}
inline void __syncthreads() { emulator::pause(emulator::WAITING); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 __byte_perm(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float widen(half x) { return __builtin_bit_cast(_Float16, x); }
inline half narrow(float x) { return __builtin_bit_cast(half, _Float16(x)); }
template <class Operation> u32 on_both(u32 a, u32 b, Operation operation) {
  auto one = [&](int shift) { return narrow(operation(widen({uint16_t(a >> shift)}), widen({uint16_t(b >> shift)}))); };
  return one(0).bits | u32(one(16).bits) << 16;
}
inline u32 multiply2(u32 a, u32 b) { return on_both(a, b, [](float x, float y) { return x * y; }); }
inline u32 multiply_add2(u32 a, u32 b, u32 c) {
  auto one = [&](int shift) {
    const auto own = [&](u32 both) { return widen({uint16_t(both >> shift)}); };
    return narrow(own(a) * own(b) + own(c));
  };
  return one(0).bits | u32(one(16).bits) << 16;
}
inline u32 subtract2(u32 a, u32 b) { return on_both(a, b, [](float x, float y) { return x - y; }); }

enum Order { BY_ROW, BY_COLUMN };
typedef float Floats __attribute__((vector_size(16)));
template <Order> struct Left { float rows[2][16]; };
template <Order> struct Right { Floats columns[16]; };
struct Sum { float at[8]; };

#define QUICK __attribute__((noinline, no_sanitize("bounds")))
template <Order ORDER> QUICK void read(Left<ORDER>& x, const half* from, int stride) {
  emulator::check_matrix(from, stride);
  const int down = ORDER == BY_ROW ? stride : 1, along = ORDER == BY_ROW ? 1 : stride;
  for (int i = 0; i < 2; ++i)
    for (int k = 0, first = emulator::row(i) * down; k < 16; ++k) x.rows[i][k] = widen(from[first + k * along]);
}
template <Order ORDER> QUICK void read(Right<ORDER>& x, const half* from, int stride) {
  emulator::check_matrix(from, stride);
  const int down = ORDER == BY_ROW ? stride : 1, along = ORDER == BY_ROW ? 1 : stride;
  for (int j = 0; j < 4; ++j)
    for (int k = 0, first = emulator::column(j) * along; k < 16; ++k) x.columns[k][j] = widen(from[first + k * down]);
}
QUICK static void read(Sum& x, const float* from, int stride) {
  emulator::check_matrix(from, stride);
  for (int i = 0; i < 8; ++i) x.at[i] = from[emulator::row(i % 2) * stride + emulator::column(i / 2)];
}
QUICK static void write(const Sum& x, float* to, int stride) {
  emulator::check_matrix(to, stride);
  for (int i = 0; i < 8; ++i) to[emulator::row(i % 2) * stride + emulator::column(i / 2)] = x.at[i];
}
template <Order A, Order B> QUICK void multiply_add(Sum& sum, const Left<A>& a, const Right<B>& b) {
  ++emulator::own().trace;
  Floats upper = {}, lower = {};
  for (int k = 0; k < 16; ++k) upper += a.rows[0][k] * b.columns[k], lower += a.rows[1][k] * b.columns[k];
  for (int j = 0; j < 4; ++j) sum.at[2 * j] += upper[j], sum.at[2 * j + 1] += lower[j];
}
