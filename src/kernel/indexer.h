/* The indexer of block-sparse attention, as in Qwen4. It picks the blocks of keys that each query
 * will see, as a page table for hx_attention whose pages are those blocks. */
#ifndef HX_KERNEL_INDEXER_H
#define HX_KERNEL_INDEXER_H

#include "kernel/shapes.h"

HX_BEGIN_C

enum {
    HX_INDEX_GROUP = 32, /* divides the size of a head */
    HX_MAX_INDEX_SIZE = 256,
    HX_MAX_INDEX_HEADS = 32,
};

/* Over sequences that stand end to end, it stores each token's key. The token that completes a
 * block also stores the block's: the mean of its tokens' keys as stored, normalized, and rotated to
 * its first position.
 *
 * With a `block_table` it then normalizes and rotates the queries in place. A block's score is the
 * sum over heads of max(q.k, 0). Each token gets the best `top_blocks` of the whole blocks up to
 * itself, the earlier among equals, in rising order and followed by its unfinished block. */
typedef struct hx_index_blocks_args {
    size_t size;

    /* Of these it reads the one batch's tokens, their F32 q and one head of k, aligned to 16 bytes;
     * the norms; the positions and the speeds, for NeoX pairs; and the page size. */
    hx_rope_args rope;

    int64_t sequences;
    int64_t max_queries;
    int64_t max_keys;
    const int32_t *query_starts; /* [sequences + 1] */
    const int32_t *page_table;   /* [sequences, pages_per_sequence] */
    int64_t pages_per_sequence;

    /* A page holds its tokens' keys and then its blocks', in F16. */
    void *cache; /* aligned to 16 bytes, as is the stride */
    int64_t page_stride;
    int64_t block_size; /* in tokens; it divides a page */

    int64_t top_blocks;
    int64_t page_step;    /* block b of page p is listed as p * page_step + b */
    int32_t *block_table; /* out, optional: [tokens, top_blocks + 1] */
    int32_t *key_counts;  /* out: [tokens], how many keys those blocks hold */
} hx_index_blocks_args;

HX_INTERNAL hx_status hx_index_blocks(hx_queue *queue, const hx_index_blocks_args *args);

/* What a page of the cache must hold. */
HX_SHARED int64_t hx_index_page_bytes(int64_t page_size, int64_t block_size, int64_t head_size) {
    return (page_size + page_size / block_size) * head_size * 2;
}

/* ---- For the back ends ---------------------------------------------------------------------- */

HX_SHARED char *hx_index_page(const hx_index_blocks_args *args, int32_t sequence,
                              int32_t position) {
    const int32_t entry = position / (int32_t)args->rope.page_size;
    return (char *)args->cache +
           args->page_table[sequence * args->pages_per_sequence + entry] * args->page_stride;
}

HX_SHARED uint16_t *hx_token_key(const hx_index_blocks_args *args, int32_t sequence,
                                 int32_t position) {
    const int32_t row = position % (int32_t)args->rope.page_size;
    return (uint16_t *)hx_index_page(args, sequence, position) + row * args->rope.head_size;
}

HX_SHARED uint16_t *hx_block_key(const hx_index_blocks_args *args, int32_t sequence,
                                 int32_t block) {
    const int32_t position = block * (int32_t)args->block_size;
    const int32_t page_size = (int32_t)args->rope.page_size;
    const int32_t row = page_size + position % page_size / (int32_t)args->block_size;
    return (uint16_t *)hx_index_page(args, sequence, position) + row * args->rope.head_size;
}

HX_SHARED int32_t hx_whole_blocks(const hx_index_blocks_args *args, int64_t token) {
    return (args->rope.positions[token] + 1) / (int32_t)args->block_size;
}

HX_SHARED int32_t hx_block_entry(const hx_index_blocks_args *args, int32_t sequence,
                                 int32_t block) {
    const int32_t in_page = (int32_t)args->rope.page_size / (int32_t)args->block_size;
    const int32_t page = args->page_table[sequence * args->pages_per_sequence + block / in_page];
    return page * (int32_t)args->page_step + block % in_page;
}

/* Adds a token's unfinished block to those that were picked for it, and counts their keys. */
HX_SHARED void hx_finish_block_table(const hx_index_blocks_args *args, int32_t sequence,
                                     int64_t token) {
    const int32_t blocks = hx_whole_blocks(args, token);
    const int32_t picked = (int32_t)hx_min(blocks, args->top_blocks);
    const int32_t rest = args->rope.positions[token] + 1 - blocks * (int32_t)args->block_size;
    if (rest > 0) {
        args->block_table[token * (args->top_blocks + 1) + picked] =
            hx_block_entry(args, sequence, blocks);
    }
    args->key_counts[token] = picked * (int32_t)args->block_size + rest;
}

HX_END_C

#endif
