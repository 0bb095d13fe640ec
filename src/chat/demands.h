/* What a request demands of its reply: the form of its content, and of its tool calls. */
#ifndef HX_CHAT_DEMANDS_H
#define HX_CHAT_DEMANDS_H

#include "template/value.h"

typedef enum hx_content_form {
    HX_CONTENT_FREE,
    HX_CONTENT_SCHEMA,
    HX_CONTENT_REGEX,
    HX_CONTENT_CHOICES, /* as a JSON list of strings */
} hx_content_form;

typedef struct hx_demands {
    hx_content_form form;
    const char *content; /* the schema, or what else the form says */
    const char *field;   /* that it came from, for messages */

    /* The tools as a JSON list, or NULL. Each has a name. One that may be called has its `index` in
     * the request, and `parameters` if its calls are held to them: as far as they can be, if it is
     * `loose`. */
    const char *tools;
    bool holds_calls; /* to some schemas, or to some names */
    bool forces_call;
    bool may_reason;
} hx_demands;

/* Reads `response_format`, `tool_choice` and `strict`. `tools` is the checked list, or none. */
hx_demands hx_read_demands(hx_heap *h, hx_value request, hx_value tools);

/* The copy's texts lie on `h`. */
hx_demands hx_copy_demands(hx_heap *h, hx_demands demands);

static inline bool hx_demands_anything(const hx_demands *demands) {
    return demands->form != HX_CONTENT_FREE || demands->holds_calls;
}

#endif
