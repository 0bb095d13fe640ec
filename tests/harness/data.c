#include "data.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/float16.h"
#include "kernel/random.h"
#include "kernel/ref/reference.h"

const hx_type hx_float_types[3] = {HX_F32, HX_F16, HX_BF16};
const hx_type hx_cache_types[4] = {HX_F16, HX_BF16, HX_Q8_0, HX_Q4_0};

uint64_t hx_roll(hx_dice *dice) {
    return hx_random_mix(dice->key, dice->rolls++);
}

int64_t hx_roll_below(hx_dice *dice, int64_t limit) {
    return (int64_t)(hx_roll(dice) % (uint64_t)limit);
}

double hx_roll_between(hx_dice *dice, double low, double high) {
    return low + (high - low) * (double)(int64_t)(hx_roll(dice) >> 11) * 0x1p-53;
}

double hx_roll_normal(hx_dice *dice) {
    const uint64_t bits = hx_roll(dice);
    const uint64_t sum =
        (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return ((double)(int64_t)sum - 2 * 0xffff) * (sqrt(3) / 0x10000);
}

void hx_fill_normal(hx_dice *dice, hx_type type, void *row, int64_t count, double spread) {
    double values[HX_MAX_BLOCK_VALUES];
    for (int64_t start = 0; start < count; start += HX_MAX_BLOCK_VALUES) {
        const int64_t length = hx_min(count - start, HX_MAX_BLOCK_VALUES);
        for (int64_t i = 0; i < length; i++) {
            values[i] = spread * hx_roll_normal(dice);
        }
        hx_ref_write(type, values, (char *)row + hx_type_bytes(type, start), length);
    }
}

/* Where a block keeps its float16 scales, and what they must be for weights centred on 0. */
typedef struct block_scales {
    size_t scale_at;
    double spread; /* of the weights, when the scale is 1 */
    size_t minimum_at;
    double minimum; /* likewise; 0 if the format has none */
} block_scales;

#define SCALES_Q4_0 offsetof(hx_block_q4_0, scale), 4.6, 0, 0
#define SCALES_Q4_1 offsetof(hx_block_q4_1, scale), 5.5, offsetof(hx_block_q4_1, offset), -7.5
#define SCALES_Q5_0 offsetof(hx_block_q5_0, scale), 9.2, 0, 0
#define SCALES_Q5_1 offsetof(hx_block_q5_1, scale), 11, offsetof(hx_block_q5_1, offset), -15.5
#define SCALES_Q8_0 offsetof(hx_block_q8_0, scale), 74, 0, 0
#define SCALES_Q2_K offsetof(hx_block_q2_k, scale), 14, offsetof(hx_block_q2_k, min_scale), 1.5
#define SCALES_Q3_K offsetof(hx_block_q3_k, scale), 43, 0, 0
#define SCALES_Q4_K offsetof(hx_block_q4_k, scale), 260, offsetof(hx_block_q4_k, min_scale), 7.5
#define SCALES_Q5_K offsetof(hx_block_q5_k, scale), 530, offsetof(hx_block_q5_k, min_scale), 15.5
#define SCALES_Q6_K offsetof(hx_block_q6_k, scale), 1370, 0, 0

#define SCALES_OF(NAME, name, values) [HX_##NAME] = {SCALES_##NAME},
static const block_scales SCALES[] = {HX_QUANTIZED_FORMATS(SCALES_OF)};

static void put_half(char *where, double value) {
    const uint16_t half = hx_float_to_f16((float)value);
    memcpy(where, &half, sizeof half);
}

void hx_fill_weights(hx_dice *dice, hx_type type, void *row, int64_t count, double spread) {
    if (hx_type_is_float(type)) {
        hx_fill_normal(dice, type, row, count, spread);
        return;
    }
    const block_scales *scales = &SCALES[type];
    const int64_t block_bytes = hx_format_of(type)->block_bytes;
    const char *end = (char *)row + hx_type_bytes(type, count);
    for (char *block = row; block < end; block += block_bytes) {
        for (int64_t i = 0; i < block_bytes; i += 8) {
            const uint64_t bits = hx_roll(dice);
            memcpy(block + i, &bits, (size_t)hx_min(block_bytes - i, 8));
        }
        const double sign = hx_roll_below(dice, 2) ? 1 : -1;
        const double scale = sign * spread / scales->spread * hx_roll_between(dice, 0.5, 1.5);
        put_half(block + scales->scale_at, scale);
        if (scales->minimum != 0) {
            put_half(block + scales->minimum_at,
                     scale * scales->minimum * hx_roll_between(dice, 0.3, 1.7));
        }
    }
}

void hx_fill_shuffled(hx_dice *dice, int32_t *numbers, int64_t count) {
    for (int32_t i = 0; i < count; i++) {
        const int64_t other = hx_roll_below(dice, i + 1);
        numbers[i] = i;
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
}

double hx_rounding_of(hx_type type) {
    return type == HX_F16 ? 0x1p-11 : type == HX_BF16 ? 0x1p-8 : 0x1p-24;
}

void *hx_must_allocate(size_t bytes) {
    void *memory = calloc(bytes > 0 ? bytes : 1, 1);
    if (!memory) {
        fprintf(stderr, "could not allocate %zu bytes\n", bytes);
        exit(1);
    }
    return memory;
}

void hx_must(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(1);
    }
}
