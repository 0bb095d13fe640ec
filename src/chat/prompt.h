/* The inside of a prompt, which its replies read. */
#ifndef HX_CHAT_PROMPT_H
#define HX_CHAT_PROMPT_H

#include <stdatomic.h>

#include "chat/parser.h"
#include "text/tokenizer.h"

enum { HX_MAX_BOUNDARIES = 3 };

struct hx_prompt {
    hx_token_list tokens;
    int64_t boundaries[HX_MAX_BOUNDARIES];
    int64_t boundary_count;
    hx_reply_form form;
    hx_heap heap; /* of the form's toolset and demands */
    atomic_long references;
};

/* Adds to the reference count, which hx_prompt_destroy() takes from. */
hx_prompt *hx_prompt_share(const hx_prompt *prompt);

typedef struct hx_prompt_bounds {
    hx_text_bounds text;
    hx_limits limits;   /* of the template */
    hx_status at_limit; /* as in hx_heap */
} hx_prompt_bounds;

/* As hx_prompt_create(), within bounds. `*count` gets the prompt's length, or after HX_ERROR_FULL a
 * lower bound on it. */
hx_status hx_prompt_create_bounded(const hx_chat *chat, const char *request, size_t length,
                                   const hx_prompt_bounds *most, hx_prompt **prompt,
                                   int64_t *count);

#endif
