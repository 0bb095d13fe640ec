/* A parsed chat template, and what it can and can't express. Everything here runs inside
 * hx_heap_run(). */
#ifndef HX_CHAT_DIALECT_H
#define HX_CHAT_DIALECT_H

#include "chat/parser.h"
#include "template/json.h"
#include "template/template.h"

/* Found by rendering small conversations, and looking for their words in the result. */
typedef struct hx_habits {
    /* All are true of a template that takes any conversation. */
    bool shows_first_system;
    bool shows_later_system; /* in its place */
    bool shows_tools;
    bool shows_calls;
    bool shows_parallel_calls;
    bool shows_text_beside_calls;
    bool shows_results;
    bool shows_results_without_call;
    bool takes_repeated_roles;
    bool takes_user_after_result;
    bool takes_answer_first;
    bool takes_empty_answer;
    bool takes_no_user;

    bool needs_tool_list;    /* even an empty one, and not none */
    bool needs_descriptions; /* of tools, and their parameters */
    bool needs_null_content; /* beside calls, and not an empty string */
    bool needs_string_arguments;
    bool needs_reasoning_as_part; /* of the content */
    bool needs_text_spliced;      /* beside calls */
    bool has_unreadable_calls;    /* they don't follow the convention that it seems to have */
} hx_habits;

typedef struct hx_dialect {
    const hx_template *parsed;
    const hx_convention *convention;
    hx_habits habits;
    bool reasons;     /* it has the marker that ends reasoning */
    unsigned efforts; /* a bit for each hx_effort that it knows */
    hx_str bos, eos;
} hx_dialect;

hx_dialect hx_dialect_learn(hx_heap *h, hx_str source, hx_str bos, hx_str eos);

/* Origins that mark the content of two messages in the rendered text. */
enum { HX_FROM_FIRST_TURN = 2 * HX_FOREIGN, HX_FROM_LAST_MESSAGE = 3 * HX_FOREIGN };

/* Characters that the template sees and the prompt doesn't. */
enum {
    HX_HIDDEN_CHAR = 4 * HX_FOREIGN + '_',
    HX_CUT_CHAR = 5 * HX_FOREIGN + '_',    /* the prompt ends there */
    HX_SPLICE_CHAR = 6 * HX_FOREIGN + '_', /* see splice.h */
};

/* The fields of a request that are read. No other reaches the functions below. */
extern const hx_json_field hx_request_fields[];

/* Renders a request in OpenAI's form, and fills `form`. */
hx_str hx_dialect_render(hx_heap *h, const hx_dialect *dialect, hx_value request,
                         hx_reply_form *form);

#endif
