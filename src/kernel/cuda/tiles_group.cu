/* Groups slots by expert, and cuts the groups into tiles, without the host. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/tiles.cuh"

namespace hx {
namespace {

/* Turns each expert's count into where its slots start, and lists its tiles. */
HX_DEVICE void list_tiles(const Tiled &job, int *counters, int groups) {
    int slots_before = 0;
    int tiles_before = 0;
    for (int start = 0; start < groups; start += SCAN_THREADS) {
        const int expert = start + threadIdx.x;
        const int count = expert < groups ? counters[expert] : 0;
        const int tile_count = (count + job.tile_slots - 1) / job.tile_slots;
        const Scanned<int> slots = scan_block(count);
        const Scanned<int> tiles = scan_block(tile_count);
        const int first = slots_before + slots.before;
        if (expert < groups) {
            counters[expert] = first;
        }
        for (int i = 0; i < tile_count; i++) {
            const int done = i * job.tile_slots;
            job.tiles[tiles_before + tiles.before + i] = {expert, first + done,
                                                          min(job.tile_slots, count - done)};
        }
        slots_before += slots.total;
        tiles_before += tiles.total;
    }
    for (int i = tiles_before + threadIdx.x; i < job.most_tiles; i += SCAN_THREADS) {
        job.tiles[i] = {};
    }
}

/* Calls visit(slot, expert) for this thread's slots, reading several ids at a time. */
template <typename Visit>
HX_DEVICE void for_each_slot(const Tiled &job, Visit visit) {
    constexpr int AHEAD = 8;
    for (int start = threadIdx.x; start < job.slots; start += AHEAD * SCAN_THREADS) {
        int experts[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            experts[i] = expert_of(job.args, min(start + i * SCAN_THREADS, job.slots - 1));
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            if (start + i * SCAN_THREADS < job.slots) {
                visit(start + i * SCAN_THREADS, experts[i]);
            }
        }
    }
}

/* A counting sort. The order within an expert varies from run to run, but no result depends on
 * where in a tile its slot stands. */
HX_DEVICE void sort_slots(const Tiled &job, int *counters) {
    const int groups = (int)job.args.experts + 1; /* the last holds the unused slots */
    for (int expert = threadIdx.x; expert < groups; expert += SCAN_THREADS) {
        counters[expert] = 0;
    }
    __syncthreads();
    for_each_slot(job, [&](int, int expert) { atomicAdd(&counters[expert], 1); });
    __syncthreads();
    list_tiles(job, counters, groups);
    __syncthreads();
    for_each_slot(job,
                  [&](int slot, int expert) { job.order[atomicAdd(&counters[expert], 1)] = slot; });
}

__global__ void __launch_bounds__(SCAN_THREADS)
    group_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ int counters[SHARED_COUNTERS];
    await_inputs(job, clock);
    if (job.args.experts < SHARED_COUNTERS) {
        sort_slots(job, counters);
    } else {
        sort_slots(job, job.counters);
    }
}

} // namespace

hx_status group_slots(hx_queue *queue, const Tiled &job) {
    return launch(queue, group_kernel, {1, SCAN_THREADS}, job);
}

} // namespace hx
