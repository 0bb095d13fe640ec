/* Attention over depth, with a block for each token's inputs, and one for each of its other
 * queries. An online softmax takes one source at a time, so all but the new sum are done before the
 * PDL wait. */
#include "kernel/cuda/block_sums.cuh"
#include "kernel/cuda/short_conv/short_conv.cuh"

namespace hx {
namespace {

constexpr int MOST_THREADS = 1024;
static_assert(HX_DEPTH_QUERIES == 3 && HX_MAX_DEPTH_WIDTH == 2 * 4 * MOST_THREADS);

/* A thread's part of a row. Columns past the width are zeros. */
template <int QUADS>
struct Columns {
    Quad quads[QUADS] = {};

    template <typename Visit>
    static HX_DEVICE void for_each(int width, Visit visit) {
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            const int column = 4 * (threadIdx.x + i * blockDim.x);
            if (column < width) {
                visit(i, column);
            }
        }
    }

    HX_DEVICE void load(const float *row, int width) {
        for_each(width, [&](int i, int column) { quads[i] = load_fresh_quad(row + column); });
    }

    HX_DEVICE void store(float *row, int width, float factor) const {
        for_each(width, [&](int i, int column) { quad_at(row + column) = quads[i] * factor; });
    }

    HX_DEVICE float times(const Columns &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            sum = dot(quads[i], other.quads[i], sum);
        }
        return sum;
    }
};

/* Takes a mix's queries from `first` up to `end`. If QUERIES is 1, those are all the same. */
template <int QUADS, int QUERIES>
class Mixer {
    const hx_depth_mix &mix;
    const int width, first, end;
    Columns<QUADS> queries[QUERIES], outputs[QUERIES];
    float tops[QUERIES], totals[QUERIES] = {};

  public:
    HX_DEVICE Mixer(const hx_depth_mix &mix, int width, int first, int end)
        : mix(mix), width(width), first(first), end(end) {
#pragma unroll
        for (int q = 0; q < QUERIES; q++) {
            queries[q].load(mix.queries[min(first + q, end - 1)], width);
            tops[q] = -INFINITY;
        }
    }

    HX_DEVICE void absorb(const Columns<QUADS> &source, float (&partials)[4 * WARP]) {
        Quad sums = {0, 0, 0, source.times(source)};
#pragma unroll
        for (int q = 0; q < QUERIES; q++) {
            sums.at[q] = source.times(queries[q]);
        }
        sums = sum_over_block(sums, partials);
#pragma unroll
        for (int q = 0; q < QUERIES; q++) {
            const DepthWeight weight(sums.at[q], sums.at[3], width, true, tops[q], totals[q]);
#pragma unroll
            for (int i = 0; i < QUADS; i++) {
                outputs[q].quads[i] = weight.mix(outputs[q].quads[i], source.quads[i]);
            }
        }
    }

    HX_DEVICE void write(int row) const {
#pragma unroll
        for (int q = 0; q < HX_DEPTH_QUERIES; q++) {
            if (first + q < end) {
                outputs[q % QUERIES].store(mix.outputs[first + q] + row * mix.output_stride, width,
                                           __fdividef(1, totals[q % QUERIES]));
            }
        }
    }
};

template <int QUADS, int QUERIES>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    depth_kernel(const __grid_constant__ hx_depth_attention_args args, uint64_t *clock) {
    __shared__ float partials[2][4 * WARP];
    const int width = (int)args.result.columns, tokens = (int)args.batch.tokens;
    const int row = blockIdx.x % tokens, other = (int)blockIdx.x / tokens - 1;
    const bool has_sum = other < 0;
    const hx_depth_mix &mix = has_sum ? args.inputs : args.others;
    const int count = (int)mix.source_count;
    const hx_conv_token token = hx_conv_token_at(&args.batch, row);
    float *sum_row = args.sum + (int64_t)row * width;
    Mixer<QUADS, QUERIES> mixer(mix, width, max(other, 0),
                                has_sum ? (int)mix.query_count : other + 1);

    /* Each row is loaded while the one before is summed. The old sum is the last. */
    const auto load_row = [&](int index) {
        Columns<QUADS> loaded;
        if (index < count || (has_sum && !args.starts_sum)) {
            loaded.load(index < count ? mix.sources[index] + (int64_t)row * width : sum_row, width);
        }
        return loaded;
    };
    Columns<QUADS> next = load_row(0);
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        const Columns<QUADS> source = next;
        next = load_row(i + 1);
        mixer.absorb(source, partials[i % 2]);
    }
    Convolution convolutions[QUADS];
    next.for_each(has_sum ? width : 0, [&](int i, int column) {
        convolutions[i].load_taps(args.batch, args.result, token, column);
    });
    pdl_wait(args, clock);

    if (has_sum) {
        next.for_each(width, [&](int i, int column) {
            next.quads[i] =
                next.quads[i] + convolutions[i].run(args.batch, args.result, token, column);
        });
        next.store(sum_row, width, 1);
        mixer.absorb(next, partials[count % 2]);
    }
    mixer.write(row);
}

} // namespace

hx_status depth_attention(hx_queue *queue, const hx_depth_attention_args *args) {
    const int64_t quads = args->result.columns / 4;
    const bool is_wide = quads > MOST_THREADS;
    bool has_one_query = true;
    for (int i = 1; i < args->inputs.query_count; i++) {
        has_one_query &= args->inputs.queries[i] == args->inputs.queries[0];
    }
    const auto kernel = is_wide ? (has_one_query ? depth_kernel<2, 1> : depth_kernel<2, 3>)
                                : (has_one_query ? depth_kernel<1, 1> : depth_kernel<1, 3>);
    const Grid grid = {args->batch.tokens * (1 + args->others.query_count),
                       (int)hx_round_up(hx_ceil_div(quads, is_wide ? 2 : 1), WARP)};
    HX_TRY(launch(queue, kernel, grid, *args));
    return keep_history(queue, args->batch, args->result);
}

} // namespace hx
