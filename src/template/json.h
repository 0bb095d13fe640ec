/* Reads JSON into template values, which keep the order of keys and the origin of text. */
#ifndef HX_TEMPLATE_JSON_H
#define HX_TEMPLATE_JSON_H

#include "template/value.h"

enum { HX_MAX_JSON_VALUES = 1 << 20 }; /* that are kept from one text */

hx_value hx_from_json(hx_heap *h, hx_str text);

/* A member to keep, and which members to keep of the objects in its value: NULL for all. */
typedef struct hx_json_field {
    const char *key;
    const struct hx_json_field *fields; /* they end with a zero field */
} hx_json_field;

/* Reads UTF-8 as foreign text. Members outside `fields` are checked, and take no memory. */
hx_value hx_select_json(hx_heap *h, const char *bytes, size_t length, const hx_json_field *fields);

/* Gives an undefined value where hx_from_json() would fail. */
hx_value hx_try_json(hx_heap *h, hx_str text);

/* Reads the digits of a decimal number. An integer too large for 64 bits becomes a real. */
hx_value hx_read_number(hx_heap *h, hx_str digits, bool whole);

#endif
