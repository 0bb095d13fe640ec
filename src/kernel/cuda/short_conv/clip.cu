/* Clipped heads, with a warp for each. */
#include "kernel/cuda/short_conv/short_conv.cuh"

namespace hx {
namespace {

constexpr int WARPS = 4;
static_assert(HX_MAX_CLIPPED_HEAD_SIZE == 4 * WARP);

struct Clip {
    hx_clip_heads_args args;
    Divisor blocks_per_token;
    int first_heads[HX_CLIPPED_PARTS]; /* of each part, among all */
};

__global__ void __launch_bounds__(WARPS *WARP)
    clip_kernel(const __grid_constant__ Clip job, uint64_t *clock) {
    const hx_clip_heads_args &args = job.args;
    int row = blockIdx.x;
    int head = job.blocks_per_token.split_off(row) * WARPS + warp_id();
    int index = 0;
#pragma unroll
    for (int i = 1; i < HX_CLIPPED_PARTS; i++) {
        index += head >= job.first_heads[i];
    }
    head -= job.first_heads[index];
    const hx_clipped_part &part = args.parts[index];
    const bool has_columns = head < part.heads && 4 * lane_id() < part.head_size;
    const int column = head * (int)part.head_size + 4 * lane_id();
    const hx_conv_token token = hx_conv_token_at(&args.batch, row);
    const float gain = clipped_gain(part.gain, part.log_gain, token.position, (float)args.log_from);
    float *own = part.values + row * args.stride + column;
    Convolution convolution;
    Quad weights = {1, 1, 1, 1};
    if (has_columns && part.conv.input) {
        convolution.load_taps(args.batch, part.conv, token, column);
    }
    if (has_columns && part.weights) {
        weights = load_aligned_quad(part.weights, HX_F32, column);
    }
    pdl_wait(job, clock);

    Quad values = {};
    if (has_columns && part.conv.input) {
        const Quad more_taps =
            part.token_taps
                ? load_fresh_quad(part.token_taps + row * args.stride + head * HX_CONV_TAPS)
                : Quad{};
        values =
            convolution.run(args.batch, part.conv, token, column, more_taps * args.token_tap_gain);
    } else if (has_columns) {
        values = load_fresh_quad(own);
    }
    values = clipped(values * weights, part.longest, gain);
    if (has_columns) {
        quad_at(own) = values;
    }
}

} // namespace

hx_status clip_heads(hx_queue *queue, const hx_clip_heads_args *args) {
    Clip job = {*args};
    int heads = 0;
    for (int i = 0; i < HX_CLIPPED_PARTS; i++) {
        job.first_heads[i] = heads;
        heads += (int)args->parts[i].heads;
    }
    job.blocks_per_token = Divisor::of(hx_ceil_div(heads, WARPS));
    HX_TRY(launch(queue, clip_kernel,
                  {args->batch.tokens * job.blocks_per_token.value, WARPS * WARP}, job));
    for (const hx_clipped_part &part : args->parts) {
        HX_TRY(keep_history(queue, args->batch, part.conv));
    }
    return HX_OK;
}

} // namespace hx
