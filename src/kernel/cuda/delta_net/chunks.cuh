/* Gated DeltaNet in chunks of 16 tokens, as matrices on the tensor cores.
 *
 * Let S be the memory before a chunk, g[t] the decay from there through token t, and d[t][s] the
 * decay after token s through t. Token t writes k[t] u[t] into the memory, where
 *     u[t] = beta[t] (v[t] - g[t] k[t] S - the sum over s < t of d[t][s] (k[t].k[s]) u[s]).
 * That is a triangular system, so U is linear in the residuals R = V - g K S, and
 *     outputs = g Q S + A R
 *     S = g[last] S + K' T R
 * for two 16 x 16 matrices that do not depend on S. One kernel works those out for all chunks at
 * once, a second carries S through the chunks, and a third normalizes and gates the outputs.
 *
 * Q and K are stored at their raw lengths, which the other factors divide out. Each operand is the
 * sum of two BF16 parts, so products keep 16 bits. Tokens past the end of a sequence are zeros that
 * do not decay, and columns past the head's size are zeros too. */
#ifndef HX_KERNEL_CUDA_DELTA_NET_CHUNKS_CUH
#define HX_KERNEL_CUDA_DELTA_NET_CHUNKS_CUH

#include "kernel/cuda/delta_net/delta_net.cuh"

namespace hx::chunks {

constexpr int CHUNK = 16;
constexpr int SIZE = HX_DELTA_MAX_SIZE;
constexpr int PANEL_COLUMNS = 64;
constexpr int PANELS = SIZE / PANEL_COLUMNS;
constexpr int PANEL_STEPS = PANEL_COLUMNS / 16; /* of the tensor cores */

/* ---- The workspace -------------------------------------------------------------------------- */

/* A swizzled() row of BF16 values for each token. */
struct alignas(128) Panel {
    char bytes[CHUNK * PANEL_COLUMNS * 2];

    HX_DEVICE char *at(int row, int column) {
        return bytes + swizzled<CHUNK>(row, column / 8) + column % 8 * 2;
    }
};

struct Operand {
    Panel leading[PANELS], rest[PANELS];
};

/* What the value heads of one key head share. */
struct KeyChunk {
    Operand queries, keys;
};

/* The tiles of a ValueChunk's panel. Each has a row for each residual. */
enum { T_LEADING, T_REST, A_LEADING, A_REST };

struct ValueChunk {
    Panel mixers;
    float recall_factors[CHUNK]; /* g over k's length */
    float output_factors[CHUNK]; /* g over q's */
    float decay;                 /* g[last] */
};

struct RawOutputs {
    alignas(16) float rows[CHUNK][SIZE];
};

/* Chunks count through all sequences, with room for a partial one at the end of each. */
struct Job {
    hx_delta_net_args args;
    int chunks;
    KeyChunk *first_keys; /* [sequences, value heads], since each head has a history of its own */
    KeyChunk *keys;       /* [chunks, key heads], but for the first of a sequence */
    ValueChunk *values;   /* [chunks, value heads] */
    RawOutputs *outputs;  /* likewise */
};

HX_DEVICE int first_chunk_of(const hx_delta_net_args &args, int sequence) {
    return hx_delta_first_token(&args, sequence) / CHUNK + sequence;
}

HX_DEVICE int sequence_of_chunk(const hx_delta_net_args &args, int chunk) {
    int sequence = 0;
    for (int end = (int)args.sequences; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        (first_chunk_of(args, middle) <= chunk ? sequence : end) = middle;
    }
    return sequence;
}

/* The inputs of a chunk's convolution, with the run's nearest token for any that it lacks. */
template <typename Value, typename Load>
HX_DEVICE void load_inputs(Value (&inputs)[HX_DELTA_HISTORY + CHUNK], const hx_delta_net_args &args,
                           const hx_delta_run &run, int start, Load load) {
    const int first = start - HX_DELTA_HISTORY;
    const char *row = hx_matrix_row(&args.qkv, run.first + min(max(first, 0), run.tokens - 1));
#pragma unroll
    for (int i = 0; i < HX_DELTA_HISTORY + CHUNK; i++) {
        inputs[i] = load(row);
        row += (uint32_t)(first + i) < (uint32_t)(run.tokens - 1) ? args.qkv.row_stride : 0;
        compute_now(row); /* or each load would wait for the last, in case it could be reused */
    }
}

/* ---- Products ------------------------------------------------------------------------------- */

HX_DEVICE void split_pair(float low, float high, uint32_t &leading, uint32_t &rest) {
    leading = pack_pair<true>(low, high);
    const float2 kept = unpack_pair<true>(leading);
    rest = pack_pair<true>(low - kept.x, high - kept.y);
}

/* 16 x 16 sums, as the tensor cores hold them. A lane has four columns of each of two rows. */
struct Tile {
    float halves[2][4];

    static HX_DEVICE int row(int r) {
        return lane_id() / 4 + 8 * r;
    }
    static HX_DEVICE int column(int i, int lane = lane_id()) {
        return i / 2 * 8 + lane % 4 * 2 + i % 2;
    }
    HX_DEVICE Quad get(int r) const {
        return {halves[0][2 * r], halves[0][2 * r + 1], halves[1][2 * r], halves[1][2 * r + 1]};
    }
    HX_DEVICE void set(int r, const Quad &quad) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            halves[i / 2][2 * r + i % 2] = quad.at[i];
        }
    }
};

/* 16 x 16 values, as the tensor cores take one side of a product. */
struct Factor {
    uint32_t leading[4], rest[4];
};

HX_DEVICE Factor left_of(const Tile &tile) {
    Factor factor;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *pair = &tile.halves[i / 2][i % 2 * 2];
        split_pair(pair[0], pair[1], factor.leading[i], factor.rest[i]);
    }
    return factor;
}

/* On the right, a factor is summed over its columns or over its rows. */
enum class Side { LEFT, OVER_COLUMNS, OVER_ROWS };

template <Side SIDE>
HX_DEVICE void load_part(uint32_t (&part)[4], const Panel &panel, int step) {
    const int lane = lane_id();
    const char *row =
        panel.bytes + (SIDE == Side::OVER_COLUMNS
                           ? swizzled<CHUNK>(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2)
                           : swizzled<CHUNK>(lane % 16, 2 * step + lane / 16));
    SIDE == Side::OVER_ROWS ? load_matrices_transposed(part, row) : load_matrices(part, row);
}

template <Side SIDE>
HX_DEVICE Factor load_factor(const Operand &operand, int panel, int step) {
    Factor factor;
    load_part<SIDE>(factor.leading, operand.leading[panel], step);
    load_part<SIDE>(factor.rest, operand.rest[panel], step);
    return factor;
}

/* Adds one of the three terms of a product, which come smallest first. */
HX_DEVICE void add_term(Tile &sum, int term, const Factor &left, const Factor &right) {
    const uint32_t(&b)[4] = term == 0 ? right.rest : right.leading;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        multiply_add<true>(sum.halves[i], term == 1 ? left.rest : left.leading, b[2 * i],
                           b[2 * i + 1]);
    }
}

/* A sum of products. Its terms are kept apart, so that none waits for another. */
struct Product {
    Tile terms[3] = {};

    HX_DEVICE void add(const Factor &left, const Factor &right) {
#pragma unroll
        for (int term = 0; term < 3; term++) {
            add_term(terms[term], term, left, right);
        }
    }
    HX_DEVICE Quad get(int r) const {
        return terms[0].get(r) + terms[1].get(r) + terms[2].get(r);
    }
};

hx_status prepare(hx_queue *queue, const Job &job);
hx_status carry(hx_queue *queue, const Job &job);

} // namespace hx::chunks

#endif
