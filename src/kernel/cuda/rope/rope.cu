/* RoPE, with the norm before it and the cache write after, for heads of any shape. A block takes
 * heads of one token, and works out that token's angles once; a warp takes one head at a time,
 * through shared memory. */
#include "format/format.h"
#include "kernel/cuda/hadamard.cuh"
#include "kernel/cuda/rope/rope.cuh"

namespace hx {
namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
static_assert(THREADS >= HX_MAX_ROTARY_DIM / 2, "each angle has a thread");

struct Rope {
    hx_rope_args args;
    int heads; /* of Q, then K, then the V that is cached */
    int blocks_per_token;
    int head_floats; /* of a warp's shared memory */
    hx_rope_speeds speeds;
};

/* The warp's value of largest magnitude, with its sign; the first among equals. */
HX_DEVICE float extreme_of_warp(float value) {
    const uint32_t magnitude = __float_as_uint(fabsf(value));
    const unsigned holders =
        __ballot_sync(ALL_LANES, magnitude == __reduce_max_sync(ALL_LANES, magnitude));
    return __shfl_sync(ALL_LANES, value, __ffs(holders) - 1);
}

/* These two encode a value from each lane, as hx_encode does. */
HX_DEVICE void encode_block(hx_block_q8_0 &block, float value) {
    const float scale = fabsf(extreme_of_warp(value)) / 127;
    block.codes[lane_id()] = (int8_t)roundf(value * (scale != 0 ? 1 / scale : 0));
    if (lane_id() == 0) {
        store_value(&block.scale, HX_F16, 0, scale);
    }
}

HX_DEVICE void encode_block(hx_block_q4_0 &block, float value) {
    const float scale = extreme_of_warp(value) / -8;
    const int code = min((int)(__fmul_rn(value, scale != 0 ? 1 / scale : 0) + 8.5F), 15);
    const int upper = __shfl_down_sync(ALL_LANES, code, 16);
    if (lane_id() < 16) {
        block.nibbles[lane_id()] = (uint8_t)(code | upper << 4);
    }
    if (lane_id() == 0) {
        store_value(&block.scale, HX_F16, 0, scale);
    }
}

/* As hx_encode_fitted does. A lane makes one trial of one block, on all of its values, so the warp
 * takes four blocks at a time. Lanes past the last block repeat it. */
HX_DEVICE void fit_blocks(hx_block_q4_0 *blocks, const float *head, int count) {
    static_assert(HX_FIT_TRIALS == 8, "a block's lanes write two bytes each");
    const int trial = lane_id() % HX_FIT_TRIALS, first_lane = lane_id() - trial;
    const auto code_of = [](float value) { return rintf(fminf(fmaxf(value, -8), 7)); };
    for (int first = 0; first < count; first += WARP / HX_FIT_TRIALS) {
        const int block = first + lane_id() / HX_FIT_TRIALS;
        const float *values = head + min(block, count - 1) * 32;
        Quad quads[8];
        load_aligned_quads(quads, values, HX_F32, 0, 4);
        float extreme = 0;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const float value = quads[i / 4].at[i % 4];
            extreme = fabsf(value) > fabsf(extreme) ? value : extreme;
        }
        const float inverse = extreme != 0 ? hx_extreme_code(trial) / extreme : 0;
        float products = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const float value = quads[i / 4].at[i % 4], code = code_of(value * inverse);
            products += value * code;
            squares += code * code;
        }
        const float scale = products / fmaxf(squares, 1), explained = scale * products;
        const bool is_best = !(explained < max_lanes(explained, HX_FIT_TRIALS));
        const int best = first_lane + __ffs(__ballot_sync(ALL_LANES, is_best) >> first_lane) - 1;
        const float best_inverse = __shfl_sync(ALL_LANES, inverse, best);
        if (block < count) {
#pragma unroll
            for (int i = 2 * trial; i < 2 * trial + 2; i++) {
                blocks[block].nibbles[i] = (uint8_t)(0x88 + code_of(values[i] * best_inverse) +
                                                     16 * code_of(values[i + 16] * best_inverse));
            }
            if (lane_id() == best) {
                store_value(&blocks[block].scale, HX_F16, 0, scale);
            }
        }
    }
}

HX_DEVICE void store_head(char *target, hx_type type, const float *head, int size) {
    if (type == HX_Q8_0 || type == HX_Q4_0) {
        for (int block = 0; block < size / WARP; block++) {
            const float value = head[block * WARP + lane_id()];
            if (type == HX_Q8_0) {
                encode_block(reinterpret_cast<hx_block_q8_0 *>(target)[block], value);
            } else {
                encode_block(reinterpret_cast<hx_block_q4_0 *>(target)[block], value);
            }
        }
        return;
    }
    for (int first = 4 * lane_id(); first < size; first += 4 * WARP) {
        store_quad(target, type, first, size, load_aligned_quad(head, HX_F32, first));
    }
}

HX_DEVICE void load_head(float *head, const char *source, hx_type type, int size,
                         const hx_norm &norm) {
    Quad *quads = reinterpret_cast<Quad *>(head);
    float squares = 0;
    const auto keep = [&](int first, const Quad &values, const Quad &weights) {
        quads[first / 4] = values * weights;
        squares = dot(values, values, squares);
    };
    int first = 4 * lane_id();
    if (type == HX_F32 && size % (8 * WARP) == 0 && holds_aligned_quads(source, HX_F32) &&
        holds_aligned_quads(norm.weight, HX_F32)) {
        /* With no branch between them, a long head's loads are in flight together. */
#pragma unroll 1
        for (; first < size; first += 8 * WARP) {
            Quad values[2], weights[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
            load_aligned_quads(values, source, HX_F32, first, 4 * WARP);
            if (norm.weight) {
                load_aligned_quads(weights, norm.weight, HX_F32, first, 4 * WARP);
            }
            keep(first, values[0], weights[0]);
            keep(first + 4 * WARP, values[1], weights[1]);
        }
    }
    for (; first < size; first += 4 * WARP) {
        keep(first, load_quad(source, type, first, size),
             apply_norm_weights(norm, {1, 1, 1, 1}, first, size));
    }
    if (norm.weight) {
        const float factor = norm_factor(norm, sum_lanes(squares), size);
        for (first = 4 * lane_id(); first < size; first += 4 * WARP) {
            quads[first / 4] = quads[first / 4] * factor;
        }
    }
}

HX_DEVICE void rotate(float *head, const float2 *turns, const hx_rope_args &args) {
    const int pairs = (int)args.rotary_dim / 2;
    const bool neox = args.pairing == HX_ROPE_NEOX;
    for (int pair = lane_id(); pair < pairs; pair += WARP) {
        float *first = head + (neox ? pair : 2 * pair);
        rotate_pair(*first, first[neox ? pairs : 1], turns[pair]);
    }
    __syncwarp();
}

HX_DEVICE void scale_head(float *head, int size, float gain) {
    for (int i = lane_id(); i < size; i += WARP) {
        head[i] *= gain;
    }
    __syncwarp();
}

HX_DEVICE void transform_head(float *head, int size, int run) {
    Quad *quads = reinterpret_cast<Quad *>(head);
    for (int first = 0; first < size / 4; first += WARP) {
        const int index = first + lane_id();
        const Quad transformed = hadamard(index < size / 4 ? quads[index] : Quad{}, run);
        if (index < size / 4) {
            quads[index] = transformed;
        }
    }
    __syncwarp();
}

/* One of a token's heads of Q, K or V. */
struct Head {
    const hx_tensor *tensor;
    const hx_tensor *cache; /* NULL for Q */
    hx_norm norm;
    int index;
    int size;
    bool turns;

    HX_DEVICE Head(const hx_rope_args &args, int number) {
        const int q_heads = (int)args.q_heads, k_heads = (int)args.k_heads;
        const bool is_q = number < q_heads;
        turns = number < q_heads + k_heads;
        tensor = is_q ? &args.q : turns ? &args.k : &args.v;
        cache = is_q ? nullptr : turns ? &args.k_cache : &args.v_cache;
        norm = is_q ? args.q_norm : turns ? args.k_norm : args.v_norm;
        index = number - (is_q ? 0 : turns ? q_heads : q_heads + k_heads);
        size = (int)(turns ? args.head_size : args.value_size);
    }
};

__global__ void __launch_bounds__(THREADS)
    rope_kernel(const __grid_constant__ Rope job, uint64_t *clock) {
    __shared__ float2 turns[HX_MAX_ROTARY_DIM / 2];
    extern __shared__ __align__(16) float head_buffers[];
    const hx_rope_args &args = job.args;
    const int row = blockIdx.x / job.blocks_per_token;
    const int batch = row / (int)args.tokens, token = row % (int)args.tokens;
    const int first_head = blockIdx.x % job.blocks_per_token * WARPS + warp_id();
    float *buffer = head_buffers + warp_id() * job.head_floats;
    const bool has_angle = threadIdx.x < args.rotary_dim / 2;
    const uint64_t speed = has_angle ? job.speeds.turns[threadIdx.x] : 0;
    if (const Head head(args, first_head); head.norm.weight && row == 0) {
        prefetch_by_warp(head.norm.weight,
                         head.size * 4); /* other weights have pushed it out of L2 */
    }
    pdl_wait(job, clock);

    const int64_t position = args.positions ? args.positions[row] : args.start_position + token;
    const int kv_position = args.cache_slots ? args.cache_slots[row] : -1;
    const auto load = [&](int number) {
        if (number < job.heads) {
            const Head head(args, number);
            load_head(buffer, hx_tensor_head(head.tensor, batch, token, head.index),
                      head.tensor->type, head.size, head.norm);
        }
    };
    load(first_head);
    if (has_angle) {
        turns[threadIdx.x] = turn_of(speed, position, args.magnitude);
    }
    __syncthreads();

    const float query_gain = hx_query_gain(hx_temperature_of(&args), position);
    const int step = job.blocks_per_token * WARPS;
    for (int number = first_head; number < job.heads; number += step) {
        const Head head(args, number);
        const bool gains = !head.cache && query_gain != 1;
        if (head.turns) {
            rotate(buffer, turns, args);
        }
        if (gains) {
            scale_head(buffer, head.size, query_gain);
        }
        if (args.hadamard) {
            transform_head(buffer, head.size, (int)args.hadamard);
        }
        if (head.turns) {
            const bool moves = !head.cache && args.q_output.data;
            const bool whole = moves || gains || head.norm.weight || args.hadamard;
            store_head(
                hx_tensor_head(moves ? &args.q_output : head.tensor, batch, token, head.index),
                head.tensor->type, buffer, whole ? head.size : (int)args.rotary_dim);
        }
        if (head.cache && kv_position >= 0) {
            const int page_size = (int)args.page_size;
            char *cached = hx_tensor_head(head.cache, kv_position >> (__ffs(page_size) - 1),
                                          kv_position & (page_size - 1), head.index);
            if (args.hadamard && head.cache->type == HX_Q4_0) {
                fit_blocks(reinterpret_cast<hx_block_q4_0 *>(cached), buffer, head.size / 32);
            } else {
                store_head(cached, head.cache->type, buffer, head.size);
            }
        }
        __syncwarp();
        load(number + step);
        __syncwarp();
    }
}

} // namespace

hx_status rope(hx_queue *queue, const hx_rope_args *args) {
    if (suits_registers(*args)) {
        return rope_in_registers(queue, *args);
    }
    Rope job = {*args};
    hx_rope_speeds_of(args, &job.speeds);
    const int64_t value_size = args->cache_slots ? args->value_size : 0;
    job.heads = (int)(args->q_heads + args->k_heads * (value_size > 0 ? 2 : 1));
    job.head_floats = (int)hx_round_up(hx_max(args->head_size, value_size), 4);
    const int64_t rows = args->batch * args->tokens;
    job.blocks_per_token =
        rows < 4 * gpu_of(queue).multiprocessors ? (int)hx_ceil_div(job.heads, WARPS) : 1;
    return launch(queue, rope_kernel,
                  {rows * job.blocks_per_token, THREADS, WARPS * job.head_floats * sizeof(float)},
                  job);
}

} // namespace hx
