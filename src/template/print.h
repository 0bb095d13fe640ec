/* Values as text: Python's str(), repr() and json.dumps(). */
#ifndef HX_TEMPLATE_PRINT_H
#define HX_TEMPLATE_PRINT_H

#include "template/value.h"

hx_str hx_to_str(hx_heap *h, hx_value v);
hx_str hx_to_repr(hx_heap *h, hx_value v);

/* All zero gives json.dumps(ensure_ascii=False). */
typedef struct hx_json_style {
    bool ascii;
    bool sorted;
    const hx_str *indent;
    const hx_str *comma;
    const hx_str *colon;
} hx_json_style;

hx_str hx_to_json(hx_heap *h, hx_value v, const hx_json_style *style);

/* The same in the plain style, as UTF-8 with a NUL after it. */
const char *hx_encode_json(hx_heap *h, hx_value v);

#endif
