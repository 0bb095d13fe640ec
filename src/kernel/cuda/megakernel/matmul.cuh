/* The megakernel's matmul. The loader copies strips of weights. The consumers quantize
 * the input, and then each warp multiplies a strip at a time. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_MATMUL_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_MATMUL_CUH

#include "kernel/cuda/matmul/strip.cuh"
#include "kernel/cuda/megakernel/ring.cuh"
#include "kernel/cuda/megakernel/route.cuh"

namespace hx {
namespace mega {

/* The block's `turn`-th strip of outputs. Pairs vary fastest, so that teams with an expert in
 * common read it at the same time, and L2 serves all but one. */
struct OutputStrip {
    int index, pair;

    HX_DEVICE OutputStrip(const Matmul &op, int turn) {
        index = control().rank + turn * op.blocks.value;
        pair = op.pairs.split_off(index);
    }
};

/* An output has a result for each source: a product, before the norm's factor, and a bias. */
HX_DEVICE float2 *results_of(const Matmul &op, int output) {
    return shared_at<float2>(this_launch().layout.results_at) + output * op.sources.value;
}

/* ---- The loader ----------------------------------------------------------------------------- */

/* Turns the block's copy of the instruction into one with its own pair's input and expert. */
HX_DEVICE void narrow_to_own_pair(Matmul &op) {
    int rank = control().rank;
    const int pair = op.pairs.split_off(rank);
    const int expert = __float_as_int(__ldcg(op.ids.row + pair));
    __syncwarp();
    if (lane_id() < HX_MATMUL_MAX_PARTS) {
        Matrix &matrix = op.parts[lane_id()];
        matrix.data += expert * matrix.expert_stride;
        matrix.bias += matrix.bias ? (int64_t)expert * matrix.rows : 0;
        matrix.scales += matrix.scales ? expert : 0;
    }
    if (lane_id() == 0) {
        op.input.row += pair * op.input_step;
        op.ids.row = nullptr;
        op.sources.value = (unsigned)expert < (unsigned)op.experts; /* an unused pair sums none */
    }
    __syncwarp();
}

HX_DEVICE Share share_of(const Matmul &op) {
    const int rank = control().rank, blocks = op.blocks.value;
    const int strips = rank < blocks ? op.blocks.divide(op.strips - rank + blocks - 1) : 0;
    return {.tasks = strips * op.sources.value, .outputs = strips * op.lanes.rows()};
}

/* One task's rows. All that doesn't depend on the expert is worked out before routing. */
struct WeightStrip {
    Task task = {};
    const char *source;
    int64_t expert_stride;
    int expert_rows;
    bool is_last;

    HX_DEVICE WeightStrip(const Matmul &op, int index) {
        const int own = op.sources.split_off(index);
        const OutputStrip strip(op, index);
        const int part = op.activation != HX_ACTIVATION_NONE
                             ? own
                             : (strip.index >= op.parts[1].first_strip) +
                                   (strip.index >= op.parts[2].first_strip);
        const Matrix &matrix = op.parts[part];
        const int first_row = (strip.index - matrix.first_strip) * op.lanes.rows();
        source = matrix.data + (int64_t)first_row * matrix.row_bytes;
        expert_stride = matrix.expert_stride, expert_rows = matrix.rows;
        is_last = first_row + op.lanes.rows() >= matrix.rows;

        task.pair = op.pair_weights.row ? own : strip.pair;
        const int first_column = op.has_input_per_pair ? task.pair * op.columns : 0;
        task.results = shared_address(results_of(op, index * op.lanes.rows()) + own);
        task.input = shared_address(scratch()) +
                     (hx_type_is_float(matrix.type) ? op.floats_at + first_column * 4 : 0);
        task.first_group = first_column / GROUP;
        task.row_bytes = matrix.row_bytes;
        task.type = matrix.type;
        task.rows = min(op.lanes.rows(), matrix.rows - first_row);
        task.bias = matrix.bias ? matrix.bias + first_row : nullptr;
        task.scale = matrix.scales;
    }

    HX_DEVICE Span pick_expert(int expert) {
        const Span span(source + expert * expert_stride, task.rows * task.row_bytes, is_last);
        task.piece = span.skew;
        if (task.bias) {
            task.bias += expert * expert_rows;
            prefetch(task.bias);
        }
        if (task.scale) {
            task.scale += expert;
            prefetch(task.scale);
        }
        return span;
    }
};

HX_DEVICE void copy_strips([[maybe_unused]] bool tma, const Span &span, bool starts, uint32_t piece,
                           [[maybe_unused]] Mbarrier &full) {
#if __CUDA_ARCH__ >= 900
    if (tma) {
        if (starts) {
            span.copy_by_tma(at_address(piece), full);
        }
        return;
    }
#endif
    copy_in_turns(starts, [&](int lane) {
        from_lane(span, lane).copy_together(at_address(from_lane(piece, lane)), lane_id(), WARP);
    });
}

template <Edition EDITION>
HX_DEVICE void load(const Matmul &op, const Share &share, RingLoader &ring) {
    if (op.norm_weights && control().rank == 0) {
        prefetch_by_warp(op.norm_weights, op.columns * 4);
    }
    const bool is_routed = op.ids.row, tma = this_launch().tma;
    const int task_bytes = op.task_bytes;
    int first = 0;
#pragma unroll 1
    do {
        const int count = min(share.tasks - first, WARP);
        WeightStrip strip(op, first + max(min(ring.place_in_line(), count - 1), 0));
        if (first == 0 && op.has_new_ids) {
            learn_ids<EDITION>(op);
        }
        const Span span = strip.pick_expert(is_routed ? control().ids[strip.task.pair] : 0);
        ring.issue(count, task_bytes, strip.task, [&](bool starts, uint32_t piece, Mbarrier &full) {
            copy_strips(tma, span, starts, piece, full);
        });
        first += WARP;
    } while (first < share.tasks);
}

/* ---- The consumers -------------------------------------------------------------------------- */

/* Stages COUNT of each thread's quads, from the block's `first`, and gives their sum of squares.
 * All that can be is worked out before the wait, and not on the way from one block to the next. */
template <int COUNT>
HX_DEVICE float stage_quads(const Matmul &op, int first) {
    const int own = first + threadIdx.x, quads = op.quads;
    const float *input = op.input.row;
    const auto *norm_weights = reinterpret_cast<const float4 *>(op.norm_weights);
    const bool has_groups = op.has_groups, has_floats = op.floats_at >= 0;
    Mail<Quad> values[COUNT];
    Quad weights[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const int index = min(own + i * CONSUMERS, quads - 1);
        values[i].ask(input + 4 * index);
        weights[i] = norm_weights ? bit_cast<Quad>(__ldcg(norm_weights + index)) : Quad{1, 1, 1, 1};
    }
    const uint32_t floats = address_now(scratch() + op.floats_at + own * sizeof(Quad));
    const uint32_t group = address_now(scratch() + input_group_offset(own / 8));
    const int wanted = quads - own;
    await(values, op.input.is_mail);

    float squares = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const bool exists = i * CONSUMERS < wanted;
        squares += exists ? dot(values[i].value, values[i].value) : 0;
        weights[i] = weights[i] * values[i].value;
        if (has_floats && exists) {
            at_address<Quad>(floats)[i * CONSUMERS] = weights[i];
        }
    }
    if (has_groups) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            quantize(*at_address<InputGroup>(group + input_group_offset(i * CONSUMERS / 8)),
                     i * CONSUMERS < wanted, {weights[i]});
        }
    }
    return squares;
}

HX_DEVICE void stage_input(const Matmul &op, int warp) {
    const int quads = op.quads, warp_first = warp * WARP;
    const uint32_t own_squares = address_now(control().squares + threadIdx.x);
    if (quads > 2 * CONSUMERS) { /* polling all of a long input would slow the weights' stream */
        Mail<float> sample;
        sample.ask(op.input.row + 4 * (quads - 1 - warp * (quads / CONSUMER_WARPS)));
        await(sample, op.input.is_mail);
    }
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first + warp_first < quads; first += 3 * CONSUMERS) {
        const int left = quads - first - warp_first;
        squares += left <= CONSUMERS       ? stage_quads<1>(op, first)
                   : left <= 2 * CONSUMERS ? stage_quads<2>(op, first)
                                           : stage_quads<3>(op, first);
    }
    *at_address<float>(own_squares) = squares;
}

/* One warp's work, while the others multiply. */
HX_DEVICE void find_norm_factor(const Matmul &op) {
    static_assert(CONSUMERS == 16 * WARP);
    const float squares = sum_lanes(sum_sixteen(control().squares + 4 * lane_id(), WARP));
    control().factor = rsqrtf(__fdividef(squares, (float)op.columns) + op.epsilon);
}

/* A lane's part in every strip. */
class StripMultiplier {
    const Matmul &op;
    const StripLanes lanes;
    const uint32_t books = address_now(this_launch().layout.codebooks.books(shared_memory));
    int columns, row, lane, result_offset;
    const bool is_affine;

    HX_DEVICE float product(const Task &task) {
        /* Or the set-up of every format's loop would be hoisted, and all of it run. */
        compute_now(lane, columns);
        return lanes.multiply(at_address(task.piece + row * task.row_bytes), task.type,
                              {at_address(task.input), columns, task.first_group}, lane,
                              at_address<uint32_t>(books));
    }

  public:
    HX_DEVICE explicit StripMultiplier(const Matmul &op)
        : op(op), lanes(op.lanes), columns(op.columns), row(lanes.row()), lane(lanes.lane()),
          result_offset(row * op.sources.value * sizeof(float2)), is_affine(op.is_affine) {
        compute_now(row, lane, result_offset);
    }

    /* The lanes of a row all store its result, alike. */
    HX_DEVICE void multiply(const Task &task) {
        float2 &result = *at_address<float2>(task.results + result_offset);
        float bias = 0, scale = 1;
        Mail<float> weight = {1};
        if (is_affine) {
            bias = task.bias ? __ldg(task.bias + min(row, task.rows - 1)) : 0;
            scale = task.scale ? __ldg(task.scale) : 1;
            if (op.pair_weights.row) {
                weight.ask(op.pair_weights.row + task.pair);
            }
        }
        const float sum = product(task);
        const float factor = is_affine ? await(weight) : 1;
        result = {sum * scale * factor, bias * factor};
    }
};

/* One of the block's outputs for each lane of a warp. */
class Outputs {
    float *mailbox = nullptr; /* NULL where there is none */
    uint32_t results = 0, norm_factor = 0;
    int sources = 0;
    hx_activation activation = HX_ACTIVATION_NONE;
    float scale = 0, earlier = 0;

    HX_DEVICE float combine_sources() const {
        const float2 *own = at_address<float2>(results);
        const float factor = norm_factor ? *at_address<float>(norm_factor) : 1;
        const auto source = [&](int i) { return fmaf(own[i].x, factor, own[i].y); };
        if (sources == 1) {
            return source(0);
        }
        if (activation != HX_ACTIVATION_NONE) {
            return activate(activation, source(0), source(1));
        }
        float sum = 0;
#pragma unroll 1
        for (int first = 0; first < sources; first += 8) {
#pragma unroll
            for (int ahead = 0; ahead < 8; ahead++) {
                const int i = first + ahead;
                const float result = source(i); /* may be past the results, but not the memory */
                sum += i < sources ? result : 0;
            }
        }
        return sum;
    }

  public:
    HX_DEVICE void locate(const Matmul &op, int first, int end) {
        const int index = min(first + lane_id(), end - 1), rows = op.lanes.rows();
        const OutputStrip strip(op, index >> op.lanes.row_bits());
        const int in_pair = strip.index * rows + (index & (rows - 1));
        const int column = strip.pair * op.output_step + min(in_pair, op.width - 1);
        sources = op.sources.value, activation = op.activation, scale = op.output_scale;
        results = address_now(results_of(op, index));
        norm_factor = op.norm_weights ? address_now(&control().factor) : 0;
        mailbox = first + lane_id() < end && in_pair < op.width ? op.output.row + column : nullptr;
        if (op.earlier.row) {
            earlier = fetch(op.earlier, column);
        }
        if (op.gates.row) {
            scale = activate(HX_ACTIVATION_SIGMOID, fetch(op.gates, 0), scale);
        }
    }

    HX_DEVICE void finish() const {
        const float result = fmaf(combine_sources(), scale, earlier);
        if (mailbox) {
            publish(mailbox, result);
        }
    }
};

/* Tasks go to the first warps, so the last ones see to the norm and the outputs. They do that while
 * the others multiply, or if they have tasks too, before the input comes. */
HX_DEVICE void consume(const Matmul &op, const Share &share, int warp) {
    constexpr int NORM_WARP = CONSUMER_WARPS - 3;
    const int tasks = share.tasks, outputs = share.outputs;
    if (outputs == 0) {
        return;
    }
    const RingConsumer ring(share);
    StripMultiplier multiplier(op);
    const bool finds_factor = warp == NORM_WARP && op.norm_weights;
    int first_output = (CONSUMER_WARPS - 1 - warp) * WARP;
    Outputs own;
    if (first_output < outputs && warp < tasks) {
        own.locate(op, first_output, outputs);
    }
    stage_input(op, warp);
    sync_consumers();
    if (finds_factor) {
        find_norm_factor(op);
    }
    if (warp < tasks) {
        int index = warp;
#pragma unroll 1
        do {
            const Task &task = ring.await(index);
            multiplier.multiply(task);
            ring.release(index);
        } while ((index += CONSUMER_WARPS) < tasks);
    } else if (first_output < outputs) {
        own.locate(op, first_output, outputs);
    }
    sync_consumers();
#pragma unroll 1
    while (first_output < outputs) {
        own.finish();
        first_output += CONSUMERS;
        if (first_output < outputs) {
            own.locate(op, first_output, outputs);
        }
    }
}

} // namespace mega
} // namespace hx

#endif
