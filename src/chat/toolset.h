/* What reading a call needs to know of the tools: their names, and their parameters' types.
 *
 * A toolset is a dict from each tool's name to a dict from each parameter's name to its kinds: a
 * bit for each hx_kind that the schema allows, or 0 if it does not say. It never changes, so
 * replies on several threads may share one. */
#ifndef HX_CHAT_TOOLSET_H
#define HX_CHAT_TOOLSET_H

#include "template/value.h"

/* `tools` is OpenAI's list. */
const hx_value *hx_toolset_create(hx_heap *h, hx_value tools);

/* The copy refers to no other heap. */
const hx_value *hx_toolset_copy(hx_heap *h, const hx_value *toolset);

#endif
