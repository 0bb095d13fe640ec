/* The sampling cases: each set of recipes at each size. */
#include "sampling.h"

enum { LARGE_VOCABULARY = 151936 };

/* Each is kind, top_p, and for logits temperature, top_k, min_p and the three penalties. */
static const hx_recipe USUAL[] = {{HX_PEAKED, 0.9F, 1}, {HX_FLAT, 0.9F, 1}};
static const hx_recipe WHOLE[] = {{HX_PEAKED, 1, 1}, {HX_JUST_UNDER, 1, 1}};
static const hx_recipe CUTS[] = {
    {HX_FLAT, 0.2F, 1}, {HX_PEAKED, 0.6F, 1}, {HX_JUST_UNDER, 0.99999F, 1}, {HX_FLAT, 2, 1}};
static const hx_recipe TIES[] = {
    {HX_TIED, 0.25F, 1}, {HX_TIED, 0.5F, 1}, {HX_TIED, 0.3F, 1}, {HX_ALL_EQUAL, 0.4F, 1}};
static const hx_recipe BEST[] = {
    {HX_FLAT, 0, 1},        {HX_FLAT, 1e-8F, 1},      {HX_ALL_EQUAL, 0, 1},
    {HX_JUST_UNDER, -1, 1}, {HX_ALL_EQUAL, 1e-8F, 1},
};
static const hx_recipe BAD_PROBABILITIES[] = {
    {HX_HAS_NAN, 0.9F},   {HX_PEAKED, 0.9F}, {HX_IMPOSSIBLE, 0.9F}, {HX_HAS_NEGATIVE, 0.5F},
    {HX_HAS_INFINITY, 1}, {HX_HAS_NAN, 0},   {HX_IMPOSSIBLE, 0},    {HX_IMPOSSIBLE, 1},
};
static const hx_recipe BAD_LOGITS[] = {
    {HX_HAS_NAN, 0.9F, 1},      {HX_PEAKED, 0.9F, 1},  {HX_IMPOSSIBLE, 1, 1},
    {HX_HAS_INFINITY, 1, 1, 5}, {HX_HAS_NAN, 1, 0},    {HX_IMPOSSIBLE, 0.5F, 0},
    {HX_HAS_INFINITY, 1, 0},    {HX_HAS_NAN, 1, 1, 1},
};
static const hx_recipe TEMPERATURES[] = {
    {HX_PEAKED, 1, 0.6F}, {HX_PEAKED, 0.8F, 2.5F}, {HX_FLAT, 1, 0.25F}, {HX_JUST_UNDER, 1, 100}};
static const hx_recipe TOP_K[] = {
    {HX_FLAT, 1, 1, 7}, {HX_PEAKED, 0.7F, 1.5F, 20}, {HX_TIED, 1, 1, 4}, {HX_FLAT, 0.8F, 1, 2000}};
static const hx_recipe MIN_P[] = {
    {HX_PEAKED, 1, 1, 0, 0.04F},
    {HX_PEAKED, 0.85F, 2, 40, 0.1F},
    {HX_FLAT, 1, 1, -1, 0.3F},
    {HX_ALL_EQUAL, 0.6F, 1, 9, 0.5F},
};
static const hx_recipe PENALTIES[] = {
    {HX_PEAKED, 1, 1, 0, 0, 1.7F},
    {HX_PEAKED, 1, 1, 0, 0, -1, 1.5F},
    {HX_PEAKED, 1, 1, 0, 0, 0, 0, 0.8F},
    {HX_PEAKED, 0.9F, 0.8F, 30, 0.01F, 1.3F, 0.5F, 0.4F},
};
static const hx_recipe GREEDY[] = {
    {HX_FLAT, 1, 0},
    {HX_ALL_EQUAL, 1, -1},
    {HX_FLAT, 1, 1e-30F},
    {HX_ALL_EQUAL, 1, 1, 1},
    {HX_FLAT, 1, 1, 0, 1},
    {HX_PEAKED, 1, 0, 0, 0, 0, 0, 3},
    {HX_ALL_EQUAL, 1, 0, 0, 0, 0.5F},
    {HX_FLAT, 1, 0, 0, 0, 0, -9},
};

#define RECIPES(name, from_logits, recipes)                                                        \
    { name, from_logits, recipes, HX_COUNT_OF(recipes) }

/* Sets whose counts are worth a test, and sets that have few possible results. */
static const hx_sampling_case SPREAD_SETS[] = {
    RECIPES("usual", false, USUAL),        RECIPES("whole", false, WHOLE),
    RECIPES("cuts", false, CUTS),          RECIPES("ties", false, TIES),
    RECIPES("usual", true, USUAL),         RECIPES("whole", true, WHOLE),
    RECIPES("ties", true, TIES),           RECIPES("temperatures", true, TEMPERATURES),
    RECIPES("top-k", true, TOP_K),         RECIPES("min-p", true, MIN_P),
    RECIPES("penalties", true, PENALTIES),
};
static const hx_sampling_case FIXED_SETS[] = {
    RECIPES("best", false, BEST),    RECIPES("bad-rows", false, BAD_PROBABILITIES),
    RECIPES("best", true, BEST),     RECIPES("bad-rows", true, BAD_LOGITS),
    RECIPES("greedy", true, GREEDY),
};

typedef struct size {
    int64_t vocabulary;
    int64_t rows;
    int64_t calls;
    hx_seeding seeding;
    hx_layout layout;
    bool quick;
} size;

static const size SPREAD_SIZES[] = {
    {40, 16000, 1, .layout = HX_PACKED},
    {4099, 400, 4, .layout = HX_SKEWED},
    {16391, 100, 8, .layout = HX_SKEWED}, /* just long enough for a cluster of blocks */
    {LARGE_VOCABULARY, 4, 1, .quick = true},
    {333, 8, 1, HX_EXTREME_DRAWS, .quick = true},
    {50257, 8, 1, HX_EXTREME_DRAWS, .layout = HX_PACKED},
};
static const size FIXED_SIZES[] = {
    {33, 24, 1, .layout = HX_SKEWED, .quick = true},
    {5000, 24, 2, .layout = HX_PADDED, .quick = true},
    {50257, 24, 1, .layout = HX_PACKED},
    {LARGE_VOCABULARY, 8, 1, .layout = HX_PACKED},
};
static const size MORE_USUAL_SIZES[] = {
    {3, 1000, 1, .layout = HX_PACKED},
    {32, 66000, 1, .layout = HX_PACKED},
    {100, 0, 1, .quick = true},
    {100, 2000, 1, HX_TWIN_SEEDS, .layout = HX_PADDED},
    {100, 2000, 1, HX_TWIN_OFFSETS, .layout = HX_PACKED},
    {20000, 8, 1, HX_TWIN_OFFSETS, .quick = true},
    {2000, 1, 300, .layout = HX_PACKED},
    {LARGE_VOCABULARY, 1, 2, .quick = true},
    {LARGE_VOCABULARY, 2, 150, .layout = HX_PACKED},
    {LARGE_VOCABULARY, 70, 2, .layout = HX_PADDED},
    {300001, 2, 20, .layout = HX_PACKED},
    {1000003, 2, 1, .layout = HX_PACKED},
};

static void try_sizes(const hx_session *session, hx_sampling_case shape, const size *sizes,
                      size_t count) {
    for (const size *one = sizes; one < sizes + count; one++) {
        shape.vocabulary = one->vocabulary;
        shape.rows = one->rows;
        shape.calls = one->calls;
        shape.seeding = one->seeding;
        shape.layout = one->layout;
        shape.quick = one->quick;
        hx_try_sampling(session, &shape);
    }
}

void hx_check_sampling(const hx_session *session) {
    static const hx_recipe ONLY[] = {{HX_FLAT, 0.5F, 1}, {HX_IMPOSSIBLE, 0.5F, 1}};
    for (size_t i = 0; i < HX_COUNT_OF(SPREAD_SETS); i++) {
        try_sizes(session, SPREAD_SETS[i], SPREAD_SIZES, HX_COUNT_OF(SPREAD_SIZES));
    }
    for (size_t i = 0; i < HX_COUNT_OF(FIXED_SETS); i++) {
        try_sizes(session, FIXED_SETS[i], FIXED_SIZES, HX_COUNT_OF(FIXED_SIZES));
    }
    for (int from_logits = 0; from_logits < 2; from_logits++) {
        try_sizes(session, (hx_sampling_case)RECIPES("usual", from_logits, USUAL), MORE_USUAL_SIZES,
                  HX_COUNT_OF(MORE_USUAL_SIZES));
        try_sizes(session, (hx_sampling_case)RECIPES("one-token", from_logits, ONLY),
                  &(size){1, 2, 1, .quick = true}, 1);
    }
}
