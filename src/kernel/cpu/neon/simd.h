/* The primitives of portable/simd.h, in NEON with the dot product. */
#ifndef HX_KERNEL_CPU_NEON_SIMD_H
#define HX_KERNEL_CPU_NEON_SIMD_H

#include <arm_neon.h>

#define TIER(name) hx_neon_##name
#define HAS_DOT 1
enum { LANES = 4, REGISTERS = 32, UNSIGNED_DOT = 0 };

#include "kernel/cpu/vector/types.h"

/* ---- Floats --------------------------------------------------------------------------------- */

INLINE floats splat(float value) {
    return vdupq_n_f32(value);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return vbslq_f32((words)mask, yes, no);
}

/* The instructions of these names treat NaN otherwise. */
INLINE floats larger(floats a, floats b) {
    return choose(a > b, a, b);
}

INLINE floats smaller(floats a, floats b) {
    return choose(a < b, a, b);
}

INLINE float sum_lanes(floats v) {
    return vaddvq_f32(v);
}

INLINE float largest_lane(floats v) {
    return vmaxvq_f32(v);
}

INLINE void transpose(floats rows[LANES]) {
    const float64x2_t even_a = (float64x2_t)vtrn1q_f32(rows[0], rows[1]);
    const float64x2_t even_b = (float64x2_t)vtrn1q_f32(rows[2], rows[3]);
    const float64x2_t odd_a = (float64x2_t)vtrn2q_f32(rows[0], rows[1]);
    const float64x2_t odd_b = (float64x2_t)vtrn2q_f32(rows[2], rows[3]);
    rows[0] = (floats)vzip1q_f64(even_a, even_b);
    rows[1] = (floats)vzip1q_f64(odd_a, odd_b);
    rows[2] = (floats)vzip2q_f64(even_a, even_b);
    rows[3] = (floats)vzip2q_f64(odd_a, odd_b);
}

INLINE ints load_int8(const int8_t *source) {
    uint32_t four;
    memcpy(&four, source, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

INLINE floats load_bf16(const uint16_t *source) {
    return (floats)vshll_n_u16(vld1_u16(source), 16);
}

INLINE floats widen_f16(words pairs, int which) {
    return vcvt_f32_f16((float16x4_t)(which ? vshrn_n_u32(pairs, 16) : vmovn_u32(pairs)));
}

INLINE floats load_f16(const uint16_t *source) {
    return vcvt_f32_f16((float16x4_t)vld1_u16(source));
}

INLINE floats load_e4m3(const int8_t *source) {
    uint32_t four;
    memcpy(&four, source, sizeof four);
    const uint16x4_t moved = (uint16x4_t)vget_low_s16(vshll_n_s8(vcreate_s8(four), 7));
    return vcvt_f32_f16((float16x4_t)(moved & 0xbf80));
}

INLINE float half_to_float(uint16_t half) {
    return vcvt_f32_f16((float16x4_t)vdup_n_u16(half))[0];
}

INLINE void store_f16(uint16_t *target, floats v) {
    vst1_u16(target, (uint16x4_t)vcvt_f16_f32(v));
}

/* ---- Integers ------------------------------------------------------------------------------- */

INLINE void load_across(const char *const rows[LANES], int64_t offset, words out[4]) {
    floats square[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        square[lane] = (floats)vld1q_u8((const uint8_t *)rows[lane] + offset);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < 4; i++) {
        out[i] = (words)square[i];
    }
}

INLINE shorts pick_bytes(words source, int first, int second, bool may_be_negative) {
    (void)may_be_negative;
    const words places = (words){0, 4, 8, 12} * 0x00010001 + (uint32_t)(first | second << 16);
    return (shorts)vqtbl1q_u8((uint8x16_t)source, (uint8x16_t)(places << 8)) >> 8;
}

INLINE words look_up(const int8_t table[16], words nibbles) {
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)nibbles);
}

INLINE words gather(const void *table, words index) {
    return gather_by_lane(table, index);
}

/* Adds each lane's four products of signed bytes to `sum`. */
INLINE ints dot_bytes(ints sum, words codes, words inputs) {
    return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)inputs);
}

INLINE ints dot_shorts(ints sum, shorts a, shorts b) {
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE words pinned(words sum) {
    return sum;
}

#endif
