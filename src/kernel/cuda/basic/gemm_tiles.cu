/* The basic tier's tiles. A block unpacks a few columns of its rows to shared memory, and each
 * thread multiplies eight rows by a few pairs: with dp4a, or in float32. One kernel serves every
 * format, since only the unpacking differs. */
#include "kernel/cuda/basic/float_tile.cuh"
#include "kernel/cuda/basic/gemm.cuh"

namespace hx {
namespace {

constexpr int ROW_LANES = 16; /* threads that have the same pairs, and every 16th row */
constexpr int LANE_ROWS = HALF_ROWS / ROW_LANES;
constexpr int STEP_GROUPS = TILE_THREADS / HALF_ROWS;
constexpr int FLOAT_DEPTH = 32;
constexpr int MOST_BLOCK_BYTES = 256;

/* A step's columns of some rows, in runs of 16 with a scale and a second term each. */
template <int ROWS>
struct CodeTile {
    uint4 codes[2 * STEP_GROUPS][ROWS + 2]; /* the padding keeps groups in different banks */
    float2 terms[2 * STEP_GROUPS][ROWS + 2];
};

template <int PAIRS>
struct Staged {
    union {
        struct {
            CodeTile<HALF_ROWS> weights[2];
            CodeTile<PAIRS> input;
        } coded;
        struct {
            FloatTile<HALF_ROWS, FLOAT_DEPTH> weights[2];
            FloatTile<PAIRS, FLOAT_DEPTH> input;
        } plain;
    };
    alignas(16) char last_blocks[2][MOST_BLOCK_BYTES];
    const char *weight_rows[2][HALF_ROWS];
    const char *input_rows[PAIRS];
    int pairs[PAIRS]; /* past the tile's last, job.pairs or more */
};

/* What one block multiplies. Rows and pairs past the last repeat another, and are never written. */
struct Tile {
    int number; /* of the pairs' tile */
    int first_part, first_row;
    int expert; /* its place in the weights */

    /* Row tiles vary fastest, so that the blocks that run together share their input in L2. */
    HX_DEVICE explicit Tile(const Gemm &job) : number(blockIdx.x) {
        const int row_tile = job.row_tiles.split_off(number);
        first_part = (row_tile >= job.first_tile[1]) + (row_tile >= job.first_tile[2]);
        first_row = (row_tile - job.first_tile[first_part]) * HALF_ROWS * (job.gated ? 1 : 2);
        expert = job.order ? hx_place_of(&job.args, job.tile_experts[number])
                           : place_of(job.args, number);
    }

    HX_DEVICE int pair(const Gemm &job, int index) const {
        const int place = number * job.tile_pairs + index;
        return index >= job.tile_pairs ? job.pairs : job.order ? job.order[place] : place;
    }

    HX_DEVICE int part(const Gemm &job, int half) const {
        return job.gated ? half : first_part;
    }

    HX_DEVICE int row(const Gemm &job, int half, int index) const {
        return first_row + index + (job.gated ? 0 : half * HALF_ROWS);
    }

    HX_DEVICE const hx_weights &weights(const Gemm &job, int half) const {
        return job.args.weights[part(job, half)];
    }

    HX_DEVICE const char *weight_row(const Gemm &job, int half, int row) const {
        return expert_weights(weights(job, half), expert) +
               (int64_t)row * job.row_bytes[part(job, half)];
    }

    HX_DEVICE const char *last_block(const Gemm &job, int half) const {
        return weight_row(job, half, (int)weights(job, half).rows) -
               job.block_bytes[part(job, half)];
    }
};

/* Magic-number conversion: a sum that starts from this reads as the float 3 * 2^22 + sum. */
constexpr int MAGIC_BITS = 0x4b400000;
constexpr float MAGIC = 0x1.8p23F;

/* Without its last two bits, a scale times MAGIC is exact, and cancels without a trace. */
HX_DEVICE float2 terms_of(float scale, float min, int zero) {
    const float shortened = __uint_as_float(__float_as_uint(scale) & ~3U);
    return {shortened, fmaf(shortened, (float)zero, min)};
}

template <typename Weights>
HX_DEVICE void store_group(CodeTile<HALF_ROWS> &to, int group, int row, const Weights &weights) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        to.codes[2 * group + i][row] = weights.dot_codes(i);
        to.terms[2 * group + i][row] =
            terms_of(weights.scale[i], Weights::HAS_MIN ? weights.min[i] : 0, Weights::DOT_ZERO);
    }
}

/* One thread's rows and pairs. The whole block calls each public function. */
template <int PAIRS>
class Multiplier {
    static constexpr int EACH = PAIRS * ROW_LANES / TILE_THREADS;
    const Gemm &job;
    const Tile &tile;
    Staged<PAIRS> &staged;
    const int lane = threadIdx.x % ROW_LANES;
    const int first_pair = threadIdx.x / ROW_LANES * EACH;
    float sums[2][EACH][LANE_ROWS] = {};

    HX_DEVICE bool is_coded(int half) const {
        return has_integer_codes(tile.weights(job, half).type);
    }

    HX_DEVICE bool has_pairs() const {
        return staged.pairs[first_pair] < job.pairs;
    }

    HX_DEVICE int input_row(int index) const {
        return job.pairs_per_input.divide(
            staged.pairs[staged.pairs[index] < job.pairs ? index : 0]);
    }

    /* Some formats read a little past their block, so a matrix's last is unpacked from a copy. */
    HX_DEVICE void unpack_group(int half, int row, int own, int group) const {
        with_quantized_format(tile.weights(job, half).type, [&](auto format) {
            using F = decltype(format);
            constexpr int GROUPS = F::BLOCK_VALUES / GROUP;
            static_assert(sizeof(typename F::Block) + 4 <= MOST_BLOCK_BYTES);
            if constexpr (F::TYPE != HX_F8_E4M3) {
                const char *block =
                    staged.weight_rows[half][row] + group / GROUPS * sizeof(typename F::Block);
                if constexpr (F::HAS_CODEBOOK || sizeof(typename F::Block) % 2 == 1) {
                    block = block == tile.last_block(job, half) ? staged.last_blocks[half] : block;
                }
                store_group(staged.coded.weights[half], own, row, F::group(block, group % GROUPS));
            }
        });
    }

    HX_DEVICE void stage_codes(int first_group, int groups) const {
        const int row = threadIdx.x / STEP_GROUPS, own = threadIdx.x % STEP_GROUPS;
        const int group = min(first_group + own, groups - 1);
        if (row < PAIRS) {
            const InputGroup input = job.groups[(int64_t)input_row(row) * groups + group];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                staged.coded.input.codes[2 * own + i][row] = input.codes[i];
                staged.coded.input.terms[2 * own + i][row] = {input.scales.half[i].scale,
                                                              input.scales.half[i].sum};
            }
        }
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            unpack_group(half, row, own, group);
        }
    }

    HX_DEVICE void multiply_run(int run) {
        uint4 inputs[EACH];
        float2 input_terms[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            inputs[i] = staged.coded.input.codes[run][first_pair + i];
            input_terms[i] = staged.coded.input.terms[run][first_pair + i];
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (!is_coded(half)) {
                continue;
            }
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++) {
                const uint4 codes = staged.coded.weights[half].codes[run][lane + r * ROW_LANES];
                const float2 terms = staged.coded.weights[half].terms[run][lane + r * ROW_LANES];
#pragma unroll
                for (int i = 0; i < EACH; i++) {
                    const float raised = __int_as_float(dot_sixteen(codes, inputs[i], MAGIC_BITS));
                    float &sum = sums[half][i][r];
                    sum = fmaf(fmaf(raised, terms.x, -MAGIC * terms.x), input_terms[i].x, sum);
                    sum = fmaf(-terms.y, input_terms[i].y, sum);
                }
            }
        }
    }

    HX_DEVICE void stage_floats(int first) const {
        const hx_matmul_args &args = job.args;
        const int columns = (int)args.columns;
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const hx_type type = tile.weights(job, half).type;
            if (!is_coded(half)) {
                staged.plain.weights[half].fill({staged.weight_rows[half], type, columns,
                                                 hx_type_is_float(type) && columns % 4 == 0},
                                                first);
            }
        }
        staged.plain.input.for_own_quads([&](Quad &quad, int row, int column) {
            const Quad values =
                load_quad(staged.input_rows[row], args.input.type, first + column, columns);
            quad = apply_norm_weights(args.input_norm, values, first + column, columns);
        });
    }

    /* From one of the first pair's sums. Rows past the last give junk. */
    HX_DEVICE float result(int half, int r, float factor) const {
        const hx_weights &weights = tile.weights(job, half);
        const int row = min(tile.row(job, half, lane + r * ROW_LANES), (int)weights.rows - 1);
        const float scale = factor * weight_scale_of(job.args, tile.part(job, half), tile.expert);
        return fmaf(sums[half][0][r], scale,
                    weights.bias ? weights.bias[tile.expert * weights.rows + row] : 0);
    }

    HX_DEVICE void store(int pair, int row, float value) const {
        const int column = first_column_of(job.args, tile.first_part) + row;
        if (row >= job.args.weights[tile.first_part].rows) {
            return;
        }
        if (job.results) {
            job.results[(int64_t)pair * job.width + column] = value;
        } else {
            write_output(job.args, pair, column, value);
        }
    }

  public:
    HX_DEVICE Multiplier(const Gemm &job, const Tile &tile, Staged<PAIRS> &staged)
        : job(job), tile(tile), staged(staged) {
        const int half = threadIdx.x / HALF_ROWS, own = threadIdx.x % HALF_ROWS;
        const int row = min(tile.row(job, half, own), (int)tile.weights(job, half).rows - 1);
        staged.weight_rows[half][own] = tile.weight_row(job, half, row);
        for (int i = own; i < job.block_bytes[tile.part(job, half)]; i += HALF_ROWS) {
            staged.last_blocks[half][i] = tile.last_block(job, half)[i];
        }
        if (threadIdx.x < PAIRS) {
            staged.pairs[threadIdx.x] = tile.pair(job, threadIdx.x);
        }
        __syncthreads();
    }

    HX_DEVICE void multiply_codes() {
        const int groups = is_coded(0) || is_coded(1) ? (int)job.args.columns / GROUP : 0;
#pragma unroll 1
        for (int first = 0; first < groups; first += STEP_GROUPS) {
            stage_codes(first, groups);
            __syncthreads();
            const int runs = has_pairs() ? 2 * min(groups - first, STEP_GROUPS) : 0;
#pragma unroll 1
            for (int run = 0; run < runs; run++) {
                multiply_run(run);
            }
            __syncthreads();
        }
    }

    HX_DEVICE void multiply_floats() {
        if (is_coded(0) && is_coded(1)) {
            return;
        }
        if (threadIdx.x < PAIRS) {
            staged.input_rows[threadIdx.x] = hx_matrix_row(&job.args.input, input_row(threadIdx.x));
        }
        __syncthreads();
#pragma unroll 1
        for (int first = 0; first < job.args.columns; first += FLOAT_DEPTH) {
            stage_floats(first);
            __syncthreads();
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if (has_pairs() && !is_coded(half)) {
                    multiply_rows<ROW_LANES>(sums[half], staged.plain.input, first_pair,
                                             staged.plain.weights[half], lane);
                }
            }
            __syncthreads();
        }
    }

    /* Pairs leave one by one from the first registers, which keeps this code short. */
    HX_DEVICE void write() {
#pragma unroll 1
        for (int i = first_pair; i < first_pair + EACH && staged.pairs[i] < job.pairs; i++) {
            const int pair = staged.pairs[i];
            const float factor = job.factors[input_row(i)];
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++) {
                const float first = result(0, r, factor), second = result(1, r, factor);
                const int row = tile.row(job, 0, lane + r * ROW_LANES);
                store(pair, row, job.gated ? activate(job.args.activation, first, second) : first);
                if (!job.gated) {
                    store(pair, row + HALF_ROWS, second);
                }
#pragma unroll
                for (int next = 1; next < EACH; next++) {
                    sums[0][next - 1][r] = sums[0][next][r];
                    sums[1][next - 1][r] = sums[1][next][r];
                }
            }
        }
    }
};

template <int PAIRS>
__global__ void __launch_bounds__(TILE_THREADS, 3)
    tile_kernel(const __grid_constant__ Gemm job, uint64_t *clock) {
    __shared__ Staged<PAIRS> staged;
    pdl_wait(job, clock);
    const Tile tile(job);
    if (tile.expert == job.args.local_experts) {
        return;
    }
    Multiplier<PAIRS> multiplier(job, tile, staged);
    multiplier.multiply_codes();
    multiplier.multiply_floats();
    multiplier.write();
}

} // namespace

hx_status multiply_tiles(hx_queue *queue, const Gemm &job) {
    return launch(queue,
                  job.tile_pairs == MANY_PAIRS ? tile_kernel<MANY_PAIRS> : tile_kernel<FEW_PAIRS>,
                  {(int64_t)job.pair_tiles * job.row_tiles.value, TILE_THREADS}, job);
}

} // namespace hx
