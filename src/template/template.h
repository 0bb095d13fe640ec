/* An interpreter for Jinja, as transformers sets it up for chat templates. Both functions run
 * inside hx_heap_run(). */
#ifndef HX_TEMPLATE_TEMPLATE_H
#define HX_TEMPLATE_TEMPLATE_H

#include "template/value.h"

/* It never changes, so threads may render it at once, each on a heap of its own. */
typedef struct hx_node hx_template;

const hx_template *hx_template_parse(hx_heap *h, hx_str source);

/* `variables` is a dict. The text shares its characters with no other. */
hx_str hx_template_render(hx_heap *h, const hx_template *parsed, hx_value variables);

#endif
