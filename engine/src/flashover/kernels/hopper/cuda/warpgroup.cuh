// The products of a warpgroup, which is four warps. They run on until they are awaited.
//
// The assembler lets them overlap only if nothing else defines their registers meanwhile. Otherwise it says C7510 to
// C7515 in NVRTC's log, and waits after each.
#pragma once
#include <common.cuh>

// An operand in shared memory. A row has 64 values, and its 16-byte pieces are swapped by its number.
template <int ROWS> struct Panel {
  uint4 pieces[ROWS][8];

  INLINE void* at(int row, int piece) { return &pieces[row][(piece ^ row) & 7]; }

  // For a product that sums over the values from `16 * step` on.
  INLINE i64 along(int step) const { return described(1) + 2 * step; }
  // For one that sums over its first 16 rows, and whose columns go on in the next panel.
  INLINE i64 across() const { return described(sizeof(Panel) / 16); }

  // Its lowest bits count 16 bytes, so adding to it moves it.
  INLINE i64 described(int stride) const { return 1ll << 62 | 64ll << 32 | stride << 16 | shared_address(this) >> 4; }
};

// Products read shared memory by another path than copies write it.
INLINE void show_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT = 0> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Keeps the compiler from moving the writing or reading of these registers past the instructions above.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)); }
INLINE void pin(u32& x) { asm volatile("" : "+r"(x)); }
template <class T, int SIZE> INLINE void pin(T (&all)[SIZE]) { UNROLLED(i, SIZE) pin(all[i]); }

// A block's first two warpgroups take turns to start products, so that one's run while the other prepares its own.
INLINE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + threadIdx.x / 128) : "memory"); }
INLINE void pass_turn() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - threadIdx.x / 128) : "memory"); }

// Those two get most of the registers, and a third, which only copies, gives them up.
INLINE void become_multiplier() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  if (threadIdx.x >= 128) pass_turn();
}
INLINE void become_copier() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }

#define EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                 "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_2 SUMS_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_3 SUMS_2 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_4 SUMS_3 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_5 SUMS_4 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_6 SUMS_5 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_7 SUMS_6 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_8 SUMS_7 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_9 SUMS_8 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_10 SUMS_9 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_11 SUMS_10 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TAKE_1 EIGHT(0)
#define TAKE_2 TAKE_1, EIGHT(8)
#define TAKE_3 TAKE_2, EIGHT(16)
#define TAKE_4 TAKE_3, EIGHT(24)
#define TAKE_5 TAKE_4, EIGHT(32)
#define TAKE_6 TAKE_5, EIGHT(40)
#define TAKE_7 TAKE_6, EIGHT(48)
#define TAKE_8 TAKE_7, EIGHT(56)
#define TAKE_9 TAKE_8, EIGHT(64)
#define TAKE_10 TAKE_9, EIGHT(72)
#define TAKE_11 TAKE_10, EIGHT(80)

// Add the product of 64 x 16 values in registers with a panel, which must be described ACROSS if this says so.
// Of each 8 columns, a thread has the sums of warp.cuh, and its warp has 16 of the rows.
#define PRODUCT(n, columns, operands)                                                                                \
  template <int ACROSS = 0> INLINE void add_product(float (&sums)[columns / 2], const u32 (&left)[4], i64 right) {   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" SUMS_##n "}, " operands ";"      \
                 : TAKE_##n : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(ACROSS));      \
  }
PRODUCT(1, 16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13")
PRODUCT(2, 32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21")
PRODUCT(3, 48, "{%24, %25, %26, %27}, %28, 1, 1, 1, %29")
PRODUCT(4, 64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37")
PRODUCT(5, 80, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45")
PRODUCT(6, 96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53")
PRODUCT(7, 112, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61")
PRODUCT(8, 128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69")
PRODUCT(9, 144, "{%72, %73, %74, %75}, %76, 1, 1, 1, %77")
PRODUCT(10, 160, "{%80, %81, %82, %83}, %84, 1, 1, 1, %85")
PRODUCT(11, 176, "{%88, %89, %90, %91}, %92, 1, 1, 1, %93")

// The same for two panels of 64 rows. The first of a series replaces the sums.
INLINE void add_product(float (&sums)[32], i64 left, i64 right, bool first) {
  asm volatile("{ .reg .pred adds; setp.eq.b32 adds, %34, 0; "
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SUMS_4 "}, %32, %33, adds, 1, 1, 0, 0; }"
               : TAKE_4 : "l"(left), "l"(right), "r"((int)first));
}
