/* The primitives of the portable tier, in the compiler's generic vectors. They define what every
 * tier's simd.h provides. */
#ifndef HX_KERNEL_CPU_PORTABLE_SIMD_H
#define HX_KERNEL_CPU_PORTABLE_SIMD_H

#define TIER(name) hx_portable_##name
enum { LANES = 4 };

#include "kernel/cpu/vector/types.h"

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE floats splat(float value) {
    return (floats){value, value, value, value};
}

/* a * b + c, with one rounding where the tier can. */
INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

/* Gives b if either is NaN. */
INLINE floats larger(floats a, floats b) {
    return choose(a > b, a, b);
}

INLINE floats smaller(floats a, floats b) {
    return choose(a < b, a, b);
}

INLINE float sum_lanes(floats v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

INLINE void transpose(floats rows[LANES]) {
    const floats old[LANES] = {rows[0], rows[1], rows[2], rows[3]};
    for (int i = 0; i < LANES; i++) {
        rows[i] = (floats){old[0][i], old[1][i], old[2][i], old[3][i]};
    }
}

INLINE ints load_int8(const int8_t *source) {
    return (ints){source[0], source[1], source[2], source[3]};
}

INLINE floats load_bf16(const uint16_t *source) {
    return (floats)((words){source[0], source[1], source[2], source[3]} << 16);
}

INLINE floats load_f16(const uint16_t *source) {
    const words high = (words)load_bf16(source);
    const ints magnitude = (ints)((high & 0x7fffffffU) >> 3);
    const floats subnormal = __builtin_convertvector(magnitude, floats) * 0x1p-37F;
    const ints rebias = (112 << 23) + ((magnitude >= 31 << 23) & 112 << 23);
    const floats value = choose(magnitude < 1 << 23, subnormal, (floats)(magnitude + rebias));
    return (floats)((words)value | (high & 0x80000000U));
}

INLINE float half_to_float(uint16_t half) {
    return hx_f16_to_float(half);
}

INLINE void store_f16(uint16_t *target, floats v) {
    for (int i = 0; i < LANES; i++) {
        target[i] = hx_float_to_f16(v[i]);
    }
}

/* The low nibbles of 16 bytes, then their high nibbles. */
INLINE bytes32 split_nibbles(const uint8_t *source) {
    bytes16 halves[2];
    memcpy(&halves[0], source, sizeof halves[0]);
    halves[1] = halves[0] >> 4;
    bytes32 codes;
    memcpy(&codes, halves, sizeof codes);
    return codes & 15;
}

/* 16 for each of 32 bits that is set, else 0. */
INLINE bytes32 spread_bits(const uint8_t *source) {
    typedef uint64_t longs __attribute__((vector_size(32)));
    const uint64_t each = 0x0101010101010101U;
    const longs copies = {source[0] * each, source[1] * each, source[2] * each, source[3] * each};
    return (bytes32)((((copies & 0x8040201008040201U) + 0x7f * each) >> 3) & 16 * each);
}

/* Widens 16 signed bytes: the even ones, then the odd ones. */
INLINE shorts16 widen_by_parity(bytes16 source) {
    typedef int16_t shorts8 __attribute__((vector_size(16)));
    const shorts8 halves[2] = {(((shorts8)source & 255) ^ 128) - 128, (shorts8)source >> 8};
    shorts16 wide;
    memcpy(&wide, halves, sizeof wide);
    return wide;
}

/* Widens 8 unsigned bytes, twice over. */
INLINE shorts16 widen_twice(uint64_t source) {
    shorts16 wide = {0};
    for (int i = 0; i < 16; i++) {
        wide[i] = (int16_t)((source >> 8 * (i % 8)) & 255);
    }
    return wide;
}

#endif
