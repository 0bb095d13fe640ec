/* The primitives of the portable tier, in the compiler's generic vectors. They define what every
 * tier's simd.h provides. */
#ifndef HX_KERNEL_CPU_PORTABLE_SIMD_H
#define HX_KERNEL_CPU_PORTABLE_SIMD_H

#define TIER(name) hx_portable_##name
/* With a dot product, a tier has dot_bytes in place of multiply_bytes and multiply_signed_bytes. */
#define HAS_DOT 0
enum { LANES = 4, REGISTERS = 16, UNSIGNED_DOT = 0 };

#include "kernel/cpu/vector/types.h"

/* ---- Floats --------------------------------------------------------------------------------- */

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

INLINE float largest_lane(floats v) {
    const floats two = larger(v, (floats){v[2], v[3], v[0], v[1]});
    return two[0] > two[1] ? two[0] : two[1];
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

/* Converts the float16 in the low (0) or high (1) half of each lane. */
INLINE floats widen_f16(words pairs, int which) {
    const words high = which ? pairs & 0xffff0000U : pairs << 16;
    const ints magnitude = (ints)((high & 0x7fffffffU) >> 3);
    const floats subnormal = __builtin_convertvector(magnitude, floats) * 0x1p-37F;
    const ints rebias = (112 << 23) + ((magnitude >= 31 << 23) & 112 << 23);
    const floats value = choose(magnitude < 1 << 23, subnormal, (floats)(magnitude + rebias));
    return (floats)((words)value | (high & 0x80000000U));
}

INLINE floats load_f16(const uint16_t *source) {
    return widen_f16((words)load_bf16(source), 1);
}

/* 8-bit floats, over HX_E4M3_OVER_F16: a sign-extended byte is one shift and a mask from that as a
 * float16. NaN becomes 480. */
INLINE floats load_e4m3(const int8_t *source) {
    return widen_f16((words)load_int8(source) << 7 & 0xbf80, 0);
}

INLINE float half_to_float(uint16_t half) {
    return hx_f16_to_float(half);
}

INLINE void store_f16(uint16_t *target, floats v) {
    for (int i = 0; i < LANES; i++) {
        target[i] = hx_float_to_f16(v[i]);
    }
}

/* ---- Integers ------------------------------------------------------------------------------- */

/* Reads 16 bytes at `offset` in each row. Lane r of out[i] is word i of row r. */
INLINE void load_across(const char *const rows[LANES], int64_t offset, words out[4]) {
    floats square[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        memcpy(&square[lane], rows[lane] + offset, sizeof square[lane]);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < 4; i++) {
        out[i] = (words)square[i];
    }
}

/* Widens two of each lane's four bytes. If they can't be negative, a tier may save a step. */
INLINE shorts pick_bytes(words source, int first, int second, bool may_be_negative) {
    (void)may_be_negative;
    const words low = (source >> 8 * first & 255) << 8;
    return (shorts)(low | source >> 8 * second << 24) >> 8;
}

/* Replaces each byte, from 0 to 15, with that entry of a table. Inlined into the unrolled kernels,
 * this would take the compiler minutes. */
static __attribute__((noinline, unused)) words look_up(const int8_t table[16], words nibbles) {
    words found = {0};
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t word = 0;
        UNROLLED for (int shift = 0; shift < 32; shift += 8) {
            word |= (uint32_t)(uint8_t)table[nibbles[lane] >> shift & 15] << shift;
        }
        found[lane] = word;
    }
    return found;
}

/* The entry that each lane names, in a table of 32-bit words. */
INLINE words gather(const void *table, words index) {
    return gather_by_lane(table, index);
}

INLINE shorts even_bytes(words source) {
    return (shorts)(source << 8 & 0xff00ff00U) >> 8;
}

/* Sums of two neighbouring products of signed bytes. No input is -128. */
INLINE shorts multiply_signed_bytes(words codes, words inputs) {
    return even_bytes(codes) * even_bytes(inputs) + ((shorts)codes >> 8) * ((shorts)inputs >> 8);
}

/* The same for codes that are not negative. */
INLINE shorts multiply_bytes(words codes, words inputs) {
    return ((shorts)codes & 255) * even_bytes(inputs) +
           ((shorts)codes >> 8) * ((shorts)inputs >> 8);
}

/* Adds each lane's two products to `sum`. */
INLINE ints dot_shorts(ints sum, shorts a, shorts b) {
    const ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
    return sum + low + ((ints)a >> 16) * ((ints)b >> 16);
}

/* Keeps the compiler from regrouping a sum, where that would take more registers than there are. */
INLINE words pinned(words sum) {
    return sum;
}

#endif
