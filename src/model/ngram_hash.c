#include "model/ngram_hash.h"

#include <inttypes.h>

#include "format/format.h"
#include "model/architecture.h"

/* ---- Keys ----------------------------------------------------------------------------------- */

static hx_status read_list(const hx_hparams *h, const char *key, int64_t count, int64_t low,
                           int64_t high, int64_t *values) {
    const hx_name name = hx_prefixed_key(h, key);
    return hx_gguf_get_longs(h->file, name.text, count, low, high, values);
}

/* The convolution's history joins a recurrent state. */
static hx_status read_layer(hx_hparams *h) {
    HX_TRY(read_list(h, HX_NGRAM_LAYERS_KEY, 1, 0, h->layers - 1, &h->ngram.layer));
    HX_CHECK_KEY(h, HX_KEY(full_interval), (h->ngram.layer + 1) % h->full_interval != 0,
                 "the layer in " HX_NGRAM_LAYERS_KEY " must be a recurrent one");
    return HX_OK;
}

hx_status hx_read_ngram_hash(hx_hparams *h) {
    hx_ngram_hash *hash = &h->ngram;
    if (!hx_has_ngrams(h)) {
        return HX_OK;
    }
    HX_TRY(hx_check_key_range(h, HX_KEY(heads_per_ngram), 1, 1,
                              HX_MAX_NGRAM_HEADS / (h->ngram_size - 1)));
    const int64_t heads = hx_ngram_heads(h);
    HX_TRY(hx_check_key_range(h, HX_KEY(layer_input_size), 1, 1, HX_MAX_SIZE / heads));
    HX_TRY(read_layer(h));
    HX_TRY(read_list(h, HX_NGRAM_END_KEY, 1, 0, h->vocabulary - 1, &hash->end_token));
    HX_TRY(read_list(h, HX_NGRAM_MULTIPLIERS_KEY, h->ngram_size, 0, INT64_MAX / h->vocabulary,
                     hash->multipliers));
    HX_TRY(read_list(h, HX_NGRAM_OFFSETS_KEY, heads, 0, INT32_MAX, hash->offsets));
    HX_TRY(read_list(h, HX_NGRAM_SIZES_KEY, heads, 1, INT32_MAX, hash->sizes));
    const hx_gguf_tensor *table = hx_find_tensor(h->file, HX_PER_LAYER_EMBD, -1);
    hash->rows = table ? table->shape[1] : 0;
    for (int64_t head = 0; head < heads; head++) {
        hash->rows = hx_max(hash->rows, hash->offsets[head] + hash->sizes[head]);
    }
    return HX_OK;
}

/* ---- Looking up ----------------------------------------------------------------------------- */

static int64_t row_bytes(const hx_ngram_table *table) {
    return hx_type_bytes(table->tensor->type, table->tensor->shape[0]);
}

/* An end token stands in for all that came before it. */
static void find_rows(const hx_ngram_table *table, const int32_t *before, const int32_t *tokens,
                      int64_t index, const char **rows) {
    const hx_ngram_hash *hash = &table->hash;
    int64_t mixed = tokens[index] * hash->multipliers[0];
    int64_t earlier = -1;
    int64_t head = 0;
    for (int64_t back = 1; back < table->longest; back++) {
        if (earlier != hash->end_token) {
            earlier = back <= index ? tokens[index - back] : before[back - index - 1];
        }
        mixed ^= earlier * hash->multipliers[back];
        for (; head < back * table->heads_per_length; head++) {
            const int64_t row = hash->offsets[head] + mixed % hash->sizes[head];
            rows[head] = (const char *)table->tensor->data + row * row_bytes(table);
        }
    }
}

void hx_find_ngram_rows(const hx_ngram_table *table, const int32_t *before, const int32_t *tokens,
                        int64_t count, const char **rows) {
    for (int64_t index = 0; index < count; index++) {
        find_rows(table, before, tokens, index, rows + index * hx_ngram_rows_per_token(table));
    }
}

void hx_request_ngram_rows(const hx_ngram_table *table, const char *const *rows, int64_t count) {
    for (int64_t row = 0; row < count; row++) {
        hx_gguf_advise(table->file, rows[row], row_bytes(table), HX_PAGES_READ);
    }
}

void hx_decode_ngram_rows(const hx_ngram_table *table, const char *const *rows, int64_t count,
                          float *values) {
    const int64_t size = table->tensor->shape[0];
    const float scale = table->scale;
    for (int64_t row = 0; row < count; row++, values += size) {
        hx_decode(table->tensor->type, rows[row], values, size);
        for (int64_t i = 0; scale != 1 && i < size; i++) {
            values[i] *= scale;
        }
    }
}
