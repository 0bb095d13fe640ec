/* The 8-bit float E4M3. It has no infinity, and its largest magnitude stands for NaN. */
#ifndef HX_FORMAT_FLOAT8_H
#define HX_FORMAT_FLOAT8_H

#include <math.h>

#include "format/float16.h"

#define HX_E4M3_NAN 0x7f
#define HX_E4M3_LARGEST 448.0F

/* Its bits, moved to their places in a float16, give its value over this, subnormal or not. */
#define HX_E4M3_OVER_F16 256.0F

/* Without its sign, and with NaN read as 480. */
static inline float hx_e4m3_magnitude(uint8_t bits) {
    return HX_E4M3_OVER_F16 * hx_f16_to_float((uint16_t)((bits & 0x7f) << 7));
}

static inline float hx_e4m3_to_float(uint8_t bits) {
    const float magnitude = (bits & 0x7f) == HX_E4M3_NAN ? NAN : hx_e4m3_magnitude(bits);
    return bits & 0x80 ? -magnitude : magnitude;
}

/* Rounds to nearest even, and saturates. */
static inline uint8_t hx_float_to_e4m3(float value) {
    const uint32_t sign = hx_float_bits(value) >> 24 & 0x80;
    const float magnitude = fabsf(value) > HX_E4M3_LARGEST ? HX_E4M3_LARGEST : fabsf(value);
    if (magnitude < 0x1p-6F) {
        /* Floats near 2^14 are spaced like its subnormals, so the addition does the rounding. */
        return (uint8_t)(sign | (hx_float_bits(magnitude + 0x1p14F) & 15));
    }
    const uint32_t bits = hx_float_bits(magnitude);
    const uint32_t rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return (uint8_t)(sign | (isnan(value) ? HX_E4M3_NAN : rounded - ((127 - 7) << 3)));
}

#endif
