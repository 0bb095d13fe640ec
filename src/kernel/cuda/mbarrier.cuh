/* The mbarrier, by which warps, TMA and the blocks of a cluster tell each other that data came. */
#ifndef HX_KERNEL_CUDA_MBARRIER_CUH
#define HX_KERNEL_CUDA_MBARRIER_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx {

#ifdef HX_BASIC
struct Mbarrier {
    uint64_t state; /* the layouts that have one leave it unused */
};
#else

/* Distributed shared memory: a shared variable's address in another block of the cluster. */
HX_DEVICE uint32_t address_in(int block, const void *own) {
    uint32_t address = shared_address(own);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

/* A barrier in shared memory. Those who wait at it need not arrive at it. */
struct Mbarrier {
    uint64_t state;

    HX_DEVICE void expect(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    HX_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    HX_DEVICE void arrive_as_warp() {
        __syncwarp();
        if (lane_id() == 0) {
            arrive();
        }
    }

    /* Keeps the phase open until this thread's copies have ended. */
    HX_DEVICE void hold_for_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Arrives as one thread: for its stores at once, and for its copies when they have ended. */
    HX_DEVICE void arrive_after_copies() {
        hold_for_copies();
        arrive();
    }

    /* Arrives as one thread, but only for its copies, when they have ended. */
    HX_DEVICE void arrive_when_copied() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Arrives, and keeps the phase open until TMA has copied `bytes` more. */
    HX_DEVICE void arrive_expecting(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Arrives for `bytes` that other blocks of the cluster will send(). */
    HX_DEVICE void arrive_for_bytes(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    /* Stores to `target` in another block of the cluster, and counts the bytes at that block's copy
     * of this barrier. Unlike a store and a cluster's barrier, this needs no fence. */
    HX_DEVICE void send(int block, void *target, const float4 &four) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                     "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(address_in(block, target)),
                     "r"(address_in(block, this)), "f"(four.x), "f"(four.y), "f"(four.z),
                     "f"(four.w)
                     : "memory");
    }

    /* Starts a TMA copy of a multiple of 16 aligned bytes that are read only once. */
    HX_DEVICE void start_copy(void *target, const void *source, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%1], [%2], %3, [%0], %4;" ::"r"(shared_address(this)),
                     "r"(shared_address(target)), "l"(source), "r"(bytes), "l"(evict_first())
                     : "memory");
    }

    HX_DEVICE void arrive_with_copy(void *target, const void *source, int bytes) {
        arrive_expecting(bytes);
        start_copy(target, source, bytes);
    }

    /* Phases count from 0, and phase -1 is over from the start. */
    HX_DEVICE bool is_over(int phase) {
        int over;
        asm volatile("{ .reg .pred over;"
                     "mbarrier.test_wait.parity.shared.b64 over, [%1], %2;"
                     "selp.b32 %0, 1, 0, over; }"
                     : "=r"(over)
                     : "r"(shared_address(this)), "r"(phase & 1)
                     : "memory");
        return over;
    }

    HX_DEVICE void await(int phase) {
#if __CUDA_ARCH__ >= 900
        asm volatile("{ .reg .pred over; again:"
                     "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
                     "@!over bra again; }" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
#else
        while (!is_over(phase)) {
            __nanosleep(20);
        }
#endif
    }
};
#endif

} // namespace hx

#endif
