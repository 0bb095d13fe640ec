#include "chat/effort.h"

const char *const hx_effort_names[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

/* A whole number is a percentage, and so is any number above 1. */
static int level_of_number(hx_heap *h, hx_value given) {
    static const double CEILINGS[] = {0, 10, 35, 65, 85, 99};
    const double number = hx_need_number(h, given);
    const double percent = given.kind == HX_REAL && number <= 1 ? 100 * number : number;
    int level = 0;
    while (level < HX_EFFORT_MAX && percent > CEILINGS[level]) {
        level++;
    }
    return level;
}

/* HX_EFFORTS for a word that is no level. */
static int level_of(hx_heap *h, hx_value given) {
    if (given.kind == HX_INTEGER || given.kind == HX_REAL) {
        return level_of_number(h, given);
    }
    if (given.kind != HX_STRING && !hx_is_absent(given)) {
        hx_raise(h, "`reasoning_effort` must be a word such as \"low\" or \"high\", or a number");
    }
    int level = 0;
    while (level < HX_EFFORTS && !hx_is_word(given, hx_effort_names[level])) {
        level++;
    }
    return level;
}

/* The higher of two that are as near. Only "none" itself becomes "none". */
static const char *nearest(unsigned known, int level) {
    for (int distance = 0; distance < HX_EFFORTS; distance++) {
        if (known >> (level + distance) & 1) {
            return hx_effort_names[level + distance];
        }
        if (level > distance && known >> (level - distance) & 1) {
            return hx_effort_names[level - distance];
        }
    }
    return NULL;
}

void hx_set_effort(hx_heap *h, unsigned known, hx_value given, hx_value variables) {
    const int level = level_of(h, given);
    if (level == HX_EFFORTS) {
        return;
    }
    const char *name = nearest(known, level);
    if (name) {
        hx_set_field(h, variables, "reasoning_effort", hx_string(hx_str_own(h, name)));
    }
    hx_set_field(h, variables, "enable_thinking", hx_boolean(level != HX_EFFORT_NONE));
    hx_set_field(h, variables, "thinking", hx_boolean(level != HX_EFFORT_NONE));
}
