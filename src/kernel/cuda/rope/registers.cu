/* RoPE for the usual heads, which never leave registers. A block takes heads of one token. A lane
 * group takes a few heads of Q, K or V, and each lane holds four values from each half. */
#include "format/format.h"
#include "kernel/cuda/rope/rope.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {
namespace {

constexpr int LANE_VALUES = 8;
constexpr int MOST_PAIRS = WARP * LANE_VALUES / 2;
constexpr int MOST_THREADS = 256;
constexpr int BULK_HEADS = 4; /* of a lane group, when there are tokens enough to fill the GPU */

enum { Q, K, V, PARTS };

struct Part {
    hx_tensor tensor;
    hx_tensor cache; /* without data if the part is not cached */
    hx_norm norm;
    int heads;
    int first_group;
};

struct Rope {
    Part parts[PARTS];
    const int32_t *positions;
    const int32_t *cache_slots;
    int64_t start_position;
    Divisor blocks_per_token;
    Divisor tokens;
    int group_bits; /* a lane group has 2^group_bits lanes */
    int page_bits;
    float inverse_size;
    float magnitude;
    hx_temperature temperature;
    bool neox;
    bool normalizes;
    uint64_t speeds[MOST_PAIRS];
};

/* A lane's values of a head, or of the norm's weights. */
struct Halves {
    Quad low;
    Quad high;
};

HX_DEVICE Halves load_halves(const void *low, hx_type type, int half) {
    return {load_aligned_quad(low, type, 0), load_aligned_quad(low, type, half)};
}

HX_DEVICE void store_halves(void *low, hx_type type, int half, const Halves &values) {
    if (type == HX_F32) {
        static_cast<Quad *>(low)[0] = values.low;
        static_cast<Quad *>(low)[half >> 2] = values.high;
    } else {
        const auto pack = [&](const Quad &quad) {
            return type == HX_F16 ? pack_quad<false>(quad) : pack_quad<true>(quad);
        };
        static_cast<uint2 *>(low)[0] = pack(values.low);
        static_cast<uint2 *>(low)[half >> 2] = pack(values.high);
    }
}

/* `turns` holds those of two pairs in each element. */
HX_DEVICE void rotate(Halves &head, const float4 *turns, bool neox, int lane, int lanes) {
    const float4 first = turns[neox ? 2 * lane : lane];
    const float4 second = turns[neox ? 2 * lane + 1 : lanes + lane];
    float(&low)[4] = head.low.at, (&high)[4] = head.high.at;
    if (neox) {
        rotate_pair(low[0], high[0], {first.x, first.y});
        rotate_pair(low[1], high[1], {first.z, first.w});
        rotate_pair(low[2], high[2], {second.x, second.y});
        rotate_pair(low[3], high[3], {second.z, second.w});
    } else {
        rotate_pair(low[0], low[1], {first.x, first.y});
        rotate_pair(low[2], low[3], {first.z, first.w});
        rotate_pair(high[0], high[1], {second.x, second.y});
        rotate_pair(high[2], high[3], {second.z, second.w});
    }
}

/* Whole warps call this. Only the shuffles matter to lane groups whose part has no norm. */
template <int HEADS>
HX_DEVICE void normalize(Halves (&heads)[HEADS], const Rope &job, const hx_norm &norm,
                         const Halves &weights) {
#pragma unroll
    for (Halves &head : heads) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            squares += fmaf(head.low.at[i], head.low.at[i], head.high.at[i] * head.high.at[i]);
        }
        const float factor =
            rsqrtf(fmaf(sum_lanes(squares, 1 << job.group_bits), job.inverse_size, norm.epsilon));
        if (norm.weight) {
            head = {head.low * weights.low * factor, head.high * weights.high * factor};
        }
    }
}

template <hx_type TYPE, int HEADS>
__global__ void __launch_bounds__(MOST_THREADS)
    rope_kernel(const __grid_constant__ Rope job, uint64_t *clock) {
    __shared__ __align__(16) float2 turns[MOST_PAIRS];
    int row = blockIdx.x;
    const int thread = job.blocks_per_token.split_off(row) * blockDim.x + threadIdx.x;
    int batch = row;
    const int token = job.tokens.split_off(batch);
    const int lanes = 1 << job.group_bits, half = lanes * LANE_VALUES / 2;
    const int group = thread >> job.group_bits, lane = thread & (lanes - 1);
    const int kind = (group >= job.parts[K].first_group) + (group >= job.parts[V].first_group);
    const Part part = job.parts[kind];
    const int first_head = (group - part.first_group) * HEADS, count = part.heads - first_head;
    char *own =
        hx_tensor_head(&part.tensor, batch, token, first_head) + lane * (TYPE == HX_F32 ? 16 : 8);
    const float *own_weights = part.norm.weight ? part.norm.weight + 4 * lane : nullptr;
    const uint64_t speed = threadIdx.x < half ? job.speeds[threadIdx.x] : 0;
    if (HEADS == 1 && own_weights) { /* a model's other weights have pushed these out of L2 */
        prefetch(own_weights);
        prefetch(own_weights + half);
    }
    pdl_wait(job, clock);

    const int64_t position = job.positions ? job.positions[row] : job.start_position + token;
    const int kv_position = part.cache.data ? job.cache_slots[row] : -1;
    Halves heads[HEADS];
#pragma unroll
    for (int i = 0; i < HEADS; i++) {
        heads[i] =
            i < count ? load_halves(own + i * part.tensor.head_stride, TYPE, half) : Halves{};
    }
    const Halves weights = own_weights ? load_halves(own_weights, HX_F32, half) : Halves{};
    if (threadIdx.x < half) {
        turns[threadIdx.x] = turn_of(speed, position, job.magnitude);
    }
    if (job.normalizes) {
        normalize(heads, job, part.norm, weights);
    }
    if (job.temperature.scale != 0 && kind == Q) {
        const float gain = hx_query_gain(job.temperature, position);
#pragma unroll
        for (Halves &head : heads) {
            head = {head.low * gain, head.high * gain};
        }
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < HEADS; i++) {
        if (i < count && kind != V) {
            rotate(heads[i], reinterpret_cast<const float4 *>(turns), job.neox, lane, lanes);
            store_halves(own + i * part.tensor.head_stride, TYPE, half, heads[i]);
        }
        if (i < count && kv_position >= 0) {
            char *cached = hx_tensor_head(&part.cache, kv_position >> job.page_bits,
                                          kv_position & ((1 << job.page_bits) - 1), first_head + i);
            store_halves(cached + lane * 8, part.cache.type == HX_F16 ? HX_F16 : HX_BF16, half,
                         heads[i]);
        }
    }
}

template <int HEADS>
hx_status launch_groups(hx_queue *queue, Rope &job, hx_type type, int64_t rows) {
    int groups = 0;
    for (Part &part : job.parts) {
        part.first_group = groups;
        groups += (int)hx_ceil_div(part.heads, HEADS);
    }
    const int64_t threads = hx_max(groups, LANE_VALUES / 2)
                            << job.group_bits; /* one for each pair */
    const int64_t blocks = hx_ceil_div(threads, HEADS == 1 ? MOST_PAIRS : MOST_THREADS);
    const int block_threads =
        HEADS == 1 ? MOST_PAIRS : (int)hx_round_up(hx_ceil_div(threads, blocks), WARP);
    job.blocks_per_token = Divisor::of(blocks);
    const auto kernel = type == HX_F32   ? rope_kernel<HX_F32, HEADS>
                        : type == HX_F16 ? rope_kernel<HX_F16, HEADS>
                                         : rope_kernel<HX_BF16, HEADS>;
    return launch(queue, kernel, {rows * blocks, block_threads}, job);
}

void list_parts(const hx_rope_args &args, Part (&parts)[PARTS]) {
    const bool cached = args.cache_slots && args.k_heads > 0;
    parts[Q] = {args.q, {}, args.q_norm, (int)args.q_heads};
    parts[K] = {args.k, cached ? args.k_cache : hx_tensor{}, args.k_norm, (int)args.k_heads};
    parts[V] = cached && args.value_size > 0
                   ? Part{args.v, args.v_cache, args.v_norm, (int)args.k_heads}
                   : Part{};
}

hx_type type_of(const hx_rope_args &args) {
    return args.q_heads > 0 ? args.q.type : args.k.type;
}

bool holds_float_quads(const hx_tensor &tensor) {
    const uintptr_t offsets = reinterpret_cast<uintptr_t>(tensor.data) | tensor.batch_stride |
                              tensor.token_stride | tensor.head_stride;
    return hx_type_is_float(tensor.type) && offsets % hx_type_bytes(tensor.type, 4) == 0;
}

} // namespace

bool suits_registers(const hx_rope_args &args) {
    const int64_t size = args.head_size;
    bool suits = size >= LANE_VALUES && size <= 2 * MOST_PAIRS && (size & (size - 1)) == 0 &&
                 args.rotary_dim == size && !args.q_output.data && !args.hadamard;
    Part parts[PARTS];
    list_parts(args, parts);
    for (const Part &part : parts) {
        suits &= part.heads == 0 ||
                 (part.tensor.type == type_of(args) && holds_float_quads(part.tensor));
        suits &= !part.cache.data || holds_float_quads(part.cache);
        suits &= reinterpret_cast<uintptr_t>(part.norm.weight) % sizeof(Quad) == 0;
    }
    return suits && (parts[V].heads == 0 || args.value_size == size);
}

hx_status rope_in_registers(hx_queue *queue, const hx_rope_args &args) {
    Rope job = {
        .positions = args.positions,
        .cache_slots = args.cache_slots,
        .start_position = args.start_position,
        .tokens = Divisor::of(args.tokens),
        .group_bits = __builtin_ctzll(args.head_size / LANE_VALUES),
        .page_bits = args.cache_slots ? __builtin_ctzll(args.page_size) : 0,
        .inverse_size = 1.0F / (float)args.head_size,
        .magnitude = args.magnitude,
        .temperature = hx_temperature_of(&args),
        .neox = args.pairing == HX_ROPE_NEOX,
        .normalizes = args.q_norm.weight || args.k_norm.weight || args.v_norm.weight,
    };
    list_parts(args, job.parts);
    hx_rope_speeds speeds;
    hx_rope_speeds_of(&args, &speeds);
    memcpy(job.speeds, speeds.turns, sizeof *job.speeds * args.head_size / 2);
    const int64_t rows = args.batch * args.tokens;
    return rows < gpu_of(queue).multiprocessors || args.exact
               ? launch_groups<1>(queue, job, type_of(args), rows)
               : launch_groups<BULK_HEADS>(queue, job, type_of(args), rows);
}

} // namespace hx
