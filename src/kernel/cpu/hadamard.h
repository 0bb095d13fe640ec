/* The fast Walsh-Hadamard transform, on four values at a time. */
#ifndef HX_KERNEL_CPU_HADAMARD_H
#define HX_KERNEL_CPU_HADAMARD_H

#include <math.h>
#include <stdint.h>

typedef float hx_four_floats __attribute__((vector_size(16), aligned(4), may_alias));

/* Of each `run` values. Does nothing if that is 0. */
static inline void hx_cpu_hadamard(int64_t run, float *values, int64_t count) {
    hx_four_floats *quads = (hx_four_floats *)values;
    for (int64_t i = 0; run > 0 && i < count / 4; i++) {
        hx_four_floats x = quads[i] * (1 / sqrtf((float)run));
        x = (hx_four_floats){x[1], x[0], x[3], x[2]} + x * (hx_four_floats){1, -1, 1, -1};
        quads[i] = (hx_four_floats){x[2], x[3], x[0], x[1]} + x * (hx_four_floats){1, 1, -1, -1};
    }
    for (int64_t apart = 1; apart < run / 4; apart *= 2) {
        for (int64_t pair = 0; pair < count / 8; pair++) {
            hx_four_floats *first = quads + pair + (pair & -apart);
            const hx_four_floats difference = first[0] - first[apart];
            first[0] += first[apart];
            first[apart] = difference;
        }
    }
}

#endif
