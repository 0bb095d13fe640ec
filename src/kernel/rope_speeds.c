#include "kernel/rope_speeds.h"

#include <math.h>

static const double FULL_TURN = 2 * M_PI;

static double ramp(double value, double zero_at, double one_at) {
    return fmin(fmax((value - zero_at) / (one_at - zero_at), 0), 1);
}

/* The fractional index of the pair that makes `turns` turns over the original context. */
static double pair_that_turns(const hx_rope_args *args, double turns) {
    const double speed = turns * FULL_TURN / (double)args->original_context;
    return -(double)args->rotary_dim / 2 * log(speed) / log(args->base);
}

/* How much of the scaling factor falls on a pair, from 0 to 1. */
static double slowed_share(const hx_rope_args *args, int64_t pair, double turns_per_position) {
    switch (args->scaling) {
    case HX_ROPE_YARN: {
        const double first = fmax(floor(pair_that_turns(args, args->fast_turns)), 0);
        const double last =
            fmin(ceil(pair_that_turns(args, args->slow_turns)), (double)args->rotary_dim - 1);
        return ramp((double)pair, first, last == first ? first + 0.001 : last);
    }
    case HX_ROPE_LLAMA3:
        return ramp(turns_per_position * (double)args->original_context, args->fast_turns,
                    args->slow_turns);
    default:
        return args->scaling == HX_ROPE_LINEAR;
    }
}

void hx_rope_speeds_of(const hx_rope_args *args, hx_rope_speeds *speeds) {
    const double ratio = pow(args->base, -2 / (double)args->rotary_dim);
    double unscaled = 1 / FULL_TURN;
    for (int64_t pair = 0; pair < args->rotary_dim / 2; pair++) {
        const double share = slowed_share(args, pair, unscaled);
        double turns = unscaled * (1 - share + share / args->factor);
        if (args->frequency_divisors) {
            turns /= args->frequency_divisors[pair];
        }
        speeds->turns[pair] = (uint64_t)((turns - floor(turns)) * 0x1p64);
        unscaled *= ratio;
    }
}
