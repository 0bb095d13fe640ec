/* The grammar of a whole reply that meets some demands: free reasoning, and then content or tool
 * calls, as the model's family writes them and as the reply parser reads them. */
#ifndef HX_CHAT_REPLY_GRAMMAR_H
#define HX_CHAT_REPLY_GRAMMAR_H

#include "chat/parser.h"
#include "grammar/grammar.h"

/* An error starts with the name of the field at fault. A `brief` try has a small share of the steps
 * and the memory, and fails with HX_ERROR_FULL if it needs more. */
hx_status hx_reply_grammar(const hx_lexicon *lexicon, const hx_reply_form *form, bool brief,
                           hx_grammar **grammar);

/* The text that takes a reply from its reasoning to its answer. */
const char *hx_end_of_reasoning(const hx_reply_form *form);

#endif
