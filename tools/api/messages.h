/* Anthropic's /v1/messages. */
#ifndef HX_API_MESSAGES_H
#define HX_API_MESSAGES_H

#include "api/reading.h"

void hx_read_messages(hx_reading *r);
void hx_count_message_tokens(hx_reading *r);

#endif
