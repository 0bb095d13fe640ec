/* The megakernel's last instruction, which copies results from their mailboxes to memory. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_EXPORT_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_EXPORT_CUH

#include "kernel/cuda/megakernel/block.cuh"

namespace hx {
namespace mega {

HX_DEVICE unsigned long long read_arrivals(const Launch &launch) {
    return *reinterpret_cast<const volatile unsigned long long *>(&launch.mailroom->arrivals);
}

HX_DEVICE void report_inputs_read(const Launch &launch) {
    sync_consumers();
    if (threadIdx.x == 0) {
        atomicAdd(&launch.mailroom->arrivals, 1);
    }
}

HX_DEVICE void load(const Export &op) {
    if (control().rank == 0) {
        prefetch_by_warp(op.values, op.count * (int)sizeof *op.values);
    }
}

HX_DEVICE bool is_overwritten(const Export &op, uint64_t covering, const float *place) {
    bool any = false;
#pragma unroll 1
    for (; covering; covering &= covering - 1) {
        const Export::Value &later = op.values[__ffsll((long long)covering) - 1];
#pragma unroll 1
        for (int token = 0; token < this_launch().tokens; token++) {
            any |= later.extent.has(place - (later.target.row + token * later.target.stride));
        }
    }
    return any;
}

HX_DEVICE void export_value(const Export &op, const Export::Value value) {
    constexpr int AT_ONCE = 4;
    const float *source = op.arena.row + value.source + control().token * value.source_stride;
    float *target = value.target.row + control().token * value.target.stride;
    const int step = this_launch().team.value * WARP;
#pragma unroll 1
    for (int first = control().rank * WARP; first < value.extent.floats; first += AT_ONCE * step) {
        Mail<float> mail[AT_ONCE];
        bool is_wanted[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int index = first + i * step + lane_id();
            is_wanted[i] =
                !is_overwritten(op, value.covering, target + index) & value.extent.has(index);
            if (is_wanted[i]) {
                mail[i].ask(source + index);
            }
        }
        await(mail);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (is_wanted[i]) {
                target[first + i * step + lane_id()] = mail[i].value;
            }
        }
    }
}

/* A warp takes each value. It may be bound for memory that other blocks have yet to read. */
HX_DEVICE void consume(const Export &op, int warp) {
    const unsigned long long everyone = (control().epoch + 1) * gridDim.x;
#pragma unroll 1
    for (int index = warp; index < op.count; index += CONSUMER_WARPS) {
        /* The shuffle tells the compiler that the lanes agree. */
        const Export::Value value = from_lane(op.values[index], 0);
        for (Patience patience; __any_sync(ALL_LANES, read_arrivals(this_launch()) < everyone);) {
            patience.spend();
        }
        export_value(op, value);
    }
}

} // namespace mega
} // namespace hx

#endif
