/* The Hopper tier's tiles: a persistent, warp-specialized kernel. One warpgroup fills a ring, and
 * each of three others unpacks 64 rows to F16 in registers, as wgmma's A operand. Pairs are wgmma's
 * N, so a tile with few of them does little arithmetic.
 *
 * `Loop` supplies the WIDTH of the widest tile, the STEPS of a stage, and multiply(), which goes
 * through a tile's stages. */
#ifndef HX_KERNEL_CUDA_MATMUL_RING_KERNEL_CUH
#define HX_KERNEL_CUDA_MATMUL_RING_KERNEL_CUH

#include "kernel/cuda/matmul/lane_weights.cuh"
#include "kernel/cuda/matmul/ring_producer.cuh"
#include "kernel/cuda/matmul/ring_results.cuh"
#include "kernel/cuda/wgmma.cuh"

namespace hx {

/* Lets the compiler know that a warp's lanes agree on a value. */
HX_DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

template <typename F>
__host__ __device__ constexpr SlabShape slab_shape() {
    return {F::BLOCK_VALUES, sizeof(typename F::Block)};
}

/* A lane's two rows of a tile. */
class LaneRows {
    int rows_at[2]; /* in a slab */
    int skews[2];   /* at their starts */
    int last_group;

  public:
    HX_DEVICE LaneRows(const RingJob &ring_job, int part)
        : last_group((int)ring_job.tiled.args.columns / GROUP - 1) {
        const Tiled &job = ring_job.tiled;
        const Boxes &boxes = ring_job.ring.boxes[part];
        const int row = own_side_row(), in_box = row >> boxes.side_bits;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int box = row + (side - in_box) * (1 << boxes.side_bits);
            rows_at[side] = box * boxes.stride + in_box * boxes.row_stride;
            skews[side] = (job.fused_gate ? row : 2 * row + side) * (job.row_bytes[part] & 15);
            compute_now(rows_at[side], skews[side]);
        }
    }

    /* Where a side's row starts in slab `index` of the matrix. */
    template <typename F>
    HX_DEVICE const char *in_slab(const char *slab, int index, int side) const {
        return slab + rows_at[side] +
               (slab_shape<F>().most_skew ? (skews[side] + index * slab_shape<F>().bytes) & 15 : 0);
    }

    /* The last group of the row, counted from that slab's first. */
    template <typename F>
    HX_DEVICE int last_from(int index) const {
        return last_group - index * slab_shape<F>().steps * (TILE_DEPTH / GROUP);
    }
};

/* The A operands of a step. */
struct Fragments {
    static constexpr int COUNT = TILE_DEPTH / 16;
    uint32_t at[COUNT][4];

    template <typename F>
    HX_DEVICE void unpack(const LaneWeights<F> (&weights)[2]) {
#pragma unroll
        for (int i = 0; i < 4 * COUNT; i++) {
            at[i / 4][i % 4] = weights[i % 2].two_halves(i / 2);
        }
    }

    template <int WIDTH, typename Sums>
    HX_DEVICE void start_products(Sums &sums, uint64_t input) const {
        wgmma::begin();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            wgmma::multiply<WIDTH>(sums, at[i], input + swizzled<8>(0, 2 * i) / 16);
        }
        wgmma::commit();
    }
};

/* wgmma sees what cp.async wrote only after a fence, and the producer doesn't wait to make one. */
HX_DEVICE void order_gathered_input(const RingJob &job) {
    if (!job.tiled.staged_input) {
        fence_async_proxy();
    }
}

/* A consumer's place in the ring, and in its tile. */
struct Consumer : RingCursor {
    int stage_of_row, end_product;

    using RingCursor::RingCursor;

    HX_DEVICE void await_stage() {
        filled().await(lap);
    }

    HX_DEVICE uint64_t describe_stage() const {
        return ring.stage_descriptor + wgmma::place_of(stage());
    }

    /* Stages that only pad the last slab, and all of a tile that has no rows for this warpgroup. */
    HX_DEVICE void pass_stages(const TilePlan &plan) {
        const bool has_slabs = end_product > uniform(plan.first_stage);
        for (const int end = uniform(plan.end_stage); stage_of_row < end;) {
            await_stage();
            emptied().arrive_as_warp();
            next_stage();
            if ((++stage_of_row & (ring.slab_stages - 1)) == 0 && has_slabs) {
                next_slab();
            }
        }
    }
};

template <typename Loop>
HX_DEVICE void consume(const RingJob &job, char *shared) {
    const int first_own_row = uniform(threadIdx.x / WARPGROUP * (job.tiled.fused_gate ? 32 : 64));
    for (Consumer consumer(job.ring, shared);; consumer.next_record()) {
        consumer.await_stage();
        TileRecord &record = consumer.record();
        if (uniform(record.count) == 0) {
            return;
        }
        consumer.stage_of_row = uniform(record.first_stage);
        consumer.end_product = uniform(record.end_product);
        RingSums<Loop::WIDTH> sums = {};
        if (consumer.stage_of_row < consumer.end_product && first_own_row < uniform(record.rows)) {
            Loop::multiply(sums, consumer, job, record);
        }
        consumer.pass_stages(record);
        ResultWriter<Loop::WIDTH>(job, record).write(sums);
        __syncwarp();
    }
}

/* Each of the first warps takes a barrier or a map, since a warp would do several in turn. */
HX_DEVICE void open_ring(const RingJob &job, RingHeader &header) {
    static_assert(MOST_STAGES + HX_MATMUL_MAX_PARTS <= RING_THREADS / WARP);
    const int warp = uniform(warp_id());
    if (lane_id() == 0 && warp < MOST_STAGES) {
        header.filled[warp].expect(WARPGROUP + WARPGROUP / WARP);
        header.emptied[warp].expect(CONSUMER_THREADS / WARP);
        if (warp == 0) {
            header.unheeded.expect(CONSUMER_THREADS / WARP);
        }
        fence_async_proxy();
    } else if (lane_id() == 0 && job.ring.boxes[warp - MOST_STAGES].stride > 0) {
        prefetch_tensor_map(job.maps[warp - MOST_STAGES]);
    }
    __syncthreads();
}

/* The narrowest tiles leave a quarter of the registers free. The short kernels before and after can
 * then share the multiprocessor, so that PDL hides each one's launch. */
template <int WIDTH>
struct Registers {
    static constexpr bool SPARING = WIDTH == NARROW_PAIRS[0];
    static constexpr int THREADS_THAT_FIT = SPARING ? RING_THREADS * 5 / 4 : RING_THREADS;
    static constexpr int PRODUCER = SPARING ? 48 : 56;
    static constexpr int CONSUMER = SPARING ? 112 : 152;
};

template <typename Loop>
__global__ void __launch_bounds__(Registers<Loop::WIDTH>::THREADS_THAT_FIT, 1)
    ring_kernel(const __grid_constant__ RingJob job, uint64_t *clock) {
    using Own = Registers<Loop::WIDTH>;
    extern __shared__ __align__(1024) char shared[];
    open_ring(job, *reinterpret_cast<RingHeader *>(shared));
    if (uniform(threadIdx.x) >= CONSUMER_THREADS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Own::PRODUCER));
        Producer<Loop::WIDTH, Loop::STEPS>(job, shared).run(clock);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Own::CONSUMER));
        pdl_wait(job, clock);
        consume<Loop>(job, shared);
    }
}

} // namespace hx

#endif
