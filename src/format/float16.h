/* Portable conversions between float and the two 16-bit types. Narrowing rounds to nearest even. */
#ifndef HX_FORMAT_FLOAT16_H
#define HX_FORMAT_FLOAT16_H

#include <stdint.h>
#include <string.h>

static inline uint32_t hx_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float hx_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float hx_f16_to_float(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    const uint32_t magnitude = half & 0x7fffU;
    if (magnitude < 0x0400U) {
        return hx_bits_float(sign | hx_float_bits((float)magnitude * 0x1p-24F));
    }
    const uint32_t rebias = magnitude >= 0x7c00U ? 255 - 31 : 127 - 15;
    return hx_bits_float(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t hx_float_to_f16(float value) {
    const uint32_t sign = (hx_float_bits(value) >> 16) & 0x8000U;
    const uint32_t magnitude = hx_float_bits(value) & 0x7fffffffU;
    if (magnitude >= hx_float_bits(65536.0F)) {
        return (uint16_t)(sign | (magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U));
    }
    if (magnitude < hx_float_bits(0x1p-14F)) {
        /* Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding. */
        const float shifted = hx_bits_float(magnitude) + 0.5F;
        return (uint16_t)(sign | (hx_float_bits(shifted) - hx_float_bits(0.5F)));
    }
    const uint32_t rounded = magnitude + 0xfffU + ((magnitude >> 13) & 1U);
    return (uint16_t)(sign | ((rounded - ((127U - 15U) << 23)) >> 13));
}

static inline float hx_bf16_to_float(uint16_t value) {
    return hx_bits_float((uint32_t)value << 16);
}

static inline uint16_t hx_float_to_bf16(float value) {
    const uint32_t bits = hx_float_bits(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) {
        return (uint16_t)((bits >> 16) | 0x40U);
    }
    return (uint16_t)((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

#endif
