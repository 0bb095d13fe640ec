/* What a case of the self-check is made of. A case is a function that takes its arrays from a probe
 * and calls operations on them. It is called several times, on different queues and copies. */
#ifndef HX_KERNEL_SELF_CHECK_PROBE_H
#define HX_KERNEL_SELF_CHECK_PROBE_H

#include "base/arena.h"
#include "base/status.h"

enum { HX_MOST_PROBE_OUTPUTS = 16 };

typedef struct hx_probe_output {
    size_t offset;
    int64_t count;
    hx_type type;
    bool integers; /* int32, to be met exactly */
} hx_probe_output;

typedef struct hx_probe {
    hx_queue *queue;
    hx_type type;    /* of the weights or the cache, in a case that is run for each */
    hx_arena memory; /* on the queue's device */
    char *initial;   /* if set, the arrays' first values are written here, in the same places */
    uint64_t draws;
    hx_probe_output outputs[HX_MOST_PROBE_OUTPUTS];
    int output_count;
} hx_probe;

/* Each takes an array. Random values lie evenly between the limits, or about 0 in any type. */
float *hx_probe_floats(hx_probe *probe, int64_t count, float low, float high);
void *hx_probe_values(hx_probe *probe, hx_type type, int64_t count);
void *hx_probe_copy(hx_probe *probe, const void *data, size_t bytes);

/* Entry i is (first + i * step) % modulus. */
int32_t *hx_probe_series(hx_probe *probe, int64_t count, int first, int step, int modulus);

/* Arrays that are compared afterwards. They start as the others do, so they may be inputs too. */
void *hx_probe_results(hx_probe *probe, hx_type type, int64_t count);
int32_t *hx_probe_integer_results(hx_probe *probe, int64_t count);

/* The largest error of any output, between two copies of the probe's memory. */
double hx_probe_error(const hx_probe *probe, const char *expected, const char *actual);

typedef struct hx_probe_case {
    const char *name; /* NULL ends the table */
    hx_status (*run)(hx_probe *probe);
    bool (*takes)(hx_type type); /* if set, it is run for each such type */
} hx_probe_case;

extern const hx_probe_case hx_probe_cases[];

#endif
