/* What the protocols share in reading a request: settings, prompts, and submitting its choices. */
#ifndef HX_API_READING_H
#define HX_API_READING_H

#include "api/fields.h"
#include "api/request.h"

enum { HX_MAX_CHOICES = 128, HX_MAX_BIASES = 1024, HX_MAX_STOP_TOKENS = 256, HX_NO_LIMIT = -1 };

struct hx_reading {
    hx_api_request *request;
    hx_fields fields;
    const char *body;
    size_t length;

    hx_prompt *prompt;    /* if it is a conversation */
    int64_t max_tokens;   /* or HX_NO_LIMIT */
    hx_request_args args; /* which point at the rest */
    double temperature, top_p, min_p, repetition_penalty;
    int64_t top_k;
    const char *stops[HX_MAX_STOPS];
    int32_t stop_tokens[HX_MAX_STOP_TOKENS];
    hx_token_bias biases[HX_MAX_BIASES];
    int64_t reasoning_budget;
    const char *constraint_field; /* that gave one of the next two, or a pattern */
    struct evbuffer *schema;
    const char **choices;
};

/* Whether there is no fault, the client is still there, and the reading is not deferred. */
bool hx_is_sound(const hx_reading *r);

/* ---- field_names.c -------------------------------------------------------------------------- */

/* The library's errors name its own arguments, and the fields of Chat Completions. This notes what
 * the client calls one of them, and takes `name`. */
void hx_name_field(hx_api_request *request, const char *library_name, json_t *name);

/* Records a library's failure as the request's fault, in the client's names. */
bool hx_succeeds(hx_api_request *request, hx_status status);

/* ---- settings.c ----------------------------------------------------------------------------- */

/* The fields that every protocol spells alike: `stream`, `temperature` and so on. */
void hx_read_settings(hx_reading *r);

void hx_read_stops(hx_reading *r, const char *name);

/* ---- constraints.c -------------------------------------------------------------------------- */

void hx_read_constraint(hx_reading *r);

/* The `response_format` of a request that is no conversation. */
void hx_read_text_format(hx_reading *r);

void hx_read_reasoning_budget(hx_reading *r, const hx_fields *f, const char *name);

/* ---- prompts.c ------------------------------------------------------------------------------ */

/* These two refuse a prompt of more than `most` tokens, and name `field`. With HX_NO_LIMIT it need
 * not fit the context, but only the limit on counting. */

/* Makes the reading's prompt of a conversation in the shape of Chat Completions, which it releases,
 * or with NULL of the body. */
hx_prompt_info hx_read_conversation(hx_reading *r, json_t *conversation, int64_t most,
                                    const char *field);

/* A text or a list of ids. The caller frees the tokens, which are NULL after a fault. */
int32_t *hx_read_prompt(hx_reading *r, const json_t *given, int64_t most, const char *field,
                        int64_t *count);

/* A field that is one prompt or a list of them, as a new list. */
json_t *hx_prompts_in(const hx_reading *r, const char *field);

/* The text of some tokens, with control tokens spelled out. */
json_t *hx_spell_tokens(const hx_model *model, const int32_t *tokens, int64_t count);

/* ---- reading.c ------------------------------------------------------------------------------ */

/* The most tokens that a prompt may have, if its reply is to have room. */
int64_t hx_room_for_prompt(const hx_reading *r);

/* Makes room for so many choices, of which `at_once` will have a place in the queue. */
bool hx_reserve_choices(hx_reading *r, int64_t count, int64_t at_once);

hx_choice *hx_add_choice(hx_reading *r, int64_t prompt_tokens);

/* Adds one choice of the reading's prompt, or else of `tokens`. It is submitted after the reading.
 */
hx_choice *hx_prepare_choice(hx_reading *r, const int32_t *tokens, int64_t count);

/* All of the above, for a conversation with one reply. */
void hx_answer_conversation(hx_reading *r, json_t *conversation, const char *field);

#endif
