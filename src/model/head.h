/* A head for multi-token prediction (MTP). From a token, and the trunk's final hidden state from
 * before it, the head predicts the next token and gives a state to stand in for the trunk's. */
#ifndef HX_MODEL_HEAD_H
#define HX_MODEL_HEAD_H

#include "model/pass.h"

/* Whether its architecture has heads. */
bool hx_may_have_head(const hx_model *trunk);

/* Refuses a head that was made for another model. */
hx_status hx_check_head(const hx_model *trunk, const hx_model *head);

/* Whether it has a KV cache of its own, which every token must then pass through. */
static inline bool hx_head_has_cache(const hx_model *head) {
    return head->layers[0].cache.kind != HX_CACHE_NONE;
}

/* As hx_model_forward. The batch's `previous_rows` pick from `states`. */
hx_status hx_head_forward(hx_pass *pass, hx_weights states);

/* After that, enqueues the state that follows each token. All of them must be outputs. */
hx_status hx_head_states(hx_pass *pass, float *states);

#endif
