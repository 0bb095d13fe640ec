/* OpenAI's /v1/chat/completions and /v1/completions. */
#ifndef HX_API_COMPLETIONS_H
#define HX_API_COMPLETIONS_H

#include "api/reading.h"

void hx_read_chat_completion(hx_reading *r);
void hx_read_text_completion(hx_reading *r);

#endif
