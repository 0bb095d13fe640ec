/* The converter's quantizers and the made-up blocks, seen through the decoders. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include "convert/quantize.h"
#include "convert/synthetic.h"
#include "format/format.h"
#include "kernel/random.h"

#include <cmocka.h>

enum { COUNT = 1 << 16 };

static const struct {
    hx_type type;
    int group;
    int levels;
    bool is_shifted;
} quantizers[] = {
    {HX_Q5_0, 32, 32, false}, {HX_Q5_1, 32, 32, true},  {HX_Q4_K, 32, 16, true},
    {HX_Q5_K, 32, 32, true},  {HX_Q6_K, 16, 64, false},
};

static float values[COUNT];
static float blocks[COUNT];
static float decoded[COUNT];

static void fill_normal(double deviation) {
    for (uint32_t i = 0; i < COUNT; i++) {
        const double radius = sqrt(-2 * log(1 - hx_random_uniform(1, i)));
        values[i] = (float)(deviation * radius * cos(2 * M_PI * hx_random_uniform(2, i)));
    }
}

static double round_trip_error(hx_type type) {
    hx_quantize(type, values, blocks, COUNT);
    hx_decode(type, blocks, decoded, COUNT);
    double sum = 0;
    for (int i = 0; i < COUNT; i++) {
        sum += pow((double)decoded[i] - values[i], 2);
    }
    return sqrt(sum / COUNT);
}

/* Of rounding to a grid that just spans each group, with scales of unlimited precision. */
static double plain_rounding_error(int group, int levels, bool is_shifted) {
    double sum = 0;
    for (const float *first = values; first < values + COUNT; first += group) {
        double low = 0;
        double high = 0;
        for (int i = 0; i < group; i++) {
            low = fmin(low, first[i]);
            high = fmax(high, first[i]);
        }
        const double step =
            is_shifted ? (high - low) / (levels - 1) : 2 * fmax(high, -low) / levels;
        for (int i = 0; i < group; i++) {
            sum += pow(remainder(first[i] - (is_shifted ? low : 0), step), 2);
        }
    }
    return sqrt(sum / COUNT);
}

static void the_search_beats_plain_rounding(void **state) {
    (void)state;
    for (int exponent = -2; exponent <= 4; exponent += 2) {
        fill_normal(pow(10, exponent));
        for (size_t i = 0; i < HX_COUNT_OF(quantizers); i++) {
            const double plain = plain_rounding_error(quantizers[i].group, quantizers[i].levels,
                                                      quantizers[i].is_shifted);
            const double error = round_trip_error(quantizers[i].type);
            if (!(error < plain)) {
                fail_msg("%s: %g against %g", hx_type_name(quantizers[i].type), error, plain);
            }
        }
    }
}

static void flat_and_lopsided_groups_survive(void **state) {
    (void)state;
    /* Every 32nd value, and the rest. */
    const float cases[][2] = {{0, 0},          {3, 3},      {-3, -3},        {5, 0},
                              {-5, 0},         {5, 4},      {-5, -4},        {65504, 0},
                              {-65504, 65504}, {1e-30F, 0}, {1e-40F, -1e-9F}};
    for (size_t c = 0; c < HX_COUNT_OF(cases); c++) {
        for (int i = 0; i < COUNT; i++) {
            values[i] = cases[c][i % 32 != 0];
        }
        for (size_t i = 0; i < HX_COUNT_OF(quantizers); i++) {
            const double step = fabsf(cases[c][0]) / (float)quantizers[i].levels;
            const double error = round_trip_error(quantizers[i].type);
            if (!(error <= step + 1e-8)) {
                fail_msg("%s, case %zu: error %g", hx_type_name(quantizers[i].type), c, error);
            }
        }
    }
}

static void random_blocks_have_the_wanted_spread(void **state) {
    (void)state;
    const double deviation = 0.02;
    for (const hx_format *format = hx_formats; format < hx_formats + hx_format_count; format++) {
        hx_random_blocks(format->type, 7, (float)deviation, COUNT, values, blocks);
        hx_decode(format->type, blocks, decoded, COUNT);
        double mean = 0;
        double energy = 0;
        for (int i = 0; i < COUNT; i++) {
            mean += decoded[i] / deviation / COUNT;
            energy += pow(decoded[i] / deviation, 2) / COUNT;
        }
        if (!(fabs(mean) < 0.02 && fabs(sqrt(energy) - 1) < 0.1)) {
            fail_msg("%s: mean %g, deviation %g", format->name, mean, sqrt(energy));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_search_beats_plain_rounding),
        cmocka_unit_test(flat_and_lopsided_groups_survive),
        cmocka_unit_test(random_blocks_have_the_wanted_spread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
