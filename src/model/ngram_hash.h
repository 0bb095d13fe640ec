/* Qwen4's table of n-gram embeddings. It runs to tens of gigabytes, and a token reads a few rows,
 * so it stays in the mapped file, and the host looks the rows up for any device. */
#ifndef HX_MODEL_NGRAM_HASH_H
#define HX_MODEL_NGRAM_HASH_H

#include "gguf/gguf.h"

enum { HX_MAX_NGRAM = 8, HX_MAX_NGRAM_HEADS = 64 };

/* Keys after "ARCHITECTURE." that HX_KEYS lacks, since they are lists or may well be 0. */
#define HX_NGRAM_LAYERS_KEY "ple.layers"
#define HX_NGRAM_END_KEY "ple.eos_token_id"
#define HX_NGRAM_MULTIPLIERS_KEY "ple.layer_multipliers"
#define HX_NGRAM_OFFSETS_KEY "ple.head_offsets"
#define HX_NGRAM_SIZES_KEY "ple.head_vocab_sizes"

/* Each length of n-gram from 2 up has several heads. A head's row is its offset plus the XOR of
 * token[t - i] * multipliers[i], modulo its size. */
typedef struct hx_ngram_hash {
    int64_t layer; /* that the embedding comes before */
    int64_t end_token;
    int64_t multipliers[HX_MAX_NGRAM];
    int64_t offsets[HX_MAX_NGRAM_HEADS];
    int64_t sizes[HX_MAX_NGRAM_HEADS];
    int64_t rows; /* of the table, which may be padded */
} hx_ngram_hash;

typedef struct hx_ngram_table {
    const hx_gguf *file;
    const hx_gguf_tensor *tensor; /* NULL if the model has none */
    float scale;
    int64_t longest; /* n-gram */
    int64_t heads_per_length;
    int64_t embedding_size; /* a row for each head */
    hx_ngram_hash hash;
} hx_ngram_table;

struct hx_hparams;

/* Reads and checks those keys, if the model has a table. */
hx_status hx_read_ngram_hash(struct hx_hparams *h);

static inline int64_t hx_ngram_rows_per_token(const hx_ngram_table *table) {
    return (table->longest - 1) * table->heads_per_length;
}

/* Writes where each token's rows lie. `before` is the tokens before them, the latest first, up to
 * HX_MAX_NGRAM - 1; where the text has none, it holds the end token. */
void hx_find_ngram_rows(const hx_ngram_table *table, const int32_t *before, const int32_t *tokens,
                        int64_t count, const char **rows);

/* Has the disk read the rows side by side, and only their pages, where a fault would wait for each
 * in turn, and read ahead. */
void hx_request_ngram_rows(const hx_ngram_table *table, const char *const *rows, int64_t count);

/* A token's rows, one after the other, are its embedding. */
void hx_decode_ngram_rows(const hx_ngram_table *table, const char *const *rows, int64_t count,
                          float *values);

#endif
