/* Log-probabilities as Chat Completions, text completions and vLLM write them. They gather in a
 * choice's lists until they are written. */
#ifndef HX_API_LOGPROBS_H
#define HX_API_LOGPROBS_H

#include "api/request.h"

/* `logprobs` is as in an event, or NULL for a prompt's first token. */
void hx_add_chat_logprobs(hx_choice *choice, const hx_logprob *logprobs);
void hx_add_text_logprobs(hx_choice *choice, int32_t token, const hx_logprob *logprobs);
void hx_add_prompt_logprobs(hx_choice *choice, const hx_logprob *logprobs);

/* Each writes one JSON value, with what has gathered since it last did. */
void hx_write_chat_logprobs(hx_choice *choice);
void hx_write_text_logprobs(hx_choice *choice);
void hx_write_prompt_logprobs(hx_choice *choice);

#endif
