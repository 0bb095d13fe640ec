/* The entry point of the indexer. */
#include "kernel/indexer.h"

#include "kernel/check.h"

hx_status hx_index_blocks(hx_queue *queue, const hx_index_blocks_args *args) {
    hx_index_blocks_args own = *args;
    hx_rope_args given = args->rope;
    given.size = sizeof given;
    given.cache_slots = NULL;
    HX_TRY(hx_read_rope(queue, &given, &own.rope));
    if (own.rope.tokens == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.rope.q_heads, 1, HX_MAX_INDEX_HEADS, "q_heads"));
    HX_TRY(hx_check_range(own.rope.head_size, HX_INDEX_GROUP, HX_MAX_INDEX_SIZE, "head_size"));
    HX_REQUIRE(own.rope.head_size % HX_INDEX_GROUP == 0, "head_size must be a multiple of %d",
               HX_INDEX_GROUP);
    return hx_end_call(queue, queue->backend->index_blocks(queue, &own));
}
