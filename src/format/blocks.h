/* The block formats of GGUF, and the one list of them. */
#ifndef HX_FORMAT_BLOCKS_H
#define HX_FORMAT_BLOCKS_H

#include <stdint.h>

typedef uint16_t hx_half; /* the bits of an IEEE binary16 */

/* Formats of 32 values. Byte j of `nibbles` holds value j below value j + 16, and bit j of
 * `fifth_bits` belongs to value j. */

typedef struct hx_block_q4_0 { /* scale * (code - 8) */
    hx_half scale;
    uint8_t nibbles[16];
} hx_block_q4_0;

typedef struct hx_block_q4_1 { /* scale * code + offset */
    hx_half scale;
    hx_half offset;
    uint8_t nibbles[16];
} hx_block_q4_1;

typedef struct hx_block_q5_0 { /* scale * (code - 16) */
    hx_half scale;
    uint8_t fifth_bits[4];
    uint8_t nibbles[16];
} hx_block_q5_0;

typedef struct hx_block_q5_1 { /* scale * code + offset */
    hx_half scale;
    hx_half offset;
    uint8_t fifth_bits[4];
    uint8_t nibbles[16];
} hx_block_q5_1;

typedef struct hx_block_q8_0 { /* scale * code */
    hx_half scale;
    int8_t codes[32];
} hx_block_q8_0;

/* Formats of 256 values, in eight groups of 32, with integer scales for every 16 or 32. A byte of
 * codes holds the same place in several groups; decode.c spells the orders out. */

typedef struct hx_block_q2_k { /* scale * sub_scale * code - min_scale * sub_min */
    uint8_t sub_scales[16];    /* the scale below the minimum */
    uint8_t bit_pairs[64];
    hx_half scale;
    hx_half min_scale;
} hx_block_q2_k;

typedef struct hx_block_q3_k { /* scale * (sub_scale - 32) * (code - 4) */
    uint8_t third_bits[32];
    uint8_t bit_pairs[64];
    uint8_t sub_scales[12]; /* sixteen of 6 bits */
    hx_half scale;
} hx_block_q3_k;

typedef struct hx_block_q4_k { /* scale * sub_scale * code - min_scale * sub_min */
    hx_half scale;
    hx_half min_scale;
    uint8_t sub_scales[12]; /* eight scales and eight minimums of 6 bits */
    uint8_t nibbles[128];
} hx_block_q4_k;

typedef struct hx_block_q5_k { /* as Q4_K */
    hx_half scale;
    hx_half min_scale;
    uint8_t sub_scales[12];
    uint8_t fifth_bits[32];
    uint8_t nibbles[128];
} hx_block_q5_k;

typedef struct hx_block_q6_k { /* scale * sub_scale * (code - 32) */
    uint8_t nibbles[128];
    uint8_t high_pairs[64];
    int8_t sub_scales[16];
    hx_half scale;
} hx_block_q6_k;

typedef float hx_block_f32;
typedef uint16_t hx_block_f16;
typedef uint16_t hx_block_bf16;

/* X(NAME, name, values per block), for HX_NAME and hx_block_name. Traits, dispatch, tests and
 * benchmarks all come from these lists. */
#define HX_QUANTIZED_FORMATS(X)                                                                    \
    X(Q4_0, q4_0, 32)                                                                              \
    X(Q4_1, q4_1, 32)                                                                              \
    X(Q5_0, q5_0, 32)                                                                              \
    X(Q5_1, q5_1, 32)                                                                              \
    X(Q8_0, q8_0, 32)                                                                              \
    X(Q2_K, q2_k, 256)                                                                             \
    X(Q3_K, q3_k, 256)                                                                             \
    X(Q4_K, q4_k, 256)                                                                             \
    X(Q5_K, q5_k, 256)                                                                             \
    X(Q6_K, q6_k, 256)

#define HX_FLOAT_FORMATS(X)                                                                        \
    X(F32, f32, 1)                                                                                 \
    X(F16, f16, 1)                                                                                 \
    X(BF16, bf16, 1)

#define HX_FORMATS(X) HX_FLOAT_FORMATS(X) HX_QUANTIZED_FORMATS(X)

#endif
