/* Matmul for few slots, in one kernel: norm, quantizing, dot products, activation and slot sum.
 *
 * A block makes a run of outputs of one output row. Those come from one or more "sources": a
 * weight matrix of one slot, so two for gate and up, and one for every slot that is summed. Each
 * warp copies a strip of rows of one source to shared memory, all at once, and while that is on
 * its way the block quantizes its input. */
#include "kernel/cuda/matmul.cuh"
#include "kernel/cuda/unpack.cuh"

namespace hx {
namespace {

constexpr int MIN_WARPS = 8;
constexpr int MAX_WARPS = 16;

struct Matvec {
    hx_matmul_args args;
    int row_bytes[HX_MATMUL_MAX_PARTS];
    int first_run[HX_MATMUL_MAX_PARTS]; /* of each part that stands alone in the output */
    int output_rows;
    int gate_parts; /* 2 with an activation, else 1 */
    int slots;      /* that one output sums */
    int inputs;     /* rows that a block reads */

    int lanes_per_row;
    int strip_rows;
    int strips; /* for each source */

    /* Offsets in shared memory, after the strips; 0 for a form of the input that no part needs. */
    int strip_bytes;
    int codes_at, scales_at, floats_at, squares_at, results_at;

    __host__ __device__ int sources() const {
        return gate_parts * slots;
    }
    __host__ __device__ int run_length() const {
        return strips * strip_rows;
    }
};

/* The input in shared memory. It is quantized in blocks of 16; the codes of the groups' first and
 * second halves lie in separate planes, so that neighbouring lanes read neighbouring addresses. */
struct Input {
    uint4 *codes;
    float2 *scales; /* of a block: its scale, and the sum of its values */
    float *floats;
    float *squares; /* of a block */
    int groups;     /* in all rows */

    HX_DEVICE Input(const Matvec &job, char *shared)
        : codes(reinterpret_cast<uint4 *>(shared + job.codes_at)),
          scales(reinterpret_cast<float2 *>(shared + job.scales_at)),
          floats(reinterpret_cast<float *>(shared + job.floats_at)),
          squares(reinterpret_cast<float *>(shared + job.squares_at)),
          groups(job.inputs * ((int)job.args.columns / GROUP)) {}
};

HX_DEVICE uint32_t round_to_bytes(const Quad &quad) {
    const auto byte = [&](int i) { return __float_as_uint(quad.at[i] + 0x1.8p23F); };
    return __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40),
                       0x5410);
}

/* Two lanes share a block of 16, with eight values each. */
HX_DEVICE void quantize_eight(const Input &input, int eighth, bool wanted, const Quad &low,
                              const Quad &high) {
    const float largest = max_lanes(fmaxf(largest_magnitude(low), largest_magnitude(high)), 2);
    const float inverse = largest > 0x1p-120F ? __fdividef(127, largest) : 0;
    const uint2 codes = {round_to_bytes(low * inverse), round_to_bytes(high * inverse)};
    const int sum =
        sum_lanes(dot_bytes(0x01010101U, codes.x, dot_bytes(0x01010101U, codes.y, 0)), 2);
    if (wanted) {
        const int block = eighth >> 1;
        uint4 *plane = input.codes + (block & 1) * input.groups;
        reinterpret_cast<uint2 *>(plane + (block >> 1))[eighth & 1] = codes;
        const float scale = largest * (1.0F / 127);
        if (eighth % 2 == 0) {
            input.scales[block] = {scale, scale * (float)sum};
        }
    }
}

/* The norm's weights go in here, but its factor waits for the results, which saves a barrier. */
HX_DEVICE void stage_input(const Matvec &job, const Input &input, int first_row) {
    const hx_matmul_args &args = job.args;
    const int columns = (int)args.columns;
    const int eighths = input.groups * 4;
    for (int start = warp_id() * WARP; start < eighths; start += blockDim.x) {
        const bool wanted = start + lane_id() < eighths;
        const int eighth = min(start + lane_id(), eighths - 1);
        const int row = job.inputs == 1 ? 0 : eighth * 8 / columns;
        const int column = eighth * 8 - row * columns;
        const char *values = hx_matrix_row(&args.input, first_row + row);
        Quad low, high;
        if (holds_aligned_quads(values, HX_F32) && args.input.type == HX_F32) {
            low = load_aligned_quad(values, HX_F32, column);
            high = load_aligned_quad(values, HX_F32, column + 4);
        } else {
            low = load_quad(values, args.input.type, column, columns);
            high = load_quad(values, args.input.type, column + 4, columns);
        }
        if (args.input_norm.weight) {
            const Quad low_weights = load_quad(args.input_norm.weight, HX_F32, column, columns);
            const Quad high_weights =
                load_quad(args.input_norm.weight, HX_F32, column + 4, columns);
            const float squares = sum_lanes(dot(low, low, dot(high, high)), 2);
            if (wanted && eighth % 2 == 0) {
                input.squares[eighth >> 1] = squares;
            }
            low = low * low_weights;
            high = high * high_weights;
        }
        if (job.floats_at && wanted) {
            reinterpret_cast<Quad *>(input.floats)[2 * eighth] = low;
            reinterpret_cast<Quad *>(input.floats)[2 * eighth + 1] = high;
        }
        if (job.codes_at) {
            quantize_eight(input, eighth, wanted, low, high);
        }
    }
}

HX_DEVICE float input_factor(const hx_matmul_args &args, const Input &input, int row) {
    if (!args.input_norm.weight) {
        return 1;
    }
    const int blocks = (int)args.columns / 16;
    float squares = 0;
    for (int block = lane_id(); block < blocks; block += WARP) {
        squares += input.squares[row * blocks + block];
    }
    return norm_factor(args.input_norm, sum_lanes(squares), (int)args.columns);
}

template <typename Weights>
HX_DEVICE float dot_group(const Weights &weights, const Input &input, int group, float sum) {
    const float4 scales = reinterpret_cast<const float4 *>(input.scales)[group];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint4 x = input.codes[half * input.groups + group];
        const uint32_t *w = weights.codes + 4 * half;
        const int products = dot_bytes(
            w[3], x.w, dot_bytes(w[2], x.z, dot_bytes(w[1], x.y, dot_bytes(w[0], x.x, 0))));
        const float input_sum = half ? scales.w : scales.y;
        float unscaled = (float)products * (half ? scales.z : scales.x);
        if constexpr (Weights::ZERO != 0) {
            unscaled -= Weights::ZERO * input_sum;
        }
        sum += weights.scale[half] * unscaled;
        if constexpr (Weights::HAS_MIN) {
            sum -= weights.min[half] * input_sum;
        }
    }
    return sum;
}

/* One lane's share of a row's dot product with input row `input_row`. */
HX_DEVICE float dot_row(const Matvec &job, hx_type type, const char *row, const Input &input,
                        int input_row) {
    const int columns = (int)job.args.columns;
    const int lanes = job.lanes_per_row;
    const int lane = lane_id() & (lanes - 1);
    float sum = 0;
    if (type == HX_F32 || type == HX_F16 || type == HX_BF16) {
        const float *values = input.floats + input_row * columns;
#pragma unroll 4
        for (int column = 4 * lane; column < columns; column += 4 * lanes) {
            sum += dot(load_aligned_quad(row, type, column),
                       load_aligned_quad(values, HX_F32, column));
        }
    }
    with_quantized_format(type, [&](auto format) {
        const int groups = columns / GROUP;
#pragma unroll 2
        for (int group = lane; group < groups; group += lanes) {
            sum = dot_group(format.group(row, group), input, input_row * groups + group, sum);
        }
    });
    return sum;
}

/* Starts a warp's copy of some bytes, which keep their offset from a multiple of 16. */
HX_DEVICE const char *copy_strip(char *target, const char *source, int bytes) {
    const int skew = (int)(reinterpret_cast<uintptr_t>(source) & 15);
    for (int offset = 16 * lane_id(); offset < skew + bytes; offset += 16 * WARP) {
        copy_async(target + offset, source - skew + offset, min(skew + bytes - offset, 16));
    }
    return target + skew;
}

/* Where a block's outputs lie. */
struct Run {
    int output_row;
    int part;
    int first_row; /* in the part's weights */
    int first_column;
    int first_input;

    /* Output rows vary fastest, so that slots with the same weights read them at the same time. */
    HX_DEVICE explicit Run(const Matvec &job) {
        const int run = job.output_rows == 1 ? blockIdx.x : blockIdx.x / job.output_rows;
        output_row = blockIdx.x - run * job.output_rows;
        part = (run >= job.first_run[1]) + (run >= job.first_run[2]);
        first_row = (run - job.first_run[part]) * job.run_length();
        first_column = first_row + first_column_of(job.args, part);
        const int first_slot = output_row * job.slots;
        first_input = job.args.input_per_slot ? first_slot : first_slot / (int)job.args.top_k;
    }
};

/* A warp's rows of one source. */
struct Strip {
    int source, part, slot, first_row, rows;

    HX_DEVICE Strip(const Matvec &job, const Run &run) {
        source = warp_id() / job.strips;
        part = run.part + (source & (job.gate_parts - 1));
        slot = source >> (job.gate_parts - 1);
        first_row = run.first_row + (warp_id() - source * job.strips) * job.strip_rows;
        rows = source < job.sources()
                   ? min(job.strip_rows, (int)job.args.weights[part].rows - first_row)
                   : 0;
    }

    HX_DEVICE const char *weights(const Matvec &job, int expert) const {
        return expert_weights(job.args.weights[part], expert) +
               (int64_t)first_row * job.row_bytes[part];
    }
};

HX_DEVICE void multiply_strip(const Matvec &job, const Strip &strip, int expert, const char *staged,
                              const Input &input, float *results) {
    const hx_weights &weights = job.args.weights[strip.part];
    const int input_row = job.inputs == 1 ? 0 : strip.slot;
    const float factor = input_factor(job.args, input, input_row);
    const int lane_bits = __ffs(job.lanes_per_row) - 1;
    await_copies();
    __syncwarp();
    for (int first = 0; first < strip.rows; first += WARP >> lane_bits) {
        const int row = first + (lane_id() >> lane_bits);
        const char *blocks = staged + min(row, strip.rows - 1) * job.row_bytes[strip.part];
        float sum = dot_row(job, weights.type, blocks, input, input_row);
        sum = sum_lanes(sum, job.lanes_per_row) * factor;
        if (row < strip.rows && (lane_id() & (job.lanes_per_row - 1)) == 0) {
            const int64_t index = expert * weights.rows + strip.first_row + row;
            results[row] = weights.bias ? sum + weights.bias[index] : sum;
        }
    }
}

/* One output from the results of its sources. An unused slot has weight 0 and no results. */
HX_DEVICE float combine_sources(const Matvec &job, const float *results,
                                const float *slot_weights) {
    float sum = 0;
    for (int slot = 0; slot < job.slots; slot++) {
        if (slot_weights[slot] != 0) {
            const float *own = results + slot * job.gate_parts * job.run_length();
            sum += slot_weights[slot] * (job.gate_parts == 1 ? own[0]
                                                             : activate(job.args.activation, own[0],
                                                                        own[job.run_length()]));
        }
    }
    return sum * job.args.output_scale;
}

__global__ void __launch_bounds__(MAX_WARPS *WARP, 2)
    matvec_kernel(const __grid_constant__ Matvec job, uint64_t *clock) {
    extern __shared__ __align__(16) char shared[];
    const hx_matmul_args &args = job.args;
    const Run run(job);
    const Strip strip(job, run);
    const int strip_bytes = strip.rows * job.row_bytes[strip.part];
    if (!args.expert_ids && run.output_row == 0) {
        prefetch_by_warp(strip.weights(job, 0), strip_bytes);
    }
    if (args.input_norm.weight && blockIdx.x == 0 && warp_id() == 0) {
        prefetch_by_warp(args.input_norm.weight, (int)args.columns * 4);
    }
    await_inputs(clock);

    const int slot = run.output_row * job.slots + strip.slot;
    const int expert = strip.rows > 0 ? expert_of(args, slot) : (int)args.experts;
    const float slot_weight = args.slot_weights && strip.rows > 0 ? args.slot_weights[slot] : 1;
    const int outputs = min(job.run_length(), (int)args.weights[run.part].rows - run.first_row);
    char *output = hx_matrix_row(&args.output, run.output_row);
    const int column = run.first_column + threadIdx.x;
    const float earlier =
        args.accumulate && threadIdx.x < outputs ? load_value(output, args.output.type, column) : 0;

    const bool used = expert < args.experts;
    const char *staged = shared;
    if (used) {
        staged = copy_strip(shared + warp_id() * job.strip_bytes, strip.weights(job, expert),
                            strip_bytes);
    }
    const Input input(job, shared);
    stage_input(job, input, run.first_input);
    float *slot_weights = reinterpret_cast<float *>(shared + job.results_at);
    float *results = slot_weights + MAX_WARPS;
    if (threadIdx.x == strip.slot * job.gate_parts * job.strips * WARP && strip.rows > 0) {
        slot_weights[strip.slot] = used ? slot_weight : 0;
    }
    __syncthreads();

    if (used) {
        multiply_strip(job, strip, expert, staged, input, results + warp_id() * job.strip_rows);
    }
    __syncthreads();
    if (threadIdx.x < outputs) {
        store_value(output, args.output.type, column,
                    earlier + combine_sources(job, results + threadIdx.x, slot_weights));
    }
}

/* ---- Planning ------------------------------------------------------------------------------- */

int widest_row(const Matvec &job) {
    return (int)hx_max(job.row_bytes[0], hx_max(job.row_bytes[1], job.row_bytes[2]));
}

/* Gives each multiprocessor some twenty warps of work where the shape allows, in strips of a few
 * KiB. Blocks that quantize several input rows are made larger, so that fewer repeat that. */
void choose_strips(Matvec &job, int multiprocessors) {
    constexpr int STRIP_BYTES = 7 * 1024;
    constexpr int BLOCK_BYTES = 84 * 1024;
    const int64_t outputs = job.output_rows * hx_matmul_width(&job.args);
    const int64_t rows_per_sm = outputs * job.sources() / multiprocessors;
    const int warps = job.inputs > 1 ? MAX_WARPS : MIN_WARPS;

    const int64_t wanted_rows = rows_per_sm / (job.inputs > 1 ? 15 : 18);
    const int most_bytes = (int)hx_min(STRIP_BYTES, BLOCK_BYTES / hx_max(warps, job.sources()));
    const int64_t most_rows = hx_min(hx_min(wanted_rows, most_bytes / widest_row(job)), 16);
    for (job.strip_rows = 1; 2 * job.strip_rows <= most_rows;) {
        job.strip_rows *= 2;
    }
    job.lanes_per_row = WARP / (int)hx_min(job.strip_rows, 4);
    job.strip_bytes = (int)hx_round_up(job.strip_rows * widest_row(job) + 14, 16);

    const int64_t spread = hx_ceil_div(outputs, (int64_t)job.strip_rows * multiprocessors);
    const int fitting = BLOCK_BYTES / job.strip_bytes / job.sources();
    job.strips = (int)hx_max(1, hx_min(hx_min(warps / job.sources(), fitting), spread));
}

/* Gives the bytes of shared memory. */
int lay_out_shared(Matvec &job) {
    bool floats = false;
    bool codes = false;
    for (int part = 0; part < hx_matmul_parts(&job.args); part++) {
        (hx_type_is_float(job.args.weights[part].type) ? floats : codes) = true;
    }
    const int values = job.inputs * (int)job.args.columns;
    int used = job.sources() * job.strips * job.strip_bytes;
    const auto take = [&used](bool wanted, int bytes) {
        const int at = wanted ? used : 0;
        used += wanted ? (int)hx_round_up(bytes, 16) : 0;
        return at;
    };
    job.codes_at = take(codes, values);
    job.scales_at = take(codes, values / 16 * sizeof(float2));
    job.floats_at = take(floats, values * sizeof(float));
    job.squares_at = take(job.args.input_norm.weight, values / 16 * sizeof(float));
    job.results_at = take(true, (MAX_WARPS + job.sources() * job.run_length()) * sizeof(float));
    return used;
}

/* Gives the runs in one output row. */
int number_runs(Matvec &job) {
    int runs = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        job.first_run[part] = runs;
        if (part == 0 || (job.gate_parts == 1 && part < hx_matmul_parts(&job.args))) {
            runs += (int)hx_ceil_div(job.args.weights[part].rows, job.run_length());
        }
    }
    return runs;
}

} // namespace

bool try_matvec(hx_queue *queue, const hx_matmul_args &args, hx_status *status) {
    Matvec job = {args};
    job.gate_parts = args.activation == HX_ACTIVATION_NONE ? 1 : 2;
    job.slots = args.slot_weights ? (int)args.top_k : 1;
    job.inputs = args.input_per_slot ? job.slots : 1;
    job.output_rows = (int)(args.tokens * args.top_k / job.slots);
    if (args.columns % GROUP != 0 || args.columns > PORTABLE_SHARED_BYTES ||
        job.sources() > MAX_WARPS) {
        return false;
    }
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        job.row_bytes[part] = (int)hx_type_bytes(args.weights[part].type, args.columns);
    }
    choose_strips(job, gpu_of(queue).multiprocessors);
    int shared_bytes = lay_out_shared(job);
    while (shared_bytes > PORTABLE_SHARED_BYTES && job.strips > 1) {
        job.strips--;
        shared_bytes = lay_out_shared(job);
    }
    if (shared_bytes > PORTABLE_SHARED_BYTES) {
        return false;
    }
    const Grid grid = {(int64_t)number_runs(job) * job.output_rows,
                       (int)hx_max(MIN_WARPS, job.sources() * job.strips) * WARP,
                       (size_t)shared_bytes};
    *status = hx_queue_claim(queue, &queue->workspace);
    if (*status == HX_OK) {
        *status = launch(queue, matvec_kernel, grid, job);
    }
    return true;
}

} // namespace hx
