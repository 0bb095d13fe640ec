/* The entry points of grouping slots in blocks, and of the way back. */
#include <inttypes.h>

#include "kernel/check.h"
#include "kernel/shapes.h"

static hx_status read_blocks(const hx_queue *queue, const hx_slot_blocks_args *given,
                             hx_slot_blocks_args *args) {
    HX_TRY(hx_begin_call(queue, args, sizeof *args, given, "hx_slot_blocks_args"));
    HX_TRY(hx_check_range(args->slots, 0, HX_MAX_COUNT, "slots"));
    HX_TRY(hx_check_range(args->block_size, 1, HX_MAX_COUNT, "block_size"));
    HX_TRY(hx_check_range(args->capacity, 0, HX_MAX_COUNT, "capacity"));
    HX_REQUIRE(args->expert_ids || args->slots == 0, "expert_ids is NULL");
    HX_REQUIRE((args->list && args->block_experts) || args->capacity == 0,
               "list or block_experts is NULL");
    HX_REQUIRE(args->length, "length is NULL");
    return HX_OK;
}

hx_status hx_group_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    hx_slot_blocks_args own;
    HX_TRY(read_blocks(queue, args, &own));
    HX_TRY(hx_check_range(own.experts, 1, HX_MAX_GROUPED_EXPERTS, "experts"));
    const int64_t longest = own.slots + hx_min(own.slots, own.experts) * (own.block_size - 1);
    HX_REQUIRE(own.capacity >= longest, "capacity is %" PRId64 ", but the list may take %" PRId64,
               own.capacity, longest);
    return queue->measured ? HX_OK : queue->backend->group_slots(queue, &own);
}

hx_status hx_ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    hx_slot_blocks_args own;
    HX_TRY(read_blocks(queue, args, &own));
    return queue->measured || own.slots == 0 ? HX_OK : queue->backend->ungroup_slots(queue, &own);
}
