/* Looks a step's n-grams up in the model's table, on the host's threads. */
#ifndef HX_ENGINE_NGRAMS_H
#define HX_ENGINE_NGRAMS_H

#include "base/pool.h"
#include "model/pass.h"

/* It stays zeroed for a model without a table. */
typedef struct hx_ngram_reader {
    hx_pool *pool;     /* its own, since a queue's may be busy with an earlier step */
    const char **rows; /* [batch, heads] */
} hx_ngram_reader;

/* It takes as many threads as the arguments' CPU queue has. Free it also after a failure. */
hx_status hx_ngram_reader_init(hx_ngram_reader *reader, const hx_engine_args *args, int64_t batch);
void hx_ngram_reader_free(hx_ngram_reader *reader);

/* Fills in the batch's embeddings from its tokens, and keeps those for later steps. */
void hx_write_ngram_embeddings(hx_engine *engine, const hx_batch *batch);

#endif
