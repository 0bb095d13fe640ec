/* The hexpert kernel library: quantized mixture-of-experts matmul, flash attention, RoPE and
 * sampling, on CPUs and GPUs.
 *
 * Rules that hold for every operation:
 * - It takes a queue and a struct of arguments, and keeps no pointer to the struct. Set `size` to
 *   the struct's sizeof and zero the rest: a zero or NULL field switches its feature off or picks
 *   the stated default.
 * - Pointers address memory of the queue's device, unless a field says "host". Strides are in
 *   bytes. Pointers and strides are multiples of the element size: of 2 for block formats, and of 1
 *   for MXFP4, NVFP4 and F8_E4M3.
 * - It checks all that the host can see, and on a failure hx_last_error() names the field at fault.
 *   Lengths, pages and cache slots in device memory are trusted.
 * - It never allocates or synchronizes, so it can be captured in a CUDA graph. On the CPU it has
 *   finished when it returns; on CUDA it has been enqueued.
 * - An empty batch succeeds. The same arguments give the same bits on the same tier, and on the
 *   CPU for any number of threads.
 * - The CPU is batch-invariant: a token's bits don't depend on the rest of its batch. On CUDA that
 *   takes `exact`, which keeps to the same kernels and splits for any batch, and is slower.
 *
 * Later releases add functions, enum values, and fields at the end of the structs that have a
 * `size`. The other structs never change, and no limit is lowered. */
#ifndef HEXPERT_KERNELS_H
#define HEXPERT_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HX_API __attribute__((visibility("default")))

/* ---- Status --------------------------------------------------------------------------------- */

/* Treat every value but HX_OK as a failure, also one that is not listed here. */
typedef enum hx_status {
    HX_OK = 0,
    HX_ERROR_ARGUMENT = 1,    /* the call is wrong */
    HX_ERROR_UNSUPPORTED = 2, /* the request is valid, but this build or machine can't serve it */
    HX_ERROR_MEMORY = 3,      /* host or device memory ran out */
    HX_ERROR_WORKSPACE = 4,   /* the queue's workspace is too small; nothing was run */
    HX_ERROR_DEVICE = 5,      /* the GPU or its driver failed */
    HX_ERROR_IO = 6,          /* a file could not be read or written */
    HX_ERROR_DATA = 7,        /* a file or text is damaged or inconsistent */
    HX_ERROR_FULL = 8,        /* a sequence or the cache has no room for more tokens */
    HX_ERROR_CANCELLED = 9,   /* hx_engine_cancel stopped the step */
} hx_status;

/* Describes the calling thread's latest failure. The text lasts until its next one. */
HX_API const char *hx_last_error(void);

/* The library's version, as "major.minor.patch". */
HX_API const char *hx_version(void);

/* ---- Element types -------------------------------------------------------------------------- */

/* The numbers and block layouts are those of GGUF. */
typedef enum hx_type {
    HX_F32 = 0,
    HX_F16 = 1,
    HX_Q4_0 = 2,
    HX_Q4_1 = 3,
    HX_Q5_0 = 6,
    HX_Q5_1 = 7,
    HX_Q8_0 = 8,
    HX_Q2_K = 10,
    HX_Q3_K = 11,
    HX_Q4_K = 12,
    HX_Q5_K = 13,
    HX_Q6_K = 14,
    HX_IQ2_XXS = 16,
    HX_IQ2_XS = 17,
    HX_IQ3_XXS = 18,
    HX_IQ1_S = 19,
    HX_IQ4_NL = 20,
    HX_IQ3_S = 21,
    HX_IQ2_S = 22,
    HX_IQ4_XS = 23,
    HX_IQ1_M = 29,
    HX_BF16 = 30,
    HX_MXFP4 = 39,
    HX_NVFP4 = 40,
    HX_Q2_0 = 42,
    HX_F8_E4M3 = 43, /* counts as blocks of 32 */
} hx_type;

/* "Q4_K" and so on, or NULL for a number that is no supported type. */
HX_API const char *hx_type_name(hx_type type);

/* The bytes that `count` values take, or -1 if the type is unknown or its blocks don't divide
 * `count`. */
HX_API int64_t hx_type_bytes(hx_type type, int64_t count);

/* ---- Queues --------------------------------------------------------------------------------- */

/* A device, a tier of kernels and a workspace. One thread uses a queue at a time. */
typedef struct hx_queue hx_queue;

typedef enum hx_device {
    HX_DEVICE_AUTO = 0, /* CUDA if the build and the machine have it, else the CPU */
    HX_DEVICE_CPU = 1,
    HX_DEVICE_CUDA = 2,
} hx_device;

typedef struct hx_queue_args {
    size_t size;
    hx_device device;  /* 0 picks one */
    int32_t gpu_index; /* as CUDA numbers the cards */
    int32_t threads;   /* CPU; 0 takes the physical cores, within the affinity mask and quota */
    const char *tier;  /* host; a name from hx_tier_name, or NULL for the fastest */
} hx_queue_args;

/* Sets `*queue` to a new queue without a workspace, or to NULL on failure. */
HX_API hx_status hx_queue_create(const hx_queue_args *args, hx_queue **queue);

/* Takes NULL too. It frees neither the workspace nor what hx_alloc gave. */
HX_API void hx_queue_destroy(hx_queue *queue);

/* Lists the tiers that can run here on the CPU or the first GPU, slowest first from `index` 0; NULL
 * ends the list. The CPU's first is "reference": plain float64 on one thread. */
HX_API const char *hx_tier_name(hx_device device, int32_t index);

typedef struct hx_queue_info {
    size_t size;
    hx_device device;      /* never HX_DEVICE_AUTO */
    int32_t threads;       /* that a CPU queue computes on */
    const char *name;      /* of the processor; lasts as long as the queue */
    const char *tier;      /* as hx_tier_name gives it; lasts as long */
    uint64_t total_memory; /* of the device, in bytes */
    uint64_t free_memory;  /* how much of that is available now */

    /* Why HX_DEVICE_AUTO took the CPU on a machine with a GPU, or NULL. */
    const char *gpu_failure;
} hx_queue_info;

/* Fills `info`, whose `size` the caller has set. */
HX_API hx_status hx_queue_describe(const hx_queue *queue, hx_queue_info *info);

/* Sends a CUDA queue's later operations to `stream`, the caller's cudaStream_t, instead of its own.
 * NULL is CUDA's default stream. Operations of one queue share scratch memory, so they must not
 * overlap in time. */
HX_API hx_status hx_queue_set_stream(hx_queue *queue, void *stream);

/* Lends the queue `bytes` of device memory at `workspace`, aligned to 256, in place of what it had.
 * NULL takes it back. Its contents never matter. */
HX_API hx_status hx_queue_set_workspace(hx_queue *queue, void *workspace, size_t bytes);

/* Until this is called again with NULL, operations only check their arguments and raise the host
 * variable `*bytes` to the workspace that they need. */
HX_API void hx_queue_measure(hx_queue *queue, size_t *bytes);

/* Waits for all that was enqueued, and reports a failure in any of it. */
HX_API hx_status hx_queue_wait(hx_queue *queue);

/* Sets `*memory` to `bytes` of the device's memory, aligned to 256, for callers who have no
 * allocator of their own. It is NULL on failure, and for 0 bytes. */
HX_API hx_status hx_alloc(hx_queue *queue, size_t bytes, void **memory);

/* Frees what hx_alloc gave on this queue, or NULL. */
HX_API void hx_free(hx_queue *queue, void *memory);

/* Enqueues a copy of `bytes` from `source` to `target`, which don't overlap. Either may be host
 * memory; wait before reading or changing that. */
HX_API hx_status hx_copy(hx_queue *queue, void *target, const void *source, size_t bytes);

/* ---- Views ---------------------------------------------------------------------------------- */

/* Rows of F32, F16 or BF16 values. */
typedef struct hx_matrix {
    void *data;         /* the first row */
    hx_type type;       /* 0 is F32 */
    int64_t row_stride; /* 0 means packed rows */
} hx_matrix;

/* A [batch, tokens, heads, size] array whose last dimension is contiguous. A stride of 0 repeats
 * the data along its dimension. In a paged cache, the batch dimension counts pages. */
typedef struct hx_tensor {
    void *data;           /* the first value */
    hx_type type;         /* each operation says which it takes */
    int64_t batch_stride; /* from one batch entry, or page, to the next */
    int64_t token_stride; /* from one token to the next */
    int64_t head_stride;  /* from one head to the next */
} hx_tensor;

/* An [experts, rows, columns] array in any type, with packed rows, as a GGUF file stores it. On
 * CUDA, `data` and a non-zero `expert_stride` are multiples of 16. */
typedef struct hx_weights {
    const void *data;      /* the first expert's first block */
    hx_type type;          /* its blocks must divide a row */
    int64_t rows;          /* of one expert; the operation gives the other two dimensions */
    int64_t expert_stride; /* 0 means packed experts */
    const float *bias;     /* [experts, rows], optional */
} hx_weights;

/* RMS normalization: x * weight / sqrt(mean(x^2) + epsilon). Off where `weight` is NULL. */
typedef struct hx_norm {
    const float *weight; /* one for each value of x */
    float epsilon;       /* not negative; 0 is taken as it is */
} hx_norm;

/* ---- Matmul and routing --------------------------------------------------------------------- */

typedef enum hx_activation {
    HX_ACTIVATION_NONE = 0,
    HX_ACTIVATION_SILU = 1, /* x * sigmoid(x) */
    HX_ACTIVATION_GELU = 2, /* the tanh form */
    /* gpt-oss's: with g = min(gate, 7), it gives g * sigmoid(1.702 g) * (1 + up held to +-7). */
    HX_ACTIVATION_CLAMPED_SILU = 3,
    HX_ACTIVATION_SIGMOID = 4,
    /* Inkling's: 4 tanh(gate / 4) * sigmoid(gate) * 25 tanh(up / 25). */
    HX_ACTIVATION_CAPPED_SILU = 5,
} hx_activation;

#define HX_MATMUL_MAX_PARTS 3 /* enough for Q, K and V */

/* Each token has `top_k` slots, and each slot names an expert. A slot's result is that expert's
 * weights times the input row, plus its bias. A slot whose id is outside [0, experts) is unused:
 * its result is exactly 0 and its input row is ignored. */
typedef struct hx_matmul_args {
    size_t size;

    /* The parts end at the first with no rows, and may differ in type. Without an activation,
     * their results stand side by side, as for Q, K and V. With one, there are two parts of equal
     * rows, and the result is activation(first) * second, as for gate and up. */
    hx_weights weights[HX_MATMUL_MAX_PARTS];
    hx_activation activation;
    int64_t columns; /* of the input, and of every part */
    int64_t experts; /* that ids may name; 0 means 1 */

    int64_t tokens;      /* in the batch */
    hx_matrix input;     /* [tokens, columns] */
    bool input_per_slot; /* the input is [tokens * top_k, columns] instead */
    hx_norm input_norm;  /* applied to each input row first; the input stays as it is */

    const int32_t *expert_ids; /* [tokens, top_k]; NULL for a dense matmul, with one slot */
    int64_t top_k;             /* slots for each token; 0 means 1 in a dense matmul */
    const float *slot_weights; /* [tokens, top_k], optional: weights and sums a token's slots */

    hx_matrix output;   /* a row per slot, or per token with `slot_weights`; apart from the input */
    float output_scale; /* multiplies the result; 0 means 1 */
    bool accumulate;    /* adds the result to the output instead of replacing it */

    /* For weights and biases that hold only some of the experts, as in expert parallelism. Expert
     * e is their entry expert_map[e]; outside [0, local_experts), its slots are unused. */
    const int32_t *expert_map; /* [experts], optional */
    int64_t local_experts;     /* at least 1 with a map, and 0 without */

    int64_t exact; /* not 0: batch-invariant on CUDA too */

    /* Optional for each part: a factor for each expert that it holds, which multiplies the weights
     * and not the bias. NVFP4 and F8_E4M3 weights come with these. */
    const float *weight_scales[HX_MATMUL_MAX_PARTS];
} hx_matmul_args;

HX_API hx_status hx_matmul(hx_queue *queue, const hx_matmul_args *args);

typedef enum hx_scoring {
    HX_SCORING_SOFTMAX = 0, /* over all of a token's experts */
    HX_SCORING_SIGMOID = 1, /* of each logit on its own */
} hx_scoring;

/* Picks each token's `top_k` experts, the largest logit first and the lower id first among equals,
 * and weights them by their scores. A NaN logit counts as -infinity, whose score is 0. */
typedef struct hx_route_args {
    size_t size;
    const float *logits; /* [tokens, experts] */
    int64_t tokens;      /* in the batch */
    int64_t experts;     /* to choose from */
    int64_t top_k;       /* from 1 to `experts` */
    hx_scoring scoring;  /* turns logits into scores */
    bool renormalize;    /* makes a token's weights sum to 1, unless they are all 0 */
    float weight_scale;  /* multiplies the weights last; 0 means 1 */
    int32_t *expert_ids; /* out: [tokens, top_k] */
    float *slot_weights; /* out: [tokens, top_k] */

    const float *expert_scales; /* [experts], optional: multiplies a weight as weight_scale does */

    /* With a bias or groups, there are at most 1,024 experts, and they rank by score plus bias, in
     * float32. The bias has no part in the weights. */
    const float *selection_bias; /* [experts], optional */
    int64_t groups;              /* equal runs of experts, up to 32; 0 means 1 */
    int64_t groups_used;         /* the picks come from this many, the lower first among equals */
    bool groups_by_best_two;     /* groups rank by the sum of their best two, not by their best */
} hx_route_args;

HX_API hx_status hx_route(hx_queue *queue, const hx_route_args *args);

/* An expert turns x into down(activation(gate(x)) * up(x)). */
typedef struct hx_experts {
    hx_weights gate; /* [experts, hidden width, width] */
    hx_weights up;   /* likewise */
    hx_weights down; /* [experts, width, hidden width] */
} hx_experts;

/* A whole mixture-of-experts layer: the weighted sum of each token's experts, plus a shared one if
 * there is one. It keeps what lies between its steps in the workspace. */
typedef struct hx_moe_args {
    size_t size;
    int64_t tokens;     /* in the batch */
    int64_t width;      /* of a token's input and output */
    hx_matrix input;    /* [tokens, width] */
    hx_norm input_norm; /* applied before the router and the experts; the input stays as it is */

    hx_experts routed;        /* the experts that tokens choose from */
    int64_t experts;          /* how many of them there are */
    int64_t top_k;            /* experts for each token */
    hx_activation activation; /* 0 means SiLU */

    /* With a router, the layer writes the ids and the weights. Without, it reads them. */
    hx_weights router;            /* [experts, width], optional */
    const hx_route_args *routing; /* host, optional; its counts, logits and outputs are ignored */
    int32_t *expert_ids;          /* [tokens, top_k] */
    float *slot_weights;          /* [tokens, top_k] */

    hx_experts shared;      /* one expert of any hidden width, optional */
    hx_weights shared_gate; /* [1, width], optional: its sigmoid weights the shared expert */

    hx_matrix output;   /* [tokens, width]; may be the input */
    float output_scale; /* multiplies the result; 0 means 1 */
    bool accumulate;    /* adds the result to the output instead of replacing it */

    /* As in hx_matmul_args, for `routed`. The router and the ids still count all the experts. */
    const int32_t *expert_map;
    int64_t local_experts;

    int64_t exact; /* not 0: batch-invariant on CUDA too */

    const float *routed_scales[3]; /* optional: the weight_scales of gate, up and down */
    const float *shared_scales[3]; /* likewise */
} hx_moe_args;

HX_API hx_status hx_moe(hx_queue *queue, const hx_moe_args *args);

/* Slots listed by expert in padded blocks, the form in which vLLM passes its routing around. The
 * experts follow in rising order, each with its slots in rising order, and then with the value
 * `slots` up to a whole block. Unused slots are left out. */
typedef struct hx_slot_blocks_args {
    size_t size;
    int64_t slots;          /* tokens times top-k */
    int32_t *expert_ids;    /* [slots] */
    int64_t experts;        /* up to 8,192; only grouping reads it */
    int64_t block_size;     /* slots in a block */
    int64_t capacity;       /* grouping needs slots + min(slots, experts) * (block_size - 1) */
    int32_t *list;          /* [capacity]; `slots` from `length` on */
    int32_t *block_experts; /* [capacity / block_size, rounded up]; -1 for blocks past `length` */
    int32_t *length;        /* [1]: how much of the list the experts take */
} hx_slot_blocks_args;

/* Reads `expert_ids`, and writes the other three arrays. */
HX_API hx_status hx_group_slots(hx_queue *queue, const hx_slot_blocks_args *args);

/* Writes `expert_ids` from the other three, with -1 for a slot that is not listed. The list may be
 * in any order, and names a slot at most once. */
HX_API hx_status hx_ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args);

/* ---- Attention ------------------------------------------------------------------------------ */

/* Softmax attention over a batch of sequences. A sequence's queries stand at its last positions:
 * with n keys and m queries, query i is at position n - m + i. A score is
 *     soft_cap(scale * q.k) - alibi_slope * |query position - key position| + mask.
 * A query that sees no key gives output 0 and log-sum-exp -infinity (or its sink). */
typedef struct hx_attention_args {
    size_t size;
    hx_tensor q;        /* F32, F16 or BF16 */
    hx_tensor k;        /* F16, BF16, Q8_0 or Q4_0 */
    hx_tensor v;        /* likewise; may be a view of k, as in MLA */
    hx_tensor output;   /* F32, F16 or BF16; indexed like q */
    int64_t heads;      /* of the queries */
    int64_t kv_heads;   /* divides `heads`; head h reads KV head h / (heads / kv_heads) */
    int64_t key_size;   /* a multiple of 8, up to 576 */
    int64_t value_size; /* a multiple of 8, up to 512 */

    int64_t sequences;   /* in the batch */
    int64_t max_queries; /* no sequence has more */
    int64_t max_keys;    /* likewise */

    /* [sequences + 1], rising from 0. If given, q, the output and the mask hold all sequences
     * end to end, `total_queries` in all, and their batch strides are ignored. If NULL, every
     * sequence has `max_queries`. */
    const int32_t *query_starts;
    int64_t total_queries;     /* read only with `query_starts` */
    const int32_t *key_counts; /* [sequences]; NULL gives every sequence `max_keys` */

    /* [sequences, pages_per_sequence]. Key j of a sequence is token j % page_size of the page that
     * entry j / page_size names. Entries that no query can see are never followed. If NULL,
     * sequence s is batch entry s of k and v. */
    const int32_t *page_table;
    int64_t pages_per_sequence; /* enough for `max_keys` */
    int64_t page_size;          /* a power of two */

    bool causal;    /* a query sees no key after its own position */
    int64_t window; /* if set, a query sees only its last `window` positions; needs `causal` */
    hx_tensor mask; /* optional F16 [sequences, queries, heads, keys], added to the scores */
    float scale;    /* 0 means 1 / sqrt(key_size) */
    float soft_cap; /* if set, x becomes soft_cap * tanh(x / soft_cap) */
    const float *alibi_slopes; /* [heads], optional */
    const float *sinks;        /* [heads], optional: one more score, whose value is 0 */

    float *log_sum_exp; /* optional out: [all queries, heads], natural logarithms */

    /* Not 0: batch-invariant on CUDA too. A window's pages are then followed from the multiple of
     * 64 keys before it. */
    int64_t exact;
} hx_attention_args;

HX_API hx_status hx_attention(hx_queue *queue, const hx_attention_args *args);

/* One of `count` threads that run an operation together. */
typedef struct hx_team {
    int32_t index;                  /* of this thread, from 0 */
    int32_t count;                  /* up to 1,024 */
    void (*barrier)(void *context); /* returns once all have called it; orders their memory */
    void *context;                  /* passed to `barrier` */
} hx_team;

/* hx_attention on the caller's threads, which all call this with the same CPU queue and arguments,
 * and each its own `team`. Measure the workspace on one thread, with the same `count`. */
HX_API hx_status hx_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                                      const hx_team *team);

/* Combines the results of attention over disjoint sets of keys. A part whose log-sum-exp is
 * -infinity is empty, whatever its values hold. */
typedef struct hx_attention_merge_args {
    size_t size;
    int64_t parts;                 /* sets of keys */
    int64_t rows;                  /* queries times heads */
    int64_t value_size;            /* up to 512 */
    hx_matrix part_outputs;        /* [parts * rows, value_size], part after part */
    const float *part_log_sum_exp; /* [parts, rows] */
    hx_matrix output;              /* [rows, value_size] */
    float *log_sum_exp;            /* optional out: [rows] */
} hx_attention_merge_args;

HX_API hx_status hx_attention_merge(hx_queue *queue, const hx_attention_merge_args *args);

/* ---- Gated DeltaNet ------------------------------------------------------------------------- */

/* Linear attention by the gated delta rule, over sequences that stand end to end. For each token:
 *     q, k, v = silu(the causal convolution of `qkv` over the sequence's tokens)
 *     k /= sqrt(k.k + 1e-6), and q /= sqrt(q.q + 1e-6) * sqrt(head_size)
 *     S *= exp(decay_rate * softplus(alpha + decay_bias))
 *     S += k (sigmoid(beta) * (v - k S))
 *     output = norm(q S) * silu(gate)
 * where S is a value head's [head_size, head_size] memory. On the CPU, the bits of a sequence's
 * results do not depend on how its tokens are divided between calls. */
typedef struct hx_delta_net_args {
    size_t size;
    int64_t key_heads;   /* of q, and of k */
    int64_t value_heads; /* a multiple of key_heads */
    int64_t head_size;   /* a multiple of 16, up to 128 */
    /* Value head h reads key head h % key_heads, as in GGUF files, instead of
     * h / (value_heads / key_heads). */
    bool key_heads_cycle;

    int64_t sequences;  /* in the batch */
    int64_t max_tokens; /* no sequence has more in this call */
    /* [sequences + 1], rising from 0 to `total_tokens`. If NULL, each has `max_tokens`. */
    const int32_t *token_starts;
    int64_t total_tokens; /* read only with `token_starts` */

    hx_matrix qkv;    /* [tokens, (2 * key_heads + value_heads) * head_size] */
    hx_matrix gate;   /* [tokens, value_heads * head_size] */
    hx_matrix alpha;  /* [tokens, value_heads] */
    hx_matrix beta;   /* [tokens, value_heads] */
    hx_matrix output; /* like `gate`, and apart from the inputs */

    const float *convolution;  /* [columns of qkv, taps]; the last tap meets the token itself */
    int64_t taps;              /* 1 to 4 */
    const float *decay_rates;  /* [value_heads], not positive: -exp(A_log) */
    const float *decay_biases; /* [value_heads] */
    hx_norm norm;              /* over each head */

    /* A slot holds all that a sequence remembers, and may be copied. A sequence without tokens
     * leaves its slot alone, and one with a negative slot has no state and gives zeros. */
    void *states;               /* aligned to 16 bytes, as is the stride */
    int64_t state_stride;       /* 0 means hx_delta_net_state_bytes */
    const int32_t *state_slots; /* [sequences], all different; NULL means 0, 1, ... */
    /* [sequences], optional: each one's length with this call's tokens. A sequence that has no
     * others starts afresh, whatever its slot holds. So does one whose slot is all zeros. */
    const int32_t *lengths;

    int64_t exact; /* not 0: batch-invariant on CUDA too */

    /* [tokens], optional: a slot that gets a copy of the state as it stands after that token, or
     * a negative number. They differ from each other and from `state_slots`. */
    const int32_t *checkpoint_slots;

    int64_t gate_activation; /* of the output: HX_ACTIVATION_SIGMOID, or SiLU, which 0 means */
} hx_delta_net_args;

HX_API hx_status hx_delta_net(hx_queue *queue, const hx_delta_net_args *args);

/* The size of a slot for these heads, or -1 if they are outside the limits. */
HX_API int64_t hx_delta_net_state_bytes(int64_t value_heads, int64_t head_size);

/* ---- Rotary position embedding -------------------------------------------------------------- */

typedef enum hx_rope_pairing {
    HX_ROPE_INTERLEAVED = 0, /* pair i is (2i, 2i + 1) */
    HX_ROPE_NEOX = 1,        /* pair i is (i, i + rotary_dim / 2) */
} hx_rope_pairing;

typedef enum hx_rope_scaling {
    HX_ROPE_UNSCALED = 0,
    HX_ROPE_LINEAR = 1, /* slows every pair by `factor` */
    HX_ROPE_YARN = 2,   /* slows the slow pairs, and blends by the pair's index */
    HX_ROPE_LLAMA3 = 3, /* likewise, but blends by the pair's turns */
} hx_rope_scaling;

/* Rotates Q and K in place. Before scaling, pair i turns by position * base^(-2i / rotary_dim).
 * The same pass can normalize each head first, and write K and V to a paged cache afterwards. */
typedef struct hx_rope_args {
    size_t size;
    hx_tensor q;             /* [batch, tokens, q_heads, head_size] in F32, F16 or BF16 */
    hx_tensor k;             /* likewise, with `k_heads` */
    int64_t batch;           /* 1 for sequences that stand end to end */
    int64_t tokens;          /* in each batch entry */
    int64_t q_heads;         /* may be 0 */
    int64_t k_heads;         /* likewise */
    int64_t head_size;       /* even, up to 1024 */
    int64_t rotary_dim;      /* how many leading values turn: even, up to 512; 0 means all */
    hx_rope_pairing pairing; /* which two values turn together */

    const int32_t *positions; /* [batch, tokens]; if NULL, token t is at start_position + t */
    int64_t start_position;   /* read only without `positions` */

    double base;              /* 0 means 10000 */
    hx_rope_scaling scaling;  /* how the context is stretched */
    double factor;            /* how many times longer the context is made */
    int64_t original_context; /* the length before that; for YaRN and Llama 3 */
    /* Pairs that turn more than `fast_turns` times over the original context keep their speed,
     * and those under `slow_turns` are slowed by the whole factor. They are YaRN's beta_fast and
     * beta_slow (0 means 32 and 1), or Llama 3's high and low frequency factors (4 and 1). */
    double fast_turns;
    double slow_turns;
    const float *frequency_divisors; /* host, [rotary_dim / 2], optional: GGUF's rope_freqs */
    float magnitude; /* multiplies what turns; 0 means 1, or 1 + 0.1 ln(factor) for YaRN */

    hx_norm q_norm; /* over each whole head */
    hx_norm k_norm; /* likewise */

    /* [batch, tokens], optional. Slot s is token s % page_size of page s / page_size; a negative
     * slot stores nothing. The caches are F16, BF16, Q8_0 or Q4_0. */
    const int32_t *cache_slots;
    int64_t page_size;  /* a power of two */
    hx_tensor k_cache;  /* [pages, page_size, k_heads, head_size] */
    hx_tensor v;        /* F32, F16 or BF16, with `k_heads` heads */
    int64_t value_size; /* up to 1024; 0 stores K alone */
    hx_tensor v_cache;  /* [pages, page_size, k_heads, value_size] */
    hx_norm v_norm;     /* over each head, on its way to the cache; `v` stays as it is */

    hx_tensor q_output; /* optional, in q's type: takes Q's whole heads, and `q` stays as it is */

    int64_t exact; /* not 0: batch-invariant on CUDA too */

    /* Attention temperature tuning, as in Ministral 3. If set, Q's whole heads are multiplied by
     * 1 + temperature_scale * ln(1 + floor(max(position, 0) / original_context)). */
    double temperature_scale;

    /* For a quantized cache: 32, 64 or 128, which divides the heads. Each run of that many values
     * goes through the orthonormal Walsh-Hadamard transform, which spreads outliers over the run:
     * Q and K last, and V on its way to the cache. Scores stay the same, and hx_elementwise undoes
     * it in attention's output. Q4_0's scales are then also chosen for the least squared error. */
    int64_t hadamard;
} hx_rope_args;

HX_API hx_status hx_rope(hx_queue *queue, const hx_rope_args *args);

/* ---- Sampling ------------------------------------------------------------------------------- */

/* Where a row's random numbers come from. They are a function of (seed, offset, row). With
 * `row_seeds` they are a function of (row_seeds[row], row_offsets[row]) alone, so a request draws
 * the same wherever it stands in the batch. Change the offset for each call. */
typedef struct hx_random {
    uint64_t seed;               /* any number */
    uint64_t offset;             /* which of the seed's draws */
    const uint64_t *row_seeds;   /* [rows], optional */
    const uint64_t *row_offsets; /* [rows], optional: replaces `offset` */
} hx_random;

/* Tokens rank by probability, the lower id first among equals. A row keeps the best ones up to and
 * including the one that takes the running sum past its p, and draws one in proportion. So p <= 0
 * gives the best token, and p >= 1 draws from the whole row. The sum is of the values as given, not
 * rescaled to a total of 1. A row that is all zero, or holds a negative or non-finite value, gives
 * -1. */
typedef struct hx_sample_top_p_args {
    size_t size;
    const float *probabilities; /* [rows, vocabulary] */
    int64_t row_stride;         /* 0 means packed rows */
    int64_t rows;               /* each gets one token */
    int64_t vocabulary;         /* tokens to choose from */
    const float *top_p;         /* [rows] */
    hx_random random;           /* fixes the draws */
    int32_t *tokens;            /* out: [rows] */
} hx_sample_top_p_args;

HX_API hx_status hx_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args);

/* Applies penalties, temperature, top-k, top-p (on what top-k leaves, renormalized) and min-p, in
 * that order, and draws. Each setting is an optional [rows] array. A row that is all -infinity, or
 * holds NaN or +infinity, gives -1. The logits stay as they are. */
typedef struct hx_sample_logits_args {
    size_t size;
    const float *logits;      /* [rows, vocabulary] */
    int64_t row_stride;       /* 0 means packed rows */
    int64_t rows;             /* each gets one token */
    int64_t vocabulary;       /* tokens to choose from */
    const float *temperature; /* divides the logits; <= 0 gives the best token */
    const int32_t *top_k;     /* <= 0 keeps all */
    const float *top_p;       /* as in hx_sample_top_p */
    const float *min_p;       /* drops tokens under min_p times the best one's probability */

    /* Penalties fall on the tokens in a row's history; ids outside the vocabulary are ignored. */
    const int32_t *history;          /* [rows, history_length], optional; pad with -1 */
    int64_t history_length;          /* the same for every row */
    const float *repetition_penalty; /* divides a positive logit, or multiplies; <= 0 is off */
    const float *presence_penalty;   /* then subtracted once */
    const float *frequency_penalty;  /* and once for each occurrence */

    hx_random random; /* fixes the draws */
    int32_t *tokens;  /* out: [rows] */
} hx_sample_logits_args;

HX_API hx_status hx_sample_logits(hx_queue *queue, const hx_sample_logits_args *args);

/* ---- Small operations ----------------------------------------------------------------------- */

/* Decodes chosen rows of a table: an embedding look-up, or without ids a plain dequantization. */
typedef struct hx_gather_args {
    size_t size;
    hx_weights table;       /* one expert, no bias */
    int64_t columns;        /* of the table */
    const int32_t *row_ids; /* [count]; an id outside the table gives zeros; NULL means 0, 1, ... */
    int64_t count;          /* rows to write */
    hx_matrix output;       /* [count, columns] */
    float scale;            /* 0 means 1 */
} hx_gather_args;

HX_API hx_status hx_gather(hx_queue *queue, const hx_gather_args *args);

/* Adds a block's results to `input` in place, and writes the normalized rows to `output`:
 *     input = scale * (input + sum_norm(addend_norm(addend) + second_norm(second_addend)))
 * Every term and every norm is optional. Without `norm`, there is no output. */
typedef struct hx_add_norm_args {
    size_t size;
    int64_t rows;     /* of every matrix here */
    int64_t columns;  /* likewise */
    hx_matrix input;  /* the residual, which takes the sum */
    hx_matrix addend; /* a block's result */
    hx_norm norm;     /* from the new input to the output */
    hx_matrix output; /* may be the input or an addend */

    /* These need `addend`. */
    hx_norm addend_norm;     /* over the addend */
    hx_matrix second_addend; /* another block's result */
    hx_norm second_norm;     /* over the second addend */
    hx_norm sum_norm;        /* over the sum of the two */
    float scale;             /* 0 means 1 */
} hx_add_norm_args;

HX_API hx_status hx_add_norm(hx_queue *queue, const hx_add_norm_args *args);

/* Gates values as a matmul's activation gates `up`, or caps them, or both in that order, in place.
 * The tensors are [tokens, heads, head_size] in F32, F16 or BF16; batch strides are ignored. */
typedef struct hx_elementwise_args {
    size_t size;
    int64_t tokens;           /* in the batch */
    int64_t heads;            /* 0 means 1 */
    int64_t head_size;        /* values in a head */
    hx_tensor values;         /* changed in place */
    hx_activation activation; /* if set, it needs `gates` */
    hx_tensor gates;          /* each value is multiplied by the activation of its gate */
    bool one_gate_per_head;   /* `gates` is [tokens, heads, 1] instead */
    float soft_cap;           /* if set, x becomes soft_cap * tanh(x / soft_cap) */
    int64_t hadamard;         /* if set, hx_rope's transform comes first; it is its own inverse */
} hx_elementwise_args;

HX_API hx_status hx_elementwise(hx_queue *queue, const hx_elementwise_args *args);

#ifdef __cplusplus
}
#endif

#endif
