/* Pools a prompt's final hidden states into one embedding. */
#ifndef HX_GENERATE_POOLING_H
#define HX_GENERATE_POOLING_H

#include "hexpert/engine.h"

typedef struct hx_pooling {
    int64_t wanted; /* it is to be given the states of so many of the prompt's last tokens */
    int64_t given;
    int64_t averaged; /* the first so many of those */
    int64_t hidden_size;
    float *embedding; /* the caller frees it */
} hx_pooling;

hx_status hx_pooling_init(hx_pooling *pooling, const hx_model *model, int64_t prompt_tokens);

/* Gives whether the embedding is complete. */
bool hx_pooling_add(hx_pooling *pooling, const float *state);

#endif
