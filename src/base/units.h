/* Sizes as people read them. */
#ifndef HX_BASE_UNITS_H
#define HX_BASE_UNITS_H

#include <stdio.h>

#include "base/common.h"

typedef struct hx_size_text {
    char text[32];
} hx_size_text;

/* Such as "17.3 GiB". */
static inline hx_size_text hx_in_units(int64_t bytes) {
    static const char *const UNITS[] = {"KiB", "MiB", "GiB"};
    size_t unit = 0;
    double value = (double)bytes / 1024;
    for (; value >= 1024 && unit + 1 < HX_COUNT_OF(UNITS); unit++) {
        value /= 1024;
    }
    hx_size_text size;
    snprintf(size.text, sizeof size.text, "%.1f %s", value, UNITS[unit]);
    return size;
}

#endif
