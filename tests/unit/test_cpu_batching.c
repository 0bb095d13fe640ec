/* On the CPU, a token gets the same bits alone as in a batch, although different kernels and
 * different divisions of the work serve the two. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "format/format.h"
#include "kernel/random.h"

enum { THREADS = 3, WORKSPACE_BYTES = 16 << 20 };

static uint64_t next_random(void) {
    static uint64_t draws;
    return hx_random_mix(1, draws++);
}

static float *random_floats(int64_t count) {
    float *values = test_malloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        values[i] = (float)(next_random() >> 40) * 0x1p-23F - 1;
    }
    return values;
}

static bool is_moderate(hx_type type, const void *block, int64_t count) {
    float values[HX_MAX_BLOCK_VALUES];
    hx_decode(type, block, values, count);
    float sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += fabsf(values[i]);
    }
    return sum > 0.01F * (float)count && sum < (float)count;
}

/* Picked from a stock of random blocks, each drawn again until its values are of a moderate size.
 */
static void *random_blocks(hx_type type, int64_t count) {
    const hx_format *format = hx_format_of(type);
    const size_t size = (size_t)format->block_bytes;
    const size_t stock = format->block_values == 1 ? 1000 : 20;
    const size_t total = (size_t)(count / format->block_values);
    uint8_t *blocks = test_malloc(total * size);
    for (uint8_t *block = blocks; block < blocks + stock * size; block += size) {
        do {
            for (size_t i = 0; i < size; i++) {
                block[i] = (uint8_t)next_random() & (type == HX_F8_E4M3 ? 0xbf : 0xff); /* < 2 */
            }
        } while (!is_moderate(type, block, format->block_values));
    }
    for (size_t i = stock; i < total; i++) {
        memcpy(blocks + i * size, blocks + next_random() % stock * size, size);
    }
    return blocks;
}

static void assert_same_numbers(const float *alone, const float *batched, int64_t count) {
    assert_memory_equal(alone, batched, (size_t)count * sizeof *alone);
    for (int64_t i = 0; i < count; i++) {
        assert_true(isfinite(alone[i]) && alone[i] != 0);
    }
}

static void on_every_fast_tier(void (*check)(hx_queue *queue, hx_type type), hx_type type) {
    for (int32_t tier = 1; hx_tier_name(HX_DEVICE_CPU, tier); tier++) {
        const hx_queue_args args = {sizeof args, HX_DEVICE_CPU, .threads = THREADS,
                                    .tier = hx_tier_name(HX_DEVICE_CPU, tier)};
        hx_queue *queue = NULL;
        void *workspace = NULL;
        assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
        assert_int_equal(hx_alloc(queue, WORKSPACE_BYTES, &workspace), HX_OK);
        assert_int_equal(hx_queue_set_workspace(queue, workspace, WORKSPACE_BYTES), HX_OK);
        check(queue, type);
        hx_free(queue, workspace);
        hx_queue_destroy(queue);
    }
}

static void check_experts(hx_queue *queue, hx_type type) {
    enum { TOKENS = 23, EXPERTS = 5, TOP_K = 3, ROWS = 43, COLUMNS = 512 };
    void *weights = random_blocks(type, EXPERTS * ROWS * COLUMNS);
    float *inputs = random_floats(TOKENS * COLUMNS);
    float *slot_weights = random_floats(TOKENS * TOP_K);
    int32_t ids[TOKENS * TOP_K];
    for (size_t slot = 0; slot < HX_COUNT_OF(ids); slot++) {
        ids[slot] = (int32_t)(next_random() % EXPERTS);
    }
    float batched[TOKENS * ROWS];
    hx_matmul_args args = {
        .size = sizeof args,
        .weights = {{weights, type, .rows = ROWS}, {weights, type, .rows = ROWS}},
        .activation = HX_ACTIVATION_SILU,
        .columns = COLUMNS,
        .experts = EXPERTS,
        .tokens = TOKENS,
        .input = {.data = inputs},
        .expert_ids = ids,
        .top_k = TOP_K,
        .slot_weights = slot_weights,
        .output = {.data = batched},
    };
    assert_int_equal(hx_matmul(queue, &args), HX_OK);
    for (int64_t token = 0, count = 1; token < TOKENS; token += count++) {
        float alone[TOKENS * ROWS];
        args.tokens = hx_min(count, TOKENS - token);
        args.input.data = inputs + token * COLUMNS;
        args.expert_ids = ids + token * TOP_K;
        args.slot_weights = slot_weights + token * TOP_K;
        args.output.data = alone;
        assert_int_equal(hx_matmul(queue, &args), HX_OK);
        assert_same_numbers(alone, batched + token * ROWS, args.tokens * ROWS);
    }
    test_free(slot_weights);
    test_free(inputs);
    test_free(weights);
}

/* Few tokens take these rows in tiles of many heights, up to the tallest. */
static void check_many_rows(hx_queue *queue, hx_type type) {
    enum { TOKENS = 9, ROWS = 7001, COLUMNS = 256 };
    void *weights = random_blocks(type, ROWS * COLUMNS);
    float *inputs = random_floats(TOKENS * COLUMNS);
    float *outputs = random_floats(2 * TOKENS * ROWS);
    hx_matmul_args args = {
        .size = sizeof args,
        .weights = {{weights, type, .rows = ROWS}},
        .columns = COLUMNS,
        .tokens = TOKENS,
        .input = {.data = inputs},
        .output = {.data = outputs},
    };
    assert_int_equal(hx_matmul(queue, &args), HX_OK);
    args.output.data = outputs + TOKENS * ROWS;
    for (args.tokens = 1; args.tokens < TOKENS; args.tokens += 6) {
        assert_int_equal(hx_matmul(queue, &args), HX_OK);
        assert_same_numbers(args.output.data, outputs, args.tokens * ROWS);
    }
    test_free(outputs);
    test_free(inputs);
    test_free(weights);
}

/* The batch is too large to be split by keys, and one query is small enough. */
static void check_attention(hx_queue *queue, hx_type type) {
    enum { QUERIES = 150, KEYS = 600, HEADS = 14, KV_HEADS = 2, SIZE = 32, ROW = HEADS * SIZE };
    void *cache = random_blocks(type, KEYS * KV_HEADS * SIZE);
    float *q = random_floats(QUERIES * ROW);
    float *batched = random_floats(QUERIES * ROW);
    const int64_t head_bytes = hx_type_bytes(type, SIZE);
    hx_attention_args args = {
        .size = sizeof args,
        .q = {q, .token_stride = ROW * sizeof *q, .head_stride = SIZE * sizeof *q},
        .k = {cache, type, .token_stride = KV_HEADS * head_bytes, .head_stride = head_bytes},
        .heads = HEADS,
        .kv_heads = KV_HEADS,
        .key_size = SIZE,
        .value_size = SIZE,
        .sequences = 1,
        .max_queries = QUERIES,
        .max_keys = KEYS,
        .causal = true,
        .window = 301,
    };
    args.v = args.k;
    args.output = args.q;
    args.output.data = batched;
    assert_int_equal(hx_attention(queue, &args), HX_OK);
    for (int64_t query = 0; query < QUERIES; query++) {
        float alone[ROW];
        args.max_queries = 1;
        args.max_keys = KEYS - QUERIES + query + 1;
        args.q.data = q + query * ROW;
        args.output.data = alone;
        assert_int_equal(hx_attention(queue, &args), HX_OK);
        assert_same_numbers(alone, batched + query * ROW, ROW);
    }
    test_free(batched);
    test_free(q);
    test_free(cache);
}

static void matmul_ignores_the_other_tokens(void **state) {
    (void)state;
    for (size_t i = 0; i < hx_format_count; i++) {
        on_every_fast_tier(check_experts, hx_formats[i].type);
    }
}

static void tall_tiles_give_the_same_bits(void **state) {
    (void)state;
    on_every_fast_tier(check_many_rows, HX_Q4_K);
    on_every_fast_tier(check_many_rows, HX_Q4_0);
    on_every_fast_tier(check_many_rows, HX_BF16);
}

static void decode_attends_as_prefill_does(void **state) {
    (void)state;
    on_every_fast_tier(check_attention, HX_F16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmul_ignores_the_other_tokens),
        cmocka_unit_test(tall_tiles_give_the_same_bits),
        cmocka_unit_test(decode_attends_as_prefill_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
