/* Where Gated DeltaNet's data lie, for every back end.
 *
 * Each value head has its own part of a slot, so that no two heads write the same memory. The part
 * holds S in strips of 16 values, as [head_size / 16, keys, 16], and then the convolution's
 * history: the head's q, k and v inputs of the last three tokens, as [3, 3 * head_size], oldest
 * first. */
#ifndef HX_KERNEL_DELTA_NET_H
#define HX_KERNEL_DELTA_NET_H

#include "kernel/shapes.h"

enum {
    HX_DELTA_MAX_SIZE = 128,
    HX_DELTA_STRIP = 16,
    HX_DELTA_HISTORY = 3,
    HX_DELTA_TAPS = HX_DELTA_HISTORY + 1,
};

enum { HX_DELTA_Q, HX_DELTA_K, HX_DELTA_V, HX_DELTA_PARTS };

#define HX_DELTA_EPSILON 1e-6F

/* One value head's work on one sequence. */
typedef struct hx_delta_run {
    int32_t first; /* token */
    int32_t tokens;
    float *memory; /* NULL if the sequence has no slot */
    float *history;
    bool fresh;
} hx_delta_run;

HX_SHARED int64_t hx_delta_head_floats(int64_t head_size) {
    return head_size * (head_size + HX_DELTA_HISTORY * HX_DELTA_PARTS);
}

HX_SHARED int32_t hx_delta_first_token(const hx_delta_net_args *args, int32_t sequence) {
    return args->token_starts ? args->token_starts[sequence] : sequence * (int32_t)args->max_tokens;
}

HX_SHARED hx_delta_run hx_delta_run_in_slot(const hx_delta_net_args *args, hx_delta_run run,
                                            int32_t slot, int32_t head) {
    run.memory = run.history = NULL;
    if (slot >= 0) {
        run.memory = (float *)((char *)args->states + slot * args->state_stride) +
                     head * hx_delta_head_floats(args->head_size);
        run.history = run.memory + args->head_size * args->head_size;
    }
    return run;
}

HX_SHARED hx_delta_run hx_delta_run_of(const hx_delta_net_args *args, int32_t sequence,
                                       int32_t head) {
    const int32_t first = hx_delta_first_token(args, sequence);
    const int32_t tokens = hx_delta_first_token(args, sequence + 1) - first;
    const hx_delta_run run = {first, tokens, NULL, NULL,
                              args->lengths && args->lengths[sequence] <= tokens};
    return hx_delta_run_in_slot(args, run,
                                args->state_slots ? args->state_slots[sequence] : sequence, head);
}

/* Where the state after a token is copied to. Its memory is NULL if it is not. */
HX_SHARED hx_delta_run hx_delta_checkpoint(const hx_delta_net_args *args, hx_delta_run run,
                                           int64_t token, int32_t head) {
    return hx_delta_run_in_slot(args, run,
                                args->checkpoint_slots ? args->checkpoint_slots[token] : -1, head);
}

/* The column of `qkv` at which a value head's q, k or v starts. */
HX_SHARED int32_t hx_delta_first_column(const hx_delta_net_args *args, int32_t head, int part) {
    const int32_t key_heads = (int32_t)args->key_heads;
    const int32_t key_head =
        args->key_heads_cycle ? head % key_heads : head / ((int32_t)args->value_heads / key_heads);
    return (part * key_heads + (part == HX_DELTA_V ? head : key_head)) * (int32_t)args->head_size;
}

/* A column's weight for one of four tokens, oldest first. */
HX_SHARED float hx_delta_tap(const hx_delta_net_args *args, int32_t column, int tap) {
    const int given = tap - (HX_DELTA_TAPS - (int)args->taps);
    return given < 0 ? 0 : args->convolution[column * args->taps + given];
}

#endif
