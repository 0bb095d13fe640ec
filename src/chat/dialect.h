/* A parsed chat template, and what it can and can't express. Everything here runs inside
 * hx_heap_run(). */
#ifndef HX_CHAT_DIALECT_H
#define HX_CHAT_DIALECT_H

#include "chat/parser.h"
#include "template/json.h"
#include "template/template.h"

/* Found by rendering small conversations, and looking for their words in the result. */
typedef struct hx_habits {
    bool shows_first_system;
    bool shows_later_system;
    bool shows_tools;
    bool shows_calls;
    bool needs_descriptions; /* of tools */
    bool needs_null_content; /* beside calls, and not an empty string */
    bool needs_string_arguments;
} hx_habits;

typedef struct hx_dialect {
    const hx_template *parsed;
    const hx_convention *convention;
    hx_habits habits;
    bool reasons, has_effort, has_thinking_switch;
    hx_str bos, eos;
} hx_dialect;

hx_dialect hx_dialect_learn(hx_heap *h, hx_str source, hx_str bos, hx_str eos);

/* Origins that mark the content of two messages in the rendered text. */
enum { HX_FROM_FIRST_TURN = 2 * HX_FOREIGN, HX_FROM_LAST_MESSAGE = 3 * HX_FOREIGN };

/* The fields of a request that are read. No other reaches the functions below. */
extern const hx_json_field hx_request_fields[];

/* Renders a request in OpenAI's form, and fills `form`. */
hx_str hx_dialect_render(hx_heap *h, const hx_dialect *dialect, hx_value request,
                         hx_reply_form *form);

/* Checks OpenAI's messages, and reshapes them so that the template loses none of their text.
 * `preamble` is added to the system prompt. */
hx_value hx_adapt_messages(hx_heap *h, const hx_dialect *dialect, hx_value messages,
                           hx_str preamble);

/* A lower bound on the characters that any template renders for these messages. */
int64_t hx_least_text(hx_value messages);

#endif
