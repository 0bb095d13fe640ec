/* A matmul case. */
#ifndef HX_HARNESS_MATMUL_H
#define HX_HARNESS_MATMUL_H

#include "trial.h"

typedef enum hx_matmul_option {
    HX_WITH_SILU = 1 << 0,
    HX_WITH_GELU = 1 << 1,
    HX_WITH_NORM = 1 << 2,
    HX_WITH_BIAS = 1 << 3,
    HX_WITH_SCALE = 1 << 4,
    HX_ACCUMULATE = 1 << 5,
    HX_PER_SLOT = 1 << 6,
    HX_WEIGHTED = 1 << 7,
    HX_UNUSED_SLOTS = 1 << 8, /* ids out of range, with NaN in the inputs that they ignore */
    HX_NAMED_TWICE = 1 << 9,
    HX_STAIRCASE = 1 << 10,      /* expert e gets e tokens */
    HX_SPACED_EXPERTS = 1 << 11, /* with poison between them */
    HX_FAR_EXPERTS = 1 << 12,    /* 1.5 GiB apart */
    HX_OUTLIERS = 1 << 13,       /* inputs in the thousands */
    HX_LOSSLESS = 1 << 14,    /* inputs that 8 bits hold exactly, so the tolerance is far tighter */
    HX_WITH_CLAMPS = 1 << 15, /* the clamped activation, and weights large enough to meet them */
    HX_MAPPED = 1 << 16,      /* the ids pass through a map, which leaves some experts out */
    HX_WEIGHT_SCALES = 1 << 17, /* the formats that need them always have them */
    HX_GATED = HX_WITH_SILU | HX_WITH_GELU | HX_WITH_CLAMPS,
} hx_matmul_option;

typedef struct hx_matmul_case {
    hx_type types[HX_MATMUL_MAX_PARTS];
    int64_t rows[HX_MATMUL_MAX_PARTS];
    int64_t columns;
    int64_t tokens;
    int64_t experts; /* 0 for a dense matmul */
    int64_t top_k;
    hx_type input_type;
    hx_type output_type;
    hx_layout layout;
    unsigned options;
    bool quick;
} hx_matmul_case;

void hx_try_matmul(const hx_session *session, const hx_matmul_case *shape);

/* The standard deviation of the error that a fast tier's arithmetic may put in each output value,
 * as an array to free. */
float *hx_matmul_noise(const hx_trial *trial, bool lossless);

#endif
