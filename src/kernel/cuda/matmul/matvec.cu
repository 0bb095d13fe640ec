/* Matmul for few pairs, in one kernel: norm, quantizing, dot products, activation and pair sum.
 *
 * A block makes a run of outputs of one output row. Those come from one or more "sources": a
 * weight matrix of one pair, so two for gate and up, and one for every pair that is summed. Each
 * warp copies a strip of rows of one source to shared memory, all at once, and while that is on
 * its way the block quantizes its input.
 *
 * The kernel lasts a few microseconds, in which a warp runs a few hundred instructions. So the host
 * works out all that it can, and the rest comes before the PDL wait, as do the copies of weights
 * that the kernel ahead doesn't write. */
#include "kernel/cuda/matmul/matvec.cuh"
#include "kernel/cuda/matmul/strip.cuh"

namespace hx {
namespace {

/* Where a block's outputs lie. */
struct Run {
    int output_row;
    int part;
    int first_row; /* in the part's weights */

    /* Output rows vary fastest, so that pairs with the same weights read them at the same time. */
    HX_DEVICE explicit Run(const Matvec &job) {
        int run = blockIdx.x;
        output_row = job.output_rows.split_off(run);
        part = (run >= job.first_run[1]) + (run >= job.first_run[2]);
        first_row = (run - job.first_run[part]) * job.run_length();
    }
};

/* A warp's rows of one source, and this lane's part in them. Warps that only help with the input
 * have no rows. Offsets are into shared memory. */
struct Strip {
    int bytes;
    int last; /* the strip ends its matrix */
    int type;
    int weighted;             /* the pair's weight goes into this source's results */
    const char *first_expert; /* the strip's place in expert 0 */
    const int32_t *expert_id;
    int part, pair, row;
    int buffer_at, row_at, input_at;
    int guess = -1; /* the expert that was copied early */
    int phase = 0;  /* of the copy that counts */
    float weight = 1, scale = 1, bias = 0;

    HX_DEVICE Strip(const Matvec &job, const Run &run) {
        int source = warp_id();
        const int first_row = run.first_row + job.strips.split_off(source) * job.lanes.rows();
        const int summand = source >> job.gated;
        part = run.part + (source & job.gated);
        pair = run.output_row * job.pairs + summand;
        const hx_weights &weights = job.args.weights[part];
        const int rows =
            summand < job.pairs ? min(job.lanes.rows(), (int)weights.rows - first_row) : 0;
        const int own_row = min(job.lanes.row(), rows - 1);
        const int input_row = job.inputs == 1 ? 0 : summand;

        bytes = rows * job.row_bytes[part];
        last = first_row + rows == (int)weights.rows;
        type = weights.type;
        weighted = job.args.slot_weights && part == run.part + job.gated;
        first_expert = expert_weights(weights, 0) + (int64_t)first_row * job.row_bytes[part];
        expert_id = job.args.expert_ids + pair;
        row = first_row + own_row;
        buffer_at = warp_id() * job.strip_bytes;
        row_at = buffer_at + own_row * job.row_bytes[part];
        input_at = hx_type_is_float(weights.type)
                       ? job.floats_at + input_row * (int)job.args.columns * 4
                       : job.groups_at + input_row * job.groups_bytes();
        compute_now(bytes, last, type, weighted, first_expert, expert_id, part, buffer_at, row_at,
                    input_at);
    }

    static HX_DEVICE StripCopier copier(const Matvec &job, char *shared) {
        return {reinterpret_cast<Mbarrier *>(shared + job.barriers_at) + warp_id(), job.tma};
    }

    HX_DEVICE const char *source_in(const Matvec &job, int expert) const {
        return first_expert + expert * job.args.weights[part].expert_stride;
    }

    HX_DEVICE void start_copy(const Matvec &job, char *shared, const char *source) const {
        copier(job, shared).start(shared + buffer_at, {source, bytes, last != 0});
    }

    /* Comes before the PDL wait. An expert's id is seldom the work of the kernel just ahead, so an
     * early copy speculates on it. */
    HX_DEVICE void prepare_copy(const Matvec &job, char *shared) {
        const hx_matmul_args &args = job.args;
        copier(job, shared).prepare();
        if (blockIdx.x < job.early_blocks && bytes > 0) {
            const int expert = args.expert_ids ? hx_place_of(&args, __ldcg(expert_id)) : 0;
            if (expert < (int)args.local_experts) {
                guess = expert;
                start_copy(job, shared, source_in(job, guess));
            }
        } else if (!args.expert_ids) {
            prefetch_by_warp(first_expert, bytes);
        }
    }

    /* Has the expert's weights on their way, and gives whether the pair is used. The copy of a
     * wrong guess must end first. */
    HX_DEVICE bool take_expert(const Matvec &job, char *shared, int id) {
        const hx_matmul_args &args = job.args;
        const int expert = hx_place_of(&args, id);
        if (guess >= 0 && __builtin_expect(guess != expert, false)) {
            copier(job, shared).await(phase++);
            __syncwarp();
        }
        if (expert == (int)args.local_experts) {
            return false;
        }
        const char *source = source_in(job, expert);
        row_at += skew_of(source);
        if (guess != expert) {
            start_copy(job, shared, source);
        }
        weight = weighted ? args.slot_weights[pair] : 1;
        if (job.affine) {
            const float *biases = args.weights[part].bias;
            scale = weight_scale_of(args, part, expert);
            bias = biases ? biases[expert * args.weights[part].rows + row] : 0;
        }
        return true;
    }
};

/* Eight input values on their way to shared memory. PLAIN rows are aligned F32. */
template <bool PLAIN>
struct Eight {
    int index, wanted, group_at;
    const char *values;
    const float *weights;
    Quad low, high;
    Quad low_weights, high_weights;

    static HX_DEVICE Quad load(const void *values, hx_type type, int first) {
        return PLAIN ? load_aligned_quad(values, HX_F32, first)
                     : load_quad(values, type, first, first + 4);
    }

    HX_DEVICE void locate(const Matvec &job, int first_input, int new_index) {
        index = new_index;
        wanted = index < job.inputs * job.eighths.value;
        int row = wanted ? index : 0;
        const int eighth = job.eighths.split_off(row);
        values = hx_matrix_row(&job.args.input, first_input + row) +
                 eighth * (PLAIN || job.args.input.type == HX_F32 ? 32 : 16);
        weights = job.args.input_norm.weight + 8 * eighth;
        group_at = job.groups_at + row * job.groups_bytes() + input_group_offset(eighth >> 2);
        compute_now(wanted, group_at, values, weights);
    }

    HX_DEVICE void fetch(const hx_matmul_args &args) {
        low = load(values, args.input.type, 0);
        high = load(values, args.input.type, 4);
        if (args.input_norm.weight) {
            low_weights = load(weights, HX_F32, 0);
            high_weights = load(weights, HX_F32, 4);
        }
    }

    /* Gives the sum of squares. The norm's factor waits for the results, which saves a barrier. */
    HX_DEVICE float stage(const Matvec &job, char *shared) {
        float squares = 0;
        if (job.args.input_norm.weight) {
            squares = wanted ? dot(low, low) + dot(high, high) : 0;
            low = low * low_weights;
            high = high * high_weights;
        }
        if (job.floats_at && wanted) {
            Quad *quads = reinterpret_cast<Quad *>(shared + job.floats_at) + 2 * index;
            quads[0] = low;
            quads[1] = high;
        }
        if (job.groups_at) {
            quantize(*reinterpret_cast<InputGroup *>(shared + group_at), wanted, {low, high});
        }
        return squares;
    }
};

/* Stages the input, whose first values each thread has already fetched. */
template <bool PLAIN>
HX_DEVICE void stage_input(const Matvec &job, char *shared, int first_input, Eight<PLAIN> &eight) {
    const int end = job.inputs * job.eighths.value + lane_id();
    float squares = 0;
    while (eight.index < end) {
        squares += eight.stage(job, shared);
        if (eight.index + (int)blockDim.x >= end) {
            break;
        }
        eight.locate(job, first_input, eight.index + blockDim.x);
        eight.fetch(job.args);
    }
    if (job.args.input_norm.weight) {
        squares = sum_lanes(squares);
        if (lane_id() == 0) {
            reinterpret_cast<float *>(shared + job.squares_at)[warp_id()] = squares;
        }
    }
}

/* The block's missing warps count as 0. */
HX_DEVICE void clear_squares(const Matvec &job, char *shared) {
    if (threadIdx.x < MATVEC_WARPS && threadIdx.x * WARP >= blockDim.x) {
        reinterpret_cast<float *>(shared + job.squares_at)[threadIdx.x] = 0;
    }
}

HX_DEVICE float input_factor(const Matvec &job, const char *shared) {
    if (!job.args.input_norm.weight) {
        return 1;
    }
    const Quad *quads = reinterpret_cast<const Quad *>(shared + job.squares_at);
    const Quad sums = (quads[0] + quads[1]) + (quads[2] + quads[3]);
    static_assert(MATVEC_WARPS == 16);
    return rsqrtf(dot(sums, {1, 1, 1, 1}) * job.inverse_columns + job.args.input_norm.epsilon);
}

/* One output from the results of its sources, which have their pairs' weights in them. */
HX_DEVICE float combine_sources(const Matvec &job, const float *results) {
    const int step = job.run_length();
    float sum = 0;
    if (job.gated) {
#pragma unroll 1
        for (int pair = 0; pair < job.pairs; pair++) {
            sum += activate(job.args.activation, results[2 * pair * step],
                            results[(2 * pair + 1) * step]);
        }
    } else {
#pragma unroll 4
        for (int pair = 0; pair < job.pairs; pair++) {
            sum += results[pair * step];
        }
    }
    return sum * job.args.output_scale;
}

/* In place of pdl_wait, for a kernel that needs only what came before the one ahead. That has
 * ended, since the one ahead lets others start only after its own wait. */
HX_DEVICE void skip_pdl_wait(uint64_t *clock) {
    launch_next();
    __threadfence(); /* drops what this multiprocessor has cached of the input */
    record_time(clock);
}

template <bool PLAIN>
__global__ void __launch_bounds__(MATVEC_WARPS *WARP, 2)
    matvec_kernel(const __grid_constant__ Matvec job, uint64_t *clock) {
    extern __shared__ __align__(16) char shared[];
    const hx_matmul_args &args = job.args;
    const Run run(job);
    Strip strip(job, run);
    const int first_input = job.pairs_per_input.divide(run.output_row * job.pairs);
    Eight<PLAIN> eight;
    eight.locate(job, first_input, threadIdx.x);
    const hx_type output_type = PLAIN ? HX_F32 : args.output.type;
    int writes =
        threadIdx.x < min(job.run_length(), (int)args.weights[run.part].rows - run.first_row);
    char *output = hx_matrix_row(&args.output, run.output_row) +
                   (first_column_of(args, run.part) + run.first_row + threadIdx.x) *
                       (output_type == HX_F32 ? 4 : 2);
    compute_now(writes, output);
    clear_squares(job, shared);
    strip.prepare_copy(job, shared);
    if (args.input_norm.weight && blockIdx.x == 0 && warp_id() == 0) {
        prefetch_by_warp(args.input_norm.weight, (int)args.columns * 4);
    }
    job.codebooks.start(shared);
    job.overlaps ? skip_pdl_wait(clock) : pdl_wait(job, clock);

    const int id = strip.bytes <= 0 ? -1 : args.expert_ids ? *strip.expert_id : 0;
    if (!IS_BASIC) {
        eight.fetch(args);
    }
    const bool used = strip.take_expert(job, shared, id);
    if (IS_BASIC) { /* its copy needed the registers */
        eight.fetch(args);
    }
    float earlier =
        args.accumulate && writes && !job.overlaps ? load_value(output, output_type, 0) : 0;
    stage_input(job, shared, first_input, eight);
    job.codebooks.await();
    __syncthreads();

    float result = 0;
    if (used) {
        const float factor = input_factor(job, shared) * strip.scale;
        Strip::copier(job, shared).await(strip.phase);
        const float product = job.lanes.multiply(shared + strip.row_at, (hx_type)strip.type,
                                                 {shared + strip.input_at, (int)args.columns},
                                                 job.lanes.lane(), job.codebooks.books(shared));
        result = (product * factor + strip.bias) * strip.weight;
    }
    float *results = reinterpret_cast<float *>(shared + job.results_at);
    if (strip.bytes > 0 && job.lanes.lane() == 0) {
        results[warp_id() * job.lanes.rows() + job.lanes.row()] = result;
    }
    __syncthreads();
    float sum = writes ? combine_sources(job, results + threadIdx.x) : 0;
    if (job.output_gates) {
        sum = activate(HX_ACTIVATION_SIGMOID, job.output_gates[run.output_row], sum);
    }
    if (job.overlaps && (args.accumulate || blockIdx.x == 0)) { /* so that we end after it */
        pdl_wait(job, nullptr);
        earlier = args.accumulate && writes ? load_value(output, output_type, 0) : 0;
    }
    if (writes) {
        store_value(output, output_type, 0, earlier + sum);
    }
}

} // namespace

hx_status run_matvec(hx_queue *queue, const PlannedMatmul &planned) {
    const Matvec job = planned.kept<Matvec>();
    return launch(queue, has_aligned_floats(job.args) ? matvec_kernel<true> : matvec_kernel<false>,
                  planned.grid, job);
}

} // namespace hx
