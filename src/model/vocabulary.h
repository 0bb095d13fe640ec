/* Tokenizing for callers that have a context to fit. */
#ifndef HX_MODEL_VOCABULARY_H
#define HX_MODEL_VOCABULARY_H

#include "hexpert/engine.h"
#include "text/tokenizer.h"

/* As hx_tokenize(), within bounds. After HX_ERROR_FULL, `*count` is a lower bound on the tokens. */
hx_status hx_tokenize_bounded(const hx_model *model, const hx_tokenize_args *args,
                              hx_text_bounds most, int32_t **tokens, int64_t *count);

#endif
