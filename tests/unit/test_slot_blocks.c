/* Grouping slots in blocks, in arrays of exactly their size. tests/python has larger cases. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "hexpert/kernels.h"

static int open_queue(void **state) {
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .threads = 1};
    return hx_queue_create(&args, (hx_queue **)state) != HX_OK;
}

static int close_queue(void **state) {
    hx_queue_destroy(*state);
    return 0;
}

static void test_there_and_back(void **state) {
    int32_t ids[] = {2, 0, -1, 2, 3, 2, 2};
    int32_t list[13];
    int32_t block_experts[5];
    int32_t length = 0;
    hx_slot_blocks_args args = {sizeof args, 7, ids, 3, 3, 12, list, block_experts, &length};
    assert_int_equal(hx_group_slots(*state, &args), HX_ERROR_ARGUMENT);
    assert_non_null(strstr(hx_last_error(), "capacity is 12, but the list may take 13"));

    args.capacity = 13;
    assert_int_equal(hx_group_slots(*state, &args), HX_OK);
    assert_int_equal(length, 9);
    assert_memory_equal(list, ((int32_t[]){1, 7, 7, 0, 3, 5, 6, 7, 7, 7, 7, 7, 7}), sizeof list);
    assert_memory_equal(block_experts, ((int32_t[]){0, 2, 2, -1, -1}), sizeof block_experts);

    memset(ids, 1, sizeof ids);
    assert_int_equal(hx_ungroup_slots(*state, &args), HX_OK);
    assert_memory_equal(ids, ((int32_t[]){2, 0, -1, 2, -1, 2, 2}), sizeof ids);
}

static void test_a_damaged_list_stays_in_bounds(void **state) {
    int32_t ids[2];
    int32_t list[] = {INT32_MIN, INT32_MAX, 1};
    int32_t block_experts[] = {4, 5};
    int32_t length = INT32_MAX;
    const hx_slot_blocks_args args = {sizeof args, 2, ids, 0, 2, 3, list, block_experts, &length};
    assert_int_equal(hx_ungroup_slots(*state, &args), HX_OK);
    assert_memory_equal(ids, ((int32_t[]){-1, 5}), sizeof ids);
    length = -1;
    assert_int_equal(hx_ungroup_slots(*state, &args), HX_OK);
    assert_memory_equal(ids, ((int32_t[]){-1, -1}), sizeof ids);
}

static void test_no_slots_and_the_most_experts(void **state) {
    int32_t length = 1;
    hx_slot_blocks_args args = {sizeof args, .experts = 8192, .block_size = 4, .length = &length};
    assert_int_equal(hx_group_slots(*state, &args), HX_OK);
    assert_int_equal(length, 0);
    args.experts++;
    assert_int_equal(hx_group_slots(*state, &args), HX_ERROR_ARGUMENT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_there_and_back),
        cmocka_unit_test(test_a_damaged_list_stays_in_bounds),
        cmocka_unit_test(test_no_slots_and_the_most_experts),
    };
    return cmocka_run_group_tests(tests, open_queue, close_queue);
}
