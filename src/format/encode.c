/* Quick encoders, for activations and the KV cache. */
#include <math.h>

#include "format/float8.h"
#include "format/format.h"

/* The value of largest magnitude, with its sign; the first among equals. */
static float extreme_of_block(const float *values) {
    float extreme = 0;
    for (int i = 0; i < 32; i++) {
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    }
    return extreme;
}

/* Also turns NaN into a number, which a cast to an integer must not see. */
static float clamp(float value, float low, float high) {
    return value > low ? (value < high ? value : high) : low;
}

static void encode_q8_0(const float *values, hx_block_q8_0 *block) {
    const float scale = fabsf(extreme_of_block(values)) / 127;
    const float inverse = scale != 0 ? 1 / scale : 0;
    block->scale = hx_float_to_f16(scale);
    for (int i = 0; i < 32; i++) {
        block->codes[i] = (int8_t)roundf(clamp(values[i] * inverse, -127, 127));
    }
}

/* Codes reach -8 but only +7, so the value of largest magnitude maps to -8. */
static void encode_q4_0(const float *values, hx_block_q4_0 *block) {
    const float scale = extreme_of_block(values) / -8;
    const float inverse = scale != 0 ? 1 / scale : 0;
    block->scale = hx_float_to_f16(scale);
    for (int i = 0; i < 16; i++) {
        const int low = (int)clamp(values[i] * inverse + 8.5F, 0, 15);
        const int high = (int)clamp(values[i + 16] * inverse + 8.5F, 0, 15);
        block->nibbles[i] = (uint8_t)(low | high << 4);
    }
}

/* Magic-number rounding, which unlike rintf needs no SSE4 to be vectorized. */
static float nearest_q4_0_code(float value) {
    return (clamp(value, -8, 7) + 0x1.8p23F) - 0x1.8p23F;
}

/* With given codes q, the best scale is x.q / q.q, and it leaves x.x - (x.q)^2 / q.q. */
static void fit_q4_0(const float *values, hx_block_q4_0 *block) {
    const float extreme = extreme_of_block(values);
    float inverses[HX_FIT_TRIALS];
    float products[HX_FIT_TRIALS] = {0};
    float squares[HX_FIT_TRIALS] = {0};
    for (int trial = 0; trial < HX_FIT_TRIALS; trial++) {
        inverses[trial] = extreme != 0 ? hx_extreme_code(trial) / extreme : 0;
    }
    for (int i = 0; i < 32; i++) {
        for (int trial = 0; trial < HX_FIT_TRIALS; trial++) {
            const float code = nearest_q4_0_code(values[i] * inverses[trial]);
            products[trial] += values[i] * code;
            squares[trial] += code * code;
        }
    }
    int best = 0;
    for (int trial = 1; trial < HX_FIT_TRIALS; trial++) {
        const float own = products[trial] * products[trial] * squares[best];
        best = own > products[best] * products[best] * squares[trial] ? trial : best;
    }
    block->scale = hx_float_to_f16(products[best] / fmaxf(squares[best], 1));
    for (int i = 0; i < 16; i++) {
        const int low = 8 + (int)nearest_q4_0_code(values[i] * inverses[best]);
        const int high = 8 + (int)nearest_q4_0_code(values[i + 16] * inverses[best]);
        block->nibbles[i] = (uint8_t)(low | high << 4);
    }
}

void hx_encode_fitted(hx_type type, const float *values, void *blocks, int64_t count) {
    if (type != HX_Q4_0) {
        hx_encode(type, values, blocks, count);
        return;
    }
    for (int64_t i = 0; i < count / 32; i++) {
        fit_q4_0(values + 32 * i, (hx_block_q4_0 *)blocks + i);
    }
}

void hx_encode(hx_type type, const float *values, void *blocks, int64_t count) {
    uint16_t *halves = blocks;
    switch (type) {
    case HX_F16:
        for (int64_t i = 0; i < count; i++) {
            halves[i] = hx_float_to_f16(values[i]);
        }
        break;
    case HX_BF16:
        for (int64_t i = 0; i < count; i++) {
            halves[i] = hx_float_to_bf16(values[i]);
        }
        break;
    case HX_F8_E4M3:
        for (int64_t i = 0; i < count; i++) {
            ((uint8_t *)blocks)[i] = hx_float_to_e4m3(values[i]);
        }
        break;
    case HX_Q8_0:
        for (int64_t i = 0; i < count / 32; i++) {
            encode_q8_0(values + 32 * i, (hx_block_q8_0 *)blocks + i);
        }
        break;
    case HX_Q4_0:
        for (int64_t i = 0; i < count / 32; i++) {
            encode_q4_0(values + 32 * i, (hx_block_q4_0 *)blocks + i);
        }
        break;
    default:
        memmove(blocks, values, (size_t)count * sizeof *values);
    }
}

#define SCALE_OFFSET(NAME, name, values) [HX_##NAME] = offsetof(hx_block_##name, scale),

void hx_set_block_scales(hx_type type, void *block, float scale, float second) {
    static const uint8_t OFFSETS[] = {HX_QUANTIZED_FORMATS(SCALE_OFFSET)};
    void *field = (char *)block + OFFSETS[type];
    if (type == HX_MXFP4) {
        *(uint8_t *)field = (uint8_t)(hx_float_bits(2 * scale) >> 23);
        return;
    }
    if (type == HX_NVFP4) { /* their old bits spread the four about `scale` */
        for (uint8_t *own = field; own < (uint8_t *)field + 4; own++) {
            *own = hx_float_to_e4m3(fabsf(scale) * (0.5F + (float)*own / UINT8_MAX));
        }
        return;
    }
    hx_half *halves = field;
    const hx_half bits = hx_float_to_f16(scale);
    if (type == HX_IQ1_M) {
        for (int i = 0; i < 4; i++) {
            halves[i] = (hx_half)((halves[i] & 0xfff) | bits >> 4 * i << 12);
        }
        return;
    }
    halves[0] = bits;
    if (second != 0) {
        halves[1] = hx_float_to_f16(second);
    }
}
