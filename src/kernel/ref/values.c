/* Moving between stored types and float64, and the arithmetic that several operations use. */
#include <math.h>

#include "format/format.h"
#include "kernel/ref/reference.h"

void hx_ref_read(hx_type type, const void *blocks, double *values, int64_t count) {
    float piece[HX_MAX_BLOCK_VALUES];
    for (int64_t start = 0; start < count; start += HX_MAX_BLOCK_VALUES) {
        const int64_t length = hx_min(count - start, HX_MAX_BLOCK_VALUES);
        hx_decode(type, (const char *)blocks + hx_type_bytes(type, start), piece, length);
        for (int64_t i = 0; i < length; i++) {
            values[start + i] = piece[i];
        }
    }
}

void hx_ref_write(hx_type type, const double *values, void *blocks, int64_t count) {
    float piece[HX_MAX_BLOCK_VALUES];
    for (int64_t start = 0; start < count; start += HX_MAX_BLOCK_VALUES) {
        const int64_t length = hx_min(count - start, HX_MAX_BLOCK_VALUES);
        for (int64_t i = 0; i < length; i++) {
            piece[i] = (float)values[start + i];
        }
        hx_encode(type, piece, (char *)blocks + hx_type_bytes(type, start), length);
    }
}

double hx_ref_get(hx_type type, const void *row, int64_t index) {
    double value = 0;
    hx_ref_read(type, (const char *)row + hx_type_bytes(type, index), &value, 1);
    return value;
}

void hx_ref_set(hx_type type, void *row, int64_t index, double value) {
    hx_ref_write(type, &value, (char *)row + hx_type_bytes(type, index), 1);
}

double hx_ref_element(const hx_matrix *matrix, int64_t row, int64_t column) {
    return hx_ref_get(matrix->type, hx_matrix_row(matrix, row), column);
}

double hx_ref_activate(hx_activation activation, double gate, double up) {
    switch (activation) {
    case HX_ACTIVATION_SILU:
        return gate / (1 + exp(-gate)) * up;
    case HX_ACTIVATION_GELU:
        return gate / 2 * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate))) * up;
    case HX_ACTIVATION_CLAMPED_SILU:
        gate = gate > 7 ? 7 : gate;
        up = fabs(up) > 7 ? copysign(7, up) : up;
        return gate / (1 + exp(-1.702 * gate)) * (1 + up);
    case HX_ACTIVATION_SIGMOID:
        return up / (1 + exp(-gate));
    case HX_ACTIVATION_CAPPED_SILU:
        return 4 * tanh(gate / 4) / (1 + exp(-gate)) * 25 * tanh(up / 25);
    default:
        return up;
    }
}

/* Four accumulators hide the latency of additions, since whole models run on this. */
double hx_ref_dot(const double *a, const double *b, int64_t count) {
    double sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
        for (int lane = 0; lane < 4; lane++) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    for (; i < count; i++) {
        sums[0] += a[i] * b[i];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

void hx_ref_hadamard(int64_t run, double *values, int64_t count) {
    for (double *own = values; run > 0 && own < values + count; own += run) {
        double sums[HX_MAX_HADAMARD] = {0};
        for (int64_t i = 0; i < run; i++) {
            for (int64_t j = 0; j < run; j++) {
                sums[i] += __builtin_parity((unsigned)(i & j)) ? -own[j] : own[j];
            }
        }
        for (int64_t i = 0; i < run; i++) {
            own[i] = sums[i] / sqrt((double)run);
        }
    }
}

void hx_ref_normalize(const hx_norm *norm, double *values, int64_t count) {
    if (!norm->weight) {
        return;
    }
    const double root = sqrt(hx_ref_dot(values, values, count) / (double)count + norm->epsilon);
    for (int64_t i = 0; i < count; i++) {
        values[i] = values[i] * norm->weight[i] / root;
    }
}
