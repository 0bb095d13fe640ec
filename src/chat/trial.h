/* Models forget to end their reasoning before they call a tool, but they also draft calls there. So
 * a second parser tries such a call, which counts only if it is whole and the reply ends with it.
 * Under a grammar it never counts, since nothing has held its arguments. */
#ifndef HX_CHAT_TRIAL_H
#define HX_CHAT_TRIAL_H

#include "chat/markers.h"

/* Whether such a call starts the unread text. */
hx_verdict hx_call_ends_reasoning(hx_parser *p, hx_unread unread, bool completed);

/* Frees the second parser's memory. */
void hx_trial_end(hx_parser *p);

#endif
