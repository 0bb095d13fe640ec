/* The warpgroup that fills the ring. It knows nothing of formats, and runs ahead across tiles. */
#ifndef HX_KERNEL_CUDA_MATMUL_RING_PRODUCER_CUH
#define HX_KERNEL_CUDA_MATMUL_RING_PRODUCER_CUH

#include "kernel/cuda/formats/group.cuh"
#include "kernel/cuda/matmul/ring.cuh"

namespace hx {

HX_DEVICE void sync_producer() {
    asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUP) : "memory");
}

/* ---- Planning a tile ------------------------------------------------------------------------ */

HX_DEVICE void plan_sides(TilePlan &plan, const Tiled &job, const Tile &tile) {
    const int expert = tile.pairs.expert;
    float scales[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const int part = job.fused_gate ? side : tile.part;
        const int64_t row = tile.first_row + (job.fused_gate ? 0 : side);
        const hx_weights &weights = job.args.weights[part];
        const bool biased = weights.bias && !job.products && tile.used(job);
        plan.biases[side] = biased ? weights.bias + (expert * weights.rows + row) : nullptr;
        scales[side] = weight_scale_of(job.args, part, expert);
    }
    plan.scales = {scales[0], scales[1]};
}

HX_DEVICE void plan_tile(TilePlan &plan, const RingJob &ring_job, int64_t index) {
    const Tiled &job = ring_job.tiled;
    const Destination &destination = ring_job.destination;
    Tile tile(job, (int)min(index, (int64_t)ring_job.tiles - 1));
    tile.find_pairs(job);
    plan.count = index < ring_job.tiles ? tile.pairs.count : 0;
    plan.part = tile.part;
    plan.expert = tile.pairs.expert;
    plan.type = job.args.weights[tile.part].type;
    plan.first_row = tile.first_row;
    plan.rows = (int)job.args.weights[tile.part].rows - tile.first_row;
    plan.first = tile.first;

    const Ring &ring = ring_job.ring;
    const int stages = job.padded_columns / TILE_DEPTH >> (ring.stage_steps - 1);
    const int slabs = (stages + ring.slab_stages - 1) >> (ring.slab_stages - 1);
    const bool multiplies = plan.count > 0 && tile.used(job);
    plan.first_stage = tile.split_bound(job, slabs, 0) * ring.slab_stages;
    plan.end_stage =
        multiplies ? tile.split_bound(job, slabs, 1) * ring.slab_stages : plan.first_stage + 1;
    plan.end_product = multiplies ? min(plan.end_stage, stages) : plan.first_stage;

    plan_sides(plan, job, tile);
    plan.results = destination.data + tile.split * destination.split_stride +
                   (first_column_of(job.args, tile.part) + tile.first_row) *
                       (destination.type == HX_F32 ? 4 : 2);
}

/* ---- Copying -------------------------------------------------------------------------------- */

/* A thread's box of each of a tile's slabs, if it has one. The warps take turns at them. */
class SlabCopier {
    const CUtensorMap *map;
    int first_byte, first_row, expert;
    int slab_row_bytes;
    int target_at;
    int warp_bytes; /* that this warp's boxes hold */
    bool has_box;

    HX_DEVICE int start_of(int index) const {
        return (first_byte + index * slab_row_bytes) & ~15;
    }

  public:
    HX_DEVICE SlabCopier(const RingJob &ring_job, const TilePlan &plan, int thread)
        : expert(plan.expert) {
        constexpr int WARPS = WARPGROUP / WARP;
        const Tiled &job = ring_job.tiled;
        const Boxes &boxes = ring_job.ring.boxes[plan.part];
        const int count = 2 << boxes.side_bits, box = thread % WARP * WARPS + thread / WARP;
        const int side = box >> boxes.side_bits, turn = box - (side << boxes.side_bits);
        has_box = box < count;
        map = ring_job.maps + (job.fused_gate ? side : plan.part);
        first_byte = (job.fused_gate ? turn : 2 * turn + side) * job.row_bytes[plan.part];
        first_row = plan.first_row >> boxes.fold_bits;
        slab_row_bytes = boxes.slab_row_bytes;
        target_at = box * boxes.stride;
        warp_bytes = (count + WARPS - 1 - thread / WARP) / WARPS * boxes.rows() * boxes.row_stride;
    }

    /* Gives the bytes that the warp must tell the barrier to expect. */
    HX_DEVICE int copy(char *slab, int index, Mbarrier &barrier) const {
        if (has_box) {
            copy_box(slab + target_at, *map, start_of(index), first_row, expert, barrier);
        }
        return warp_bytes;
    }

    HX_DEVICE void prefetch(int index) const {
        if (has_box) {
            prefetch_box(*map, start_of(index), first_row, expert);
        }
    }
};

/* A stage has room for WIDTH pairs at most, and for STEPS steps. */
template <int WIDTH, int STEPS>
class Producer {
    static constexpr int SHARE = (WIDTH + WARPGROUP - 1) / WARPGROUP;

    const RingJob &ring_job;
    const Tiled &job;
    const Ring &ring;
    RingCursor cursor;
    const int thread = threadIdx.x % WARPGROUP;
    int own_pairs[SHARE]; /* of the next tile, which are read while this one is copied */

    /* Each lane of one warp plans a tile, which takes no longer than planning one. */
    HX_DEVICE void plan_tiles(int first_turn) const {
        sync_producer();
        if (thread < WARP) {
            plan_tile(cursor.header().plans[thread], ring_job,
                      blockIdx.x + (int64_t)(first_turn + thread) * gridDim.x);
        }
        sync_producer();
    }

    HX_DEVICE void fetch_pairs(int first) {
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const int place = first + min(thread + i * WARPGROUP, job.tile_pairs - 1);
            own_pairs[i] = job.order ? job.order[place] : place;
        }
    }

    /* Input rows are listed in the order in which gather_input() needs them. */
    HX_DEVICE void write_record(const TilePlan &plan) const {
        TileRecord &record = cursor.record();
        if (thread < sizeof plan / sizeof(int)) {
            reinterpret_cast<int *>(&record)[thread] = reinterpret_cast<const int *>(&plan)[thread];
        }
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const unsigned index = thread + i * WARPGROUP;
            if (index < plan.count) {
                const int row = job.input_row(own_pairs[i]);
                record.pairs(job)[index] = own_pairs[i];
                record.input_rows()[index / 32 * 32 + index % 8 * 4 + index / 8 % 4] = row;
                copy_word_async(record.factors(job) + index, job.factors + row,
                                plan.end_product > plan.first_stage);
            }
        }
        sync_producer();
    }

    /* Each thread copies one chunk of each step, of one pair in each octet. */
    HX_DEVICE void gather_input(int count, int stage) const {
        const int own = thread / 16, chunk = thread % 16;
        const char *source =
            reinterpret_cast<const char *>(job.halves + (stage * STEPS * TILE_DEPTH + chunk * 8));
        const uint4 *rows = reinterpret_cast<const uint4 *>(cursor.record().input_rows()) + own;
        char *target = cursor.stage() + swizzled<8>(own, chunk);
        const unsigned row_bytes = job.padded_columns * sizeof(__half);
        /* It seems to depend on the stage, or the compiler would keep every comparison's result. */
        const int left = count - own + (stage >> 31);
        compute_now(source);
        uint4 next = rows[0];
#pragma unroll
        for (int first = 0; first < WIDTH; first += 32) {
            if (first > 0 && first >= count) {
                break;
            }
            const auto four = bit_cast<Words<4>>(next);
            next = rows[first / 4 + 8];
#pragma unroll
            for (int i = 0; i < 4 && first + 8 * i < WIDTH; i++) {
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    copy_async_if(first + 8 * i < left,
                                  target + ((step * WIDTH + first) / 8 + i) * OCTET_BYTES,
                                  source + (uint64_t)four.at[i] * row_bytes +
                                      step * TILE_DEPTH * sizeof(__half));
                }
            }
        }
    }

    /* Gives the bytes that this thread must tell the barrier to expect. */
    HX_DEVICE int copy_staged_input(const TilePlan &plan, int stage) const {
        const int bytes = (plan.count + 7) / 8 * OCTET_BYTES;
        /* The last warps have the fewest boxes. */
        const int step = WARPGROUP / WARP - 1 - thread / WARP;
        if (thread % WARP != 0 || step >= STEPS) {
            return 0;
        }
        const char *tile =
            reinterpret_cast<const char *>(job.halves + (int64_t)plan.first * job.padded_columns);
        copy_bulk(cursor.stage() + step * ring.step_bytes,
                  tile + (int64_t)(stage * STEPS + step) * ring.step_bytes, bytes, cursor.filled());
        return bytes;
    }

    HX_DEVICE void await_stage() const {
        cursor.emptied().await(cursor.lap - 1);
    }

    HX_DEVICE void copy_stages(const TilePlan &plan) {
        const SlabCopier weights(ring_job, plan, thread);
        const int count = plan.count, end_stage = plan.end_stage, end_product = plan.end_product;
        const int slab_bits = STEPS > 1 ? 0 : ring.slab_stages - 1;
        for (int stage = plan.first_stage;; await_stage()) {
            int bytes = 0;
            if (stage < end_product) {
                if ((stage & slab_bits) == 0) {
                    bytes = weights.copy(cursor.slab(), stage >> slab_bits, cursor.filled());
                    cursor.next_slab();
                }
                if (job.staged_input) {
                    bytes += copy_staged_input(plan, stage);
                } else {
                    gather_input(count, stage);
                }
            }
            cursor.filled().arrive_when_copied();
            if (thread % WARP == 0) {
                cursor.filled().arrive_expecting(bytes);
            }
            cursor.next_stage();
            if (++stage == end_stage) {
                return;
            }
        }
    }

    HX_DEVICE void prefetch_first_slabs(const TilePlan &plan) const {
        const SlabCopier weights(ring_job, plan, thread);
        const int end = min(plan.end_product, plan.first_stage + ring.stages);
        for (int stage = plan.first_stage; stage < end; stage += ring.slab_stages) {
            weights.prefetch(stage >> (ring.slab_stages - 1));
        }
    }

    /* Unless the kernel ahead groups the pairs, only the input needs to wait for it. */
    HX_DEVICE void start(uint64_t *clock) {
        if (job.sorters > 0) {
            pdl_wait(ring_job, clock);
        }
        fetch_pairs(Tile(job, blockIdx.x).first);
        plan_tiles(0);
        if (job.sorters == 0) {
            prefetch_first_slabs(cursor.header().plans[0]);
            pdl_wait(ring_job, clock);
        }
    }

  public:
    HX_DEVICE Producer(const RingJob &ring_job, char *shared)
        : ring_job(ring_job), job(ring_job.tiled), ring(ring_job.ring), cursor(ring, shared) {}

    HX_DEVICE void run(uint64_t *clock) {
        constexpr int TURNS = WARP - 1; /* the last plan is only for fetching its pairs */
        start(clock);
        for (int turn = 0;; plan_tiles(turn += TURNS)) {
#pragma unroll 1
            for (int i = 0; i < TURNS; i++, cursor.next_record()) {
                const TilePlan *plan = cursor.header().plans + i;
                await_stage();
                write_record(*plan);
                fetch_pairs(plan[1].first);
                copy_stages(*plan);
                if (plan->count == 0) {
                    return await_copies();
                }
            }
        }
    }
};

} // namespace hx

#endif
