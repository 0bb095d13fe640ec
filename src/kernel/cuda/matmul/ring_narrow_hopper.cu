/* The ring's kernels for small expert groups, which should be bound by memory. Any instruction that
 * their loop spends on something other than unpacking shows in the time, so each has one format and
 * one width, and a stage is a whole slab. */
#include "kernel/cuda/matmul/ring_kernel.cuh"

namespace hx {
namespace {

template <typename F, int PAIRS>
struct NarrowLoop {
    static constexpr int WIDTH = PAIRS;
    static constexpr int STEPS = 2;

    /* Unpacks each step while the tensor cores multiply the one before. */
    static HX_DEVICE void multiply(RingSums<WIDTH> &sums, Consumer &consumer, const RingJob &job,
                                   const TilePlan &plan) {
        const LaneRows rows(job, uniform(plan.part));
        Mbarrier *previous = &consumer.header().unheeded;
        wgmma::pin(sums);
#pragma unroll 1
        do {
            consumer.await_stage();
            order_gathered_input(job);
            const auto quarter_of = [&](int side) -> LaneQuarter<F> {
                const int index = consumer.stage_of_row;
                return {rows.in_slab<F>(consumer.slab(), index, side), (int)(threadIdx.x % 4),
                        rows.last_from<F>(index)};
            };
            const LaneQuarter<F> sides[2] = {quarter_of(0), quarter_of(1)};
            const LaneWeights<F> weights[STEPS][2] = {{sides[0].group(0), sides[1].group(0)},
                                                      {sides[0].group(1), sides[1].group(1)}};
            const uint64_t input = consumer.describe_stage();
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                Fragments fragments;
                fragments.unpack(weights[step]);
                fragments.start_products<WIDTH>(sums, input + step * WIDTH / 8 * OCTET_BYTES / 16);
                wgmma::await<1>();
                if (step == 0) {
                    previous->arrive_as_warp();
                }
            }
            previous = &consumer.emptied();
            consumer.next_stage();
            consumer.next_slab();
        } while (++consumer.stage_of_row < consumer.end_product);
        wgmma::await<0>();
        wgmma::pin(sums);
        previous->arrive_as_warp();
    }
};

template <typename F>
RingKernel kernel_of(int tile_pairs) {
    if constexpr (has_narrow_kernels(F::TYPE)) {
        return tile_pairs == NARROW_PAIRS[0] ? ring_kernel<NarrowLoop<F, NARROW_PAIRS[0]>>
                                             : ring_kernel<NarrowLoop<F, NARROW_PAIRS[1]>>;
    } else {
        return nullptr;
    }
}

} // namespace

RingKernel narrow_ring_kernel(hx_type type, int tile_pairs) {
#define HX_KERNEL_CASE(NAME, name, values)                                                         \
    case HX_##NAME:                                                                                \
        return kernel_of<HX_FORMAT_TYPE(NAME, name, values)>(tile_pairs);
    switch (type) { HX_FORMATS(HX_KERNEL_CASE) }
#undef HX_KERNEL_CASE
    return nullptr;
}

} // namespace hx
