/* How fast each RoPE pair turns, in a form that stays exact at any position. */
#ifndef HX_KERNEL_ROPE_SPEEDS_H
#define HX_KERNEL_ROPE_SPEEDS_H

#include <math.h>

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

/* What multiplies Q's heads at a position, under attention temperature tuning. */
typedef struct hx_temperature {
    float scale;
    uint32_t original_context;
} hx_temperature;

HX_SHARED hx_temperature hx_temperature_of(const hx_rope_args *args) {
    const hx_temperature temperature = {(float)args->temperature_scale,
                                        (uint32_t)args->original_context};
    return temperature;
}

HX_SHARED float hx_query_gain(hx_temperature temperature, int64_t position) {
    if (temperature.scale == 0 || position <= 0) {
        return 1;
    }
    const uint32_t contexts = (uint32_t)position / temperature.original_context;
    return fmaf(temperature.scale, logf(1 + (float)contexts), 1);
}

HX_END_C

#endif
