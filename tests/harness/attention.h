/* An attention case. */
#ifndef HX_HARNESS_ATTENTION_H
#define HX_HARNESS_ATTENTION_H

#include "trial.h"

enum { HX_MAX_CASE_SEQUENCES = 6 };

typedef enum hx_attention_option {
    HX_CAUSAL = 1 << 0,
    HX_WITH_MASK = 1 << 1,   /* with some rows masked whole, and some up to their last few keys */
    HX_SHARED_MASK = 1 << 2, /* the same, with one for all heads */
    HX_WITH_CAP = 1 << 3,
    HX_WITH_ALIBI = 1 << 4,
    HX_WITH_SINKS = 1 << 5,
    HX_OWN_SCALE = 1 << 6,
    HX_NO_LOG_SUM = 1 << 7,
    HX_RAGGED = 1 << 8, /* implied where sequences differ in their queries */
    HX_V_IN_K = 1 << 9,
    HX_FLAT_SCORES = 1 << 10, /* q is 0, so one key lost among thousands shows in the log-sum-exp */
    HX_SHARP_SCORES = 1 << 11, /* far beyond the range of exp */
    HX_FAR_PAGES = 1 << 12,    /* batch entries 1.5 GiB apart */
    HX_ON_TEAM = 1 << 13,
} hx_attention_option;

typedef struct hx_attention_case {
    int64_t heads;
    int64_t kv_heads;
    int64_t key_size;
    int64_t value_size;
    hx_type k_type;
    hx_type v_type;
    int64_t sequences; /* beyond the first few, their lengths repeat */
    int32_t queries[HX_MAX_CASE_SEQUENCES];
    int32_t keys[HX_MAX_CASE_SEQUENCES];
    unsigned options;
    int64_t page_size; /* 0 for a strided cache */
    int64_t window;
    int64_t spare_keys; /* how far max_keys is above the longest sequence */
    hx_type q_type;
    hx_type output_type;
    hx_layout layout;
    bool quick;
    int32_t bias_extent; /* 0 for no bias by distance */
} hx_attention_case;

void hx_try_attention(const hx_session *session, const hx_attention_case *shape);

/* Gives the trial's call a bias that, once scaled, has a spread of about 1. */
void hx_add_distance_bias(hx_trial *trial, const hx_attention_args *args, int32_t extent);

#endif
