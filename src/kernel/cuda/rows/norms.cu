/* Adding and normalizing, with a block for each row, and the element-wise operation. */
#include "kernel/cuda/hadamard.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {
namespace {

constexpr int MOST_THREADS = 1024;
constexpr int ELEMENTWISE_THREADS = 128;

/* Each call in a kernel has its own `partials`, so one barrier does. */
HX_DEVICE float sum_block(float value, float (&partials)[WARP]) {
    value = sum_lanes(value);
    if (lane_id() == 0) {
        partials[warp_id()] = value;
    }
    __syncthreads();
    return sum_lanes(lane_id() < blockDim.x / WARP ? partials[lane_id()] : 0);
}

/* Four columns of an operand, with the weights of its norm. */
struct Term {
    Quad values;
    Quad weights;
};

/* The same columns of everything. PLAIN rows are whole, aligned quads of F32, and with no branch
 * between them, their loads are in flight together. */
template <bool PLAIN>
struct Terms {
    Term input, addend, second;
    Quad sum_weights;

    HX_DEVICE Terms(const hx_add_norm_args &args, int first) {
        const int end = (int)args.columns;
        const auto load = [&](bool exists, const void *row, hx_type type, float otherwise) {
            if (!exists || first >= end) {
                return Quad{otherwise, otherwise, otherwise, otherwise};
            }
            return PLAIN ? load_aligned_quad(row, HX_F32, first) : load_quad(row, type, first, end);
        };
        const auto values = [&](const hx_matrix &matrix) {
            return load(matrix.data, hx_matrix_row(&matrix, blockIdx.x), matrix.type, 0);
        };
        const auto weights = [&](const hx_norm &norm) {
            return load(norm.weight, norm.weight, HX_F32, 1);
        };
        input = {values(args.input), weights(args.norm)};
        addend = {values(args.addend), weights(args.addend_norm)};
        second = {values(args.second_addend), weights(args.second_norm)};
        sum_weights = weights(args.sum_norm);
    }

    static HX_DEVICE void store(const hx_matrix &matrix, int first, int end, const Quad &values) {
        char *row = hx_matrix_row(&matrix, blockIdx.x);
        if (!PLAIN) {
            store_quad(row, matrix.type, first, end, values);
        } else if (first < end) {
            reinterpret_cast<Quad *>(row)[first / 4] = values;
        }
    }
};

bool is_plain(const hx_add_norm_args &args) {
    uintptr_t placement = args.columns * sizeof(float);
    for (const hx_matrix &matrix : {args.input, args.addend, args.second_addend, args.output}) {
        placement |=
            reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride | (matrix.type != HX_F32);
    }
    for (const hx_norm &norm : {args.norm, args.addend_norm, args.second_norm, args.sum_norm}) {
        placement |= reinterpret_cast<uintptr_t>(norm.weight);
    }
    return placement % sizeof(Quad) == 0;
}

/* A thread keeps its first four columns in registers, so that a row of up to 4,096 waits for memory
 * once. It reads any others again in each pass, and only what it wrote itself. */
template <bool PLAIN>
__global__ void __launch_bounds__(MOST_THREADS)
    add_norm_kernel(const __grid_constant__ hx_add_norm_args args, uint64_t *clock) {
    using Terms = hx::Terms<PLAIN>;
    __shared__ float partials[4][WARP];
    const int columns = (int)args.columns, own_first = 4 * threadIdx.x;
    for (const float *weights : {args.norm.weight, args.addend_norm.weight, args.second_norm.weight,
                                 args.sum_norm.weight}) {
        if (weights && own_first < columns) {
            prefetch(weights + own_first);
        }
    }
    pdl_wait(args, clock);
    Terms own(args, own_first);
    const auto for_each = [&](auto visit) {
        visit(own, own_first);
#pragma unroll 1
        for (int first = own_first + 4 * blockDim.x; first < columns; first += 4 * blockDim.x) {
            Terms other(args, first);
            visit(other, first);
        }
    };
    const auto factor_of = [&](const hx_norm &norm, int pass, auto values_of) {
        if (!norm.weight) {
            return 1.0F;
        }
        float squares = 0;
        for_each([&](const Terms &terms, int) {
            const Quad values = values_of(terms);
            squares = dot(values, values, squares);
        });
        return norm_factor(norm, sum_block(squares, partials[pass]), columns);
    };

    if (args.addend.data) {
        const float addend =
            factor_of(args.addend_norm, 0, [](const Terms &t) { return t.addend.values; });
        const float second =
            factor_of(args.second_norm, 1, [](const Terms &t) { return t.second.values; });
        const auto sum_of = [&](const Terms &t) {
            return t.addend.values * t.addend.weights * addend +
                   t.second.values * t.second.weights * second;
        };
        const float sum = factor_of(args.sum_norm, 2, sum_of);
        for_each([&](Terms &t, int first) {
            t.input.values = (t.input.values + sum_of(t) * t.sum_weights * sum) * args.scale;
            Terms::store(args.input, first, columns, t.input.values);
        });
    }
    if (args.norm.weight) {
        const float factor = factor_of(args.norm, 3, [](const Terms &t) { return t.input.values; });
        for_each([&](const Terms &t, int first) {
            Terms::store(args.output, first, columns, t.input.values * t.input.weights * factor);
        });
    }
}

struct Elementwise {
    hx_elementwise_args args;
    Divisor blocks_per_token;
    Divisor quads_per_head;
};

/* A thread for each four values. */
__global__ void __launch_bounds__(ELEMENTWISE_THREADS)
    elementwise_kernel(const __grid_constant__ Elementwise job, uint64_t *clock) {
    const hx_elementwise_args &args = job.args;
    int token = blockIdx.x;
    int head = job.blocks_per_token.split_off(token) * ELEMENTWISE_THREADS + threadIdx.x;
    const int first = 4 * job.quads_per_head.split_off(head), size = (int)args.head_size;
    char *own = hx_tensor_head(&args.values, 0, token, head);
    const char *gates = hx_tensor_head(&args.gates, 0, token, head);
    pdl_wait(job, clock);
    Quad values = head < args.heads ? load_quad(own, args.values.type, first, size) : Quad{};
    if (args.hadamard) {
        values = hadamard(values, (int)args.hadamard);
    }
    if (head >= args.heads) {
        return;
    }
    if (args.activation != HX_ACTIVATION_NONE) {
        const Quad own_gates = args.one_gate_per_head
                                   ? Quad{1, 1, 1, 1} * load_value(gates, args.gates.type, 0)
                                   : load_quad(gates, args.gates.type, first, size);
        values = activate(args.activation, own_gates, values);
    }
#pragma unroll
    for (float &value : values.at) {
        value = args.soft_cap > 0 ? args.soft_cap * tanhf(value / args.soft_cap) : value;
    }
    store_quad(own, args.values.type, first, size, values);
}

} // namespace

hx_status add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    const int64_t threads = hx_min(hx_round_up(hx_ceil_div(args->columns, 4), WARP), MOST_THREADS);
    return launch(queue, is_plain(*args) ? add_norm_kernel<true> : add_norm_kernel<false>,
                  {args->rows, (int)threads}, *args);
}

hx_status elementwise(hx_queue *queue, const hx_elementwise_args *args) {
    const int64_t quads = hx_ceil_div(args->head_size, 4);
    const int64_t blocks = hx_ceil_div(args->heads * quads, ELEMENTWISE_THREADS);
    const Elementwise job = {*args, Divisor::of(blocks), Divisor::of(quads)};
    return launch(queue, elementwise_kernel, {args->tokens * blocks, ELEMENTWISE_THREADS}, job);
}

} // namespace hx
