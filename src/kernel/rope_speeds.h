/* How fast each RoPE pair turns, in a form that stays exact at any position. */
#ifndef HX_KERNEL_ROPE_SPEEDS_H
#define HX_KERNEL_ROPE_SPEEDS_H

#include "kernel/shapes.h"

HX_BEGIN_C

/* Turns per position, in units of 2^-64. Multiplying by a position wraps whole turns away for
 * free, where a float32 angle would lose a hundredth of a radian by position one million. */
typedef struct hx_rope_speeds {
    uint64_t turns[HX_MAX_ROTARY_DIM / 2];
} hx_rope_speeds;

/* Fills the first rotary_dim / 2 speeds from checked arguments. */
void hx_rope_speeds_of(const hx_rope_args *args, hx_rope_speeds *speeds);

/* The angle at a position, in turns from -1/2 to 1/2. */
HX_SHARED float hx_rope_turns(uint64_t speed, int64_t position) {
    return (float)(int32_t)((speed * (uint64_t)position) >> 32) * 0x1p-32F;
}

HX_END_C

#endif
