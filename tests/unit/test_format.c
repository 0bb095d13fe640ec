/* The 16-bit conversions, for every value, and the encoders. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "format/float8.h"
#include "format/format.h"
#include "kernel/random.h"

enum { SIGN = 0x8000, BLOCK = 32 };

typedef struct narrow_type {
    int fraction_bits;
    int bias;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} narrow_type;

static narrow_type f16 = {10, 15, hx_f16_to_float, hx_float_to_f16};
static narrow_type bf16 = {7, 127, hx_bf16_to_float, hx_float_to_bf16};

static uint16_t infinity_of(const narrow_type *type) {
    return (uint16_t)((2 * type->bias + 1) << type->fraction_bits);
}

/* By the definition of IEEE 754. Infinity gives the power of two that it stands in for. */
static double magnitude_of(const narrow_type *type, int bits) {
    const int exponent = bits >> type->fraction_bits;
    const double fraction = ldexp(bits % (1 << type->fraction_bits), -type->fraction_bits);
    return exponent == 0 ? ldexp(fraction, 1 - type->bias)
                         : ldexp(1 + fraction, exponent - type->bias);
}

static void test_widening(void **state) {
    const narrow_type *type = *state;
    for (int bits = 0; bits < SIGN; bits++) {
        const float positive = type->widen((uint16_t)bits);
        const float negative = type->widen((uint16_t)(bits | SIGN));
        if (bits > infinity_of(type)) {
            assert_true(isnan(positive) && isnan(negative));
            continue;
        }
        assert_true(positive == (bits == infinity_of(type) ? INFINITY : magnitude_of(type, bits)));
        assert_int_equal(hx_float_bits(negative), hx_float_bits(-positive));
    }
}

static void assert_narrows(const narrow_type *type, float value, int bits) {
    assert_int_equal(type->narrow(value), bits);
    assert_int_equal(type->narrow(-value), bits | SIGN);
}

/* Each value, and each midpoint between two values with the floats on both sides of it. */
static void test_narrowing(void **state) {
    const narrow_type *type = *state;
    for (int bits = 0; bits < infinity_of(type); bits++) {
        const float middle = (float)((magnitude_of(type, bits) + magnitude_of(type, bits + 1)) / 2);
        assert_narrows(type, (float)magnitude_of(type, bits), bits);
        assert_narrows(type, nextafterf(middle, 0), bits);
        assert_narrows(type, middle, bits + bits % 2);
        assert_narrows(type, nextafterf(middle, INFINITY), bits + 1);
    }
    assert_narrows(type, 0x1p-149F, 0);
    assert_narrows(type, 0x1.fffffep127F, infinity_of(type));
    assert_narrows(type, INFINITY, infinity_of(type));
    for (int bit = 0; bit < 23; bit++) {
        assert_true(isnan(type->widen(type->narrow(hx_bits_float(0x7f800000U | 1U << bit)))));
    }
    assert_true(isnan(type->widen(type->narrow(hx_bits_float(UINT32_MAX)))));
}

static void round_trip(hx_type type, const float *values, float *decoded) {
    float encoded[2 * BLOCK];
    hx_encode(type, values, encoded, 2 * BLOCK);
    hx_decode(type, encoded, decoded, 2 * BLOCK);
}

/* A value is off by half a step, plus what the float16 scale adds. Q4_0 has one code fewer on the
 * side away from its largest value, so there it may be a whole step. */
static void assert_block_is_near(hx_type type, const float *values, const float *decoded) {
    double extreme = 0;
    for (int i = 0; i < BLOCK; i++) {
        extreme = fabsf(values[i]) > fabs(extreme) ? values[i] : extreme;
    }
    const double step = fabs(extreme) / (type == HX_Q8_0 ? 127 : 8);
    for (int i = 0; i < BLOCK; i++) {
        const bool clipped = type == HX_Q4_0 && values[i] / extreme < -7.5 / 8;
        assert_true(fabsf(decoded[i] - values[i]) <=
                    step * (clipped ? 1 : 0.5) + fabs(extreme) * 0x1.1p-11);
    }
}

static void test_encoders_round_to_nearest(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        float values[2 * BLOCK];
        float decoded[2 * BLOCK];
        for (uint32_t i = 0; i < 2 * BLOCK; i++) {
            const int size = (int)((seed + i / BLOCK) % 18) - 3;
            values[i] = (float)ldexp(hx_random_uniform(seed, i) - 0.5, size);
        }
        const hx_type type = seed % 4 < 2 ? HX_Q8_0 : HX_Q4_0;
        round_trip(type, values, decoded);
        assert_block_is_near(type, values, decoded);
        assert_block_is_near(type, values + BLOCK, decoded + BLOCK);
    }
}

/* The first block is made of whole steps, and the second is all zero. */
static void test_encoders_keep_what_fits(void **state) {
    (void)state;
    static const hx_type TYPES[] = {HX_F32, HX_F16, HX_BF16, HX_Q8_0, HX_Q4_0};
    for (size_t t = 0; t < HX_COUNT_OF(TYPES); t++) {
        float values[2 * BLOCK] = {0};
        float decoded[2 * BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            values[i] = (float)(TYPES[t] == HX_Q4_0 ? 8 - i * 7 % 15 : 127 - 8 * i) / 4;
        }
        round_trip(TYPES[t], values, decoded);
        for (int i = 0; i < 2 * BLOCK; i++) {
            assert_true(decoded[i] == values[i]);
        }
    }
}

static void test_sizes(void **state) {
    (void)state;
    assert_int_equal(hx_type_bytes(HX_Q4_K, 512), 288);
    assert_int_equal(hx_type_bytes(HX_BF16, 3), 6);
    assert_int_equal(hx_type_bytes(HX_Q8_0, 0), 0);
    assert_int_equal(hx_type_bytes(HX_Q4_K, 128), -1);
    assert_int_equal(hx_type_bytes(HX_F32, -1), -1);
    assert_int_equal(hx_type_bytes(HX_F32, INT64_MAX), -1);
    assert_int_equal(hx_type_bytes((hx_type)4, 32), -1);
    assert_string_equal(hx_type_name(HX_Q6_K), "Q6_K");
    assert_null(hx_type_name((hx_type)4));
}

static void test_a_fit_beats_plain_rounding(void **state) {
    (void)state;
    double errors[2] = {0};
    for (uint64_t seed = 0; seed < 500; seed++) {
        float values[BLOCK] = {0};
        for (uint32_t i = 0; seed > 0 && i < 12 * BLOCK; i++) {
            values[i % BLOCK] += (float)(hx_random_uniform(seed, i) - 0.5);
        }
        for (int fits = 0; fits < 2; fits++) {
            hx_block_q4_0 block;
            float decoded[BLOCK];
            (fits ? hx_encode_fitted : hx_encode)(HX_Q4_0, values, &block, BLOCK);
            hx_decode(HX_Q4_0, &block, decoded, BLOCK);
            for (int i = 0; i < BLOCK; i++) {
                errors[fits] += pow(decoded[i] - values[i], 2);
            }
        }
    }
    assert_true(errors[1] < 0.9 * errors[0]);
}

static void test_e4m3_rounds_to_nearest_even(void **state) {
    (void)state;
    for (uint8_t bits = 0; bits < HX_E4M3_NAN - 1; bits++) {
        const float middle = (hx_e4m3_to_float(bits) + hx_e4m3_to_float(bits + 1)) / 2;
        assert_int_equal(hx_float_to_e4m3(-hx_e4m3_to_float(bits)), 0x80 | bits);
        assert_int_equal(hx_float_to_e4m3(nextafterf(middle, 0)), bits);
        assert_int_equal(hx_float_to_e4m3(middle), bits + bits % 2);
        assert_int_equal(hx_float_to_e4m3(nextafterf(middle, INFINITY)), bits + 1);
    }
    assert_true(hx_e4m3_to_float(hx_float_to_e4m3(INFINITY)) == 448);
    assert_true(isnan(hx_e4m3_to_float(hx_float_to_e4m3(NAN))));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(test_widening, &f16),
        cmocka_unit_test_prestate(test_widening, &bf16),
        cmocka_unit_test_prestate(test_narrowing, &f16),
        cmocka_unit_test_prestate(test_narrowing, &bf16),
        cmocka_unit_test(test_encoders_round_to_nearest),
        cmocka_unit_test(test_encoders_keep_what_fits),
        cmocka_unit_test(test_a_fit_beats_plain_rounding),
        cmocka_unit_test(test_e4m3_rounds_to_nearest_even),
        cmocka_unit_test(test_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
