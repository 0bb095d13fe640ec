/* Copying a strip of weights, which may start and end anywhere, to shared memory. */
#ifndef HX_KERNEL_CUDA_MATMUL_STRIP_CUH
#define HX_KERNEL_CUDA_MATMUL_STRIP_CUH

#include "kernel/cuda/mbarrier.cuh"

namespace hx {

/* A copy keeps its bytes' offset from a multiple of 16. */
HX_DEVICE int skew_of(const char *source) {
    return (int)(reinterpret_cast<uintptr_t>(source) & 15);
}

/* The aligned chunks that hold some bytes. Where those are the `last` of their matrix, the final
 * chunk may not be read whole, and is the rest. */
struct alignas(16) Span {
    const char *start;
    int whole_bytes;
    int16_t rest_bytes;
    int16_t skew;

    HX_DEVICE Span(const char *source, int bytes, bool last) {
        const int end = skew_of(source) + bytes;
        start = source - skew_of(source);
        whole_bytes = (end + (last ? 0 : 15)) & ~15;
        rest_bytes = (int16_t)(bytes > 0 ? end - whole_bytes : 0);
        skew = (int16_t)skew_of(source);
    }

    HX_DEVICE void copy_rest(char *target) const {
        if (rest_bytes > 0) {
            copy_last_bytes(target + whole_bytes, start + whole_bytes, rest_bytes);
        }
    }

#ifdef HX_BASIC
    HX_DEVICE void copy_together(char *target, int thread, int threads) const {
        copy_through_registers(target, start, whole_bytes, thread, threads);
        if (thread == 0) {
            copy_rest(target);
        }
    }
#else
    /* One thread has TMA make the copy, and arrives at the barrier. */
    HX_DEVICE void copy_by_tma(char *target, Mbarrier &barrier) const {
        copy_rest(target);
        barrier.arrive_with_copy(target, start, whole_bytes);
    }

    /* Or each of `threads` starts its share with cp.async. */
    HX_DEVICE void copy_together(char *target, int thread, int threads) const {
#pragma unroll 2
        for (int offset = 16 * thread; offset < whole_bytes; offset += 16 * threads) {
            copy_async(target + offset, start + offset);
        }
        if (thread == 0) {
            copy_rest(target);
        }
    }
#endif
};

/* A warp's one copy. */
struct StripCopier {
    Mbarrier *barrier;
    bool tma; /* TMA makes it */

    HX_DEVICE void prepare() const {
#if __CUDA_ARCH__ >= 900
        if (tma && lane_id() == 0) {
            barrier->expect(1);
        }
        __syncwarp();
#endif
    }

    HX_DEVICE void start(char *target, const Span &span) const {
#if __CUDA_ARCH__ >= 900
        if (tma) {
            if (lane_id() == 0) {
                span.copy_by_tma(target, *barrier);
            }
            return;
        }
#endif
        span.copy_together(target, lane_id(), WARP);
    }

    HX_DEVICE void await([[maybe_unused]] int phase) const {
#if __CUDA_ARCH__ >= 900
        if (tma) {
            return barrier->await(phase);
        }
#endif
        await_copies();
        __syncwarp();
    }
};

} // namespace hx

#endif
