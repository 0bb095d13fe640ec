/* The memory that an operand covers. */
#ifndef HX_KERNEL_REGION_H
#define HX_KERNEL_REGION_H

#include "hexpert/kernels.h"

/* Evenly spaced rows of bytes. One that starts at 0 is absent. */
typedef struct hx_region {
    uintptr_t start;
    int64_t rows;
    int64_t row_bytes;
    int64_t stride;
} hx_region;

static inline uintptr_t hx_region_end(hx_region r) {
    return r.start + (uintptr_t)((r.rows - 1) * r.stride + r.row_bytes);
}

/* With equal strides, two regions may also interleave, as the two parts of a latent's query do. */
static inline bool hx_are_disjoint(hx_region a, hx_region b) {
    if (!a.start || !b.start || hx_region_end(a) <= b.start || hx_region_end(b) <= a.start) {
        return true;
    }
    if (a.stride != b.stride || a.stride == 0) {
        return false;
    }
    const int64_t offset = ((int64_t)(b.start - a.start) % a.stride + a.stride) % a.stride;
    return offset >= a.row_bytes && offset + b.row_bytes <= a.stride;
}

#endif
