/* A sampling case. Tiers need not draw the same tokens, so their draws are held to the exact
 * distribution instead. */
#ifndef HX_HARNESS_SAMPLING_H
#define HX_HARNESS_SAMPLING_H

#include "trial.h"

enum { HX_MAX_RECIPES = 8, HX_HISTORY_LENGTH = 300 };

typedef enum hx_row_kind {
    HX_PEAKED,
    HX_FLAT,
    HX_ALL_EQUAL,
    HX_TIED,       /* 1/4 and 24 times 1/32, so that sums are exact; the rest are impossible */
    HX_JUST_UNDER, /* flat, with a mass just under 1, and impossible tokens among and around them */
    HX_IMPOSSIBLE, /* this and the rest must fail */
    HX_HAS_NAN,
    HX_HAS_INFINITY,
    HX_HAS_NEGATIVE, /* probabilities only */
} hx_row_kind;

/* The contents and settings of a row. */
typedef struct hx_recipe {
    hx_row_kind kind;
    float top_p;
    float temperature; /* the rest are for logits */
    int32_t top_k;
    float min_p;
    float repetition;
    float presence;
    float frequency;
} hx_recipe;

typedef enum hx_seeding {
    HX_ONE_SEED,
    HX_TWIN_SEEDS,    /* the second half of the batch repeats the seeds of the first */
    HX_TWIN_OFFSETS,  /* likewise, with one seed for all, and offsets that differ */
    HX_EXTREME_DRAWS, /* the largest that there is, or the smallest */
} hx_seeding;

typedef struct hx_sampling_case {
    const char *name;
    bool from_logits;
    const hx_recipe *recipes; /* the rows take turns */
    int64_t recipe_count;
    int64_t vocabulary;
    int64_t rows;
    int64_t calls;
    hx_seeding seeding;
    hx_layout layout;
    bool quick;
} hx_sampling_case;

void hx_try_sampling(const hx_session *session, const hx_sampling_case *shape);

typedef struct hx_outcome {
    double chance;
    double weight; /* before any cut */
    int32_t token;
    bool allowed; /* kept, or so near the cut that float32 may keep it */
} hx_outcome;

typedef struct hx_distribution {
    int64_t vocabulary;
    hx_outcome *ranked; /* NULL if the row must fail; otherwise to be freed */
} hx_distribution;

/* `history` is NULL for probabilities. Unless the row's sums are exact, this also moves top_p to
 * the middle of the token that it cuts at, where rounding can't change what is kept. */
hx_distribution hx_distribution_of(const float *row, int64_t vocabulary, const int32_t *history,
                                   hx_recipe *recipe);

/* Complains of a token that can't be drawn, and of counts that fail a chi-square test. */
void hx_distribution_judge(const hx_distribution *exact, const int32_t *tokens, int64_t count,
                           bool independent, int64_t recipe);

#endif
