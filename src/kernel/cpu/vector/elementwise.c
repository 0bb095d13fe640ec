/* Arithmetic on arrays of floats. A value gets the same bits wherever it stands in its array. */
#include <math.h>

#include "kernel/cpu/vector/vector.h"
#include "kernel/shapes.h"

static void scale(float *out, const float *x, float factor, const float *weights, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const floats scaled = load_up_to(x + i, count - i, 0) * factor;
        store_up_to(out + i, weights ? scaled * load_up_to(weights + i, count - i, 0) : scaled,
                    count - i);
    }
}

static void mix(float *y, float a, const float *x, float b, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const floats kept = load_up_to(y + i, count - i, 0) * a;
        store_up_to(y + i, multiply_add(load_up_to(x + i, count - i, 0), splat(b), kept),
                    count - i);
    }
}

/* Coefficients from the highest power down. */
INLINE floats polynomial(floats x, const float *coefficients, int count) {
    floats sum = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) {
        sum = multiply_add(sum, x, splat(coefficients[i]));
    }
    return sum;
}

/* e^x as 2^n e^r, with r within ln(2) / 2 of 0. It is 0 where it would be subnormal, and stops
 * growing just short of overflow. NaN comes through. */
INLINE floats exponential(floats x) {
    static const float TAYLOR[] = {1 / 5040.0F, 1 / 720.0F, 1 / 120.0F, 1 / 24.0F,
                                   1 / 6.0F,    1 / 2.0F,   1,          1};
    const float lowest = -87;
    const float rounder = 0x1.8p23F + 127; /* leaves n's biased exponent in the low bits */
    const floats clamped = larger(splat(lowest), smaller(splat(88), x));
    const floats shifted = multiply_add(clamped, splat((float)M_LOG2E), splat(rounder));
    const floats n = shifted - rounder;
    /* ln 2 in two parts, the first short enough for an exact product. */
    const floats r =
        multiply_add(n, splat(-0x1.7f7d1cp-20F), multiply_add(n, splat(-0x1.62e4p-1F), clamped));
    const floats power = (floats)(((ints)shifted & 255) << 23);
    return (floats)((ints)(polynomial(r, TAYLOR, HX_COUNT_OF(TAYLOR)) * power) & ~(x < lowest));
}

static float exponentiate(float *out, const float *x, float largest, float factor, int64_t count) {
    floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const floats values =
            exponential((load_up_to(x + i, count - i, -INFINITY) - largest) * factor);
        store_up_to(out + i, values, count - i);
        sums += values;
    }
    return sum_lanes(sums);
}

/* cap * tanh(x / cap). Near 0, the form with the exponential would cancel its own digits. */
INLINE floats capped(floats x, float cap) {
    static const float TANH_OVER_Y[] = {62 / 2835.0F, -17 / 315.0F, 2 / 15.0F, -1 / 3.0F, 1};
    const floats y = x / cap;
    const floats near = y * polynomial(y * y, TANH_OVER_Y, HX_COUNT_OF(TANH_OVER_Y));
    const floats far = 1 - 2 / (1 + exponential(y + y));
    return cap * choose(y * y < 0.0625F, near, far);
}

/* Every activation has a sigmoid in it, GELU because (1 + tanh(y)) / 2 = sigmoid(2 y). */
static void activate(hx_activation activation, float *gate, const float *up, int64_t count) {
    const float slope = (float)(2 * sqrt(2 / M_PI));
    const floats limit = splat(HX_CLAMPED_LIMIT);
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = load_up_to(gate + i, count - i, 0);
        floats factor = load_up_to(up + i, count - i, 0);
        floats drive = x;
        if (activation == HX_ACTIVATION_GELU) {
            drive = slope * x * (1 + 0.044715F * x * x);
        } else if (activation == HX_ACTIVATION_CLAMPED_SILU) {
            x = smaller(limit, x);
            drive = HX_CLAMPED_SLOPE * x;
            factor = 1 + larger(-limit, smaller(limit, factor));
        } else if (activation == HX_ACTIVATION_SIGMOID) {
            x = splat(1);
        } else if (activation == HX_ACTIVATION_CAPPED_SILU) {
            x = capped(x, HX_GATE_CAP);
            factor = capped(factor, HX_UP_CAP);
        }
        store_up_to(gate + i, x / (1 + exponential(-drive)) * factor, count - i);
    }
}

static void soft_cap(float *x, float cap, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        store_up_to(x + i, capped(load_up_to(x + i, count - i, 0), cap), count - i);
    }
}

INLINE void rotate_pairs(float *x, int64_t stride, int64_t apart, const float *restrict cosines,
                         const float *restrict sines, int64_t pairs) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        const float first = x[pair * stride];
        const float second = x[pair * stride + apart];
        x[pair * stride] = first * cosines[pair] - second * sines[pair];
        x[pair * stride + apart] = first * sines[pair] + second * cosines[pair];
    }
}

static void rotate(hx_rope_pairing pairing, float *x, const float *cosines, const float *sines,
                   int64_t pairs) {
    if (pairing == HX_ROPE_NEOX) {
        rotate_pairs(x, 1, pairs, cosines, sines, pairs);
    } else {
        rotate_pairs(x, 2, 1, cosines, sines, pairs);
    }
}

void TIER(fill_elementwise)(hx_cpu_table *table) {
    table->scale = scale;
    table->mix = mix;
    table->exponentiate = exponentiate;
    table->activate = activate;
    table->soft_cap = soft_cap;
    table->rotate = rotate;
}
