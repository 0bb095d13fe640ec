/* Reads JSON into template values, which keep the order of keys and the origin of text. */
#ifndef HX_TEMPLATE_JSON_H
#define HX_TEMPLATE_JSON_H

#include "template/value.h"

hx_value hx_from_json(hx_heap *h, hx_str text);

/* Gives an undefined value where hx_from_json() would fail. */
hx_value hx_try_json(hx_heap *h, hx_str text);

/* Reads the digits of a decimal number. An integer too large for 64 bits becomes a real. */
hx_value hx_read_number(hx_heap *h, hx_str digits, bool whole);

#endif
