/* A step as it passes from stage to stage: all that one needs to run it, in one block of memory
 * without pointers, which is also the message between two ranks. */
#ifndef HX_ENGINE_MICROBATCH_H
#define HX_ENGINE_MICROBATCH_H

#include "engine/pages.h"

/* What every step sends to the device. It is laid out in the same way everywhere, and crosses in
 * one copy. */
typedef struct hx_step_input {
    hx_batch batch;
    float *temperature; /* this and the rest: [outputs] */
    int32_t *top_k;
    float *top_p;
    float *min_p;
    float *repetition_penalty;
    float *presence_penalty;
    float *frequency_penalty;
    uint64_t *seeds;
    uint64_t *offsets;
} hx_step_input;

hx_step_input hx_lay_out_input(const hx_model *model, const hx_batch_shape *shape, hx_arena *arena);

/* The shape whose input is largest. */
hx_batch_shape hx_largest_shape(const hx_engine_info *plan);

/* Of a shared page, before a sequence writes to it. */
typedef struct hx_page_copy {
    hx_page_kind kind;
    int32_t target;
    int32_t source;
} hx_page_copy;

/* The copies are followed by the input, and between ranks by the activations. */
typedef struct hx_microbatch {
    hx_batch_shape shape; /* if it has no tokens, only the copies are made */
    int64_t logit_rows;   /* that the last stage computes with its layers */
    int64_t keys;         /* this and the next: as in hx_pass */
    int64_t window_keys;
    int64_t is_end; /* it tells the other ranks that the engine has been destroyed */
    int64_t copy_count;
    hx_page_copy copies[];
} hx_microbatch;

/* Whether activations pass from each stage to the next. A head is the last stage's alone. */
static inline bool hx_passes_through_layers(const hx_batch_shape *shape) {
    return shape->tokens > 0 && !shape->is_for_head;
}

/* Where the input starts. */
hx_arena hx_input_of(const hx_microbatch *microbatch);

size_t hx_input_bytes(const hx_model *model, const hx_batch_shape *shape);

/* Up to the end of the input. */
size_t hx_microbatch_bytes(const hx_model *model, const hx_microbatch *microbatch);
size_t hx_largest_microbatch_bytes(const hx_model *model, const hx_engine_info *plan);

#endif
