/* Merges partial attention results: those of split keys, and the caller's own. */
#include "kernel/cuda/attention/attention.cuh"

namespace hx {
namespace {

constexpr int MAX_WARPS = 16;
constexpr int BLOCK_COLUMNS = 4 * WARP;
constexpr int AHEAD = 4; /* parts that a warp reads at once */

HX_DEVICE float weight_of(float log_sum_exp, float top) {
    return fast_exp2((log_sum_exp - softmax_base(top)) * LOG2_E);
}

/* A few parts from `first` on, read whether they are empty or not. */
struct Batch {
    Quad values[AHEAD];
    float tops[AHEAD];

    HX_DEVICE Batch(const Merge &job, int row, int column, int first, bool whole_quads) {
        const char *rows[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const int64_t index = (int64_t)min(first + i, job.parts - 1) * job.rows + row;
            rows[i] = hx_matrix_row(&job.part_outputs, index);
            tops[i] = first + i < job.parts ? job.part_log_sum_exp[index] : -INFINITY;
        }
        if (whole_quads) {
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                values[i] = load_aligned_quad(rows[i], HX_F32, column);
            }
        } else {
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                values[i] = load_quad(rows[i], job.part_outputs.type, column, job.value_size);
            }
        }
    }
};

/* Values weighted by e^(log-sum-exp - top), and the sum of those weights. */
struct Partial {
    Quad values = {};
    float top = -INFINITY;
    float weight = 0;

    HX_DEVICE void absorb(const Batch &batch) {
        const float old_top = top;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            top = fmaxf(top, batch.tops[i]);
        }
        const float shrink = weight_of(old_top, top);
        values = values * shrink;
        weight *= shrink;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            if (batch.tops[i] != -INFINITY) {
                const float factor = weight_of(batch.tops[i], top);
                values = values + batch.values[i] * factor;
                weight += factor;
            }
        }
    }
};

__global__ void __launch_bounds__(MAX_WARPS *WARP)
    merge_kernel(const __grid_constant__ Merge job, uint64_t *clock) {
    __shared__ Quad warp_values[MAX_WARPS][WARP];
    __shared__ float2 warp_weights[MAX_WARPS];
    const int warps = blockDim.x / WARP;
    const int row = blockIdx.x % job.rows;
    const int column = blockIdx.x / job.rows * BLOCK_COLUMNS + 4 * lane_id();
    const int query = row / job.heads;
    char *output = hx_tensor_head(&job.output, query / job.queries_per_batch,
                                  query % job.queries_per_batch, row % job.heads);
    const hx_matrix &parts = job.part_outputs;
    const bool whole_quads = parts.type == HX_F32 && column + 4 <= job.value_size &&
                             (reinterpret_cast<uintptr_t>(parts.data) | parts.row_stride) % 16 == 0;
    compute_now(output);
    pdl_wait(job, clock);

    Partial own;
#pragma unroll 1
    for (int first = AHEAD * warp_id(); first < job.parts; first += AHEAD * warps) {
        own.absorb(Batch(job, row, column, first, whole_quads));
    }
    warp_values[warp_id()][lane_id()] = own.values;
    if (lane_id() == 0) {
        warp_weights[warp_id()] = {own.top, own.weight};
    }
    __syncthreads();
    if (warp_id() > 0) {
        return;
    }

    /* Lane i weighs warp i's share. */
    const float2 share = lane_id() < warps ? warp_weights[lane_id()] : float2{-INFINITY, 0};
    const float top = max_lanes(share.x);
    const float factor = weight_of(share.x, top);
    const float weight = sum_lanes(factor * share.y);
    Quad values = {};
#pragma unroll 4
    for (int warp = 0; warp < warps; warp++) {
        values = values + warp_values[warp][lane_id()] * __shfl_sync(ALL_LANES, factor, warp);
    }
    store_quad(output, job.output.type, column, job.value_size, values * mean_factor(weight));
    if (job.log_sum_exp && column == 0) {
        job.log_sum_exp[row] = top + logf(weight);
    }
}

} // namespace

hx_status merge_parts(hx_queue *queue, const Merge &job) {
    const int warps = (int)hx_min(hx_ceil_div(job.parts, AHEAD), MAX_WARPS);
    return launch(queue, merge_kernel,
                  {job.rows * hx_ceil_div(job.value_size, BLOCK_COLUMNS), warps * WARP}, job);
}

hx_status attention_merge(hx_queue *queue, const hx_attention_merge_args *args) {
    const Merge job = {
        .parts = (int)args->parts,
        .rows = (int)args->rows,
        .value_size = (int)args->value_size,
        .part_outputs = args->part_outputs,
        .part_log_sum_exp = args->part_log_sum_exp,
        .output = {args->output.data, args->output.type, args->output.row_stride},
        .heads = 1,
        .queries_per_batch = 1,
        .log_sum_exp = args->log_sum_exp,
    };
    return merge_parts(queue, job);
}

} // namespace hx
