/* From `reasoning_effort` to a template's variables. */
#ifndef HX_CHAT_EFFORT_H
#define HX_CHAT_EFFORT_H

#include "template/value.h"

typedef enum hx_effort {
    HX_EFFORT_NONE,
    HX_EFFORT_MINIMAL,
    HX_EFFORT_LOW,
    HX_EFFORT_MEDIUM,
    HX_EFFORT_HIGH,
    HX_EFFORT_XHIGH,
    HX_EFFORT_MAX,
    HX_EFFORTS,
} hx_effort;

extern const char *const hx_effort_names[HX_EFFORTS];

/* `known` has a bit for each level that the template tells apart. */
void hx_set_effort(hx_heap *h, unsigned known, hx_value given, hx_value variables);

#endif
