/* What sampling builds on a team: the threads, of one block or several, that take one row.
 *
 * A row is cut into runs of four tokens, which are dealt to the team's threads in turns, and padded
 * with impossible tokens to a multiple of TURNS_AHEAD turns. A Team has:
 *   BLOCKS, BLOCK_THREADS   its shape
 *   post(message)           sends lane 0's message, and gives those of all warps once they are in
 *   histogram()             this block's counters, one for each thread of the team
 *   bucket_total()          waits for the team, and adds up the blocks' counters for this thread
 * and a Team::Values, the block's part of the row, has:
 *   await()                 to call before the rest
 *   quad(thread, turn)      the run of a thread of this warp
 *   load(quads, turn)       this thread's runs of the next TURNS_AHEAD turns
 *   make_writable(scratch)  lets values change after a barrier, without changing the input
 *   find(token)             where a token's value is then, or NULL if another block has it */
#ifndef HX_KERNEL_CUDA_SAMPLING_TEAM_CUH
#define HX_KERNEL_CUDA_SAMPLING_TEAM_CUH

#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/ranking.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

constexpr int TURNS_AHEAD = 4;

template <int BLOCK_COUNT, int THREADS_OF_BLOCK>
struct TeamShape {
    static constexpr int BLOCKS = BLOCK_COUNT;
    static constexpr int BLOCK_THREADS = THREADS_OF_BLOCK;
    static constexpr int THREADS = BLOCKS * BLOCK_THREADS;
    static constexpr int WARPS = THREADS / WARP;

    static HX_DEVICE int row() {
        return blockIdx.x / BLOCKS;
    }

    /* The place in the team of one of this block's threads. */
    static HX_DEVICE int member(int thread = threadIdx.x) {
        return blockIdx.x % BLOCKS * BLOCK_THREADS + thread;
    }

    static HX_DEVICE int first_token(int thread, int turn) {
        return 4 * (turn * THREADS + member(thread));
    }

    static __host__ HX_DEVICE int turns_of(int length) {
        return (length - 1) / (4 * THREADS * TURNS_AHEAD) * TURNS_AHEAD + TURNS_AHEAD;
    }
};

/* A value from each warp of a team, spread over the lanes in order. */
template <typename Team, typename T>
struct OfWarps {
    static constexpr int COUNT = Team::WARPS / WARP;
    T at[COUNT];
};

/* All threads of the team call this together, with one value in each warp. */
template <typename Team, typename T>
HX_DEVICE OfWarps<Team, T> exchange(Team &team, const T &value) {
    static_assert(sizeof value <= sizeof(uint4));
    uint4 message = {};
    memcpy(&message, &value, sizeof value);
    const uint4 *messages = team.post(message);
    OfWarps<Team, T> all;
#pragma unroll
    for (int i = 0; i < all.COUNT; i++) {
        message = messages[lane_id() * all.COUNT + i];
        memcpy(&all.at[i], &message, sizeof value);
    }
    return all;
}

/* Gives every thread the key of the one warp whose key is not 0. */
template <typename Team>
HX_DEVICE uint64_t broadcast(Team &team, uint64_t key) {
    for (const uint64_t other : exchange(team, key).at) {
        key |= other;
    }
    return (uint64_t)__reduce_or_sync(ALL_LANES, (uint32_t)(key >> 32)) << 32 |
           __reduce_or_sync(ALL_LANES, (uint32_t)key);
}

/* The sum of the counts of the team's lower threads. */
template <typename Team>
HX_DEVICE int count_before(Team &team, int count) {
    const Scanned<int> lanes = scan_warp(count);
    const auto warps = exchange(team, lanes.total);
    int lower = 0;
#pragma unroll
    for (int i = 0; i < warps.COUNT; i++) {
        lower += lane_id() * warps.COUNT + i < team.member() / WARP ? warps.at[i] : 0;
    }
    return __reduce_add_sync(ALL_LANES, lower) + lanes.before;
}

/* Calls visit(quad, first token) for each of this thread's runs. */
template <typename Values, typename Visit>
HX_DEVICE void for_each_run(const Values &values, Visit visit) {
#pragma unroll 1
    for (int turn = 0; turn < values.turns; turn += TURNS_AHEAD) {
        Quad quads[TURNS_AHEAD];
        values.load(quads, turn);
#pragma unroll
        for (int i = 0; i < TURNS_AHEAD; i++) {
            visit(quads[i], Values::Shape::first_token(threadIdx.x, turn + i));
        }
    }
}

} // namespace hx

#endif
