/* Matmul for few slots, in one kernel: norm, quantizing, dot products, activation and slot sum.
 *
 * A block makes a run of outputs of one output row. Those come from one or more "sources": a
 * weight matrix of one slot, so two for gate and up, and one for every slot that is summed. Each
 * warp copies a strip of rows of one source to shared memory, all at once, and while that is on
 * its way the block quantizes its input.
 *
 * The kernel lasts a few microseconds, in which a warp runs a few hundred instructions. So the host
 * works out all that it can, and the rest comes before the wait for the previous kernel. */
#include "kernel/cuda/matmul.cuh"
#include "kernel/cuda/matvec_input.cuh"

namespace hx {
namespace {

constexpr int MAX_WARPS = 16;

struct Matvec {
    hx_matmul_args args;
    int row_bytes[HX_MATMUL_MAX_PARTS];
    int first_run[HX_MATMUL_MAX_PARTS]; /* of each part that stands alone in the output */
    int gated;                          /* 1 with an activation, else 0 */
    int slots;                          /* that one output sums */
    Divisor output_rows;
    Divisor slots_per_input;

    int lane_bits;  /* 2^lane_bits lanes share a row */
    Divisor strips; /* of each source */
    int strip_bytes;

    int inputs;      /* rows that a block reads */
    Divisor eighths; /* of a row */

    /* Offsets in shared memory, after the strips; 0 for a form of the input that no part needs. */
    int groups_at, floats_at, squares_at, results_at;

    __host__ __device__ int sources() const {
        return slots << gated;
    }
    __host__ __device__ int strip_rows() const {
        return WARP >> lane_bits;
    }
    __host__ __device__ int run_length() const {
        return strips.value * strip_rows();
    }
    __host__ __device__ int groups_bytes() const {
        return input_group_offset(eighths.value / 4);
    }
};

/* Where a block's outputs lie. */
struct Run {
    int output_row;
    int part;
    int first_row; /* in the part's weights */

    /* Output rows vary fastest, so that slots with the same weights read them at the same time. */
    HX_DEVICE explicit Run(const Matvec &job) {
        int run = blockIdx.x;
        output_row = job.output_rows.split_off(run);
        part = (run >= job.first_run[1]) + (run >= job.first_run[2]);
        first_row = (run - job.first_run[part]) * job.run_length();
    }
};

/* A warp's rows of one source. Warps that only help with the input have none. */
struct Strip {
    int part;
    int summand; /* which of the output's slots */
    int first_row;
    int rows;
    int bytes;
    bool last;
    const char *first_expert; /* the strip's place in expert 0 */

    HX_DEVICE Strip(const Matvec &job, const Run &run) {
        int source = warp_id();
        first_row = run.first_row + job.strips.split_off(source) * job.strip_rows();
        part = run.part + (source & job.gated);
        summand = source >> job.gated;
        const hx_weights &weights = job.args.weights[part];
        rows = summand < job.slots ? min(job.strip_rows(), (int)weights.rows - first_row) : 0;
        bytes = rows * job.row_bytes[part];
        last = first_row + rows == (int)weights.rows;
        first_expert = expert_weights(weights, 0) + (int64_t)first_row * job.row_bytes[part];
    }
};

/* Starts a warp's copy of some bytes, which keep their offset from a multiple of 16. Unless they
 * are the `last` of their matrix, it may take a few of those that follow. */
HX_DEVICE const char *copy_strip(char *target, const char *source, int bytes, bool last) {
    constexpr int BATCH_BYTES = 5 * 16 * WARP;
    const int skew = (int)(reinterpret_cast<uintptr_t>(source) & 15);
    const int ragged = last ? (skew + bytes) & 15 : 0;
    const int end = skew + bytes - ragged;
    source -= skew;
#pragma unroll 1
    for (int first = 16 * lane_id(); first < end; first += BATCH_BYTES) {
#pragma unroll
        for (int offset = 0; offset < BATCH_BYTES; offset += 16 * WARP) {
            if (offset < end - first) {
                copy_async(target + first + offset, source + first + offset);
            }
        }
    }
    if (ragged && lane_id() == 0) {
        copy_last_bytes(target + end, source + end, ragged);
    }
    return target + skew;
}

/* Eight input values on their way to shared memory. PLAIN rows are aligned F32. */
template <bool PLAIN>
struct Eight {
    int row, eighth;
    bool wanted;
    Quad low, high;
    Quad low_weights, high_weights;

    static HX_DEVICE Quad load(const void *values, hx_type type, int first) {
        return PLAIN ? load_aligned_quad(values, HX_F32, first)
                     : load_quad(values, type, first, first + 4);
    }

    HX_DEVICE void fetch(const Matvec &job, int first_input, int index) {
        const hx_matmul_args &args = job.args;
        wanted = index < job.inputs * job.eighths.value;
        row = wanted ? index : 0;
        eighth = job.eighths.split_off(row);
        const char *values = hx_matrix_row(&args.input, first_input + row);
        low = load(values, args.input.type, 8 * eighth);
        high = load(values, args.input.type, 8 * eighth + 4);
        if (args.input_norm.weight) {
            low_weights = load(args.input_norm.weight, HX_F32, 8 * eighth);
            high_weights = load(args.input_norm.weight, HX_F32, 8 * eighth + 4);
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
            Quad *quads = reinterpret_cast<Quad *>(shared + job.floats_at) +
                          2 * (row * job.eighths.value + eighth);
            quads[0] = low;
            quads[1] = high;
        }
        if (job.groups_at) {
            quantize_eight(shared + job.groups_at + row * job.groups_bytes(), eighth, wanted, low,
                           high);
        }
        return squares;
    }
};

/* Stages the input, whose first values each thread has already fetched. */
template <bool PLAIN>
HX_DEVICE void stage_input(const Matvec &job, char *shared, int first_input, Eight<PLAIN> &eight) {
    const int end = job.inputs * job.eighths.value + lane_id();
    float squares = 0;
    for (int index = threadIdx.x; index < end;) {
        squares += eight.stage(job, shared);
        index += blockDim.x;
        if (index < end) {
            eight.fetch(job, first_input, index);
        }
    }
    if (job.args.input_norm.weight) {
        squares = sum_lanes(squares);
        if (lane_id() == 0) {
            reinterpret_cast<float *>(shared + job.squares_at)[warp_id()] = squares;
        }
    }
}

HX_DEVICE float input_factor(const Matvec &job, const char *shared) {
    if (!job.args.input_norm.weight) {
        return 1;
    }
    const int warp = lane_id() % MAX_WARPS;
    const float squares = warp * WARP < blockDim.x
                              ? reinterpret_cast<const float *>(shared + job.squares_at)[warp]
                              : 0;
    return norm_factor(job.args.input_norm, sum_lanes(squares, MAX_WARPS), (int)job.args.columns);
}

/* The result of the row that this lane shares. */
HX_DEVICE float multiply_strip(const Matvec &job, const Strip &strip, int expert,
                               const char *staged, const char *shared) {
    const hx_weights &weights = job.args.weights[strip.part];
    const int columns = (int)job.args.columns;
    const int lanes = 1 << job.lane_bits;
    const int lane = lane_id() & (lanes - 1);
    const int row = min(lane_id() >> job.lane_bits, strip.rows - 1);
    const char *blocks = staged + row * job.row_bytes[strip.part];
    const int input_row = job.inputs == 1 ? 0 : strip.summand;
    const float bias =
        weights.bias ? weights.bias[expert * weights.rows + strip.first_row + row] : 0;
    const float factor = input_factor(job, shared);

    await_copies();
    __syncwarp();
    float sum = 0;
    if (weights.type == HX_F32 || weights.type == HX_F16 || weights.type == HX_BF16) {
        sum = dot_floats(blocks, weights.type, shared + job.floats_at + input_row * columns * 4,
                         columns, lane, lanes);
    }
    with_quantized_format(weights.type, [&](auto format) {
        sum = dot_blocks<decltype(format)>(
            blocks, shared + job.groups_at + input_row * job.groups_bytes(), columns, lane, lanes);
    });
    return sum_lanes(sum, lanes) * factor + bias;
}

/* One output from the results of its sources, which have their slots' weights in them. */
HX_DEVICE float combine_sources(const Matvec &job, const float *results) {
    const int step = job.run_length();
    float sum = 0;
    if (job.gated) {
#pragma unroll 1
        for (int slot = 0; slot < job.slots; slot++) {
            sum += activate(job.args.activation, results[2 * slot * step],
                            results[(2 * slot + 1) * step]);
        }
    } else {
#pragma unroll 4
        for (int slot = 0; slot < job.slots; slot++) {
            sum += results[slot * step];
        }
    }
    return sum * job.args.output_scale;
}

template <bool PLAIN>
__global__ void __launch_bounds__(MAX_WARPS *WARP, 2)
    matvec_kernel(const __grid_constant__ Matvec job, uint64_t *clock) {
    extern __shared__ __align__(16) char shared[];
    const hx_matmul_args &args = job.args;
    const Run run(job);
    const Strip strip(job, run);
    const int first_input = job.slots_per_input.divide(run.output_row * job.slots);
    const int slot = run.output_row * job.slots + strip.summand;
    const bool writes =
        threadIdx.x < min(job.run_length(), (int)args.weights[run.part].rows - run.first_row);
    const hx_type output_type = PLAIN ? HX_F32 : args.output.type;
    char *output = hx_matrix_row(&args.output, run.output_row);
    const int column = first_column_of(args, run.part) + run.first_row + threadIdx.x;
    if (!args.expert_ids) {
        prefetch_by_warp(strip.first_expert, strip.bytes);
    }
    if (args.input_norm.weight && blockIdx.x == 0 && warp_id() == 0) {
        prefetch_by_warp(args.input_norm.weight, (int)args.columns * 4);
    }
    await_inputs(job, clock);

    const int expert = strip.rows > 0 ? expert_of(args, slot) : (int)args.experts;
    Eight<PLAIN> eight;
    eight.fetch(job, first_input, threadIdx.x);
    const bool used = expert < (int)args.experts;
    const char *staged = shared;
    if (used) {
        staged = copy_strip(shared + warp_id() * job.strip_bytes,
                            strip.first_expert + expert * args.weights[strip.part].expert_stride,
                            strip.bytes, strip.last);
    }
    const bool weighted = args.slot_weights && used && strip.part == run.part + job.gated;
    const float slot_weight = weighted ? args.slot_weights[slot] : 1;
    const float earlier = args.accumulate && writes ? load_value(output, output_type, column) : 0;
    stage_input(job, shared, first_input, eight);
    __syncthreads();

    float *results = reinterpret_cast<float *>(shared + job.results_at);
    const float result =
        used ? multiply_strip(job, strip, expert, staged, shared) * slot_weight : 0;
    if (strip.rows > 0 && (lane_id() & ((1 << job.lane_bits) - 1)) == 0) {
        results[threadIdx.x >> job.lane_bits] = result;
    }
    __syncthreads();
    if (writes) {
        store_value(output, output_type, column,
                    earlier + combine_sources(job, results + threadIdx.x));
    }
}

/* ---- Planning ------------------------------------------------------------------------------- */

/* A lane takes about 256 weights, and fewer of the wide formats. */
void choose_lanes(Matvec &job) {
    constexpr int LANE_BYTES = 272;
    const int64_t widest = hx_max(job.row_bytes[0], hx_max(job.row_bytes[1], job.row_bytes[2]));
    const int64_t lanes =
        hx_max(hx_ceil_div(job.args.columns, HX_MAX_BLOCK_VALUES), hx_ceil_div(widest, LANE_BYTES));
    while (1 << job.lane_bits < hx_min(lanes, WARP)) {
        job.lane_bits++;
    }
    job.strip_bytes = (int)hx_round_up(job.strip_rows() * widest + 14, 16);
}

/* The strips of each source in a block: so many that every multiprocessor gets the same number of
 * blocks. Where there are many rounds, smaller blocks overlap better. */
int64_t choose_strips(const Matvec &job, int multiprocessors) {
    const int64_t strips =
        job.output_rows.value * hx_ceil_div(hx_matmul_width(&job.args), job.strip_rows());
    const int64_t each = hx_ceil_div(strips, multiprocessors);
    const int64_t most = MAX_WARPS / job.sources();
    const int64_t rounds = hx_ceil_div(each, most);
    return rounds > 4 ? hx_ceil_div(most, 2) : hx_ceil_div(each, rounds);
}

/* Gives the bytes of shared memory. */
int lay_out_shared(Matvec &job) {
    bool floats = false;
    bool groups = false;
    for (int part = 0; part < hx_matmul_parts(&job.args); part++) {
        (hx_type_is_float(job.args.weights[part].type) ? floats : groups) = true;
    }
    int used = job.sources() * job.strips.value * job.strip_bytes;
    const auto take = [&used](bool wanted, int bytes) {
        const int at = wanted ? used : 0;
        used += wanted ? (int)hx_round_up(bytes, 16) : 0;
        return at;
    };
    job.groups_at = take(groups, job.inputs * job.groups_bytes());
    job.floats_at = take(floats, job.inputs * (int)job.args.columns * sizeof(float));
    job.squares_at = take(true, MAX_WARPS * sizeof(float));
    job.results_at = take(true, job.sources() * job.run_length() * sizeof(float));
    return used;
}

/* Gives the runs in one output row. */
int number_runs(Matvec &job) {
    int runs = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        job.first_run[part] = runs;
        if (part == 0 || (!job.gated && part < hx_matmul_parts(&job.args))) {
            runs += (int)hx_ceil_div(job.args.weights[part].rows, job.run_length());
        }
    }
    return runs;
}

bool is_plain(const hx_matmul_args &args) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(args.input.data) |
                                args.input.row_stride |
                                reinterpret_cast<uintptr_t>(args.input_norm.weight);
    return args.input.type == HX_F32 && args.output.type == HX_F32 && placement % 16 == 0;
}

/* Gives a grid of no blocks if the shape doesn't fit. */
Grid plan(Matvec &job, int multiprocessors) {
    const hx_matmul_args &args = job.args;
    job.gated = args.activation != HX_ACTIVATION_NONE;
    job.slots = args.slot_weights ? (int)args.top_k : 1;
    job.inputs = args.input_per_slot ? job.slots : 1;
    if (args.columns % GROUP != 0 || args.columns > PORTABLE_SHARED_BYTES ||
        job.sources() > MAX_WARPS || (job.inputs > 1 && args.input_norm.weight)) {
        return {};
    }
    job.output_rows = Divisor::of(args.tokens * args.top_k / job.slots);
    job.slots_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k);
    job.eighths = Divisor::of(args.columns / 8);
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        job.row_bytes[part] = (int)hx_type_bytes(args.weights[part].type, args.columns);
    }
    choose_lanes(job);
    for (int64_t strips = choose_strips(job, multiprocessors); strips > 0; strips--) {
        job.strips = Divisor::of(strips);
        const int shared_bytes = lay_out_shared(job);
        if (shared_bytes <= PORTABLE_SHARED_BYTES) {
            const int64_t input_warps =
                hx_min(hx_ceil_div(job.inputs * job.eighths.value, WARP), MAX_WARPS);
            return {(int64_t)number_runs(job) * job.output_rows.value,
                    (int)hx_max(input_warps, job.sources() * strips) * WARP, (size_t)shared_bytes};
        }
    }
    return {};
}

} // namespace

bool try_matvec(hx_queue *queue, const hx_matmul_args &args, hx_status *status) {
    Matvec job = {args};
    const Gpu &gpu = gpu_of(queue);
    Grid grid = plan(job, gpu.multiprocessors);
    if (grid.blocks == 0) {
        return false;
    }
    if (gpu.hopper && grid.blocks <= gpu.multiprocessors) {
        /* Blocks that start early would pile up on whichever multiprocessors are free first. Asking
         * for over half of the shared memory gives each its own. */
        grid.shared_bytes = hx_max(grid.shared_bytes, gpu.most_shared_bytes / 2 + 1024);
    }
    *status = hx_queue_claim(queue, &queue->workspace);
    if (*status == HX_OK) {
        *status =
            launch(queue, is_plain(args) ? matvec_kernel<true> : matvec_kernel<false>, grid, job);
    }
    return true;
}

} // namespace hx
