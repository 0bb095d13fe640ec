/* What the processor is, and what it can do. */
#ifndef HX_BASE_CPU_FEATURES_H
#define HX_BASE_CPU_FEATURES_H

#include <stddef.h>

enum {
    HX_CPU_AVX2 = 1 << 0,
    HX_CPU_FMA = 1 << 1,
    HX_CPU_F16C = 1 << 2,
};

/* The features that both the processor and the operating system support. */
unsigned hx_cpu_features(void);

/* Writes the processor's name, or "CPU" where it tells none. */
void hx_cpu_name(char *name, size_t capacity);

#endif
