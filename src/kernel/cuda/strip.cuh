/* A strip: the few whole rows of weights that one warp copies to shared memory and multiplies by a
 * vector. */
#ifndef HX_KERNEL_CUDA_STRIP_CUH
#define HX_KERNEL_CUDA_STRIP_CUH

#include "format/format.h"
#include "kernel/cuda/signal.cuh"

namespace hx {

/* 2^this lanes share a row. Each takes about 256 weights, and fewer of the wide formats. */
inline int lane_bits_for(int64_t columns, int64_t row_bytes) {
    constexpr int LANE_BYTES = 272;
    const int64_t lanes =
        hx_max(hx_ceil_div(columns, HX_MAX_BLOCK_VALUES), hx_ceil_div(row_bytes, LANE_BYTES));
    int bits = 0;
    while (1 << bits < hx_min(lanes, WARP)) {
        bits++;
    }
    return bits;
}

inline int strip_buffer_bytes(int lane_bits, int64_t row_bytes) {
    return (int)hx_round_up((WARP >> lane_bits) * row_bytes + 15, 16);
}

/* Hands out offsets in a block's shared memory. */
struct SharedLayout {
    int used = 0;

    int take(int64_t bytes) {
        const int at = used;
        used += (int)hx_round_up(bytes, 16);
        return at;
    }
};

/* A warp's copies, one at a time. */
struct StripCopier {
    Signal *signal;
    bool bulk; /* Hopper's copy engine makes them */

    HX_DEVICE void prepare() const {
#if __CUDA_ARCH__ >= 900
        if (bulk && lane_id() == 0) {
            signal->expect(1);
        }
        __syncwarp();
#endif
    }

    /* The bytes keep their offset from a multiple of 16, which is the result. A few that follow
     * them may come too, unless they are the `last` of their matrix. */
    HX_DEVICE int start(char *target, const char *source, int bytes, bool last) const {
        const int skew = (int)(reinterpret_cast<uintptr_t>(source) & 15);
        const int end = (skew + bytes + (last ? 0 : 15)) & ~15;
        source -= skew;
        if (end < skew + bytes && lane_id() == 0) {
            copy_last_bytes(target + end, source + end, skew + bytes - end);
        }
#if __CUDA_ARCH__ >= 900
        if (bulk) {
            if (lane_id() == 0) {
                signal->arrive_with_copy(target, source, end);
            }
            return skew;
        }
#endif
#pragma unroll 4
        for (int offset = 16 * lane_id(); offset < end; offset += 16 * WARP) {
            copy_async(target + offset, source + offset);
        }
        return skew;
    }

    /* `round` counts the warp's earlier copies. */
    HX_DEVICE void await([[maybe_unused]] int round) const {
#if __CUDA_ARCH__ >= 900
        if (bulk) {
            return signal->await(round);
        }
#endif
        await_copies();
        __syncwarp();
    }
};

} // namespace hx

#endif
