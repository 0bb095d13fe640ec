/* What the processor is, and what it can do. */
#ifndef HX_BASE_CPU_FEATURES_H
#define HX_BASE_CPU_FEATURES_H

#include <stddef.h>

enum {
    HX_CPU_AVX2 = 1 << 0,   /* with FMA and F16C */
    HX_CPU_AVX512 = 1 << 1, /* F, BW, DQ, VL and VNNI */
    HX_CPU_AVX512_BF16 = 1 << 2,
    HX_CPU_AMX = 1 << 3, /* tiles of bytes and of BF16 */
    HX_CPU_DOTPROD = 1 << 4,
    HX_CPU_I8MM = 1 << 5,
    HX_CPU_AMD = 1 << 6, /* its maker, for choices between kernels that give the same bits */
};

/* The features that both the processor and the operating system support. Asks Linux to let this
 * process use AMX, which makes its signal frames 8 KiB larger. */
unsigned hx_cpu_features(void);

/* Writes the processor's name, or "CPU" where it tells none. */
void hx_cpu_name(char *name, size_t capacity);

#endif
