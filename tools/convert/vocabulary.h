/* Converts a Hugging Face tokenizer to GGUF metadata. */
#ifndef HX_CONVERT_VOCABULARY_H
#define HX_CONVERT_VOCABULARY_H

#include "base/status.h"

struct hx_gguf_writer;

/* Adds the tokenizer.* keys, the chat template among them, from tokenizer.json and the
 * configuration files beside it. The vocabulary is padded with unused tokens to `model_size`, the
 * number of rows in the model's embedding; a larger one is refused. 0 keeps its own size. */
hx_status hx_convert_vocabulary(const char *folder, int64_t model_size,
                                struct hx_gguf_writer *writer);

#endif
