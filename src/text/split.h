/* Cuts text into words with a pre-tokenizer's patterns. */
#ifndef HX_TEXT_SPLIT_H
#define HX_TEXT_SPLIT_H

#include "text/pretokenizers.h"

/* Compiled patterns, which threads may share. */
typedef struct hx_splitter hx_splitter;

hx_status hx_splitter_create(const hx_pretokenizer *pretokenizer, hx_splitter **splitter);
void hx_splitter_destroy(hx_splitter *splitter);

typedef hx_status (*hx_word_visitor)(void *context, hx_gguf_text word);

/* Visits the words in order. They cover `text`, which must be valid UTF-8. */
hx_status hx_split(const hx_splitter *splitter, hx_gguf_text text, hx_word_visitor visit,
                   void *context);

#endif
