/* Helpers for spin-waiting. */
#ifndef HX_BASE_SPIN_H
#define HX_BASE_SPIN_H

#include <stdint.h>
#include <time.h>

/* The pause instruction: leaves the core to its SMT sibling for a moment. */
static inline void hx_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* From a monotonic clock. */
static inline int64_t hx_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

#endif
