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

typedef struct hx_block_iq4_nl { /* scale * level[code] */
    hx_half scale;
    uint8_t nibbles[16];
} hx_block_iq4_nl;

typedef struct hx_block_mxfp4 { /* 2^(scale - 128) * level[code] */
    uint8_t scale;
    uint8_t nibbles[16];
} hx_block_mxfp4;

typedef struct hx_block_f8_e4m3 { /* 8-bit floats, which have no scale of their own */
    uint8_t codes[32];
} hx_block_f8_e4m3;

/* Four runs of 16 values. Byte j of a run holds value j below value j + 8. */
typedef struct hx_block_nvfp4 { /* scale / 2 * level[code] */
    uint8_t scale[4];           /* 8-bit floats without a sign */
    uint8_t nibbles[4][8];
} hx_block_nvfp4;

/* 64 values in order, the first of each byte lowest. */
typedef struct hx_block_q2_0 { /* scale * (code - 1) */
    hx_half scale;
    uint8_t bit_pairs[16];
} hx_block_q2_0;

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

typedef struct hx_block_iq4_xs { /* scale * (sub_scale - 32) * level[code] */
    hx_half scale;
    uint16_t sub_scale_tops; /* eight of 2 bits */
    uint8_t sub_scales[4];   /* eight of 4 bits */
    uint8_t nibbles[128];    /* each group as in a format of 32 values */
} hx_block_iq4_xs;

/* Formats of 256 values, in which an index picks 8 or 4 levels from a codebook (see codebooks.h).
 * Every `sub_scale` stands for 2 * sub_scale + 1, and bit fields fill their bytes in order, from
 * the lowest. Of 8 signs stored in 7 bits, the last makes the count of negative values even. */

typedef struct hx_block_iq2_xxs { /* scale / 8 * sub_scale * sign * level */
    hx_half scale;
    struct {
        uint8_t indices[4];
        uint8_t signs[4]; /* four of 7 bits, then the sub-scale */
    } groups[8];
} hx_block_iq2_xxs;

typedef struct hx_block_iq2_xs { /* as IQ2_XXS */
    hx_half scale;
    uint16_t picks[32];    /* an index of 9 bits, then 7 of signs */
    uint8_t sub_scales[8]; /* sixteen of 4 bits */
} hx_block_iq2_xs;

typedef struct hx_block_iq2_s { /* as IQ2_XXS */
    hx_half scale;
    uint8_t indices[32];
    uint8_t signs[32];
    uint8_t index_tops[8]; /* 2 bits each */
    uint8_t sub_scales[8]; /* sixteen of 4 bits */
} hx_block_iq2_s;

typedef struct hx_block_iq3_xxs { /* scale / 4 * sub_scale * sign * level */
    hx_half scale;
    uint8_t indices[64];
    uint8_t signs[8][4]; /* as in IQ2_XXS */
} hx_block_iq3_xxs;

typedef struct hx_block_iq3_s { /* scale * sub_scale * sign * (2 * digit + 1) */
    hx_half scale;
    uint8_t indices[64];
    uint8_t index_tops[8]; /* a bit each */
    uint8_t signs[32];
    uint8_t sub_scales[4]; /* eight of 4 bits */
} hx_block_iq3_s;

typedef struct hx_block_iq1_s { /* scale * sub_scale * (digit - 1 + sign / 8) */
    hx_half scale;
    uint8_t indices[32];
    uint16_t groups[8]; /* 3 bits on top of each of four indices, 3 of sub-scale, and the sign */
} hx_block_iq1_s;

typedef struct hx_block_iq1_m { /* as IQ1_S */
    uint8_t indices[32];
    uint8_t index_tops[16]; /* 3 bits and a sign each */
    uint16_t scale[4];      /* each has four sub-scales of 3 bits, then 4 bits of the float16 */
} hx_block_iq1_m;

typedef float hx_block_f32;
typedef uint16_t hx_block_f16;
typedef uint16_t hx_block_bf16;

/* X(NAME, name, values per block), for HX_NAME and hx_block_name. Traits, dispatch, tests and
 * benchmarks all come from these lists. */
#define HX_PLAIN_FORMATS(X)                                                                        \
    X(Q4_0, q4_0, 32)                                                                              \
    X(Q4_1, q4_1, 32)                                                                              \
    X(Q5_0, q5_0, 32)                                                                              \
    X(Q5_1, q5_1, 32)                                                                              \
    X(Q8_0, q8_0, 32)                                                                              \
    X(Q2_K, q2_k, 256)                                                                             \
    X(Q3_K, q3_k, 256)                                                                             \
    X(Q4_K, q4_k, 256)                                                                             \
    X(Q5_K, q5_k, 256)                                                                             \
    X(Q6_K, q6_k, 256)                                                                             \
    X(Q2_0, q2_0, 64)                                                                              \
    X(MXFP4, mxfp4, 32)                                                                            \
    X(NVFP4, nvfp4, 64)                                                                            \
    X(IQ4_NL, iq4_nl, 32)                                                                          \
    X(IQ4_XS, iq4_xs, 256)

#define HX_CODEBOOK_FORMATS(X)                                                                     \
    X(IQ3_S, iq3_s, 256)                                                                           \
    X(IQ3_XXS, iq3_xxs, 256)                                                                       \
    X(IQ2_S, iq2_s, 256)                                                                           \
    X(IQ2_XS, iq2_xs, 256)                                                                         \
    X(IQ2_XXS, iq2_xxs, 256)                                                                       \
    X(IQ1_M, iq1_m, 256)                                                                           \
    X(IQ1_S, iq1_s, 256)

#define HX_QUANTIZED_FORMATS(X) HX_PLAIN_FORMATS(X) HX_CODEBOOK_FORMATS(X)

/* F8_E4M3's codes are no small integers, so it has arithmetic of its own. */
#define HX_BLOCK_FORMATS(X) HX_QUANTIZED_FORMATS(X) X(F8_E4M3, f8_e4m3, 32)

#define HX_FLOAT_FORMATS(X)                                                                        \
    X(F32, f32, 1)                                                                                 \
    X(F16, f16, 1)                                                                                 \
    X(BF16, bf16, 1)

#define HX_FORMATS(X) HX_FLOAT_FORMATS(X) HX_BLOCK_FORMATS(X)

#endif
