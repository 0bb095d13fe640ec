/* Sampling by a cluster of blocks, which holds its row in shared memory after one read. */
#include "kernel/cuda/mbarrier.cuh"
#include "kernel/cuda/sampling/kernel.cuh"

namespace hx {
namespace {

using ClusterShape = TeamShape<8, 256>;

/* One block gets through a shorter row in a single batch of loads. */
constexpr int LEAST_VOCABULARY = 16 * 1024 + 1;

/* A block's shared memory. Its part of the row follows. */
struct Shared {
    uint4 messages[2][ClusterShape::WARPS];
    uint64_t barriers[2];
    int histogram[ClusterShape::THREADS];
};

HX_DEVICE Shared &shared() {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Shared *>(memory);
}

size_t shared_bytes(int64_t vocabulary) {
    return sizeof(Shared) +
           sizeof(Quad) * ClusterShape::BLOCK_THREADS * ClusterShape::turns_of((int)vocabulary);
}

HX_DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

HX_DEVICE void copy_value_async(float *target, const float *source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)),
                 "l"(source)
                 : "memory");
}

struct HeldValues {
    using Shape = ClusterShape;
    int turns;

    static HX_DEVICE Quad &quad(int thread, int turn) {
        return reinterpret_cast<Quad *>(&shared() + 1)[turn * Shape::BLOCK_THREADS + thread];
    }

    HX_DEVICE HeldValues(const float *row, int length, float padding)
        : turns(Shape::turns_of(length)) {
        const int whole_end = holds_aligned_quads(row, HX_F32) ? length - 3 : 0;
        int turn = 0;
#pragma unroll 2
        for (; Shape::first_token(threadIdx.x, turn) < whole_end; turn++) {
            copy_async(&quad(threadIdx.x, turn), row + Shape::first_token(threadIdx.x, turn));
        }
#pragma unroll 1
        for (; turn < turns; turn++) {
            const int first = Shape::first_token(threadIdx.x, turn);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (first + i < length) {
                    copy_value_async(&quad(threadIdx.x, turn).at[i], row + first + i);
                } else {
                    quad(threadIdx.x, turn).at[i] = padding;
                }
            }
        }
    }

    HX_DEVICE void await() const {
        await_copies();
        __syncwarp();
    }

    HX_DEVICE void load(Quad (&quads)[TURNS_AHEAD], int turn) const {
#pragma unroll
        for (int i = 0; i < TURNS_AHEAD; i++) {
            quads[i] = quad(threadIdx.x, turn + i);
        }
    }

    HX_DEVICE void make_writable(float *) const {}

    HX_DEVICE float *find(unsigned token) const {
        const unsigned thread = token / 4 % Shape::THREADS - Shape::member(0);
        return thread < Shape::BLOCK_THREADS
                   ? &quad(thread, token / 4 / Shape::THREADS).at[token % 4]
                   : nullptr;
    }
};

/* Each warp stores its message in every block, where a barrier counts the bytes that come in. The
 * messages are double-buffered: a warp can post to one again only after all have posted to the
 * other, which shows that they are done reading. No block ends before its last message is in. */
struct ClusterTeam : ClusterShape {
    using Values = HeldValues;
    unsigned posts = 0;

    HX_DEVICE ClusterTeam() {
        if (threadIdx.x < 2) {
            asm volatile(
                "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                    shared_address(&shared().barriers[threadIdx.x]))
                : "memory");
        }
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }

    HX_DEVICE const uint4 *post(uint4 message) {
        const uint4 *messages = shared().messages[posts % 2];
        const uint64_t *barrier = &shared().barriers[posts % 2];
        __syncwarp();
#if HX_HAS_ST_ASYNC
        if (lane_id() < BLOCKS) {
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                         "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                             address_in(lane_id(), &messages[member() / WARP])),
                         "r"(message.x), "r"(message.y), "r"(message.z), "r"(message.w),
                         "r"(address_in(lane_id(), barrier))
                         : "memory");
        }
#endif
        if (threadIdx.x == 0) {
            asm volatile(
                "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                "n"(WARPS * (int)sizeof message)
                : "memory");
        }
        for (int all_in = 0; !all_in;) {
            asm volatile("{ .reg .pred done;"
                         "mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], %2;"
                         "selp.b32 %0, 1, 0, done; }"
                         : "=r"(all_in)
                         : "r"(shared_address(barrier)), "r"(posts / 2 % 2)
                         : "memory");
        }
        posts++;
        return messages;
    }

    HX_DEVICE int *histogram() const {
        return shared().histogram;
    }

    HX_DEVICE int bucket_total() const {
        sync_cluster();
        int total = 0;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            total += *static_cast<int *>(__cluster_map_shared_rank(&histogram()[member()], block));
        }
        sync_cluster(); /* before any block clears its counters, or ends */
        return total;
    }
};

template <typename Job>
__global__ void __cluster_dims__(ClusterTeam::BLOCKS) __launch_bounds__(ClusterTeam::BLOCK_THREADS)
    cluster_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    sample_row<ClusterTeam>(job, clock);
}

Grid grid_of(int64_t rows, int64_t vocabulary) {
    return {rows * ClusterTeam::BLOCKS, ClusterTeam::BLOCK_THREADS, shared_bytes(vocabulary)};
}

} // namespace

bool suits_clusters(const Gpu &gpu, int64_t vocabulary) {
    return HX_HAS_ST_ASYNC && gpu.has.clusters && vocabulary >= LEAST_VOCABULARY &&
           shared_bytes(vocabulary) <= shared_limit(gpu);
}

hx_status sample_by_clusters(hx_queue *queue, const hx_sample_top_p_args &args) {
    return launch(queue, cluster_kernel<hx_sample_top_p_args>, grid_of(args.rows, args.vocabulary),
                  args);
}

hx_status sample_by_clusters(hx_queue *queue, const LogitsJob &job) {
    return launch(queue, cluster_kernel<LogitsJob>, grid_of(job.args.rows, job.args.vocabulary),
                  job);
}

} // namespace hx
