/* Gated DeltaNet in chunks of 16 tokens, as matrices on the tensor cores.
 *
 * Let S be the memory before a chunk, g[t] the decay from there through token t, and d[t][s] the
 * decay after token s through t. Token t writes k[t] u[t] into the memory, where
 *     u[t] = beta[t] (v[t] - g[t] k[t] S - the sum over s < t of d[t][s] (k[t].k[s]) u[s]).
 * That is a triangular system, U = T (V - g K S), whose T does not depend on S. So one kernel works
 * out T for all chunks at once, and a second carries S through them:
 *     outputs = g Q S + A U, where A[t][s] = d[t][s] (q[t].k[s]) for s <= t
 *     S = g[last] S + K' (d[last] U)
 * Each operand is the sum of two BF16 parts, so products keep 16 bits. */
#include "kernel/cuda/delta_net.cuh"

namespace hx {
namespace {

constexpr int CHUNK = 16;
constexpr int THREADS = CHUNK * CHUNK;
constexpr int SIZE = HX_DELTA_MAX_SIZE;
constexpr int STEPS = SIZE / 16; /* of the tensor cores, along a head */
static_assert(THREADS / WARP == SIZE / HX_DELTA_STRIP, "each strip has a warp");

/* A row for each token. The padding keeps rows in different banks. */
template <int COLUMNS>
struct Operand {
    uint32_t parts[2][CHUNK][COLUMNS / 2 + 4];
};

/* All that the second kernel needs of a chunk, as it lies in shared memory. Tokens past the end of
 * a sequence are zeros that do not decay. Columns past the head's size are zeros too. */
struct alignas(16) Chunk {
    Operand<SIZE> queries;
    Operand<SIZE> keys;
    Operand<CHUNK> solver;    /* T */
    Operand<CHUNK> attention; /* A */
    float values[CHUNK][SIZE + 4];
    float from_start[CHUNK]; /* g */
    float to_end[CHUNK];     /* d[last] */
};

struct Job {
    hx_delta_net_args args;
    Chunk *chunks; /* [chunks of all sequences, value heads] */
};

/* Leaves room for a partial chunk at the end of each sequence. */
HX_DEVICE int first_chunk_of(const hx_delta_net_args &args, int sequence) {
    return hx_delta_first_token(&args, sequence) / CHUNK + sequence;
}

HX_DEVICE void split_pair(float low, float high, uint32_t &leading, uint32_t &rest) {
    leading = pack_pair<true>(low, high);
    const float2 kept = unpack_pair<true>(leading);
    rest = pack_pair<true>(low - kept.x, high - kept.y);
}

template <int COLUMNS>
HX_DEVICE void put_pair(Operand<COLUMNS> &operand, int row, int pair, float low, float high) {
    split_pair(low, high, operand.parts[0][row][pair], operand.parts[1][row][pair]);
}

/* ---- Preparing a chunk ---------------------------------------------------------------------- */

struct alignas(16) Bench {
    float mixed[HX_DELTA_PARTS][CHUNK][SIZE + 4];
    float system[CHUNK][CHUNK]; /* the coefficients of earlier u */
    float decays[CHUNK];
    float betas[CHUNK];
};

HX_DEVICE int sequence_of(const hx_delta_net_args &args, int chunk) {
    int low = 0;
    for (int high = (int)args.sequences; high - low > 1;) {
        const int middle = (low + high) / 2;
        (first_chunk_of(args, middle) <= chunk ? low : high) = middle;
    }
    return low;
}

HX_DEVICE void mix_chunk(const hx_delta_net_args &args, const hx_delta_run &run, int head,
                         int start, Bench &bench) {
    const int tokens = min(run.tokens - start, CHUNK), first = run.first + start;
    for (int place = threadIdx.x; place < HX_DELTA_PARTS * SIZE; place += THREADS) {
        const int part = place / SIZE, index = place % SIZE;
        const int count = index < args.head_size ? tokens : 0;
        Channel channel = {};
        if (count > 0) {
            channel.locate(args, head, part, index);
            channel.seek(args, run, start);
        }
        float inputs[CHUNK];
        with_float_type(args.qkv.type, [&](hx_type type) {
#pragma unroll
            for (int t = 0; t < CHUNK; t++) {
                const char *row = hx_matrix_row(&args.qkv, first + t);
                inputs[t] = t < count ? load_value(row, type, channel.column) : 0;
            }
        });
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            bench.mixed[part][t][index] = t < count ? channel.mix(inputs[t]) : 0;
        }
    }
    const int t = THREADS - 1 - threadIdx.x; /* the last warp had less to mix */
    if (t < CHUNK) {
        bench.decays[t] = t < tokens ? decay_of(args, first + t, head) : 1;
        bench.betas[t] = t < tokens ? beta_of(args, first + t, head) : 0;
    }
}

/* The thread for tokens t and s writes their entries, and its share of token t's rows. */
HX_DEVICE void relate_tokens(Bench &bench, int size, Chunk &chunk) {
    const int t = threadIdx.x / CHUNK, s = threadIdx.x % CHUNK;
    const float *query = bench.mixed[HX_DELTA_Q][t], *key = bench.mixed[HX_DELTA_K][t];
    float qq = 0, kk = 0, qk = 0;
#pragma unroll 4
    for (int i = 0; i < size; i += 4) {
        const Quad own = load_aligned_quad(query, HX_F32, i);
        const Quad other = load_aligned_quad(bench.mixed[HX_DELTA_K][s], HX_F32, i);
        qq = dot(own, own, qq), qk = dot(own, other, qk);
        kk = dot(load_aligned_quad(key, HX_F32, i), other, kk);
    }
    __shared__ float key_factors[CHUNK];
    if (t == s) {
        key_factors[t] = rsqrtf(kk + HX_DELTA_EPSILON);
    }
    __syncthreads();
    const float query_factor = rsqrtf((qq + HX_DELTA_EPSILON) * (float)size);
    float decay = 1; /* a product, since differences of logarithms would lose digits */
    for (int i = s + 1; i <= t; i++) {
        decay *= bench.decays[i];
    }
    const float weight = decay * key_factors[s];
    bench.system[t][s] = s < t ? bench.betas[t] * key_factors[t] * weight * kk : 0;
    const float attention = s <= t ? query_factor * weight * qk : 0;
    const float next = __shfl_down_sync(ALL_LANES, attention, 1);
    if (s % 2 == 0) {
        put_pair(chunk.attention, t, s / 2, attention, next);
    }
    if (s == 0) {
        chunk.from_start[t] = decay * bench.decays[0];
    }
    if (t == CHUNK - 1) {
        chunk.to_end[s] = decay;
    }
#pragma unroll
    for (int pair = s; pair < SIZE / 2; pair += CHUNK) {
        const int i = 2 * pair;
        put_pair(chunk.queries, t, pair, query[i] * query_factor, query[i + 1] * query_factor);
        put_pair(chunk.keys, t, pair, key[i] * key_factors[t], key[i + 1] * key_factors[t]);
        reinterpret_cast<float2 *>(chunk.values[t])[pair] =
            reinterpret_cast<const float2 *>(bench.mixed[HX_DELTA_V][t])[pair];
    }
}

/* Forward substitution, with a lane for each column of T. A whole warp calls this. */
HX_DEVICE void solve(const Bench &bench, Chunk &chunk) {
    const int s = lane_id() % CHUNK;
    float column[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        column[t] = t == s ? bench.betas[t] : 0;
#pragma unroll
        for (int earlier = 0; earlier < t; earlier++) {
            column[t] -= bench.system[t][earlier] * column[earlier];
        }
        const float next = __shfl_down_sync(ALL_LANES, column[t], 1);
        if (lane_id() < CHUNK && s % 2 == 0) {
            put_pair(chunk.solver, t, s / 2, column[t], next);
        }
    }
}

__global__ void __launch_bounds__(THREADS)
    prepare_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    __shared__ Bench bench;
    const hx_delta_net_args &args = job.args;
    const int number = blockIdx.x / (int)args.value_heads;
    const int head = blockIdx.x % (int)args.value_heads;
    await_inputs(job, clock);
    const int sequence = sequence_of(args, number);
    const hx_delta_run run = hx_delta_run_of(&args, sequence, head);
    const int start = (number - first_chunk_of(args, sequence)) * CHUNK;
    if (!run.memory || start >= run.tokens) {
        return;
    }
    mix_chunk(args, run, head, start, bench);
    __syncthreads();
    relate_tokens(bench, (int)args.head_size, job.chunks[blockIdx.x]);
    __syncthreads();
    if (warp_id() == 0) {
        solve(bench, job.chunks[blockIdx.x]);
    }
}

/* ---- Carrying the memory -------------------------------------------------------------------- */

/* A warp's 16 values by 16 tokens or keys, as the tensor cores accumulate them. */
struct Tile {
    float halves[2][4];

    /* Calls `visit(cell, value, column)` for the lane's cells. */
    template <typename Visit>
    HX_DEVICE void for_each(Visit visit) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            visit(halves[i / 4][i % 4], lane_id() / 4 + i % 4 / 2 * 8,
                  i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
        }
    }
};

/* A tile as the left side of a product. */
struct Factor {
    uint32_t leading[4];
    uint32_t rest[4];

    HX_DEVICE explicit Factor(const Tile &tile) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *pair = &tile.halves[i / 2][i % 2 * 2];
            split_pair(pair[0], pair[1], leading[i], rest[i]);
        }
    }
};

enum class Over { COLUMNS, TOKENS };

/* Adds the product with 16 columns of an operand, summed over those columns or over its tokens. */
template <Over OVER, int COLUMNS>
HX_DEVICE void multiply(Tile &sum, const Factor &left, const Operand<COLUMNS> &right, int step) {
    const int lane = lane_id();
    uint32_t parts[2][4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if constexpr (OVER == Over::TOKENS) {
            load_matrices_transposed(parts[i],
                                     &right.parts[i][lane % 16][8 * step + lane / 16 * 4]);
        } else {
            load_matrices(parts[i],
                          &right.parts[i][lane / 16 * 8 + lane % 8][8 * step + lane / 8 % 2 * 4]);
        }
    }
#pragma unroll
    for (int i = 0; i < 6; i++) {
        const uint32_t *part = &parts[i / 2 == 0][i % 2 * 2];
        multiply_add<true>(sum.halves[i % 2], i / 2 == 1 ? left.rest : left.leading, part[0],
                           part[1]);
    }
}

/* Takes a warp's strip through a chunk, and leaves its outputs in place of its values. */
HX_DEVICE void carry(Tile (&memory)[STEPS], Chunk &chunk) {
    const int first_value = warp_id() * HX_DELTA_STRIP;
    Tile recalled = {}, outputs = {}, changes = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const Factor part(memory[step]);
        multiply<Over::COLUMNS>(recalled, part, chunk.keys, step);
        multiply<Over::COLUMNS>(outputs, part, chunk.queries, step);
    }
    recalled.for_each([&](float &cell, int value, int t) {
        cell = chunk.values[t][first_value + value] - chunk.from_start[t] * cell;
    });
    multiply<Over::COLUMNS>(changes, Factor(recalled), chunk.solver, 0);
    outputs.for_each([&](float &cell, int, int t) { cell *= chunk.from_start[t]; });
    multiply<Over::COLUMNS>(outputs, Factor(changes), chunk.attention, 0);
    changes.for_each([&](float &cell, int, int t) { cell *= chunk.to_end[t]; });
    const Factor lasting(changes);
    const float decay = chunk.from_start[CHUNK - 1];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        /* Summed apart: the tensor cores truncate, which would wear the memory down. */
        Tile added = {};
        multiply<Over::TOKENS>(added, lasting, chunk.keys, step);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &cell = memory[step].halves[i / 4][i % 4];
            cell = fmaf(cell, decay, added.halves[i / 4][i % 4]);
        }
    }
    outputs.for_each(
        [&](float cell, int value, int t) { chunk.values[t][first_value + value] = cell; });
}

/* Calls `visit(cell, stored)` for the lane's cells that lie within the head. */
template <typename Visit>
HX_DEVICE void visit_memory(Tile (&memory)[STEPS], const hx_delta_run &run, int size, Visit visit) {
    float *strip = run.memory + warp_id() * HX_DELTA_STRIP * size;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if (max(step, warp_id()) < size / 16) {
            memory[step].for_each([&](float &cell, int value, int key) {
                visit(cell, strip[(16 * step + key) * HX_DELTA_STRIP + value]);
            });
        }
    }
}

HX_DEVICE void fetch_chunk(Chunk &target, const Chunk &source) {
    for (int i = threadIdx.x; i < sizeof(Chunk) / 16; i += THREADS) {
        copy_async(reinterpret_cast<uint4 *>(&target) + i,
                   reinterpret_cast<const uint4 *>(&source) + i);
    }
}

/* Sixteen threads share a token, and each has two quads of its outputs. */
struct Finisher {
    int token;
    int size; /* 0 past the sequence's end */
    Quad factors[2];

    HX_DEVICE static int first_value(int i) {
        return 4 * (threadIdx.x % CHUNK + i * CHUNK);
    }

    HX_DEVICE Finisher(const hx_delta_net_args &args, const hx_delta_run &run, int head,
                       int start) {
        token = run.first + start + threadIdx.x / CHUNK;
        size = token < run.first + run.tokens ? (int)args.head_size : 0;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            factors[i] =
                first_value(i) < size ? output_factors(args, token, head, first_value(i)) : Quad{};
        }
    }

    HX_DEVICE void finish(const hx_delta_net_args &args, int head, const Chunk &chunk) const {
        Quad outputs[2];
        load_aligned_quads(outputs, chunk.values[threadIdx.x / CHUNK], HX_F32, first_value(0),
                           4 * CHUNK);
        const float squares = dot(outputs[0], outputs[0], dot(outputs[1], outputs[1]));
        const float factor = norm_factor(args.norm, sum_lanes(squares, CHUNK), (int)args.head_size);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (first_value(i) < size) {
                store_outputs(args, token, head, first_value(i), outputs[i] * factors[i] * factor);
            }
        }
    }
};

/* Has the next chunk's gates on their way while this one is multiplied. */
HX_DEVICE void prefetch_gates(const hx_delta_net_args &args, const hx_delta_run &run, int head,
                              int start) {
    const int token = min(start + (int)threadIdx.x / CHUNK, run.tokens - 1);
    const int column =
        head * (int)args.head_size + threadIdx.x % CHUNK * (int)args.head_size / CHUNK;
    prefetch(hx_matrix_row(&args.gate, run.first + token) +
             column * (args.gate.type == HX_F32 ? 4 : 2));
}

__global__ void __launch_bounds__(THREADS)
    carry_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    extern __shared__ Chunk stages[];
    const hx_delta_net_args &args = job.args;
    const int size = (int)args.head_size, heads = (int)args.value_heads;
    const int sequence = blockIdx.x / heads, head = blockIdx.x % heads;
    await_inputs(job, clock);
    const hx_delta_run run = hx_delta_run_of(&args, sequence, head);
    if (!has_work(args, run, head)) {
        return;
    }
    const Chunk *next = job.chunks + (int64_t)first_chunk_of(args, sequence) * heads + head;
    fetch_chunk(stages[0], *next);
    Tile memory[STEPS] = {};
    if (!run.fresh) {
        visit_memory(memory, run, size, [](float &cell, float stored) { cell = stored; });
    }
    for (int start = 0, stage = 0; start < run.tokens; start += CHUNK, stage ^= 1) {
        const Finisher finisher(args, run, head, start);
        await_copies();
        __syncthreads();
        if (start + CHUNK < run.tokens) {
            fetch_chunk(stages[stage ^ 1], *(next += heads));
            prefetch_gates(args, run, head, start + CHUNK);
        }
        carry(memory, stages[stage]);
        __syncthreads();
        finisher.finish(args, head, stages[stage]);
    }
    visit_memory(memory, run, size, [](float cell, float &stored) { stored = cell; });
    for (int place = threadIdx.x; place < HX_DELTA_PARTS * size; place += THREADS) {
        Channel channel;
        channel.locate(args, head, place / size, place % size);
        channel.seek(args, run, run.tokens);
        channel.remember(args, run);
    }
}

} // namespace

hx_status delta_net_in_chunks(hx_queue *queue, const hx_delta_net_args &args) {
    const int64_t chunks = (args.total_tokens / CHUNK + args.sequences) * args.value_heads;
    hx_arena arena = queue->workspace;
    const Job job = {args, HX_ARENA_ARRAY(&arena, Chunk, chunks)};
    HX_TRY(hx_queue_claim(queue, &arena));
    HX_TRY(launch(queue, prepare_kernel, {chunks, THREADS}, job));
    return launch(queue, carry_kernel,
                  {args.sequences * args.value_heads, THREADS, 2 * sizeof(Chunk)}, job);
}

} // namespace hx
