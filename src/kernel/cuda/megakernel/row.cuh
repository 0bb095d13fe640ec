/* For the instructions in which a block takes whole rows. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ROW_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ROW_CUH

#include "kernel/cuda/block_sums.cuh"
#include "kernel/cuda/megakernel/block.cuh"

namespace hx {
namespace mega {

/* A thread's part of a row. It is 0 past the row's end, and if there is no row. */
struct RowPart {
    Mail<Quad> quads[ROW_QUADS];

    static HX_DEVICE int column(int i) {
        return 4 * (threadIdx.x + i * CONSUMERS);
    }

    RowPart() = default;

    HX_DEVICE RowPart(const float *row, int columns) {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            if (row && column(i) < columns) {
                quads[i].ask(row + column(i));
            }
        }
    }

    HX_DEVICE float times(const RowPart &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            sum = dot(quads[i].value, other.quads[i].value, sum);
        }
        return sum;
    }

    HX_DEVICE void scale(const RowPart &weights, float factor) {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            quads[i].value = quads[i].value * weights.quads[i].value * factor;
        }
    }

    /* A norm without weights changes nothing. Each of an instruction's norms has its own number. */
    HX_DEVICE void normalize(const hx_norm &norm, const RowPart &weights, int columns, int number) {
        if (!norm.weight) {
            return;
        }
        float *parts = shared_at<float>(this_launch().layout.results_at) + number * CONSUMER_WARPS;
        const float factor = norm_factor(norm, sum_warps(parts, sum_lanes(times(*this))), columns);
        scale(weights, factor);
    }

    HX_DEVICE void add(const RowPart &other, float scale) {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            quads[i].value = (quads[i].value + other.quads[i].value) * scale;
        }
    }

    HX_DEVICE void publish_to(float *row, int columns) const {
#pragma unroll
        for (int i = 0; i < ROW_QUADS; i++) {
            if (row && column(i) < columns) {
                publish(row + column(i), quads[i].value);
            }
        }
    }
};

/* Sums over all consumers, with one barrier for each call. */
class RowSums {
    int turn = 0;

  public:
    HX_DEVICE RowSums() {
        sync_consumers(); /* the instruction ahead may still be reading its results */
    }

    template <int COUNT>
    HX_DEVICE void sum(Quad (&terms)[COUNT]) {
        static_assert(COUNT <= MOST_SUMMED_QUADS);
        Quad(&own)[MOST_SUMMED_QUADS][CONSUMER_WARPS] =
            (*shared_at<WarpSums>(this_launch().layout.results_at))[turn ^= 1];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            leave_warp_sums(terms[i], own[i]->at);
        }
        sync_consumers();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            terms[i] = collect_warp_sums(own[i]->at, CONSUMER_WARPS);
        }
    }
};

} // namespace mega
} // namespace hx

#endif
