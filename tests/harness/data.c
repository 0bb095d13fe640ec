#include "data.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* What the second scale is, as a multiple of the first, where that centres the weights on 0. */
static double centre_of(hx_type type) {
    static const double CENTRES[] = {
        [HX_Q4_1] = -7.5, [HX_Q5_1] = -15.5, [HX_Q2_K] = 1.5, [HX_Q4_K] = 7.5, [HX_Q5_K] = 15.5};
    return (size_t)type < HX_COUNT_OF(CENTRES) ? CENTRES[type] : 0;
}

static void fill_blocks(hx_dice *dice, hx_type type, void *row, int64_t count, double scale) {
    const int64_t block_bytes = hx_format_of(type)->block_bytes;
    const char *end = (char *)row + hx_type_bytes(type, count);
    for (char *block = row; block < end; block += block_bytes) {
        for (int64_t i = 0; i < block_bytes; i += 8) {
            const uint64_t bits = hx_roll(dice);
            memcpy(block + i, &bits, (size_t)hx_min(block_bytes - i, 8));
        }
        const double sign = hx_roll_below(dice, 2) ? 1 : -1;
        const double own = sign * scale * hx_roll_between(dice, 0.5, 1.5);
        const double second = own * centre_of(type) * hx_roll_between(dice, 0.3, 1.7);
        hx_set_block_scales(type, block, (float)own, (float)second);
    }
}

static double spread_at_unit_scale(hx_type type) {
    enum { SAMPLE = 4096 };
    static double known[UINT8_MAX];
    if (known[type] == 0) {
        uint16_t blocks[SAMPLE];
        double values[SAMPLE];
        fill_blocks(&(hx_dice){0}, type, blocks, SAMPLE, 1);
        hx_ref_read(type, blocks, values, SAMPLE);
        known[type] = sqrt(hx_ref_dot(values, values, SAMPLE) / SAMPLE);
    }
    return known[type];
}

void hx_fill_weights(hx_dice *dice, hx_type type, void *row, int64_t count, double spread) {
    if (hx_type_is_float(type) || type == HX_F8_E4M3) {
        hx_fill_normal(dice, type, row, count, spread);
    } else {
        fill_blocks(dice, type, row, count, spread / spread_at_unit_scale(type));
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
