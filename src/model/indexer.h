/* Block-sparse attention: an indexer picks the blocks of keys that each token attends to. Attention
 * itself is the usual one, with every token as a sequence whose pages are its blocks. */
#ifndef HX_MODEL_INDEXER_H
#define HX_MODEL_INDEXER_H

#include "model/blocks.h"

/* Checks the indexer's keys. */
hx_status hx_check_indexer(const hx_hparams *h);

/* After the rest of the layer's attention. */
void hx_bind_indexer(hx_loader *loader, hx_layer *layer);

/* False where the block has no indexer, or no sequence is long enough for it to leave a key out. */
bool hx_is_sparse(const hx_pass *pass, const hx_attention_block *block);

/* Caches the batch's keys, and picks blocks if that is of use. It overwrites `qkv`. */
void hx_run_indexer(hx_pass *pass, const hx_attention_block *block);

/* Narrows attention over the whole cache to the blocks that were picked. */
void hx_attend_to_blocks(const hx_pass *pass, const hx_attention_block *block,
                         const hx_sub_batch *sub, hx_attention_args *args);

/* How many tokens' worth of the KV cache a query reads, if its sequence has `keys`. */
double hx_keys_read(const hx_model *model, double keys);

#endif
