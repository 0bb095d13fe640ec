/* Each fit tries a range of grids around the one that just spans the values. A trial rounds the
 * values to codes, then solves for the grid that suits those codes best by least squares. */
#include "convert/grid.h"

#include <math.h>
#include <stdbool.h>

/* Sums are kept in lanes so that compilers can vectorize them without reordering. */
enum { LANES = 4, TRIALS = 15 };

/* Float16 scales can't express anything smaller. */
static const float NEGLIGIBLE = 1e-12F;

/* Weighted sums of a group's codes, their squares, and their products with the values. */
typedef struct moments {
    float codes;
    float squares;
    float products;
} moments;

static float sum_of_lanes(const float *lanes) {
    return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

static void round_to_codes(const hx_group *group, hx_grid grid, float *restrict codes) {
    const float inverse = fabsf(grid.step) > NEGLIGIBLE ? 1 / grid.step : 0;
    const float low = group->lowest_code;
    const float high = group->highest_code;
    for (int i = 0; i < group->count; i++) {
        /* Floats of this size have no fraction, so the addition rounds. */
        const float code = (group->values[i] - grid.origin) * inverse + 0x1.8p23F - 0x1.8p23F;
        const float raised = code > low ? code : low;
        codes[i] = raised < high ? raised : high;
    }
}

static moments moments_of(const hx_group *group, hx_grid grid) {
    float codes[HX_MAX_GROUP_VALUES] = {0};
    float sums[3][LANES] = {{0}};
    round_to_codes(group, grid, codes);
    for (int start = 0; start < group->count; start += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            const int i = start + lane;
            const float weighted = group->weights[i] * codes[i];
            sums[0][lane] += weighted;
            sums[1][lane] += weighted * codes[i];
            sums[2][lane] += weighted * group->values[i];
        }
    }
    return (moments){sum_of_lanes(sums[0]), sum_of_lanes(sums[1]), sum_of_lanes(sums[2])};
}

float hx_grid_error(const hx_group *group, hx_grid grid) {
    float codes[HX_MAX_GROUP_VALUES] = {0};
    float sums[LANES] = {0};
    round_to_codes(group, grid, codes);
    for (int start = 0; start < group->count; start += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            const int i = start + lane;
            const float error = grid.step * codes[i] + grid.origin - group->values[i];
            sums[lane] += group->weights[i] * error * error;
        }
    }
    return sum_of_lanes(sums);
}

void hx_grid_codes(const hx_group *group, hx_grid grid, unsigned char *codes) {
    float rounded[HX_MAX_GROUP_VALUES] = {0};
    round_to_codes(group, grid, rounded);
    for (int i = 0; i < group->count; i++) {
        codes[i] = (unsigned char)(rounded[i] - group->lowest_code);
    }
}

/* Large weights count for more: clipping them hurts a model beyond their share of the error. */
hx_group hx_group_of(const float *values, int count, int lowest_code, int highest_code) {
    hx_group group = {.values = values,
                      .count = count,
                      .lowest_code = (float)lowest_code,
                      .highest_code = (float)highest_code};
    float energy = 0;
    for (int i = 0; i < count; i++) {
        energy += values[i] * values[i];
        group.min = values[i] < group.min ? values[i] : group.min;
        group.max = values[i] > group.max ? values[i] : group.max;
    }
    const float inverse_size = 1 / (sqrtf(energy / (float)count) + NEGLIGIBLE);
    for (int i = 0; i < count; i++) {
        group.weights[i] = 1 + fabsf(values[i]) * inverse_size;
        group.weight_sum += group.weights[i];
        group.mean += group.weights[i] * values[i];
    }
    group.mean /= group.weight_sum;
    return group;
}

/* A least-squares grid, and by how much its error is below that of all zeros. */
typedef struct fit {
    hx_grid grid;
    float gain;
} fit;

static fit solve_for_step(moments sums) {
    const float step = sums.squares > 0 ? sums.products / sums.squares : 0;
    return (fit){{step, 0}, step * sums.products};
}

static fit solve_for_step_and_origin(const hx_group *group, moments sums) {
    const float mean_code = sums.codes / group->weight_sum;
    const float variance = sums.squares - mean_code * sums.codes;
    const float covariance = sums.products - group->mean * sums.codes;
    const bool codes_differ = variance > 0.25F; /* it is at least 1/2 if any two do */
    const float step = codes_differ && covariance > 0 ? covariance / variance : 0;
    const float origin = group->mean - step * mean_code;
    if (origin > 0) {
        return solve_for_step(sums);
    }
    return (fit){{step, origin}, step * covariance + group->mean * group->mean * group->weight_sum};
}

/* How many codes more than there are a trial spreads the values over. */
static float stretch(int trial, float first, float last) {
    return first + (last - first) * (float)trial / (TRIALS - 1);
}

hx_grid hx_fit_centred_grid(const hx_group *group) {
    /* Codes reach one further below zero than above, so the extreme value takes that side. */
    const float extreme = group->max > -group->min ? group->max : group->min;
    const float slack = -group->lowest_code / 12;
    fit best = {{0, 0}, 0};
    for (int trial = 0; trial < TRIALS; trial++) {
        const float step = extreme / (group->lowest_code - stretch(trial, -slack, 0.6F));
        const fit next = solve_for_step(moments_of(group, (hx_grid){step, 0}));
        best = next.gain > best.gain ? next : best;
    }
    return best.grid;
}

hx_grid hx_fit_shifted_grid(const hx_group *group) {
    fit best = {{0, 0}, 0};
    for (int trial = 0; trial < TRIALS; trial++) {
        /* The trials take turns at pinning the grid's low end, its middle and its high end. */
        const float extra = stretch(trial, -0.9F, 1.2F);
        const float step = (group->max - group->min) / (group->highest_code + extra);
        const hx_grid tried = {step, group->min + step * extra * (float)(trial % 3) / 2};
        const fit next = solve_for_step_and_origin(group, moments_of(group, tried));
        best = next.gain > best.gain ? next : best;
    }
    return best.grid;
}
