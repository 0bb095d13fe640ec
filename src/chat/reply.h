/* What the generator needs of a reply beyond hexpert/engine.h. */
#ifndef HX_CHAT_REPLY_H
#define HX_CHAT_REPLY_H

#include "hexpert/engine.h"

/* Says that a grammar holds the reply, and whether that covers its content. Stop strings could
 * spoil such content, so they cease to count. */
void hx_reply_hold(hx_reply *reply, bool with_content);

/* False while a call inside the reasoning is on trial: ending the reasoning would not end that. */
bool hx_reply_is_reasoning(const hx_reply *reply);

/* Ends it as an end token would. */
hx_status hx_reply_complete(hx_reply *reply);

/* The one that ended it, or "". */
const char *hx_reply_stop_string(const hx_reply *reply);

#endif
