#include "model/indexer.h"

#include <math.h>

#include "kernel/indexer.h"

/* ---- Loading -------------------------------------------------------------------------------- */

hx_status hx_check_indexer(const hx_hparams *h) {
    const hx_name name = hx_full_key_name(h, HX_KEY(block_size));
    int32_t sizes[HX_MAX_LAYERS] = {0};
    HX_TRY(hx_gguf_get_ints(h->file, name.text, HX_GGUF_OPTIONAL, h->blocks, sizes));
    for (int64_t layer = 0; layer < h->blocks; layer++) {
        const int32_t size = sizes[layer];
        if (size != 0 && (HX_PAGE_TOKENS % size != 0 || h->index_tokens % size != 0)) {
            return HX_FAIL(HX_ERROR_DATA, "%s has %d; it must divide both %d and %s", name.text,
                           size, HX_PAGE_TOKENS, HX_KEY_NAME(index_tokens));
        }
    }
    return hx_check_key_range(h, HX_KEY(index_size), HX_INDEX_GROUP,
                              hx_max(h->rotary_dim, HX_INDEX_GROUP), HX_MAX_INDEX_SIZE);
}

/* A layer without a block size attends in full. Some heads are published so. */
void hx_bind_indexer(hx_loader *loader, hx_layer *layer) {
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    if (!loaded[HX_INDEX_Q].weight) {
        for (hx_tensor_id id = HX_INDEX_Q; h->index_heads > 0 && id <= HX_INDEX_K_NORM; id++) {
            hx_ignore_tensor(loader, id);
        }
        return;
    }
    layer->attention.indexer = (hx_indexer){
        .q = loaded[HX_INDEX_Q],
        .k = loaded[HX_INDEX_K],
        .q_norm = loaded[HX_INDEX_Q_NORM].weight,
        .k_norm = loaded[HX_INDEX_K_NORM].weight,
        .heads = h->index_heads,
        .head_size = h->index_size,
        .block_size = h->block_size,
        .top_blocks = h->index_tokens / h->block_size,
    };
    layer->cache.block_size = h->block_size;
    layer->cache.index_bytes = hx_index_page_bytes(HX_PAGE_TOKENS, h->block_size, h->index_size);
    hx_raise(&loader->model->row_sizes.qkv, (h->index_heads + 1) * h->index_size);
    hx_raise(&loader->model->row_sizes.block_table, layer->attention.indexer.top_blocks + 1);
}

/* ---- Running -------------------------------------------------------------------------------- */

static int64_t most_keys_seen(const hx_indexer *indexer) {
    return (indexer->top_blocks + 1) * indexer->block_size - 1;
}

bool hx_is_sparse(const hx_pass *pass, const hx_attention_block *block) {
    return block->indexer.heads > 0 && pass->shape.max_keys > most_keys_seen(&block->indexer);
}

static hx_rope_args rotation(const hx_pass *pass, const hx_attention_block *block) {
    const hx_indexer *indexer = &block->indexer;
    const int64_t size = indexer->head_size;
    const int64_t row_size = (indexer->heads + 1) * size;
    hx_rope_args args = hx_rope_on_batch(pass, block->rope, &pass->batch.pages);
    args.q = hx_heads(pass->activations.qkv, row_size, size);
    args.k = hx_heads(pass->activations.qkv + row_size - size, row_size, size);
    args.q_heads = indexer->heads;
    args.k_heads = 1;
    args.head_size = size;
    args.q_norm = hx_norm_view(pass, indexer->q_norm);
    args.k_norm = hx_norm_view(pass, indexer->k_norm);
    return args;
}

void hx_run_indexer(hx_pass *pass, const hx_attention_block *block) {
    const hx_indexer *indexer = &block->indexer;
    const hx_layer_cache *cache = &pass->caches[block->output.layer];
    const bool picks = hx_is_sparse(pass, block) && hx_is_needed(pass, &block->output);
    hx_project(pass, "indexer inputs", block->norm,
               (hx_linear[HX_MATMUL_MAX_PARTS]){indexer->q, indexer->k}, pass->activations.qkv);
    const int64_t blocks_read = picks ? pass->keys / indexer->block_size : 0;
    hx_profile_mark(pass->profile, "indexer",
                    (double)hx_type_bytes(HX_F16, blocks_read * indexer->head_size));
    HX_RUN(pass, hx_index_blocks,
           {
               .rope = rotation(pass, block),
               .sequences = pass->shape.sequences,
               .max_queries = pass->shape.max_queries,
               .max_keys = pass->shape.max_keys,
               .query_starts = pass->batch.query_starts,
               .page_table = pass->batch.pages.table,
               .pages_per_sequence = pass->shape.max_keys / HX_PAGE_TOKENS,
               .cache = cache->index,
               .page_stride = cache->k.batch_stride,
               .block_size = indexer->block_size,
               .top_blocks = indexer->top_blocks,
               .page_step = cache->k.batch_stride / (indexer->block_size * cache->k.token_stride),
               .block_table = picks ? pass->activations.block_table : NULL,
               .key_counts = pass->activations.picked_key_counts,
           });
}

void hx_attend_to_blocks(const hx_pass *pass, const hx_attention_block *block,
                         const hx_sub_batch *sub, hx_attention_args *args) {
    const hx_indexer *indexer = &block->indexer;
    args->sequences = sub->tokens;
    args->max_queries = 1;
    args->query_starts = NULL;
    args->q.batch_stride = args->q.token_stride;
    args->output.batch_stride = args->output.token_stride;
    args->max_keys = most_keys_seen(indexer);
    args->key_counts = pass->activations.picked_key_counts + sub->first_token;
    args->pages_per_sequence = indexer->top_blocks + 1;
    args->page_table = pass->activations.block_table + sub->first_token * args->pages_per_sequence;
    args->page_size = indexer->block_size;
    args->k.batch_stride = args->v.batch_stride = indexer->block_size * args->k.token_stride;
}

/* As if the cache were in F16. */
static double keys_read_in(const hx_layer *layer, double keys) {
    const hx_cache_shape *cache = &layer->cache;
    const hx_indexer *indexer = &layer->attention.indexer;
    const double token_values = (double)(2 * cache->heads * cache->head_size);
    const double block_values = (double)indexer->head_size / (double)indexer->block_size;
    const double seen = fmin(keys, (double)most_keys_seen(indexer));
    const double read = seen * token_values + (seen < keys ? keys * block_values : 0);
    return read / (token_values + block_values + (double)indexer->head_size);
}

double hx_keys_read(const hx_model *model, double keys) {
    for (const hx_layer *layer = model->layers; layer < model->layers + model->info.layers;
         layer++) {
        if (layer->cache.index_bytes > 0) {
            return keys_read_in(layer, keys);
        }
    }
    return keys;
}
