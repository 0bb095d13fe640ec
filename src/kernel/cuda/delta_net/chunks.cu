/* Gated DeltaNet in chunks of 16 tokens, as matrices on the tensor cores.
 *
 * Let S be the memory before a chunk, g[t] the decay from there through token t, and d[t][s] the
 * decay after token s through t. Token t writes k[t] u[t] into the memory, where
 *     u[t] = beta[t] (v[t] - g[t] k[t] S - the sum over s < t of d[t][s] (k[t].k[s]) u[s]).
 * That is a triangular system, U = T (V - g K S), whose T does not depend on S. So one kernel works
 * out T for all chunks at once, and a second carries S through them:
 *     outputs = g Q S + A U, where A[t][s] = d[t][s] (q[t].k[s]) for s <= t
 *     S = g[last] S + K' (d[last] U)
 * A third normalizes and gates the outputs. Each operand is the sum of two BF16 parts, so products
 * keep 16 bits. */
#include "kernel/cuda/delta_net/delta_net.cuh"

namespace hx {
namespace {

constexpr int CHUNK = 16;
constexpr int THREADS = CHUNK * CHUNK;
constexpr int SIZE = HX_DELTA_MAX_SIZE;
constexpr int STEPS = SIZE / 16; /* of the tensor cores, along a head */
constexpr int STRIP_WARPS = 4;   /* of a block that carries memory: one for each tensor core */
constexpr int BLOCK_VALUES = STRIP_WARPS * HX_DELTA_STRIP;
constexpr int HEAD_BLOCKS = SIZE / BLOCK_VALUES;
constexpr int STAGES = 3;

/* A row for each token. The padding keeps rows in different banks. */
template <int COLUMNS>
struct Operand {
    uint32_t parts[2][CHUNK][COLUMNS / 2 + 4];
};

/* What relates a chunk's tokens. Those past the end of a sequence are zeros that do not decay.
 * Columns past the head's size are zeros too. */
struct alignas(16) Relations {
    Operand<SIZE> queries;
    Operand<SIZE> keys;
    Operand<CHUNK> solver;    /* T */
    Operand<CHUNK> attention; /* A */
    float from_start[CHUNK];  /* g */
    float to_end[CHUNK];      /* d[last] */
};

/* One block's share of v, and later of the outputs. */
struct alignas(16) Values {
    float rows[CHUNK][BLOCK_VALUES + 4];
};

struct Chunk : Relations {
    Values values[HEAD_BLOCKS];

    HX_DEVICE float *value(int token, int index) {
        return &values[index / BLOCK_VALUES].rows[token][index % BLOCK_VALUES];
    }
};

struct Job {
    hx_delta_net_args args;
    Chunk *chunks; /* [chunks of all sequences, value heads] */
};

/* Leaves room for a partial chunk at the end of each sequence. */
HX_DEVICE int first_chunk_of(const hx_delta_net_args &args, int sequence) {
    return hx_delta_first_token(&args, sequence) / CHUNK + sequence;
}

/* The chunk of a block, in the kernels that have a block for each. It may be a spare one. */
struct Place {
    int head;
    int start; /* in the sequence's tokens */
    hx_delta_run run;

    HX_DEVICE explicit Place(const hx_delta_net_args &args) {
        const int chunk = blockIdx.x / (int)args.value_heads;
        int sequence = 0;
        for (int end = (int)args.sequences; end - sequence > 1;) {
            const int middle = (sequence + end) / 2;
            (first_chunk_of(args, middle) <= chunk ? sequence : end) = middle;
        }
        head = blockIdx.x % (int)args.value_heads;
        start = (chunk - first_chunk_of(args, sequence)) * CHUNK;
        run = hx_delta_run_of(&args, sequence, head);
    }
};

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

struct alignas(16) Draft {
    float mixed[HX_DELTA_PARTS][CHUNK][SIZE + 4];
    float system[CHUNK][CHUNK]; /* the coefficients of earlier u */
    float decays[CHUNK];
    float betas[CHUNK];
};

HX_DEVICE void mix_chunk(const hx_delta_net_args &args, const hx_delta_run &run, int head,
                         int start, Draft &draft) {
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
            draft.mixed[part][t][index] = t < count ? channel.mix(inputs[t]) : 0;
        }
    }
    const int t = THREADS - 1 - threadIdx.x; /* the last warp had less to mix */
    if (t < CHUNK) {
        const Gates gates(args, first + min(t, tokens - 1), head);
        draft.decays[t] = t < tokens ? gates.decay() : 1;
        draft.betas[t] = t < tokens ? gates.beta() : 0;
    }
}

/* The thread for tokens t and s writes their entries, and its share of token t's rows. */
HX_DEVICE void relate_tokens(Draft &draft, int size, Chunk &chunk) {
    const int t = threadIdx.x / CHUNK, s = threadIdx.x % CHUNK;
    const float *query = draft.mixed[HX_DELTA_Q][t], *key = draft.mixed[HX_DELTA_K][t];
    float qq = 0, kk = 0, qk = 0;
#pragma unroll 4
    for (int i = 0; i < size; i += 4) {
        const Quad own = load_aligned_quad(query, HX_F32, i);
        const Quad other = load_aligned_quad(draft.mixed[HX_DELTA_K][s], HX_F32, i);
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
        decay *= draft.decays[i];
    }
    const float weight = decay * key_factors[s];
    draft.system[t][s] = s < t ? draft.betas[t] * key_factors[t] * weight * kk : 0;
    const float attention = s <= t ? query_factor * weight * qk : 0;
    const float next = __shfl_down_sync(ALL_LANES, attention, 1);
    if (s % 2 == 0) {
        put_pair(chunk.attention, t, s / 2, attention, next);
    }
    if (s == 0) {
        chunk.from_start[t] = decay * draft.decays[0];
    }
    if (t == CHUNK - 1) {
        chunk.to_end[s] = decay;
    }
#pragma unroll
    for (int pair = s; pair < SIZE / 2; pair += CHUNK) {
        const int i = 2 * pair;
        put_pair(chunk.queries, t, pair, query[i] * query_factor, query[i + 1] * query_factor);
        put_pair(chunk.keys, t, pair, key[i] * key_factors[t], key[i + 1] * key_factors[t]);
        *reinterpret_cast<float2 *>(chunk.value(t, i)) =
            reinterpret_cast<const float2 *>(draft.mixed[HX_DELTA_V][t])[pair];
    }
}

/* Forward substitution, with a lane for each column of T. A whole warp calls this. */
HX_DEVICE void solve(const Draft &draft, Chunk &chunk) {
    const int s = lane_id() % CHUNK;
    float column[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        column[t] = t == s ? draft.betas[t] : 0;
#pragma unroll
        for (int earlier = 0; earlier < t; earlier++) {
            column[t] -= draft.system[t][earlier] * column[earlier];
        }
        const float next = __shfl_down_sync(ALL_LANES, column[t], 1);
        if (lane_id() < CHUNK && s % 2 == 0) {
            put_pair(chunk.solver, t, s / 2, column[t], next);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 3)
    prepare_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    __shared__ Draft draft;
    const hx_delta_net_args &args = job.args;
    pdl_wait(job, clock);
    const Place place(args);
    if (!place.run.memory || place.start >= place.run.tokens) {
        return;
    }
    mix_chunk(args, place.run, place.head, place.start, draft);
    __syncthreads();
    relate_tokens(draft, (int)args.head_size, job.chunks[blockIdx.x]);
    __syncthreads();
    if (warp_id() == 0) {
        solve(draft, job.chunks[blockIdx.x]);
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

/* A chunk in shared memory. */
struct Stage {
    Relations relations;
    Values values;
};

/* Takes a warp's strip through a chunk. */
HX_DEVICE void carry(Tile (&memory)[STEPS], const Stage &stage, Values &results) {
    const Relations &chunk = stage.relations;
    const int first_value = warp_id() * HX_DELTA_STRIP;
    Tile recalled = {}, outputs = {}, changes = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const Factor part(memory[step]);
        multiply<Over::COLUMNS>(recalled, part, chunk.keys, step);
        multiply<Over::COLUMNS>(outputs, part, chunk.queries, step);
    }
    recalled.for_each([&](float &cell, int value, int t) {
        cell = stage.values.rows[t][first_value + value] - chunk.from_start[t] * cell;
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
        [&](float cell, int value, int t) { results.rows[t][first_value + value] = cell; });
}

/* Calls `visit(cell, stored)` for the lane's cells that lie within the head. */
template <typename Visit>
HX_DEVICE void visit_memory(Tile (&memory)[STEPS], const hx_delta_run &run, int size, Visit visit) {
    const int strip = blockIdx.x % HEAD_BLOCKS * STRIP_WARPS + warp_id();
    float *cells = run.memory + strip * HX_DELTA_STRIP * size;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if (max(step, strip) < size / 16) {
            memory[step].for_each([&](float &cell, int value, int key) {
                visit(cell, cells[(16 * step + key) * HX_DELTA_STRIP + value]);
            });
        }
    }
}

template <typename T>
HX_DEVICE void fetch(T &target, const T &source) {
#pragma unroll
    for (int first = 0; first < sizeof(T) / 16; first += STRIP_WARPS * WARP) {
        if (const int i = first + threadIdx.x; i < sizeof(T) / 16) {
            copy_async(reinterpret_cast<uint4 *>(&target) + i,
                       reinterpret_cast<const uint4 *>(&source) + i);
        }
    }
}

__global__ void __launch_bounds__(STRIP_WARPS *WARP)
    carry_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    extern __shared__ Stage stages[];
    const hx_delta_net_args &args = job.args;
    const int size = (int)args.head_size, heads = (int)args.value_heads;
    const int share = blockIdx.x % HEAD_BLOCKS;
    const int sequence = blockIdx.x / HEAD_BLOCKS / heads, head = blockIdx.x / HEAD_BLOCKS % heads;
    pdl_wait(job, clock);
    const hx_delta_run run = hx_delta_run_of(&args, sequence, head);
    if (!run.memory || run.tokens == 0 || share * BLOCK_VALUES >= size) {
        return;
    }
    const int count = (run.tokens + CHUNK - 1) / CHUNK;
    Chunk *chunks = job.chunks + (int64_t)first_chunk_of(args, sequence) * heads + head;
    const auto start_copy = [&](int number) {
        if (number < count) {
            fetch<Relations>(stages[number % STAGES].relations, chunks[number * heads]);
            fetch(stages[number % STAGES].values, chunks[number * heads].values[share]);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int number = 0; number < STAGES - 1; number++) {
        start_copy(number);
    }
    Tile memory[STEPS] = {};
    if (!run.fresh) {
        visit_memory(memory, run, size, [](float &cell, float stored) { cell = stored; });
    }
    for (int number = 0; number < count; number++) {
        await_older_copies<STAGES - 2>();
        __syncthreads();
        start_copy(number + STAGES - 1);
        carry(memory, stages[number % STAGES], chunks[number * heads].values[share]);
    }
    visit_memory(memory, run, size, [](float cell, float &stored) { stored = cell; });
}

/* ---- Finishing a chunk ---------------------------------------------------------------------- */

/* Sixteen threads share a token. The block of a sequence's first chunk also renews the history. */
__global__ void __launch_bounds__(THREADS)
    finish_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    const hx_delta_net_args &args = job.args;
    const int size = (int)args.head_size, t = threadIdx.x / CHUNK;
    pdl_wait(job, clock);
    const Place place(args);
    const hx_delta_run &run = place.run;
    const int token = run.first + place.start + t;
    const int end = place.start + t < run.tokens ? size : 0;
    constexpr int QUADS = SIZE / 4 / CHUNK;
    const auto first_of = [](int quad) { return 4 * (int)(threadIdx.x % CHUNK + quad * CHUNK); };
    Quad outputs[QUADS] = {};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (run.memory && first_of(i) < end) {
            const Quad raw =
                load_aligned_quad(job.chunks[blockIdx.x].value(t, first_of(i)), HX_F32, 0);
            outputs[i] = raw * OutputFactors(args, token, place.head, first_of(i)).product();
            squares = dot(raw, raw, squares);
        }
    }
    const float factor = norm_factor(args.norm, sum_lanes(squares, CHUNK), size);
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (first_of(i) < end) {
            store_outputs(args, token, place.head, first_of(i),
                          run.memory ? outputs[i] * factor : Quad{});
        }
    }
    const bool renews = run.memory && run.tokens > 0 && place.start == 0;
    for (int i = threadIdx.x; renews && i < HX_DELTA_PARTS * size; i += THREADS) {
        Channel channel;
        channel.locate(args, place.head, i / size, i % size);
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
    const int64_t carriers = args.sequences * args.value_heads * HEAD_BLOCKS;
    HX_TRY(
        launch(queue, carry_kernel, {carriers, STRIP_WARPS * WARP, STAGES * sizeof(Stage)}, job));
    return launch(queue, finish_kernel, {chunks, THREADS}, job);
}

} // namespace hx
