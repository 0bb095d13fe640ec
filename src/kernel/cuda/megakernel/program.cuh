/* The program that the megakernel interprets: a run of operations on a few tokens.
 *
 * The blocks, one on each multiprocessor, form a team for each token. Instructions pass their
 * results through mailboxes, each of which is written once in a launch. docs/megakernel.md explains
 * the design. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_PROGRAM_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_PROGRAM_CUH

#include "kernel/cuda/attention/attention.cuh"
#include "kernel/cuda/matmul/matvec_input.cuh"
#include "kernel/cuda/mbarrier.cuh"
#include "kernel/delta_net.h"
#include "kernel/message_gates.h"
#include "kernel/short_conv.h"

namespace hx {
namespace mega {

constexpr int MOST_TOKENS = HX_MOST_FUSED_TOKENS;
constexpr int CONSUMER_WARPS = 16;
constexpr int CONSUMERS = CONSUMER_WARPS * WARP;
constexpr int LOADER_WARP = CONSUMER_WARPS, ROUTER_WARP = LOADER_WARP + 1;
constexpr int THREADS = (ROUTER_WARP + 1) * WARP;

/* A warp takes no more of a head, so larger ones are cut into slabs. */
constexpr int SLAB_SIZE = 128;

/* MLA's cache has a latent, which is both key and value, and then the key's rotary part. */
constexpr int LATENT_SIZE = 4 * SLAB_SIZE, ROTARY_SIZE = SLAB_SIZE / 2;
constexpr int LATENT_TILE_BYTES = TILE_KEYS * padded_head_bytes(LATENT_SIZE + ROTARY_SIZE);
constexpr int LATENT_SCRATCH_BYTES =
    DECODE_HEADS * (4 * padded_head_bytes(SLAB_SIZE) + padded_head_bytes(ROTARY_SIZE)) +
    CONSUMERS * sizeof(Quad);

/* Where a block takes a whole row, each consumer has so many quads of it. */
constexpr int ROW_QUADS = 2, MOST_ROW_COLUMNS = 4 * ROW_QUADS * CONSUMERS;

/* Sums over such a row take two tables of each warp's sums in turns. */
constexpr int MOST_SUMMED_QUADS = 2;
using WarpSums = Quad[2][MOST_SUMMED_QUADS][CONSUMER_WARPS];

/* A row of floats for each token. The loader moves it to its team's row and this launch's arena. */
struct alignas(16) Operand {
    float *row; /* NULL if there is no such operand */
    int stride; /* in floats */
    bool is_mail;
};

/* Each operation starts with its operands, so many. */

struct Route {
    static constexpr int OPERANDS = 3;
    Operand logits, ids, weights;
    hx_route_args args;
};

struct Matrix {
    const char *data;
    const float *bias, *scales;
    int64_t expert_stride;
    hx_type type;
    int rows, row_bytes;
    int first_strip; /* if the parts stand side by side */
};

/* The outputs are cut into strips, which the team's blocks take in turns. A strip sums, or
 * activates, the results of one task for each of its sources. */
struct Matmul {
    static constexpr int OPERANDS = 7;
    Operand input, earlier, gates, output, ids, pair_weights;
    Operand logits;              /* if given, the ids are those of its largest */
    const float *selection_bias; /* or with this, of the largest sums of it and their sigmoids */
    const float *norm_weights;
    int quads;     /* of all the input's rows */
    int floats_at; /* in the scratch memory, after any groups; -1 if no part needs them */
    StripLanes lanes;
    int columns;
    float epsilon, output_scale;
    hx_activation activation;
    bool has_groups, is_affine, has_input_per_pair, has_new_ids;
    bool has_blocks_per_pair;    /* a block's strips are all of one pair, whose id is in memory */
    int input_step, output_step; /* floats from one pair to the next */
    int width, strips, task_bytes;
    Divisor blocks; /* that take strips */
    int experts, top_k;
    Divisor sources; /* gate and up, or the pairs that are summed */
    Divisor pairs;   /* that have outputs of their own */
    Matrix parts[HX_MATMUL_MAX_PARTS];
};

/* RoPE, the cache write and attention. A unit, of one KV head and up to eight of its query heads,
 * has a block for each split. */
struct Attend {
    static constexpr int OPERANDS = 9;
    Operand q, k, v, parts, output;
    Operand gates;                    /* optional: their sigmoids multiply the output */
    Operand rotary_q;                 /* in MLA, where k is a rotary part too and v the latent */
    Operand bias_weights, bias_sinks; /* of a bias by distance */
    int q_step, k_step, v_step, gate_step, rotary_step; /* floats from one head to the next */
    int bias_extent;
    const float *bias_profiles;
    HeadRope rope;
    int rotation;
    char *keys, *values;
    int64_t page_stride, head_stride;
    const int32_t *query_starts, *key_counts, *page_table;
    const float *sinks;
    float scale;
    int sequences, pages_per_sequence, page_bits, window;
    int head_size, heads, group;
    int row_bytes; /* of a token in the cache */
    Divisor head_tiles, units;
    int most_splits, task_bytes;
    int more_in_flight; /* bytes, where few blocks have tiles to copy */
    int tile_warps;     /* tasks that are multiplied at once */
};

/* A block takes a value head of a sequence, whichever teams its tokens have. */
struct DeltaNet {
    static constexpr int OPERANDS = 5, SIZE = HX_DELTA_MAX_SIZE;
    Operand qkv, gate, alpha, beta, output;
    hx_delta_net_args args;
    Divisor heads;
};

/* One block of a team takes the whole row. */
struct AddNorm {
    static constexpr int OPERANDS = 5, NORMS = 4;
    Operand input, addends[2], sum, output;
    hx_norm addend_norms[2], sum_norm, norm;
    int columns;
    float scale;
};

/* A short convolution, in a step with one token of each sequence. */
struct Conv {
    const float *taps; /* NULL if there is none */
    float *history;
    int columns;
};

struct ConvBatch {
    const int32_t *positions, *state_indices;
    int64_t state_stride;
};

/* One mix of attention over depth, with a block for each query. Meanwhile the team's first blocks
 * add any `result` to the sum, which is then one more source. */
struct DepthMix {
    static constexpr int OPERANDS = 3 + HX_MAX_DEPTH + HX_DEPTH_QUERIES;
    static constexpr int AT_ONCE = 4; /* sources */
    Operand result, old_sum, sum, sources[HX_MAX_DEPTH], outputs[HX_DEPTH_QUERIES];
    const float *queries[HX_DEPTH_QUERIES];
    Conv conv;
    ConvBatch batch;
    int columns, source_count;
    int last_rank, blocks;
    int outputs_each; /* of a block: one serves for queries that are the same */
};

/* A warp takes each head. */
struct ClipHeads {
    static constexpr int PARTS = HX_CLIPPED_PARTS, OPERANDS = 3 * PARTS;
    Operand inputs[PARTS], token_taps[PARTS], outputs[PARTS];
    struct Part {
        Conv conv;
        const float *weights;
        int first_head, floats, head_size;
        float longest, gain, log_gain;
    } parts[PARTS];
    ConvBatch batch;
    int heads;
    float token_tap_gain, log_from;
};

/* The blocks form a group for each gate. Each takes some of g, and then some of the output. */
struct MessageGates {
    static constexpr int MOST = HX_MAX_MESSAGE_GATES, OPERANDS = 1 + 3 * MOST;
    Operand g, inputs[MOST], messages[MOST], outputs[MOST];
    const float *down[MOST], *forget[MOST], *gain[MOST];
    hx_norm norm;
    Divisor count;
    int width, rank;
    int group, columns_each; /* a gate's blocks, and what each takes of the output */
};

/* As hx_inject_streams, with a block for each stream. */
struct Inject {
    static constexpr int OPERANDS = 5;
    Operand old_streams, result, injection, streams, normalized;
    hx_norm norm;
    int count, width;
};

/* As hx_blend_streams. */
struct Blend {
    static constexpr int OPERANDS = 4, MOST = 4;
    Operand gates, values, output, cleared;
    int count, width;
};

/* Which floats of a row hold something: in each run of `step`, the first `filled`. */
struct Extent {
    int floats, filled;
    Divisor step;

    HX_DEVICE bool has(int64_t index) const {
        int within = (int)index;
        return (uint64_t)index < (uint64_t)floats && step.split_off(within) < filled;
    }
};

/* Copies the results that are still wanted to memory. Their list follows the program. */
struct Export {
    static constexpr int MOST = 48, OPERANDS = 1;
    struct Value {
        Operand target;
        Extent extent;
        int source, source_stride; /* in the arena */
        uint64_t covering;         /* a bit for each later value that overwrites a part */
    };
    Operand arena;
    const Value *values;
    int count;
};

enum class Opcode {
    MATMUL,
    ROUTE,
    ATTEND,
    DELTA_NET,
    ADD_NORM,
    DEPTH_MIX,
    CLIP_HEADS,
    MESSAGE_GATES,
    INJECT,
    BLEND,
    EXPORT
};

/* One kernel with every instruction would spill its registers, so there are two. Both have matmul,
 * routing, add and norm, and attention with heads of up to 128. */
enum class Edition {
    EITHER,
    FIRST,  /* also DeltaNet, heads of 256 and the mixers of streams */
    SECOND, /* also MLA, a selection bias, a bias by distance, short convolutions and gates */
};

struct alignas(16) Instruction {
    Opcode opcode;
    int operands;
    uint64_t *clock; /* takes the time at which it starts, if given */
    union {
        Matmul matmul;
        Route route;
        Attend attend;
        DeltaNet delta_net;
        AddNorm add_norm;
        DepthMix depth_mix;
        ClipHeads clip_heads;
        MessageGates message_gates;
        Inject inject;
        Blend blend;
        Export exports;
        Operand padding[WARP - 1]; /* a warp reads an instruction with one load */
    };
};

/* The angles of one RoPE setting, which the kernel works out once. */
struct Rotation {
    static constexpr int MOST = 2, COLUMNS = SLAB_SIZE, PAIRS = SLAB_SIZE;
    static constexpr int INSTRUCTIONS =
        PAIRS * sizeof(uint64_t) / sizeof(Instruction); /* of room */
    const uint64_t *speeds;
    const int32_t *positions;
    float magnitude;
    int rotary_dim;
    bool neox;
};

/* What lasts from one launch to the next. Launches take the two arenas in turns, and each empties
 * the other's mailboxes. */
struct Mailroom {
    static constexpr int ARENA_FLOATS = 1 << 20;
    unsigned long long
        arrivals; /* of the blocks of all launches, once they have read their inputs */
    int used[2];
    alignas(128) float arenas[2][ARENA_FLOATS];
};

/* Offsets in shared memory, which starts with a Control and the scratch memory. */
struct Layout {
    int turns_at, routing_at, results_at, ring_at;
    int ring_bytes;
    CodebookCopy codebooks;
};

struct Launch {
    const Instruction *program;
    Mailroom *mailroom;
    int instructions;
    int last_reader; /* the last instruction that reads activations from memory */
    int mailbox_floats;
    int tokens;
    Divisor team; /* blocks for each token */
    Layout layout;
    int most_in_flight; /* bytes of a block's copies */
    bool tma;
    int rotation_count;
    Rotation rotations[Rotation::MOST];
};

/* What a warp does with one piece of the ring. */
struct alignas(16) Task {
    uint32_t piece; /* this and the next two are addresses in shared memory */
    uint32_t input;
    uint32_t results;
    union {
        int row_bytes;
        uint32_t seen; /* in attention, a bit for each key that counts */
    };
    hx_type type;
    union {
        int first_group;
        int distance; /* in attention, from the first key to the query */
    };
    int rows, pair;
    const float *bias, *scale;
};

struct TaskEntry {
    Task task;
    Mbarrier full;
    unsigned released; /* the entry's latest task that was, plus 1 */
    char padding[16];  /* keeps the loader's lanes in different banks */
};

/* A block's part in an instruction, as the loader has worked it out. */
struct alignas(16) Share {
    int tasks;
    unsigned first_task; /* counted from the launch's first */

    /* Of a matmul. */
    int outputs;

    /* Of attention. */
    int split, splits;
    int kv_head, first_head, last_head;
    int first_token; /* of the sequence */
};

/* The loader fills both queues, and the consumers give their entries back. */
struct alignas(128) Control {
    static constexpr int INSTRUCTIONS = 8, TASKS = WARP, MOST_PICKS = WARP;
    Launch launch;
    int token, rank; /* the team, and this block's place in it */
    Instruction instructions[INSTRUCTIONS];
    TaskEntry tasks[TASKS];
    Share shares[INSTRUCTIONS];
    Mbarrier ready[INSTRUCTIONS], done[INSTRUCTIONS];
    float factor;            /* of the input's RMSNorm */
    int32_t ids[MOST_PICKS]; /* the loader's */
    alignas(16) float squares[CONSUMERS];
    unsigned long long epoch; /* launches before this one */
};

constexpr int MOST_PICKED_FROM = 256; /* experts, where a loader picks for itself */
constexpr int UNSPLIT_TILES = 9,
              SPLIT_TILES = 6; /* the most for a lone split, and what is worth another */
constexpr int MERGED_COLUMNS = 16, MOST_SPLITS = 32;

hx_status launch_megakernel(hx_queue *queue, Edition edition, const Launch &launch,
                            int shared_bytes);

} // namespace mega
} // namespace hx

#endif
