/* The inner loops of the CPU back end: all that depends on the instruction set. */
#ifndef HX_KERNEL_CPU_TABLE_H
#define HX_KERNEL_CPU_TABLE_H

#include "format/format.h"
#include "kernel/shapes.h"

enum {
    HX_CACHE_LINE = 64,
    HX_TYPE_LIMIT = 64,
    HX_GROUP = 32, /* the values that are unpacked together */
    HX_HALVED_SPAN = HX_GROUP / 2,
    HX_FP4_CENTRE = 12, /* the unsigned code of a 4-bit float's 0 */
    HX_BLOCK_GROUPS = HX_MAX_BLOCK_VALUES / HX_GROUP,
    HX_TILE_ROWS = 64,        /* the most rows of weights in a tile */
    HX_TALL_TILE_ROWS = 1024, /* or in a tile of one or a few tokens */
    HX_TILE_TOKENS = 128,
    HX_FEW_TOKENS = 8,
    HX_MANY_TOKENS = 12,
    HX_TILE_RESULTS = HX_TILE_TOKENS * HX_TILE_ROWS, /* which leaves a tall tile room to spare */
    HX_KEY_TILE = 32,                                /* the keys that attention converts together */
    HX_SEGMENT_KEYS = 256,
    HX_SCORE_STRIDE = HX_SEGMENT_KEYS + 16, /* so that rows fall in different sets of the cache */
    HX_QUERY_STRIDE = HX_MAX_KEY_SIZE,
    HX_QUERY_BLOCK_ROWS = 96,
};

/* 256 activations in 8 bits, with one scale for each block of the weights that they will meet. The
 * sums let a kernel treat codes as unsigned, and add minimums and offsets afterwards. */
typedef struct hx_input_block {
    int8_t codes[HX_MAX_BLOCK_VALUES];
    union {
        struct {
            int16_t half_sums[2 * HX_BLOCK_GROUPS]; /* of every 16 codes */
            int16_t sums[HX_BLOCK_GROUPS];          /* of every 32 */
            float scale;
        } whole;
        struct {
            float scales[HX_BLOCK_GROUPS];
            float sums[HX_BLOCK_GROUPS]; /* of the codes, times the scale */
        } grouped;
        struct {
            float scales[HX_BLOCK_GROUPS];
            int16_t offsets[2 * HX_BLOCK_GROUPS]; /* -HX_FP4_CENTRE times the sum of 16 codes */
        } halved;
    };
} hx_input_block;

/* A few rows of one expert times some tokens. The bits of each result depend on its row and its
 * token alone. */
typedef struct hx_tile {
    const char *weights;
    const char *upcoming; /* the weights that this thread reads next, to prefetch */
    int64_t row_bytes;
    int64_t rows;
    int64_t columns;
    int64_t tokens;
    const void *const *inputs; /* [tokens]: floats for float weights, else hx_input_block */
    float *results; /* [tokens, HX_TILE_ROWS], aligned; what follows `rows` may be overwritten */
} hx_tile;

/* The keys or the values of one segment of a cache. */
typedef struct hx_cached {
    hx_type type;
    int64_t size;
    int64_t row_bytes;
    const char *const *rows;
} hx_cached;

/* Some rows of attention, and whole tiles of the keys that they share. The bits of a row's results
 * depend neither on the other rows nor on keys whose weight is 0. */
typedef struct hx_segment {
    hx_cached k;
    hx_cached v;
    int64_t keys;
    int64_t rows;
    const float *queries; /* [rows, HX_QUERY_STRIDE], from prepare_query */
    float *scores;        /* [rows, HX_SCORE_STRIDE] */
    float *sums;          /* [rows, the size of v in whole tiles] */
    int64_t sum_stride;   /* in floats */
    void *scratch;        /* hx_segment_scratch_bytes */
} hx_segment;

/* A tile of the larger size in floats, and a padded copy of it as it is cached. */
static inline int64_t hx_segment_scratch_bytes(int64_t key_size, int64_t value_size) {
    return hx_round_up(hx_max(key_size, value_size), HX_GROUP) * HX_KEY_TILE * 6;
}

/* Some tokens of one head of Gated DeltaNet. */
typedef struct hx_delta_chunk {
    float *memory;
    const float *mixed; /* [tokens, 3, size]: q, k and v, ready for the rule */
    const float *decays;
    const float *betas;
    float *outputs; /* [tokens, size] */
    int64_t size;
    int64_t tokens;
} hx_delta_chunk;

typedef struct hx_range {
    float low;
    float high; /* NaN if any value is */
} hx_range;

/* A NaN shows in the sum alone. */
typedef struct hx_survey {
    float low;
    float high;
    float sum;
} hx_survey;

typedef struct hx_cpu_table {
    void (*matmul[HX_TYPE_LIMIT])(const hx_tile *tile);
    void (*matmul_one_token[HX_TYPE_LIMIT])(const hx_tile *tile);
    /* For quantized weights, and from two to HX_FEW_TOKENS. Each has HX_TALL_TILE_ROWS results. */
    void (*matmul_few_tokens[HX_TYPE_LIMIT])(const hx_tile *tile);
    /* Optional, for HX_MANY_TOKENS and more. */
    void (*matmul_many_tokens[HX_TYPE_LIMIT])(const hx_tile *tile);
    /* Optional: puts the inputs of BF16 weights in the tier's own form. That may take a cache line
     * more than the floats do. */
    void (*split_for_bf16)(const float *values, int64_t count, void *target);
    /* `span` weights share a float scale: HX_HALVED_SPAN, 32 or 256. */
    void (*quantize)(const float *values, int64_t count, int64_t span, hx_input_block *blocks);

    /* As hx_decode and hx_encode. */
    void (*decode)(hx_type type, const void *blocks, float *values, int64_t count);
    void (*encode)(hx_type type, const float *values, void *blocks, int64_t count);

    /* Puts a query, padded with zeros to whole groups, in the tier's own form, if it has one. */
    void (*prepare_query)(float *query, int64_t size);
    /* Sets the scores to queries times keys, and the sums to scores times values. */
    void (*score_keys)(const hx_segment *segment);
    void (*sum_values)(const hx_segment *segment);
    /* Score i gains the product of `weights` and the profile that is i rows before `farthest`. */
    void (*add_bias)(float *scores, const float *weights, const float *farthest, int64_t count);

    /* out = x * factor * weights; `weights` may be NULL, and `out` may be x. */
    void (*scale)(float *out, const float *x, float factor, const float *weights, int64_t count);
    /* y = a * y + b * x */
    void (*mix)(float *y, float a, const float *x, float b, int64_t count);
    /* gate = activation(gate) * up */
    void (*activate)(hx_activation activation, float *gate, const float *up, int64_t count);
    void (*soft_cap)(float *x, float cap, int64_t count);
    /* out = exp((x - largest) * factor), and gives their sum, which whole tiles of -infinity before
     * x and any number after it would leave the same. */
    float (*exponentiate)(float *out, const float *x, float largest, float factor, int64_t count);
    void (*rotate)(hx_rope_pairing pairing, float *x, const float *cosines, const float *sines,
                   int64_t pairs);

    /* Sums the products of two [4, channels] arrays down each channel. */
    void (*convolve)(float *out, const float *window, const float *taps, int64_t channels);
    void (*delta_rule)(const hx_delta_chunk *chunk);

    hx_range (*range)(const float *x, int64_t count);
    hx_survey (*survey)(const float *x, int64_t count);
    float (*dot)(const float *x, const float *y, int64_t count);
    float (*sum_squares)(const float *x, int64_t count);
    float (*sum_at_least)(const float *x, float threshold, int64_t count);
    int64_t (*count_at_least)(const float *x, float threshold, int64_t count);
    void (*read_through)(const char *memory, int64_t bytes);
} hx_cpu_table;

/* The portable tier fills a table, and each better one overwrites what it improves. */
void hx_portable_fill(hx_cpu_table *table);
void hx_avx2_fill(hx_cpu_table *table);
void hx_avx512_fill(hx_cpu_table *table);
void hx_amx_fill(hx_cpu_table *table);
void hx_neon_fill(hx_cpu_table *table);
void hx_neon_i8mm_fill(hx_cpu_table *table);

#endif
