/* The attention cases: each head size and cache type in each kind of batch. */
#include "attention.h"

enum { RANDOM_CASES = 100 };

static const int64_t SIZES[][2] = {{16, 16},   {32, 32},   {64, 64},   {72, 72},
                                   {80, 80},   {96, 96},   {128, 128}, {192, 128},
                                   {256, 256}, {512, 512}, {576, 512}};

static const int64_t HEADS[][2] = {{2, 2}, {4, 2}, {3, 1}, {8, 1}, {14, 2}, {12, 1}, {16, 1}};

/* Decode, split decode, short prefill, long prefill, and a server's mix. */
static const hx_attention_case BATCHES[] = {
    {.sequences = 4, {1, 1, 1, 1}, {1, 31, 33, 65}, .spare_keys = 7, .quick = true},
    {.sequences = 1, {1}, {1100}, HX_CAUSAL, .page_size = 16},
    {.sequences = 2, {5, 5}, {70, 70}, HX_CAUSAL, .quick = true},
    {.sequences = 1, {131}, {140}, HX_CAUSAL, .page_size = 16},
    {.sequences = 4, {1, 35, 0, 2}, {300, 35, 20, 17}, HX_CAUSAL, .page_size = 16, .quick = true},
};

/* Each is heads, KV heads, key and value size, K and V type, sequences, {queries}, {keys}. */
static const hx_attention_case SPECIAL_CASES[] = {
    {4, 2, 64, 64, HX_F16, HX_F16, 0, {0}, {0}, .quick = true},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {3}, {0}, .quick = true},
    {4, 2, 64, 64, HX_F16, HX_F16, 2, {1, 1}, {0, 0}, HX_WITH_SINKS, .quick = true},
    {4, 2, 64, 64, HX_Q8_0, HX_Q8_0, 3, {1, 40, 2}, {0, 0, 9}, .page_size = 16, .quick = true},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {70}, {20}, HX_CAUSAL, .quick = true},
    {32, 4, 128, 128, HX_F16, HX_F16, 1, {4}, {4100}, HX_CAUSAL, .page_size = 64},
    {24, 2, 64, 64, HX_F16, HX_F16, 3, {8, 0, 3}, {140, 9, 2}, HX_WITH_SINKS, 16, .window = 130},
    {4, 2, 8, 8, HX_F16, HX_BF16, 1, {2}, {50}, HX_FLAT_SCORES, .quick = true},
    {4, 2, 64, 128, HX_F16, HX_F16, 2, {1, 20}, {90, 20}, HX_CAUSAL, .quick = true},
    {4, 2, 200, 40, HX_BF16, HX_BF16, 2, {1, 20}, {90, 20}, HX_CAUSAL, .quick = true},
    {32, 4, 128, 128, HX_F16, HX_F16, 1, {1}, {4100}, HX_CAUSAL, .page_size = 16},
    {8, 1, 128, 128, HX_F16, HX_F16, 1, {1}, {2100}, .page_size = 16, .quick = true},
    {8, 2, 64, 64, HX_Q8_0, HX_Q8_0, 1, {1}, {33000}, HX_FLAT_SCORES, .page_size = 256},
    {14, 2, 64, 64, HX_F16, HX_F16, 3, {1, 1, 1}, {4096, 1, 2049}, HX_FLAT_SCORES, .page_size = 16},
    {24, 2, 64, 64, HX_Q4_0, HX_Q4_0, 1, {1}, {3001}, HX_FLAT_SCORES, .spare_keys = 100},
    {4, 1, 64, 64, HX_BF16, HX_BF16, 1, {9}, {5000}, HX_FLAT_SCORES | HX_CAUSAL, .page_size = 16},
    {2, 1, 64, 64, HX_F16, HX_F16, 1, {600}, {600}, HX_FLAT_SCORES, .window = 257},
    {8, 2, 64, 64, HX_F16, HX_F16, 1, {1}, {5000}, HX_FLAT_SCORES, 16, .window = 1025},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {1}, {3000}, HX_WITH_MASK | HX_WITH_SINKS, .page_size = 0},
    {8, 2, 64, 64, HX_F16, HX_F16, 1, {1}, {3000}, HX_WITH_ALIBI | HX_WITH_CAP, .page_size = 64},
    {8, 2, 128, 128, HX_F16, HX_F16, 1, {1}, {3000}, HX_SHARP_SCORES, .page_size = 0},
    {4, 2, 128, 128, HX_F16, HX_F16, 1, {70}, {300}, HX_SHARP_SCORES | HX_CAUSAL, .page_size = 0},
    {8, 1, 128, 128, HX_F16, HX_F16, 1, {300}, {300}, HX_CAUSAL, .q_type = HX_F16},
    {2, 2, 128, 128, HX_F16, HX_F16, 1, {130}, {1200}, HX_CAUSAL, .page_size = 16},
    {2, 2, 64, 64, HX_F16, HX_F16, 2, {150, 150}, {200, 200}, .layout = HX_HEADS_FIRST},
    {32, 4, 128, 128, HX_F16, HX_F16, 2, {1, 1}, {5, 700}, HX_CAUSAL, 16, .spare_keys = 40000},
    {8, 2, 64, 64, HX_Q8_0, HX_Q8_0, 2, {40, 1}, {50, 1}, HX_CAUSAL, 16, .spare_keys = 131000},
    {8, 2, 64, 64, HX_F16, HX_F16, 1, {1}, {3}, 0, 16, .spare_keys = 9000, .quick = true},
    {8, 2, 64, 64, HX_F16, HX_F16, 2, {1, 1}, {150, 97}, 0, 16, .window = 64, .quick = true},
    {8, 2, 64, 64, HX_F16, HX_F16, 2, {90, 33}, {200, 70}, 0, 16, .window = 40, .quick = true},
    {4, 2, 64, 64, HX_F16, HX_F16, 2, {20, 1}, {40, 40}, 0, 1, .window = 1},
    {4,
     2,
     64,
     64,
     HX_F16,
     HX_F16,
     4,
     {1, 1, 1, 1},
     {40, 40, 40, 40},
     HX_FAR_PAGES | HX_V_IN_K,
     .page_size = 0},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {30}, {48}, HX_FAR_PAGES | HX_V_IN_K, .page_size = 16},
    {8,
     2,
     64,
     64,
     HX_F16,
     HX_F16,
     150,
     {1, 1, 1, 1, 1, 1},
     {9, 60, 1, 33, 16, 17},
     HX_RAGGED,
     .page_size = 16},
    {4,
     1,
     32,
     32,
     HX_F16,
     HX_F16,
     300,
     {1, 0, 7, 1, 20, 1},
     {9, 6, 7, 33, 26, 17},
     HX_CAUSAL,
     .page_size = 16},
    {71, 1, 64, 64, HX_F16, HX_F16, 2, {1, 3}, {200, 30}, HX_CAUSAL | HX_WITH_ALIBI, .quick = true},
    {128, 1, 576, 512, HX_F16, HX_F16, 1, {1}, {100}, HX_V_IN_K, .page_size = 16},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {1}, {2500}, HX_ON_TEAM, .quick = true},
    {14,
     2,
     128,
     128,
     HX_Q8_0,
     HX_Q4_0,
     2,
     {1, 1},
     {1500, 3},
     HX_ON_TEAM | HX_WITH_SINKS,
     .page_size = 16},
    {24,
     2,
     80,
     80,
     HX_BF16,
     HX_F16,
     3,
     {1, 40, 0},
     {600, 70, 5},
     HX_ON_TEAM | HX_CAUSAL,
     .page_size = 16},
    {4, 2, 64, 64, HX_F16, HX_F16, 1, {2}, {0}, HX_ON_TEAM, .quick = true},
};

/* Enough blocks to fill a GPU more than once. */
static const hx_attention_case GPU_CASES[] = {
    {32,
     4,
     128,
     128,
     HX_F16,
     HX_F16,
     6,
     {1, 1, 1, 1, 1, 1},
     {900, 3, 0, 513, 64, 200},
     .quick = true},
    {28,
     4,
     64,
     64,
     HX_F16,
     HX_F16,
     15,
     {1, 1, 1, 1, 1, 1},
     {700, 3, 0, 129, 64, 17},
     .quick = true},
    {16, 2, 128, 128, HX_F16, HX_F16, 1, {20}, {2000}, HX_CAUSAL | HX_WITH_SINKS, .page_size = 64},
    {32,
     4,
     128,
     128,
     HX_F16,
     HX_F16,
     1,
     {300},
     {1300},
     HX_CAUSAL | HX_SHARP_SCORES,
     .page_size = 64},
    {32, 8, 192, 128, HX_F16, HX_F16, 1, {290}, {900}, HX_CAUSAL, .output_type = HX_BF16},
    {32, 4, 64, 64, HX_Q8_0, HX_Q4_0, 1, {290}, {1100}, HX_WITH_SINKS, 16, .window = 900},
    {20,
     2,
     128,
     128,
     HX_Q8_0,
     HX_Q8_0,
     3,
     {1, 0, 1},
     {1500, 9, 77},
     HX_WITH_SINKS,
     .page_size = 64},
    {32, 4, 128, 128, HX_Q4_0, HX_Q4_0, 1, {1}, {20001}, HX_WITH_SINKS, 16, .window = 19000},
    {32, 4, 128, 128, HX_BF16, HX_BF16, 2, {1, 1}, {1999, 0}, HX_SHARP_SCORES, .window = 1500},
    {32, 4, 128, 128, HX_F16, HX_F16, 1, {520}, {520}, HX_CAUSAL, .page_size = 16},
    {32, 4, 128, 128, HX_F16, HX_F16, 1, {1}, {32768}, HX_CAUSAL, .q_type = HX_F16},
    {32,
     4,
     128,
     128,
     HX_Q8_0,
     HX_Q8_0,
     32,
     {1, 1, 1, 1, 1, 1},
     {512, 300, 513, 40, 600, 511},
     HX_CAUSAL | HX_RAGGED,
     .page_size = 16},
};

static bool fits(const int64_t size[2], hx_type k_type, hx_type v_type) {
    return hx_type_bytes(k_type, size[0]) > 0 && hx_type_bytes(v_type, size[1]) > 0;
}

/* Fills in heads, the types of q and the output, and their layout, and runs the case. */
static void try_varied(const hx_session *session, hx_dice *dice, const int64_t size[2],
                       hx_attention_case shape) {
    static const hx_layout LAYOUTS[] = {HX_PACKED, HX_PACKED, HX_PADDED, HX_SKEWED, HX_HEADS_FIRST};
    const bool heavy = shape.queries[0] * size[0] > 10000;
    const int64_t *heads = HEADS[hx_roll_below(dice, heavy ? 3 : (int64_t)HX_COUNT_OF(HEADS))];
    shape.heads = heads[0];
    shape.kv_heads = heads[1];
    shape.key_size = size[0];
    shape.value_size = size[1];
    shape.q_type = HX_PICK(dice, hx_float_types);
    shape.output_type = hx_roll_below(dice, 2) ? HX_F32 : HX_PICK(dice, hx_float_types);
    shape.layout = HX_PICK(dice, LAYOUTS);
    if (size[0] == 576 && shape.k_type == shape.v_type) {
        shape.options |= HX_V_IN_K;
    }
    if (fits(size, shape.k_type, shape.v_type)) {
        hx_try_attention(session, &shape);
    }
}

static void check_sizes_and_types(const hx_session *session, hx_dice *dice,
                                  hx_attention_case shape) {
    for (size_t size = 0; size < HX_COUNT_OF(SIZES); size++) {
        for (size_t type = 0; type < HX_COUNT_OF(hx_cache_types); type++) {
            shape.k_type = shape.v_type = hx_cache_types[type];
            try_varied(session, dice, SIZES[size], shape);
        }
    }
    for (size_t pair = 0; pair < 4 * HX_COUNT_OF(hx_cache_types); pair++) {
        shape.k_type = hx_cache_types[pair / 4];
        shape.v_type = hx_cache_types[pair % 4];
        if (shape.k_type != shape.v_type) {
            try_varied(session, dice, pair % 3 ? (int64_t[]){64, 64} : (int64_t[]){128, 128},
                       shape);
        }
    }
}

static void check_each_option(const hx_session *session, hx_dice *dice,
                              const hx_attention_case *batch) {
    for (unsigned option = HX_CAUSAL; option <= HX_RAGGED; option *= 2) {
        hx_attention_case shape = *batch;
        shape.k_type = shape.v_type = HX_F16;
        shape.options ^= option;
        try_varied(session, dice, hx_roll_below(dice, 2) ? SIZES[2] : SIZES[6], shape);
    }
}

static void check_at_random(const hx_session *session, hx_dice *dice) {
    static const int64_t PAGE_SIZES[] = {0, 0, 1, 4, 16, 16, 32, 128};
    static const int64_t MOST_QUERIES[] = {1, 1, 4, 40};
    hx_attention_case shape = {.sequences = 1 + hx_roll_below(dice, 3)};
    const int64_t most_queries = HX_PICK(dice, MOST_QUERIES);
    for (int64_t s = 0; s < shape.sequences; s++) {
        shape.queries[s] = (int32_t)(1 + hx_roll_below(dice, most_queries));
        shape.keys[s] = (int32_t)hx_roll_below(dice, most_queries > 4 ? 150 : 700);
    }
    shape.k_type = HX_PICK(dice, hx_cache_types);
    shape.v_type = hx_roll_below(dice, 2) ? shape.k_type : HX_PICK(dice, hx_cache_types);
    shape.options = (unsigned)hx_roll_below(dice, 2 * HX_RAGGED);
    shape.options &= (unsigned)hx_roll(dice) | HX_CAUSAL;
    shape.page_size = HX_PICK(dice, PAGE_SIZES);
    shape.window = hx_roll_below(dice, 3) == 0 ? 1 + hx_roll_below(dice, 100) : 0;
    shape.spare_keys = hx_roll_below(dice, 2) * 300;
    try_varied(session, dice, HX_PICK(dice, SIZES), shape);
}

/* Extents that end within the keys, at the window's end and beyond all, in each kind of batch. */
static void check_distance_bias(const hx_session *session, hx_attention_case shape, size_t first) {
    static const int64_t SHAPES[][5] = {/* heads, KV heads, size, window, extent */
                                        {6, 2, 128, 0, 45},   {3, 1, 128, 100, 100},
                                        {2, 2, 128, 0, 2000}, {12, 1, 128, 0, 1},
                                        {4, 2, 64, 20, 20},   {6, 2, 32, 0, 130}};
    shape.options |= HX_CAUSAL;
    for (size_t i = 0; i < HX_COUNT_OF(SHAPES); i++) {
        shape.heads = SHAPES[i][0];
        shape.kv_heads = SHAPES[i][1];
        shape.key_size = shape.value_size = SHAPES[i][2];
        shape.window = SHAPES[i][3];
        shape.bias_extent = (int32_t)SHAPES[i][4];
        shape.k_type = shape.v_type = i % 3 == 2 ? HX_CYCLE(hx_cache_types, first + i) : HX_F16;
        hx_try_attention(session, &shape);
    }
}

void hx_check_attention(const hx_session *session) {
    hx_dice dice = {.key = session->options->seed};
    for (size_t i = 0; i < HX_COUNT_OF(BATCHES); i++) {
        check_sizes_and_types(session, &dice, BATCHES[i]);
        check_each_option(session, &dice, &BATCHES[i]);
        check_distance_bias(session, BATCHES[i], i);
    }
    for (int i = 0; i < RANDOM_CASES; i++) {
        check_at_random(session, &dice);
    }
    for (size_t i = 0; i < HX_COUNT_OF(SPECIAL_CASES); i++) {
        hx_try_attention(session, &SPECIAL_CASES[i]);
    }
    for (size_t i = 0; session->device == HX_DEVICE_CUDA && i < HX_COUNT_OF(GPU_CASES); i++) {
        hx_try_attention(session, &GPU_CASES[i]);
    }
}
