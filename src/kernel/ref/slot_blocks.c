/* Grouping token-expert pairs in blocks. There is nothing to vectorize, so every CPU tier uses
 * these. */
#include <string.h>

#include "kernel/ref/reference.h"

static void fill(int32_t *values, int64_t first, int64_t end, int64_t value) {
    for (int64_t i = first; i < end; i++) {
        values[i] = (int32_t)value;
    }
}

static bool is_used(const hx_slot_blocks_args *args, int64_t pair) {
    return args->expert_ids[pair] >= 0 && args->expert_ids[pair] < args->experts;
}

hx_status hx_ref_group_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    (void)queue;
    int32_t next[HX_MAX_GROUPED_EXPERTS]; /* an expert's count, then its next place in the list */
    memset(next, 0, (size_t)args->experts * sizeof *next);
    for (int64_t pair = 0; pair < args->slots; pair++) {
        if (is_used(args, pair)) {
            next[args->expert_ids[pair]]++;
        }
    }
    int64_t block = 0;
    for (int64_t expert = 0; expert < args->experts; expert++) {
        const int64_t end = block + hx_ceil_div(next[expert], args->block_size);
        fill(args->block_experts, block, end, expert);
        next[expert] = (int32_t)(block * args->block_size);
        block = end;
    }
    *args->length = (int32_t)(block * args->block_size);
    fill(args->block_experts, block, hx_ceil_div(args->capacity, args->block_size), -1);
    fill(args->list, 0, args->capacity, args->slots);
    for (int64_t pair = 0; pair < args->slots; pair++) {
        if (is_used(args, pair)) {
            args->list[next[args->expert_ids[pair]]++] = (int32_t)pair;
        }
    }
    return HX_OK;
}

hx_status hx_ref_ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args) {
    (void)queue;
    fill(args->expert_ids, 0, args->slots, -1);
    const int64_t length = hx_min(*args->length, args->capacity);
    for (int64_t i = 0; i < length; i++) {
        if (args->list[i] >= 0 && args->list[i] < args->slots) {
            args->expert_ids[args->list[i]] = args->block_experts[i / args->block_size];
        }
    }
    return HX_OK;
}
