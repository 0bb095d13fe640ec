/* What the generator needs of a reply beyond hexpert/engine.h. */
#ifndef HX_CHAT_REPLY_H
#define HX_CHAT_REPLY_H

#include "hexpert/engine.h"

/* Ends it as an end token would. */
hx_status hx_reply_complete(hx_reply *reply);

/* The one that ended it, or "". */
const char *hx_reply_stop_string(const hx_reply *reply);

#endif
