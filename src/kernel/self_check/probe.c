#include "kernel/self_check/probe.h"

#include <math.h>
#include <string.h>

#include "format/format.h"
#include "kernel/random.h"

typedef struct array {
    void *on_device;
    char *initial; /* NULL unless it is to be filled */
} array;

static array take(hx_probe *probe, int64_t bytes) {
    const size_t offset = probe->memory.used;
    void *on_device = hx_arena_take(&probe->memory, (size_t)bytes);
    return (array){on_device, on_device && probe->initial ? probe->initial + offset : NULL};
}

static float draw(hx_probe *probe, float low, float high) {
    return low + (high - low) * (float)hx_random_uniform(probe->draws++, 0);
}

static void fill_random_block(hx_probe *probe, const hx_format *format, char *block) {
    for (int32_t i = 0; i < format->block_bytes; i++) {
        block[i] = (char)hx_random_mix(probe->draws++, 0);
    }
    const hx_type type = format->type;
    const bool has_second =
        type == HX_Q4_1 || type == HX_Q5_1 || type == HX_Q2_K || type == HX_Q4_K || type == HX_Q5_K;
    hx_set_block_scales(type, block, draw(probe, 0.02F, 0.04F), has_second ? 0.125F : 0);
}

float *hx_probe_floats(hx_probe *probe, int64_t count, float low, float high) {
    const array taken = take(probe, hx_type_bytes(HX_F32, count));
    for (int64_t i = 0; taken.initial && i < count; i++) {
        ((float *)taken.initial)[i] = draw(probe, low, high);
    }
    return taken.on_device;
}

void *hx_probe_values(hx_probe *probe, hx_type type, int64_t count) {
    const hx_format *format = hx_format_of(type);
    const bool encodes = hx_type_is_float(type) || hx_type_is_cacheable(type) || type == HX_F8_E4M3;
    const array taken = take(probe, hx_type_bytes(type, count));
    for (int64_t i = 0; taken.initial && i < count / format->block_values; i++) {
        char *block = taken.initial + i * format->block_bytes;
        if (encodes) {
            float values[HX_MAX_BLOCK_VALUES];
            for (int32_t j = 0; j < format->block_values; j++) {
                values[j] = draw(probe, -1, 1);
            }
            hx_encode(type, values, block, format->block_values);
        } else {
            fill_random_block(probe, format, block);
        }
    }
    return taken.on_device;
}

void *hx_probe_copy(hx_probe *probe, const void *data, size_t bytes) {
    const array taken = take(probe, (int64_t)bytes);
    if (taken.initial) {
        memcpy(taken.initial, data, bytes);
    }
    return taken.on_device;
}

int32_t *hx_probe_series(hx_probe *probe, int64_t count, int first, int step, int modulus) {
    const array taken = take(probe, count * (int64_t)sizeof(int32_t));
    for (int64_t i = 0; taken.initial && i < count; i++) {
        ((int32_t *)taken.initial)[i] = (int32_t)((first + i * step) % modulus);
    }
    return taken.on_device;
}

static void add_output(hx_probe *probe, hx_type type, int64_t count, bool integers) {
    if (probe->output_count < HX_MOST_PROBE_OUTPUTS) {
        probe->outputs[probe->output_count] =
            (hx_probe_output){probe->memory.used, count, type, integers};
    }
    probe->output_count++;
}

void *hx_probe_results(hx_probe *probe, hx_type type, int64_t count) {
    add_output(probe, type, count, false);
    return hx_probe_values(probe, type, count);
}

int32_t *hx_probe_integer_results(hx_probe *probe, int64_t count) {
    add_output(probe, HX_F32, count, true);
    return hx_probe_series(probe, count, -2, 0, INT32_MAX);
}

/* Equal infinities agree, and don't count as the largest value. */
static double error_of_values(const hx_probe_output *output, const char *expected,
                              const char *actual) {
    double largest = 0;
    double worst = 0;
    for (int64_t first = 0; first < output->count; first += HX_MAX_BLOCK_VALUES) {
        float wanted[HX_MAX_BLOCK_VALUES];
        float got[HX_MAX_BLOCK_VALUES];
        const int64_t count = hx_min(output->count - first, HX_MAX_BLOCK_VALUES);
        hx_decode(output->type, expected + hx_type_bytes(output->type, first), wanted, count);
        hx_decode(output->type, actual + hx_type_bytes(output->type, first), got, count);
        for (int64_t i = 0; i < count; i++) {
            const double difference = got[i] == wanted[i] ? 0 : fabsf(got[i] - wanted[i]);
            worst = isnan(difference) ? INFINITY : fmax(worst, difference);
            largest = isfinite(wanted[i]) ? fmax(largest, fabsf(wanted[i])) : largest;
        }
    }
    return worst == 0 ? 0 : worst / largest;
}

double hx_probe_error(const hx_probe *probe, const char *expected, const char *actual) {
    if (probe->output_count > HX_MOST_PROBE_OUTPUTS) {
        return INFINITY;
    }
    double worst = 0;
    for (int i = 0; i < probe->output_count; i++) {
        const hx_probe_output *output = &probe->outputs[i];
        const char *wanted = expected + output->offset;
        const char *got = actual + output->offset;
        if (!output->integers) {
            worst = fmax(worst, error_of_values(output, wanted, got));
        } else if (memcmp(wanted, got, (size_t)output->count * sizeof(int32_t)) != 0) {
            worst = INFINITY;
        }
    }
    return worst;
}
