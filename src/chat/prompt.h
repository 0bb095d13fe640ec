/* The inside of a prompt, which its replies read. */
#ifndef HX_CHAT_PROMPT_H
#define HX_CHAT_PROMPT_H

#include "chat/parser.h"
#include "text/tokenizer.h"

enum { HX_MAX_BOUNDARIES = 3 };

struct hx_prompt {
    hx_token_list tokens;
    int64_t boundaries[HX_MAX_BOUNDARIES];
    int64_t boundary_count;
    hx_reply_form form; /* it owns the text of the tools */
};

#endif
