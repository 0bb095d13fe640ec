/* A matmul may overlap the operation ahead of it only where no race can come of it. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "fake_gpu.h"
#include "kernel/device.h"

enum { COLUMNS = 8, TOKENS = 2, BUFFER = 64, BUFFERS = 5, WORKSPACE = 4096 };

typedef struct rig {
    hx_queue *queue;
    void *memory;
    void *workspace;
} rig;

static rig the_rig;

static int set_up(void **state) {
    (void)state;
    rig *r = &the_rig;
    r->queue = fake_gpu_create();
    assert_int_equal(hx_alloc(r->queue, sizeof(float) * BUFFERS * BUFFER, &r->memory), HX_OK);
    assert_int_equal(hx_alloc(r->queue, WORKSPACE, &r->workspace), HX_OK);
    memset(r->memory, 0, sizeof(float) * BUFFERS * BUFFER);
    return hx_queue_set_workspace(r->queue, r->workspace, WORKSPACE);
}

static int tear_down(void **state) {
    (void)state;
    hx_free(the_rig.queue, the_rig.memory);
    hx_free(the_rig.queue, the_rig.workspace);
    hx_queue_destroy(the_rig.queue);
    return 0;
}

/* Buffer 0 holds the weights. */
static float *buffer(int index) {
    return (float *)the_rig.memory + index * BUFFER;
}

static hx_matmul_args matmul(float *input, float *output) {
    return (hx_matmul_args){
        .size = sizeof(hx_matmul_args),
        .weights = {{.data = buffer(0), .rows = COLUMNS}},
        .columns = COLUMNS,
        .tokens = TOKENS,
        .input = {.data = input},
        .output = {.data = output},
    };
}

static bool overlaps(hx_leading_operation first, hx_matmul_args second) {
    const int before = fake_gpu.overlaps;
    assert_int_equal(hx_run_overlapped(the_rig.queue, first, &second), HX_OK);
    assert_int_equal(hx_queue_wait(the_rig.queue), HX_OK);
    return fake_gpu.overlaps > before;
}

static void test_after_a_matmul(void **state) {
    (void)state;
    hx_matmul_args ahead = matmul(buffer(1), buffer(2));
    const hx_leading_operation first = {.matmul = &ahead};
    const int last = TOKENS * COLUMNS - 1;
    assert_true(overlaps(first, matmul(buffer(1), buffer(3))));
    assert_true(overlaps(first, matmul(buffer(2) + last + 1, buffer(3))));
    assert_false(overlaps(first, matmul(buffer(2) + last, buffer(3))));
    assert_false(overlaps(first, matmul(buffer(3), buffer(1))));
    assert_false(overlaps(first, matmul(buffer(3), buffer(2) - last)));

    hx_matmul_args adding = matmul(buffer(3), buffer(2));
    adding.accumulate = true;
    assert_true(overlaps(first, adding));
    ahead.tokens = 0;
    assert_false(overlaps(first, matmul(buffer(1), buffer(3))));
}

static void test_after_routing(void **state) {
    (void)state;
    const hx_route_args ahead = {sizeof ahead,
                                 buffer(1),
                                 TOKENS,
                                 COLUMNS,
                                 .top_k = 1,
                                 .expert_ids = (int32_t *)buffer(2),
                                 .slot_weights = buffer(2) + TOKENS};
    hx_matmul_args second = matmul(buffer(3), buffer(4));
    assert_true(overlaps((hx_leading_operation){.route = &ahead}, second));
    second.expert_ids = ahead.expert_ids;
    second.top_k = 1;
    assert_false(overlaps((hx_leading_operation){.route = &ahead}, second));
}

static void test_rows_may_interleave_with_rotated_heads(void **state) {
    (void)state;
    const int64_t stride = sizeof(float) * (COLUMNS + 4);
    const hx_rope_args ahead = {
        sizeof ahead, {buffer(1) + COLUMNS, .token_stride = stride, .head_stride = stride},
        .batch = 1,   .tokens = TOKENS,
        .q_heads = 1, .head_size = 4};
    for (int shift = -1; shift <= 1; shift++) {
        hx_matmul_args second = matmul(buffer(3), buffer(1) + shift);
        second.output.row_stride = stride;
        assert_int_equal(overlaps((hx_leading_operation){.rope = &ahead}, second), shift == 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_after_a_matmul),
        cmocka_unit_test(test_after_routing),
        cmocka_unit_test(test_rows_may_interleave_with_rotated_heads),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
