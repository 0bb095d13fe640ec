/* Text beside a call, for templates that neither show it nor take a second assistant message. It is
 * kept from the template, and spliced into the result just before the call, where the model wrote
 * it. A user message in between would make some templates move their list of tools. */
#ifndef HX_CHAT_SPLICE_H
#define HX_CHAT_SPLICE_H

#include "chat/turns.h"

/* Takes those texts out of the turns and gives them, and marks each turn's first call. */
hx_list hx_lift_texts(hx_heap *h, hx_turns turns);

/* Puts each text before the `opener` that leads up to its mark, and leaves the marks out. */
hx_str hx_splice_texts(hx_heap *h, hx_str rendered, const char *opener, hx_list texts);

#endif
