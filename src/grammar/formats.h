/* The string formats that JSON Schema defines. */
#ifndef HX_GRAMMAR_FORMATS_H
#define HX_GRAMMAR_FORMATS_H

#include "template/str.h"

typedef struct hx_string_format {
    const char *name;
    const char *pattern; /* of the whole string; NULL if none describes it */
    int32_t longest;     /* or 0 */
} hx_string_format;

/* NULL for a name that the standard leaves to applications. */
const hx_string_format *hx_string_format_named(hx_str name);

#endif
