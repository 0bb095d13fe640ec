/* All of a chunk that does not depend on the memory. A block takes one key head, with a warp for q
 * and one for k, and then half a warp takes each of its value heads. */
#include "kernel/cuda/delta_net/chunks.cuh"

namespace hx::chunks {
namespace {

constexpr int THREADS = 2 * WARP;

struct Shared {
    KeyChunk operands;
    alignas(16) float products[2][CHUNK][CHUNK + 4]; /* of q, and of k, with every k */
    float factors[2][CHUNK];                         /* that give each its proper length */
};

struct Share {
    int chunk;
    int start;                        /* in the sequence's tokens */
    int first_head, head_step, heads; /* of values */
    hx_delta_run run;
    KeyChunk *target; /* NULL if there is nothing to do */

    /* The last chunks go first: L2 still has their inputs, and then the results of the first. */
    HX_DEVICE explicit Share(const Job &job) {
        const hx_delta_net_args &args = job.args;
        const int key_heads = (int)args.key_heads, value_heads = (int)args.value_heads;
        const int index = gridDim.x - 1 - blockIdx.x;
        const int later = index - (int)args.sequences * value_heads;
        const int sequence =
            later < 0 ? index / value_heads : sequence_of_chunk(args, later / key_heads);
        const int first_chunk = first_chunk_of(args, sequence);
        chunk = later < 0 ? first_chunk : later / key_heads;
        start = (chunk - first_chunk) * CHUNK;
        heads = later < 0 ? 1 : value_heads / key_heads;
        head_step = args.key_heads_cycle ? key_heads : 1;
        first_head = later < 0 ? index % value_heads
                               : later % key_heads * (args.key_heads_cycle ? 1 : heads);
        run = hx_delta_run_of(&args, sequence, first_head);
        target = later < 0 ? job.first_keys + index : job.keys + later;
        if (!run.memory || start >= run.tokens || (later >= 0 && start == 0)) {
            target = nullptr;
        }
    }
};

/* ---- Q and K -------------------------------------------------------------------------------- */

HX_DEVICE void load_taps(Quad (&taps)[4], const hx_delta_net_args &args, int column) {
    if (args.taps == HX_DELTA_TAPS && holds_aligned_quads(args.convolution, HX_F32)) {
        load_aligned_quads(taps, args.convolution, HX_F32, HX_DELTA_TAPS * column, HX_DELTA_TAPS);
        return;
    }
#pragma unroll
    for (int i = 0; i < 4 * HX_DELTA_TAPS; i++) {
        taps[i / 4].at[i % 4] = hx_delta_tap(&args, column + i / 4, i % 4);
    }
}

HX_DEVICE void load_quads(Quad (&inputs)[HX_DELTA_HISTORY + CHUNK], const hx_delta_net_args &args,
                          const Share &share, int column, int place) {
    const hx_matrix &qkv = args.qkv;
    if (qkv.type == HX_F32 && holds_aligned_quads(qkv.data, HX_F32) && qkv.row_stride % 16 == 0) {
        load_inputs(inputs, args, share.run, share.start,
                    [&](const char *row) { return load_aligned_quad(row, HX_F32, column); });
    } else {
        load_inputs(inputs, args, share.run, share.start,
                    [&](const char *row) { return load_quad(row, qkv.type, column, column + 4); });
    }
    if (share.start == 0) {
#pragma unroll
        for (int i = 0; i < HX_DELTA_HISTORY; i++) {
            const int first = i * HX_DELTA_PARTS * (int)args.head_size + place;
            inputs[i] =
                share.run.fresh ? Quad{} : load_aligned_quad(share.run.history, HX_F32, first);
        }
    }
}

HX_DEVICE void put_quad(Operand &operand, int token, uint2 leading, uint2 rest) {
    const int panel = 4 * lane_id() / PANEL_COLUMNS, column = 4 * lane_id() % PANEL_COLUMNS;
    *reinterpret_cast<uint2 *>(operand.leading[panel].at(token, column)) = leading;
    *reinterpret_cast<uint2 *>(operand.rest[panel].at(token, column)) = rest;
}

HX_DEVICE Operand &operand_of(KeyChunk &chunk, int part) {
    return part == HX_DELTA_Q ? chunk.queries : chunk.keys;
}

/* A warp convolves q or k, with four columns in each lane. */
HX_DEVICE void mix(Shared &shared, const hx_delta_net_args &args, const Share &share, int part) {
    const int size = (int)args.head_size, index = min(4 * lane_id(), size - 4);
    const int column = hx_delta_first_column(&args, share.first_head, part) + index;
    const int tokens = 4 * lane_id() < size ? share.run.tokens - share.start : 0;
    Quad taps[4], inputs[HX_DELTA_HISTORY + CHUNK];
    load_taps(taps, args, column);
    load_quads(inputs, args, share, column, part * size + index);
    float own_squares = 0;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        Quad mixed;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Quad window = {inputs[t].at[i], inputs[t + 1].at[i], inputs[t + 2].at[i],
                                 inputs[t + 3].at[i]};
            mixed.at[i] = t < tokens ? activate(HX_ACTIVATION_SILU, dot(window, taps[i]), 1) : 0;
        }
        uint2 leading, rest;
        split_pair(mixed.at[0], mixed.at[1], leading.x, rest.x);
        split_pair(mixed.at[2], mixed.at[3], leading.y, rest.y);
        put_quad(operand_of(shared.operands, part), t, leading, rest);
        put_quad(operand_of(*share.target, part), t, leading, rest);
        const float squares = sum_lanes(dot(mixed, mixed));
        own_squares = lane_id() == t ? squares : own_squares;
    }
    if (lane_id() < CHUNK) {
        const float gain = part == HX_DELTA_Q ? (float)size : 1;
        shared.factors[part][lane_id()] = rsqrtf((own_squares + HX_DELTA_EPSILON) * gain);
    }
}

HX_DEVICE void multiply_by_keys(Shared &shared, int part) {
    Product product;
#pragma unroll
    for (int step = 0; step < SIZE / 16; step++) {
        const int panel = step / PANEL_STEPS, within = step % PANEL_STEPS;
        product.add(load_factor<Side::LEFT>(operand_of(shared.operands, part), panel, within),
                    load_factor<Side::OVER_COLUMNS>(shared.operands.keys, panel, within));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        shared.products[part][Tile::row(i / 4)][Tile::column(i % 4)] = product.get(i / 4).at[i % 4];
    }
}

/* ---- T and A -------------------------------------------------------------------------------- */

HX_DEVICE void put_row(Panel &panel, int row, int leading_tile, int rest_tile,
                       const float (&values)[CHUNK]) {
#pragma unroll
    for (int first = 0; first < CHUNK; first += 8) {
        uint4 leading, rest;
        split_pair(values[first], values[first + 1], leading.x, rest.x);
        split_pair(values[first + 2], values[first + 3], leading.y, rest.y);
        split_pair(values[first + 4], values[first + 5], leading.z, rest.z);
        split_pair(values[first + 6], values[first + 7], leading.w, rest.w);
        *reinterpret_cast<uint4 *>(panel.at(row, 16 * leading_tile + first)) = leading;
        *reinterpret_cast<uint4 *>(panel.at(row, 16 * rest_tile + first)) = rest;
    }
}

/* Forward substitution. Lane s has token s's gates, and follows a residual of 1 at that token
 * through the delta rule, with the memory written as a sum of the raw keys. Decays are products,
 * since differences of logarithms would lose digits. */
HX_DEVICE void solve(const Shared &shared, float own_decay, float own_beta, ValueChunk *chunk) {
    const int s = lane_id() % CHUNK;
    float memory[CHUNK], outputs[CHUNK];
    float from_start = 1, to_own = 1;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        const float decay = __shfl_sync(ALL_LANES, own_decay, t, CHUNK);
        const float beta = __shfl_sync(ALL_LANES, own_beta, t, CHUNK);
        const float key_factor = shared.factors[HX_DELTA_K][t];
        from_start *= decay;
        to_own = t == s ? from_start : to_own;
        float recalled = 0, answer = 0;
#pragma unroll
        for (int earlier = 0; earlier < t; earlier++) {
            memory[earlier] *= decay;
            recalled += shared.products[HX_DELTA_K][t][earlier] * memory[earlier];
            answer += shared.products[HX_DELTA_Q][t][earlier] * memory[earlier];
        }
        memory[t] = beta * key_factor * ((t == s ? 1.0F : 0.0F) - key_factor * recalled);
        answer += shared.products[HX_DELTA_Q][t][t] * memory[t];
        outputs[t] = answer * shared.factors[HX_DELTA_Q][t];
    }
    if (chunk) {
        put_row(chunk->mixers, s, T_LEADING, T_REST, memory);
        put_row(chunk->mixers, s, A_LEADING, A_REST, outputs);
        chunk->recall_factors[s] = to_own * shared.factors[HX_DELTA_K][s];
        chunk->output_factors[s] = to_own * shared.factors[HX_DELTA_Q][s];
        if (s == 0) {
            chunk->decay = from_start;
        }
    }
}

HX_DEVICE void solve_heads(const Shared &shared, const Job &job, const Share &share) {
    const int token = share.start + lane_id() % CHUNK;
    const bool exists = token < share.run.tokens;
#pragma unroll 1
    for (int first = warp_id() * WARP / CHUNK; first < share.heads; first += THREADS / CHUNK) {
        const int member = first + lane_id() / CHUNK;
        const int head = share.first_head + min(member, share.heads - 1) * share.head_step;
        const Gates gates(job.args, share.run.first + min(token, share.run.tokens - 1), head);
        ValueChunk *chunk = job.values + share.chunk * job.args.value_heads + head;
        solve(shared, exists ? gates.decay() : 1, exists ? gates.beta() : 0,
              member < share.heads ? chunk : nullptr);
    }
}

__global__ void __launch_bounds__(THREADS, 8)
    prepare_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    __shared__ Shared shared;
    pdl_wait(job, clock);
    const Share share(job);
    if (!share.target) {
        return;
    }
    mix(shared, job.args, share, warp_id());
    __syncthreads();
    multiply_by_keys(shared, warp_id());
    __syncthreads();
    solve_heads(shared, job, share);
}

} // namespace

hx_status prepare(hx_queue *queue, const Job &job) {
    const hx_delta_net_args &args = job.args;
    const int64_t blocks = args.sequences * args.value_heads + job.chunks * args.key_heads;
    return launch(queue, prepare_kernel, {blocks, THREADS}, job);
}

} // namespace hx::chunks
