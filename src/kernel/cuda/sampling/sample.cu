/* Sampling: the entry points, and a team of one block, which reads its row again for each pass. */
#include "kernel/cuda/sampling/kernel.cuh"

namespace hx {
namespace {

using BlockShape = TeamShape<1, WARP * WARP>;

struct StreamedValues {
    using Shape = BlockShape;
    const float *row;
    int length;
    float padding;
    int turns;

    HX_DEVICE StreamedValues(const float *row, int length, float padding)
        : row(row), length(length), padding(padding), turns(Shape::turns_of(length)) {}

    HX_DEVICE void await() const {}

    HX_DEVICE Quad quad(int thread, int turn) const {
        const int first = Shape::first_token(thread, turn);
        Quad values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values.at[i] = i < length - first ? row[first + i] : padding;
        }
        return values;
    }

    HX_DEVICE void load(Quad (&quads)[TURNS_AHEAD], int turn) const {
        if (Shape::first_token(0, turn + TURNS_AHEAD) <= length &&
            holds_aligned_quads(row, HX_F32)) {
            load_aligned_quads(quads, row, HX_F32, Shape::first_token(threadIdx.x, turn),
                               4 * Shape::THREADS);
            return;
        }
#pragma unroll
        for (int i = 0; i < TURNS_AHEAD; i++) {
            quads[i] = quad(threadIdx.x, turn + i);
        }
    }

    HX_DEVICE void make_writable(float *scratch) {
        for_each_run(*this, [&](const Quad &values, int first) {
            if (first < length) {
                reinterpret_cast<Quad *>(scratch)[first / 4] = values;
            }
        });
        row = scratch;
    }

    HX_DEVICE float *find(int token) const {
        return const_cast<float *>(row) + token;
    }
};

struct BlockTeam : BlockShape {
    using Values = StreamedValues;
    int side = 0; /* a warp may post again while others still read */

    HX_DEVICE const uint4 *post(uint4 message) {
        __shared__ uint4 messages[2][WARPS];
        side ^= 1;
        if (lane_id() == 0) {
            messages[side][warp_id()] = message;
        }
        __syncthreads();
        return messages[side];
    }

    HX_DEVICE int *histogram() const {
        __shared__ int counters[THREADS];
        return counters;
    }

    HX_DEVICE int bucket_total() const {
        __syncthreads();
        return histogram()[threadIdx.x];
    }
};

template <typename Job>
__global__ void __launch_bounds__(BlockTeam::THREADS)
    block_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    sample_row<BlockTeam>(job, clock);
}

/* The choice ignores the number of rows, so that a row draws the same token in any batch. */
template <typename Job>
hx_status sample(hx_queue *queue, const Job &job, int64_t rows,
                 [[maybe_unused]] int64_t vocabulary) {
    if constexpr (!IS_BASIC) {
        if (suits_clusters(gpu_of(queue), vocabulary)) {
            return sample_by_clusters(queue, job);
        }
    }
    return launch(queue, block_kernel<Job>, {rows, BlockTeam::THREADS}, job);
}

} // namespace

hx_status sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args) {
    HX_TRY(hx_queue_claim(queue, &queue->workspace));
    return sample(queue, *args, args->rows, args->vocabulary);
}

hx_status sample_logits(hx_queue *queue, const hx_sample_logits_args *args) {
    LogitsJob job = {*args, (int)hx_round_up(args->vocabulary, 4)};
    hx_arena arena = queue->workspace;
    if (args->history_length > 0) {
        job.penalized = HX_ARENA_ARRAY(&arena, float, args->rows *job.padded_length);
        job.counters = HX_ARENA_ARRAY(&arena, int, args->rows *job.padded_length);
    }
    HX_TRY(hx_queue_claim(queue, &arena));
    return sample(queue, job, args->rows, args->vocabulary);
}

} // namespace hx
