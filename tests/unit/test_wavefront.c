/* The arithmetic by which an AMD card stands in for CUDA's instructions. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernel/cuda/basic/wavefront.h"

static void test_a_lane_sees_the_votes_of_its_own_warp(void **state) {
    (void)state;
    for (uint32_t voter = 0; voter < 64; voter++) {
        for (uint32_t lane = 0; lane < 64; lane++) {
            assert_int_equal(hx_votes_of_warp((uint64_t)1 << voter, lane),
                             voter / 32 == lane / 32 ? 1U << voter % 32 : 0);
        }
    }
}

/* __byte_perm ignores each nibble's top bit and the upper half. v_perm_b32 would not. */
static void test_each_nibble_of_a_selector_becomes_a_byte(void **state) {
    (void)state;
    for (uint32_t nibbles = 0; nibbles <= UINT16_MAX; nibbles++) {
        uint32_t bytes = 0;
        for (uint32_t i = 0; i < 4; i++) {
            bytes |= (nibbles >> 4 * i) % 8 << 8 * i;
        }
        assert_int_equal(hx_byte_selector(nibbles), bytes);
        assert_int_equal(hx_byte_selector(nibbles | 0xffff0000U), bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_lane_sees_the_votes_of_its_own_warp),
        cmocka_unit_test(test_each_nibble_of_a_selector_becomes_a_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
