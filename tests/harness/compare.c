/* Holding results to their expectations. Every comparison is written so that NaN fails it. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

/* In standard deviations: the most for one value, and for the root mean square of a long row. The
 * second notices a fault that is too small to show in any one value. */
static const double WORST_NOISE = 8;
static const double AVERAGE_NOISE = 2;

typedef struct row {
    const hx_expectation *rule;
    const char *name;
    size_t index; /* among the expectations of its buffer */
    const double *expected;
    const double *actual;
} row;

/* Both sides were rounded to the type, so they may be neighbours in it. */
static double rounding_slack(const hx_expectation *rule, double expected) {
    const bool subnormals = rule->type == HX_F16 && expected != 0;
    return 2 * hx_rounding_of(rule->type) * fabs(expected) + (subnormals ? 0x1p-24 : 0);
}

static void compare_values(const row *one) {
    const hx_expectation *rule = one->rule;
    double squares = 0;
    double distance = 0;
    int64_t wrong = 0;
    int64_t first = 0;
    double first_tolerance = 0;
    for (int64_t i = 0; i < rule->count; i++) {
        if (one->actual[i] == one->expected[i]) {
            continue;
        }
        const double spread = rule->spreads ? rule->spreads[i] : 0;
        const double slack = rule->bound + rounding_slack(rule, one->expected[i]);
        const double error = fabs(one->actual[i] - one->expected[i]);
        distance = rule->distance > 0 ? hypot(distance, error) : 0;
        if (!(isfinite(error) && error <= slack + WORST_NOISE * spread)) {
            first = wrong == 0 ? i : first;
            first_tolerance = wrong++ == 0 ? slack + WORST_NOISE * spread : first_tolerance;
        } else if (error > slack) {
            squares += (error - slack) * (error - slack) / (spread * spread);
        }
    }
    const double noise = sqrt(squares / (double)rule->count);
    const double limit = AVERAGE_NOISE + (WORST_NOISE - AVERAGE_NOISE) / sqrt((double)rule->count);
    if (wrong > 0) {
        hx_complain(
            "%s row %zu [%" PRId64 "] is %.7g, not %.7g: error %.2g, tolerance %.2g (%" PRId64
            " of %" PRId64 " wrong)",
            one->name, one->index, first, one->actual[first], one->expected[first],
            fabs(one->actual[first] - one->expected[first]), first_tolerance, wrong, rule->count);
    } else if (distance > rule->distance) {
        hx_complain("%s row %zu: the error's length is %.3g, tolerance %.3g", one->name, one->index,
                    distance, rule->distance);
    } else if (!(noise <= limit)) {
        hx_complain("%s row %zu: the error is %.2f times the arithmetic's noise, tolerance %.2f",
                    one->name, one->index, noise, limit);
    }
}

static void compare_row(const hx_trial *trial, const hx_expectation *rule, const char *name,
                        size_t index) {
    const void *expected = hx_trial_expected(trial, rule->where);
    const void *actual = hx_trial_actual(trial, rule->where);
    double *values = hx_must_allocate(2 * (size_t)rule->count * sizeof *values);
    if (rule->integers) {
        for (int64_t i = 0; i < rule->count; i++) {
            values[i] = ((const int32_t *)expected)[i];
            values[rule->count + i] = ((const int32_t *)actual)[i];
        }
    } else {
        hx_ref_read(rule->source ? rule->source_type : rule->type,
                    rule->source ? rule->source : expected, values, rule->count);
        hx_ref_read(rule->type, actual, values + rule->count, rule->count);
    }
    compare_values(&(row){rule, name, index, values, values + rule->count});
    free(values);
}

static void compare_buffer(const hx_trial *trial, int index) {
    const hx_buffer *buffer = &trial->buffers[index];
    const size_t bytes = buffer->extent.piece_bytes;
    char *rest = memcpy(hx_must_allocate(bytes), buffer->actual, bytes);
    size_t rows = 0;
    for (size_t i = 0; i < trial->expectation_count; i++) {
        const hx_expectation *rule = &trial->expectations[i];
        if (hx_trial_find(trial, (uintptr_t)rule->where) == index) {
            compare_row(trial, rule, buffer->name, rows++);
            memcpy(rest + ((const char *)rule->where - buffer->initial), rule->where,
                   (size_t)hx_type_bytes(rule->type, rule->count));
        }
    }
    for (size_t at = 0; at < bytes; at++) {
        if (rest[at] != buffer->initial[at]) {
            hx_complain("byte %zu of %s is no part of the result, but was changed", at,
                        buffer->name);
            break;
        }
    }
    free(rest);
}

void hx_trial_compare(const hx_trial *trial) {
    if (trial->judge) {
        trial->judge(trial, trial->context);
        return;
    }
    for (int i = 0; i < trial->buffer_count; i++) {
        if (trial->buffers[i].role == HX_OUTPUT) {
            compare_buffer(trial, i);
        }
    }
}
