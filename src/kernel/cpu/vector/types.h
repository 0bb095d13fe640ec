/* The vector types that a tier's simd.h builds on. It defines LANES first. */
#ifndef HX_KERNEL_CPU_VECTOR_TYPES_H
#define HX_KERNEL_CPU_VECTOR_TYPES_H

#include "format/float16.h"
#include "kernel/cpu/table.h"

/* For functions that act as templates: constant arguments fold, and arrays become registers. */
#define INLINE static inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#ifdef HX_INSTRUMENTED
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int8_t chars __attribute__((vector_size(4 * LANES)));

INLINE words gather_by_lane(const void *table, words index) {
    words found = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint32_t entry;
        memcpy(&entry, (const char *)table + sizeof entry * index[lane], sizeof entry);
        found[lane] = entry;
    }
    return found;
}

/* Negates the bytes where `mask` is 0xff; its other bytes are 0. */
INLINE words negate_bytes(words bytes, words mask) {
    return (words)((chars)(bytes ^ mask) - (chars)mask);
}

#endif
