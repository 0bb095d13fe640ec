/* Random weights at the speed of a disk. Any bytes are a valid block, so nothing is quantized: only
 * the block's scales are set, to give the wanted spread. */
#include <math.h>
#include <string.h>

#include "convert/synthetic.h"
#include "format/format.h"
#include "kernel/random.h"

enum { SCALE_CHOICES = 16, SAMPLE_VALUES = 4096 };

/* For the formats that need more than a scale. */
typedef struct recipe {
    hx_type type;
    float centre; /* the second scale, which follows the first, as a multiple of it; 0 if none */
    void (*adjust)(uint8_t *block);
} recipe;

/* No quantizer emits -128, and kernels may count on that. */
static void avoid_lowest_code(uint8_t *block) {
    int8_t *codes = ((hx_block_q8_0 *)block)->codes;
    for (int i = 0; i < 32; i++) {
        codes[i] = (int8_t)(codes[i] == INT8_MIN ? 0 : codes[i]);
    }
}

/* In real weights a group's minimum follows its scale, so that the group is centred. */
static void pair_four_bit_scales(uint8_t *block) {
    uint8_t *packed = ((hx_block_q2_k *)block)->sub_scales;
    for (int i = 0; i < 16; i++) {
        packed[i] = (uint8_t)((packed[i] & 0x1f) | (packed[i] & 0x0e) << 4);
    }
}

static void pair_six_bit_scales(uint8_t *block) {
    uint8_t *packed = block + offsetof(hx_block_q4_k, sub_scales);
    for (int i = 0; i < 4; i++) {
        packed[4 + i] = (uint8_t)((packed[4 + i] & 0x03) | (packed[i] & 0xfc));
        packed[8 + i] = (uint8_t)((packed[8 + i] & 0x3f) | (packed[8 + i] & 0x0c) << 4);
    }
}

static const recipe recipes[] = {
    {HX_Q4_1, -7.5F, NULL},
    {HX_Q5_1, -15.5F, NULL},
    {HX_Q8_0, 0, avoid_lowest_code},
    {HX_Q2_K, 1.5F, pair_four_bit_scales},
    {HX_Q4_K, 7.5F, pair_six_bit_scales},
    {HX_Q5_K, 15.5F, pair_six_bit_scales},
};

/* Writes whole words, so up to seven bytes more than asked. */
static void random_bytes(uint64_t seed, int64_t count, uint8_t *bytes) {
    for (int64_t i = 0; i * 8 < count; i++) {
        const uint64_t word = hx_random_mix(seed, (uint64_t)i);
        memcpy(bytes + i * 8, &word, sizeof word);
    }
}

static void make_blocks(const recipe *how, uint64_t seed, float scale, int64_t count,
                        uint8_t *blocks) {
    float scales[SCALE_CHOICES];
    for (int i = 0; i < SCALE_CHOICES; i++) {
        /* Codes without a minimum reach one step further down than up: both signs even that out.
         * The sizes span an octave, so that on average a scale that is a power of two is right. */
        const float sign = how->centre == 0 && i % 2 == 1 ? -1.0F : 1.0F;
        scales[i] = sign * scale * exp2f((float)(i & ~1) / SCALE_CHOICES);
    }
    const int64_t bytes = hx_type_bytes(how->type, count);
    const int32_t block_bytes = hx_format_of(how->type)->block_bytes;
    random_bytes(seed, bytes, blocks);
    /* Each run of blocks takes every choice once, so that a short sample shows their spread. */
    uint64_t order = 0;
    for (int64_t i = 0; i * block_bytes < bytes; i++) {
        uint8_t *block = blocks + i * block_bytes;
        order = i % SCALE_CHOICES == 0 ? hx_random_mix(~seed, (uint64_t)i) : order;
        const float chosen = scales[((uint64_t)i ^ order) % SCALE_CHOICES];
        hx_set_block_scales(how->type, block, chosen, chosen * how->centre);
        if (how->adjust) {
            how->adjust(block);
        }
    }
}

/* Measured through the decoder, which spares a formula for each format. */
static float deviation_at_unit_scale(const recipe *how) {
    uint16_t blocks[SAMPLE_VALUES];
    float values[SAMPLE_VALUES];
    make_blocks(how, 0, 1, SAMPLE_VALUES, (uint8_t *)blocks);
    hx_decode(how->type, blocks, values, SAMPLE_VALUES);
    float energy = 0;
    for (int i = 0; i < SAMPLE_VALUES; i++) {
        energy += values[i] * values[i];
    }
    return sqrtf(energy / SAMPLE_VALUES);
}

static void uniform_floats(uint64_t seed, float deviation, int64_t count, float *values) {
    const float step = deviation * sqrtf(3) * 0x1p-31F;
    for (int64_t i = 0; i < count; i++) {
        values[i] = step * (float)(int32_t)hx_random_mix(seed, (uint64_t)i);
    }
}

void hx_random_blocks(hx_type type, uint64_t seed, float deviation, int64_t count, float *scratch,
                      void *blocks) {
    if (hx_type_is_float(type) || type == HX_F8_E4M3) {
        uniform_floats(seed, deviation, count, scratch);
        hx_encode(type, scratch, blocks, count);
        return;
    }
    recipe how = {.type = type};
    for (size_t i = 0; i < HX_COUNT_OF(recipes); i++) {
        how = recipes[i].type == type ? recipes[i] : how;
    }
    make_blocks(&how, seed, deviation / deviation_at_unit_scale(&how), count, blocks);
}
