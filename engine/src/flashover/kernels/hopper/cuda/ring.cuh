// Buffers in shared memory that some threads fill and some warps read, in a circle. Each thread keeps its own `Place`.
#pragma once
#include <common.cuh>

template <int SIZE> struct Ring {
  struct Place {
    int at = 0, lap = 0;

    INLINE void advance() {
      if (++at == SIZE) at = 0, lap ^= 1;
    }
  };

  i64 filled[SIZE], emptied[SIZE];  // the hardware's barriers

  INLINE void start(int writing_threads, int reading_warps) {
    UNROLLED(i, SIZE) expect(filled[i], writing_threads), expect(emptied[i], reading_warps);
  }

  INLINE void await_empty(Place place) { wait(emptied[place.at], place.lap ^ 1); }
  INLINE void publish(Place& place) { arrive(filled[place.at]), place.advance(); }
  // It counts as filled once this thread's copies have ended.
  INLINE void publish_copies(Place& place) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(filled + place.at)) : "memory");
    place.advance();
  }

  INLINE void await_full(Place place) { wait(filled[place.at], place.lap); }
  INLINE void release(Place& place) {
    __syncwarp();
    if (lane() == 0) arrive(emptied[place.at]);
    place.advance();
  }

 private:
  INLINE static void expect(i64& barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
  }
  INLINE static void arrive(i64& barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  }
  INLINE static void wait(i64& barrier, int lap) {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }"
                 ::"r"(shared_address(&barrier)), "r"(lap) : "memory");
  }
};
