/* The ring's kernel for large tiles, which should be bound by the tensor cores. While one warpgroup
 * multiplies, the other two have time to spare. So one kernel serves every format and width, and a
 * step branches once on each. */
#include "kernel/cuda/matmul/ring_kernel.cuh"

namespace hx {
namespace {

/* Multiplies at the narrowest width that holds `count` pairs, found by bisection. */
template <int LEAST = LEAST_WIDE_PAIRS, int MOST = MOST_RING_PAIRS>
HX_DEVICE void multiply_step(RingSums<MOST_RING_PAIRS> &sums, const Fragments &fragments,
                             uint64_t input, int count) {
    constexpr int MIDDLE = (LEAST + MOST) / 2 / RING_PAIR_UNIT * RING_PAIR_UNIT;
    if constexpr (LEAST == MOST) {
        fragments.start_products<MOST>(sums, input);
        wgmma::await<0>();
    } else if (count <= MIDDLE) {
        multiply_step<LEAST, MIDDLE>(sums, fragments, input, count);
    } else {
        multiply_step<MIDDLE + RING_PAIR_UNIT, MOST>(sums, fragments, input, count);
    }
}

HX_DEVICE void unpack_step(Fragments &fragments, hx_type type, const LaneRows &rows,
                           const char *slab, int step) {
    const auto unpack = [&](auto format) {
        using F = decltype(format);
        constexpr unsigned STEPS = slab_shape<F>().steps;
        compute_now(step); /* or every format's addresses would precede the branch */
        int group = step % STEPS * 4 + threadIdx.x % 4;
        if constexpr (F::BLOCK_VALUES < TILE_DEPTH) {
            group = min(group, rows.last_from<F>(step / STEPS)); /* as in LaneQuarter */
        }
        LaneWeights<F> weights[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            weights[side].load(rows.in_slab<F>(slab, step / STEPS, side), group);
        }
        fragments.unpack(weights);
    };
    int searched = type;
    compute_now(searched);
    if (type == HX_Q4_K) { /* the commonest is spared the search */
        unpack(Q4_K{});
    } else {
        with_tensor_format((hx_type)searched, unpack);
    }
}

struct WideLoop {
    static constexpr int WIDTH = MOST_RING_PAIRS;
    static constexpr int STEPS = 1;

    static HX_DEVICE void multiply(RingSums<WIDTH> &sums, Consumer &consumer, const RingJob &job,
                                   const TilePlan &plan) {
        const LaneRows rows(job, uniform(plan.part));
        const hx_type type = (hx_type)uniform(plan.type);
        const int count = uniform(plan.count);
#pragma unroll 1
        do {
            consumer.await_stage();
            Fragments fragments;
            unpack_step(fragments, type, rows, consumer.slab(), consumer.stage_of_row);
            order_gathered_input(job);
            wgmma::pin(sums);
            multiply_step(sums, fragments, consumer.describe_stage(), count);
            wgmma::pin(sums);
            consumer.emptied().arrive_as_warp();
            consumer.next_stage();
            if ((++consumer.stage_of_row & (job.ring.slab_stages - 1)) == 0) {
                consumer.next_slab();
            }
        } while (consumer.stage_of_row < consumer.end_product);
    }
};

} // namespace

RingKernel wide_ring_kernel() {
    return ring_kernel<WideLoop>;
}

} // namespace hx
