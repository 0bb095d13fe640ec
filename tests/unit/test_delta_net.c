/* Gated DeltaNet's argument checks, and its promise that how a sequence is cut changes no bit. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "hexpert/kernels.h"
#include "kernel/random.h"

enum {
    HEADS = 2,
    SIZE = 48,
    TOKENS = 45,
    WIDTH = HEADS * SIZE,
    COLUMNS = WIDTH + 2 * SIZE,
    STATE_FLOATS = WIDTH * (SIZE + 9),
};

typedef struct results {
    _Alignas(16) float state[STATE_FLOATS];
    float outputs[TOKENS][WIDTH];
} results;

/* Every input is a view of these. */
static float rows[TOKENS][COLUMNS];

static hx_queue *open_queue(const char *tier) {
    static _Alignas(256) char workspace[1 << 20];
    const hx_queue_args args = {
        .size = sizeof args, .device = HX_DEVICE_CPU, .threads = 2, .tier = tier};
    hx_queue *queue = NULL;
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    assert_int_equal(hx_queue_set_workspace(queue, workspace, sizeof workspace), HX_OK);
    return queue;
}

static hx_delta_net_args call_for(results *out, int64_t first, int64_t tokens) {
    static const float RATES[HEADS] = {-0.3F, -0.01F};
    return (hx_delta_net_args){
        .size = sizeof(hx_delta_net_args),
        .key_heads = 1,
        .value_heads = HEADS,
        .head_size = SIZE,
        .sequences = 1,
        .max_tokens = tokens,
        .qkv = {rows[first], HX_F32, sizeof *rows},
        .gate = {rows[first] + 1, HX_F32, sizeof *rows},
        .alpha = {rows[first] + 2, HX_F32, sizeof *rows},
        .beta = {rows[first] + 4, HX_F32, sizeof *rows},
        .output = {out->outputs[first], HX_F32, 0},
        .convolution = (const float *)rows,
        .taps = 4,
        .decay_rates = RATES,
        .decay_biases = rows[1],
        .norm = {rows[2], 1e-6F},
        .states = out->state,
    };
}

static void run_in_pieces(hx_queue *queue, int64_t piece, results *out) {
    memset(out, 0, sizeof *out);
    for (int64_t first = 0; first < TOKENS; first += piece) {
        const hx_delta_net_args args =
            call_for(out, first, piece < TOKENS - first ? piece : TOKENS - first);
        assert_int_equal(hx_delta_net(queue, &args), HX_OK);
    }
}

static void cutting_a_sequence_changes_no_bit(void **state) {
    (void)state;
    static results whole;
    static results cut;
    for (uint64_t i = 0; i < (uint64_t)TOKENS * COLUMNS; i++) {
        rows[i / COLUMNS][i % COLUMNS] = (float)(hx_random_mix(1, i) >> 40) * 0x1p-23F - 1;
    }
    assert_int_equal(hx_delta_net_state_bytes(HEADS, SIZE), sizeof whole.state);
    for (int32_t tier = 1; hx_tier_name(HX_DEVICE_CPU, tier); tier++) {
        hx_queue *queue = open_queue(hx_tier_name(HX_DEVICE_CPU, tier));
        run_in_pieces(queue, TOKENS, &whole);
        assert_true(whole.outputs[TOKENS - 1][0] > 0 || whole.outputs[TOKENS - 1][0] < 0);
        for (int64_t piece = 1; piece < TOKENS; piece = 2 * piece + piece / 2) {
            run_in_pieces(queue, piece, &cut);
            assert_memory_equal(&whole, &cut, sizeof whole);
        }
        hx_queue_destroy(queue);
    }
}

#define REFUSED(change, words)                                                                     \
    do {                                                                                           \
        hx_delta_net_args args = call_for(&out, 0, 2);                                             \
        (change);                                                                                  \
        assert_int_equal(hx_delta_net(queue, &args), HX_ERROR_ARGUMENT);                           \
        assert_non_null(strstr(hx_last_error(), words));                                           \
    } while (0)

static void bad_arguments_are_named(void **state) {
    (void)state;
    static results out;
    static const int32_t STARTS[] = {0, 3};
    hx_queue *queue = open_queue(NULL);
    REFUSED(args.sequences = -1, "sequences");
    REFUSED(args.max_tokens = INT64_MAX, "max_tokens");
    REFUSED((args.token_starts = STARTS, args.total_tokens = 3), "total_tokens");
    REFUSED(args.key_heads = 0, "key_heads");
    REFUSED((args.key_heads = 2, args.value_heads = 3), "must divide");
    REFUSED(args.head_size = 40, "head_size");
    REFUSED(args.head_size = 144, "head_size");
    REFUSED(args.qkv.row_stride = 4, "qkv.row_stride");
    REFUSED(args.beta.data = NULL, "beta.data");
    REFUSED(args.output = args.gate, "apart");
    REFUSED(args.taps = 5, "taps");
    REFUSED(args.decay_rates = NULL, "decay_rates");
    REFUSED(args.states = out.state + 1, "16 bytes");
    REFUSED(args.state_stride = 16, "state_stride");
    assert_int_equal(hx_delta_net_state_bytes(HEADS, 40), -1);
    hx_queue_destroy(queue);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cutting_a_sequence_changes_no_bit),
        cmocka_unit_test(bad_arguments_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
