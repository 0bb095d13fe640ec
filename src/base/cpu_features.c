#include "base/cpu_features.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_avx2(void) {
    unsigned leaf[4] = {0};
    __get_cpuid(1, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && leaf[2] & bit_F16C;
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

static bool has_amx(void) {
    enum { BF16_TILES_AND_BYTES = 13 << 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned leaf[4] = {0};
    __get_cpuid_count(7, 0, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
    return (leaf[3] & BF16_TILES_AND_BYTES) == BF16_TILES_AND_BYTES &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

unsigned hx_cpu_features(void) {
    __builtin_cpu_init(); /* the built-in checks also ask whether the system saves the registers */
    return (has_avx2() ? HX_CPU_AVX2 : 0) | (has_avx512() ? HX_CPU_AVX512 : 0) |
           (__builtin_cpu_supports("avx512bf16") ? HX_CPU_AVX512_BF16 : 0) |
           (has_amx() ? HX_CPU_AMX : 0) | (__builtin_cpu_is("amd") ? HX_CPU_AMD : 0);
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
#include <sys/auxv.h>

unsigned hx_cpu_features(void) {
#ifdef __aarch64__
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? HX_CPU_DOTPROD : 0) |
           (getauxval(AT_HWCAP2) & HWCAP2_I8MM ? HX_CPU_I8MM : 0);
#else
    return 0;
#endif
}

void hx_cpu_name(char *name, size_t capacity) {
    snprintf(name, capacity, "CPU");
}

#endif
