/* Merges partial attention results: those of split keys, and the caller's own. */
#include "kernel/cuda/attention.cuh"

namespace hx {
namespace {

constexpr int MAX_WARPS = 16;
constexpr int BLOCK_COLUMNS = 4 * WARP;

/* Values weighted by e^(log-sum-exp - top), and the sum of those weights. */
struct Partial {
    Quad values = {};
    float top = -INFINITY;
    float weight = 0;

    HX_DEVICE void absorb(const Quad &other_values, float other_top, float other_weight) {
        if (other_top == -INFINITY) {
            return;
        }
        const float new_top = fmaxf(top, other_top);
        const float own = fast_exp2((top - new_top) * LOG2_E);
        const float other = fast_exp2((other_top - new_top) * LOG2_E);
        values = values * own + other_values * other;
        weight = weight * own + other_weight * other;
        top = new_top;
    }
};

/* Each warp takes every so many parts, reading a few ahead, whether they are empty or not. */
HX_DEVICE Partial merge_warp_share(const Merge &job, int row, int column) {
    constexpr int AHEAD = 4;
    const int warps = blockDim.x / WARP;
    Partial merged;
    for (int first = warp_id(); first < job.parts; first += AHEAD * warps) {
        Quad values[AHEAD];
        float tops[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const int part = first + i * warps;
            const int64_t index = (int64_t)part * job.rows + row;
            tops[i] = part < job.parts ? job.part_log_sum_exp[index] : -INFINITY;
            if (part < job.parts) {
                values[i] = load_quad(hx_matrix_row(&job.part_outputs, index),
                                      job.part_outputs.type, column, job.value_size);
            }
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            merged.absorb(values[i], tops[i], 1);
        }
    }
    return merged;
}

__global__ void __launch_bounds__(MAX_WARPS *WARP)
    merge_kernel(const __grid_constant__ Merge job, uint64_t *clock) {
    __shared__ Quad warp_values[MAX_WARPS][WARP];
    __shared__ float2 warp_weights[MAX_WARPS];
    const int row = blockIdx.x % job.rows;
    const int column = blockIdx.x / job.rows * BLOCK_COLUMNS + 4 * lane_id();
    const int query = row / job.heads;
    char *output = hx_tensor_head(&job.output, query / job.queries_per_batch,
                                  query % job.queries_per_batch, row % job.heads);
    await_inputs(job, clock);

    Partial merged = merge_warp_share(job, row, column);
    warp_values[warp_id()][lane_id()] = merged.values;
    if (lane_id() == 0) {
        warp_weights[warp_id()] = {merged.top, merged.weight};
    }
    __syncthreads();
    if (warp_id() > 0) {
        return;
    }
    for (int warp = 1; warp < blockDim.x / WARP; warp++) {
        merged.absorb(warp_values[warp][lane_id()], warp_weights[warp].x, warp_weights[warp].y);
    }
    store_quad(output, job.output.type, column, job.value_size,
               merged.values * (merged.weight == 0 ? 0 : 1 / merged.weight));
    if (job.log_sum_exp && column == 0) {
        job.log_sum_exp[row] = merged.top + logf(merged.weight);
    }
}

} // namespace

hx_status merge_parts(hx_queue *queue, const Merge &job) {
    const int warps = (int)hx_min(hx_ceil_div(job.parts, 4), MAX_WARPS);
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
