/* Tokenizing for callers that have a context to fit. */
#ifndef HX_MODEL_VOCABULARY_H
#define HX_MODEL_VOCABULARY_H

#include "hexpert/engine.h"

/* As hx_tokenize(), but a text of more than `most_tokens` tokens fails early, with HX_ERROR_FULL.
 * `*count` is then a lower bound on its tokens, and above `most_tokens`. 0 sets no limit. */
hx_status hx_tokenize_bounded(const hx_model *model, const hx_tokenize_args *args,
                              int64_t most_tokens, int32_t **tokens, int64_t *count);

#endif
