/* Fits a grid to each group, rounds the grids to what the block can store, and packs the codes. */
#include "convert/quantize.h"

#include <math.h>

#include "convert/grid.h"
#include "format/float16.h"
#include "format/format.h"

/* Stores a scale as float16, and gives the value that a decoder will see. */
static float store_half(float value, hx_half *half) {
    *half = hx_float_to_f16(fminf(fmaxf(value, -65504), 65504));
    return hx_f16_to_float(*half);
}

/* Ors bits `shift` to `shift + width` of each code into a plane, where each run of `run` bytes
 * takes first the lowest field of every byte, then the next. */
static void pack_plane(const uint8_t *codes, int count, int shift, int width, int run,
                       uint8_t *plane) {
    for (const uint8_t *end = codes + count; codes < end; plane += run) {
        for (int field = 0; field < 8; field += width, codes += run) {
            for (int i = 0; i < run; i++) {
                plane[i] |= (uint8_t)((codes[i] >> shift & ((1 << width) - 1)) << field);
            }
        }
    }
}

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

static void pack_five_bits(const hx_group *group, hx_grid grid, uint8_t *nibbles,
                           uint8_t *fifth_bits) {
    uint8_t codes[32];
    hx_grid_codes(group, grid, codes);
    pack_plane(codes, 32, 0, 4, 16, nibbles);
    pack_plane(codes, 32, 4, 1, 1, fifth_bits);
}

static void quantize_q5_0(const float *values, hx_block_q5_0 *block) {
    const hx_group group = hx_group_of(values, 32, -16, 15);
    const hx_grid grid = {store_half(hx_fit_centred_grid(&group).step, &block->scale), 0};
    pack_five_bits(&group, grid, block->nibbles, block->fifth_bits);
}

static void quantize_q5_1(const float *values, hx_block_q5_1 *block) {
    const hx_group group = hx_group_of(values, 32, 0, 31);
    const hx_grid ideal = hx_fit_shifted_grid(&group);
    const hx_grid grid = {store_half(ideal.step, &block->scale),
                          store_half(ideal.origin, &block->offset)};
    pack_five_bits(&group, grid, block->nibbles, block->fifth_bits);
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

/* A group's grid in whole multiples of the block's. */
typedef struct multiples {
    int step;
    int origin;
} multiples;

static hx_grid multiply(hx_grid unit, multiples times) {
    return (hx_grid){unit.step * (float)times.step, unit.origin * (float)times.origin};
}

static int multiple_below(float value, float unit, int low, int high) {
    return unit != 0 ? (int)fminf(fmaxf(floorf(value / unit), (float)low), (float)high) : 0;
}

/* The nearest multiples are not always the best, so this tries those on both sides. */
static multiples round_grid(const hx_group *group, hx_grid ideal, hx_grid unit, int low, int high) {
    const multiples below = {multiple_below(ideal.step, unit.step, low, high - 1),
                             multiple_below(ideal.origin, unit.origin, low, high - 1)};
    multiples best = below;
    float least_error = INFINITY;
    for (int corner = 0; corner < (unit.origin != 0 ? 4 : 2); corner++) {
        const multiples next = {below.step + corner % 2, below.origin + corner / 2};
        const float error = hx_grid_error(group, multiply(unit, next));
        if (error < least_error) {
            least_error = error;
            best = next;
        }
    }
    return best;
}

static void pack_six_bit_scales(multiples times, int group, uint8_t *packed) {
    if (group < 4) {
        packed[group] |= (uint8_t)times.step;
        packed[4 + group] |= (uint8_t)times.origin;
    } else {
        packed[group - 4] |= (uint8_t)(times.step >> 4 << 6);
        packed[group] |= (uint8_t)(times.origin >> 4 << 6);
        packed[group + 4] = (uint8_t)((times.step & 15) | (times.origin & 15) << 4);
    }
}

/* What Q4_K and Q5_K share: eight groups, each with a 6-bit step and minimum. */
static void fit_eight_groups(const float *values, int highest_code, hx_half *scale,
                             hx_half *min_scale, uint8_t *sub_scales, uint8_t *codes) {
    hx_group groups[8];
    hx_grid ideals[8];
    hx_grid widest = {0, 0};
    for (int i = 0; i < 8; i++) {
        groups[i] = hx_group_of(values + 32 * i, 32, 0, highest_code);
        ideals[i] = hx_fit_shifted_grid(&groups[i]);
        widest.step = fmaxf(widest.step, ideals[i].step);
        widest.origin = fminf(widest.origin, ideals[i].origin);
    }
    const hx_grid unit = {store_half(widest.step / 63, scale),
                          -store_half(-widest.origin / 63, min_scale)};
    for (int i = 0; i < 8; i++) {
        const multiples times = round_grid(&groups[i], ideals[i], unit, 0, 63);
        pack_six_bit_scales(times, i, sub_scales);
        hx_grid_codes(&groups[i], multiply(unit, times), codes + 32 * i);
    }
}

static void quantize_q4_k(const float *values, hx_block_q4_k *block) {
    uint8_t codes[256];
    fit_eight_groups(values, 15, &block->scale, &block->min_scale, block->sub_scales, codes);
    pack_plane(codes, 256, 0, 4, 32, block->nibbles);
}

static void quantize_q5_k(const float *values, hx_block_q5_k *block) {
    uint8_t codes[256];
    fit_eight_groups(values, 31, &block->scale, &block->min_scale, block->sub_scales, codes);
    pack_plane(codes, 256, 0, 4, 32, block->nibbles);
    pack_plane(codes, 256, 4, 1, 32, block->fifth_bits);
}

static void quantize_q6_k(const float *values, hx_block_q6_k *block) {
    hx_group groups[16];
    hx_grid ideals[16];
    float widest = 0;
    for (int i = 0; i < 16; i++) {
        groups[i] = hx_group_of(values + 16 * i, 16, -32, 31);
        ideals[i] = hx_fit_centred_grid(&groups[i]);
        widest = fabsf(ideals[i].step) > fabsf(widest) ? ideals[i].step : widest;
    }
    const hx_grid unit = {store_half(widest / INT8_MIN, &block->scale), 0};
    uint8_t codes[256];
    for (int i = 0; i < 16; i++) {
        const multiples times = round_grid(&groups[i], ideals[i], unit, INT8_MIN, INT8_MAX);
        block->sub_scales[i] = (int8_t)times.step;
        hx_grid_codes(&groups[i], multiply(unit, times), codes + 16 * i);
    }
    pack_plane(codes, 256, 0, 4, 64, block->nibbles);
    pack_plane(codes, 256, 4, 2, 32, block->high_pairs);
}

#define QUANTIZE_CASE(NAME, name, block_values)                                                    \
    case HX_##NAME:                                                                                \
        memset(blocks, 0, (size_t)hx_type_bytes(type, count));                                     \
        for (int64_t i = 0; i < count / (block_values); i++) {                                     \
            quantize_##name(values + i * (block_values), (hx_block_##name *)blocks + i);           \
        }                                                                                          \
        break

void hx_quantize(hx_type type, const float *values, void *blocks, int64_t count) {
    switch (type) {
        QUANTIZE_CASE(Q5_0, q5_0, 32);
        QUANTIZE_CASE(Q5_1, q5_1, 32);
        QUANTIZE_CASE(Q4_K, q4_k, 256);
        QUANTIZE_CASE(Q5_K, q5_k, 256);
        QUANTIZE_CASE(Q6_K, q6_k, 256);
    default: /* Q8_0 is fine enough for plain rounding, which gives the same bits as other tools */
        hx_encode(type, values, blocks, count);
    }
}
