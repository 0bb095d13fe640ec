/* Grouping token-expert pairs in padded blocks, and the way back. Each thread block reads all of
 * the input, which is small and in L2, and writes its own part of the result, so that one launch is
 * enough. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/launch.cuh"

namespace hx {
namespace {

constexpr int THREADS = 1024;
constexpr int BATCH = 8; /* loads that a thread has in flight */

/* Calls visit(index, value) for `first`, `first + step` and so on, in whole batches, so that the
 * lanes of a warp stay together. Values from `end` on are -1. */
template <typename Visit>
HX_DEVICE void for_each(const int32_t *values, int first, int end, int step, Visit visit) {
    for (; first - lane_id() < end; first += BATCH * step) {
        int batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            batch[i] = first + i * step < end ? values[first + i * step] : -1;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            visit(first + i * step, batch[i]);
        }
    }
}

HX_DEVICE void fill(int32_t *values, int first, int end, int value) {
    for (int i = first + (int)threadIdx.x; i < end; i += THREADS) {
        values[i] = value;
    }
}

/* Thread block e lists expert e, and one more fills the rest. To keep the pairs in order, each
 * warp takes a run of them. */
__global__ void __launch_bounds__(THREADS)
    group_kernel(const __grid_constant__ hx_slot_blocks_args args, uint64_t *clock) {
    extern __shared__ int counts[]; /* of the lower experts */
    const int expert = blockIdx.x, slots = (int)args.slots, size = (int)args.block_size;
    const int run = (slots + THREADS - 1) / THREADS * WARP;
    const int first = warp_id() * run + lane_id(), end = min(slots, (warp_id() + 1) * run);
    const auto blocks_for = [&](int count) { return (count + size - 1) / size; };
    fill(counts, 0, expert, 0);
    pdl_wait(args, clock);
    __syncthreads();

    int own = 0;
    for_each(args.expert_ids, first, end, WARP, [&](int, int id) {
        own += id == expert;
        if ((unsigned)id < (unsigned)expert) {
            atomicAdd(&counts[id], 1);
        }
    });
    const Scanned<int> members = scan_block(own);
    int lower = 0;
    for (int id = threadIdx.x; id < expert; id += THREADS) {
        lower += blocks_for(counts[id]);
    }
    const int block = scan_block(lower).total;

    if (expert == args.experts) {
        *args.length = block * size;
        fill(args.list, block * size, (int)args.capacity, slots);
        return fill(args.block_experts, block, blocks_for((int)args.capacity), -1);
    }
    const int end_block = block + blocks_for(members.total);
    fill(args.list, block * size + members.total, end_block * size, slots);
    fill(args.block_experts, block, end_block, expert);
    int next = block * size + __shfl_sync(ALL_LANES, members.before, 0);
    for_each(args.expert_ids, first, end, WARP, [&](int slot, int id) {
        const unsigned lanes = __ballot_sync(ALL_LANES, id == expert);
        if (id == expert) {
            args.list[next + __popc(lanes & ((1U << lane_id()) - 1))] = slot;
        }
        next += __popc(lanes);
    });
}

/* Each thread block has a range of pairs. It first notes where they stand in the list, so that the
 * reads of their experts don't hold up the search. */
__global__ void __launch_bounds__(THREADS)
    ungroup_kernel(const __grid_constant__ hx_slot_blocks_args args, uint64_t *clock) {
    const int range = ((int)args.slots + gridDim.x - 1) / gridDim.x;
    const int first = blockIdx.x * range, end = min((int)args.slots, first + range);
    pdl_wait(args, clock);
    const int length = min(*args.length, (int)args.capacity);
    fill(args.expert_ids, first, end, -1);
    __syncthreads();
    for_each(args.list, threadIdx.x, length, THREADS, [&](int place, int slot) {
        if (slot >= first && slot < end) {
            args.expert_ids[slot] = place;
        }
    });
    __syncthreads();
    for (int slot = first + threadIdx.x; slot < end; slot += THREADS) {
        const int place = args.expert_ids[slot];
        args.expert_ids[slot] = place < 0 ? -1 : args.block_experts[place / (int)args.block_size];
    }
}

} // namespace

hx_status group_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    return launch(queue, group_kernel, {args->experts + 1, THREADS, args->experts * sizeof(int)},
                  *args);
}

hx_status ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    const int64_t blocks = hx_min(hx_ceil_div(args->slots, THREADS), gpu_of(queue).multiprocessors);
    return launch(queue, ungroup_kernel, {blocks, THREADS}, *args);
}

} // namespace hx
