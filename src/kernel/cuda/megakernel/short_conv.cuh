/* The megakernel's operations that begin with a short convolution: attention over depth, and
 * clipped heads. One thread alone reads and writes its columns of a history. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_SHORT_CONV_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_SHORT_CONV_CUH

#include "kernel/cuda/megakernel/row.cuh"
#include "kernel/cuda/short_conv/short_conv.cuh"

namespace hx {
namespace mega {

HX_DEVICE int position_in(const ConvBatch &batch) {
    return __ldg(batch.positions + control().token);
}

HX_DEVICE float *history_of(const Conv &conv, const ConvBatch &batch) {
    return conv.history + __ldg(batch.state_indices + control().token) * batch.state_stride;
}

HX_DEVICE void load(const Conv &conv, const ConvBatch &batch) {
    if (conv.taps) {
        prefetch_floats(conv.taps, HX_CONV_TAPS * conv.columns);
        prefetch_floats(history_of(conv, batch), HX_CONV_HISTORY * conv.columns);
    }
}

/* Four columns of a convolution, which are loaded before the token's input comes. */
class Convolver {
    Quad taps[HX_CONV_TAPS] = {}, past[HX_CONV_HISTORY] = {};
    float *history = nullptr; /* NULL where there are no columns */

  public:
    HX_DEVICE void load(const Conv &conv, const ConvBatch &batch, int column) {
        const int position = position_in(batch);
        history = history_of(conv, batch) + column;
#pragma unroll
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
            peek(taps[lag], conv.taps + lag * conv.columns + column);
            if (lag < HX_CONV_HISTORY && lag < position) {
                peek(past[lag], history + lag * conv.columns);
            }
        }
    }

    HX_DEVICE Quad run(const Conv &conv, const Quad &input, const Quad &more_taps = {}) const {
        const Quad inputs[] = {input, past[0], past[1], past[2]};
#pragma unroll
        for (int lag = 0; lag < HX_CONV_HISTORY && history; lag++) {
            quad_at(history + lag * conv.columns) = inputs[lag];
        }
        return convolve(taps, more_taps, inputs);
    }
};

/* ---- Attention over depth ------------------------------------------------------------------- */

/* The block has none if this is not below op.blocks. */
HX_DEVICE unsigned own_query(const DepthMix &op) {
    return op.last_rank - control().rank;
}

HX_DEVICE void load(const DepthMix &op) {
    if (control().rank == 0) {
        load(op.conv, op.batch);
    }
    if (own_query(op) < op.blocks) {
        prefetch_floats(op.queries[own_query(op)], op.columns);
    }
}

/* An online softmax over rows. */
class DepthMixer {
    const int columns;
    const RowPart query;
    RowSums sums;
    RowPart output;
    float top = -INFINITY, total = 0;

  public:
    HX_DEVICE DepthMixer(const float *query, int columns)
        : columns(columns), query(query, columns) {}

    /* Takes the first `count`. */
    template <int COUNT>
    HX_DEVICE void absorb(const RowPart (&rows)[COUNT], int count) {
        Quad terms[(COUNT + 1) / 2] = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            terms[i / 2].at[i % 2 * 2] = rows[i].times(query);
            terms[i / 2].at[i % 2 * 2 + 1] = rows[i].times(rows[i]);
        }
        sums.sum(terms);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const DepthWeight weight(terms[i / 2].at[i % 2 * 2], terms[i / 2].at[i % 2 * 2 + 1],
                                     columns, i < count, top, total);
#pragma unroll
            for (int quad = 0; quad < ROW_QUADS; quad++) {
                Quad &own = output.quads[quad].value;
                own = weight.mix(own, rows[i].quads[quad].value);
            }
        }
    }

    HX_DEVICE void absorb_sources(const DepthMix &op) {
        constexpr int AT_ONCE = DepthMix::AT_ONCE;
        static_assert(HX_MAX_DEPTH % AT_ONCE == 0);
#pragma unroll 1
        for (int first = 0; first < op.source_count; first += AT_ONCE) {
            RowPart rows[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                rows[i] = RowPart(op.sources[first + i].row, columns);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                await(rows[i].quads, op.sources[first + i].is_mail);
            }
            absorb(rows, op.source_count - first);
        }
    }

    HX_DEVICE void publish_to(const Operand *outputs, int count) {
        output.add({}, __fdividef(1, total));
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            output.publish_to(outputs[i].row, columns);
        }
    }
};

HX_DEVICE void add_to_sum(const DepthMix &op, int column, bool exists) {
    Convolver convolver;
    Mail<Quad> old_sum, result;
    if (exists) {
        result.ask(op.result.row + column);
        if (op.old_sum.row) {
            old_sum.ask(op.old_sum.row + column);
        }
        convolver.load(op.conv, op.batch, column);
    }
    const Quad so_far = await(old_sum, op.old_sum.is_mail);
    const Quad sum = so_far + convolver.run(op.conv, await(result, op.result.is_mail));
    if (exists) {
        publish(op.sum.row + column, sum);
    }
}

HX_DEVICE void consume(const DepthMix &op, int warp) {
    deal_quads(op.result.row ? op.columns : 0, warp,
               [&](int column, bool exists) { add_to_sum(op, column, exists); });
    const unsigned query = own_query(op);
    if (query >= op.blocks) {
        return;
    }
    DepthMixer mixer(op.queries[query], op.columns);
    mixer.absorb_sources(op);
    if (op.sum.row) {
        RowPart sum[] = {{op.sum.row, op.columns}};
        await(sum[0].quads);
        mixer.absorb(sum, 1);
    }
    mixer.publish_to(op.outputs + query, op.outputs_each);
}

/* ---- Clipped heads -------------------------------------------------------------------------- */

HX_DEVICE void load(const ClipHeads &op) {
    if (const int index = this_launch().team.value - 1 - control().rank; index < ClipHeads::PARTS) {
        load(op.parts[index].conv, op.batch);
        prefetch_floats(op.parts[index].weights, op.parts[index].floats);
    }
}

HX_DEVICE void clip_head(const ClipHeads &op, int index, int head) {
    const ClipHeads::Part &part = op.parts[index];
    const int column = head * part.head_size + 4 * lane_id();
    const float gain = clipped_gain(part.gain, part.log_gain, position_in(op.batch), op.log_from);
    const bool has_columns = 4 * lane_id() < part.head_size;
    Convolver convolver;
    Mail<Quad> input, token_taps;
    Quad weights = {1, 1, 1, 1};
    if (has_columns) {
        input.ask(op.inputs[index].row + column);
        if (part.conv.taps) {
            convolver.load(part.conv, op.batch, column);
        }
        if (op.token_taps[index].row) {
            token_taps.ask(op.token_taps[index].row + head * HX_CONV_TAPS);
        }
        weights = part.weights ? load_fresh_quad(part.weights + column) : weights;
    }
    Quad values = await(input, op.inputs[index].is_mail);
    if (part.conv.taps) {
        const Quad more = await(token_taps, op.token_taps[index].is_mail) * op.token_tap_gain;
        values = convolver.run(part.conv, values, more);
    }
    values = clipped(values * weights, part.longest, gain);
    if (has_columns) {
        publish(op.outputs[index].row + column, values);
    }
    __syncwarp();
}

HX_DEVICE void consume(const ClipHeads &op, int warp) {
    const int team = this_launch().team.value;
#pragma unroll 1
    for (int head = warp * team + control().rank; head < op.heads; head += CONSUMER_WARPS * team) {
        int index = 0;
#pragma unroll
        for (int i = 1; i < ClipHeads::PARTS; i++) {
            index += head >= op.parts[i].first_head;
        }
        clip_head(op, index, head - op.parts[index].first_head);
    }
}

} // namespace mega
} // namespace hx

#endif
