#include "base/cpu_features.h"

#include <stdio.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

unsigned hx_cpu_features(void) {
    unsigned leaf[4] = {0};
    __get_cpuid(1, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
    __builtin_cpu_init(); /* the built-in checks also ask whether the system saves the registers */
    return (__builtin_cpu_supports("avx2") ? HX_CPU_AVX2 : 0) |
           (__builtin_cpu_supports("fma") ? HX_CPU_FMA : 0) |
           (__builtin_cpu_supports("avx") && (leaf[2] & bit_F16C) ? HX_CPU_F16C : 0);
}

void hx_cpu_name(char *name, size_t capacity) {
    unsigned words[13] = {0}; /* the last one ends the text */
    for (size_t part = 0; part < 3; part++) {
        unsigned *leaf = words + 4 * part;
        __get_cpuid(0x80000002 + (unsigned)part, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
    }
    const char *text = (const char *)words + strspn((const char *)words, " ");
    int length = (int)strlen(text);
    while (length > 0 && text[length - 1] == ' ') {
        length--;
    }
    snprintf(name, capacity, "%.*s", length > 0 ? length : 3, length > 0 ? text : "CPU");
}

#else

unsigned hx_cpu_features(void) {
    return 0;
}

void hx_cpu_name(char *name, size_t capacity) {
    snprintf(name, capacity, "CPU");
}

#endif
