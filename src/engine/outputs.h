/* What becomes of the tokens that have results: draws, log-probabilities, logits and hidden states.
 * None of this is in a step's graph. It is enqueued while the layers run, so the settings of one
 * request never make a new shape. */
#ifndef HX_ENGINE_OUTPUTS_H
#define HX_ENGINE_OUTPUTS_H

#include "engine/stage.h"

/* One of a feed's last tokens. */
typedef struct hx_output {
    const hx_feed *feed;
    int64_t from_end; /* 0 for the very last */
} hx_output;

static inline int64_t hx_draws_of(const hx_feed *feed) {
    return feed->sampled ? feed->draft_count + 1 : 0;
}

/* How many of a feed's last tokens need logits, and how many are outputs. */
static inline int64_t hx_logit_rows_of(const hx_feed *feed) {
    return hx_max(hx_draws_of(feed), hx_max(feed->logit_rows, feed->logprob_rows));
}

static inline int64_t hx_outputs_of(const hx_feed *feed) {
    return hx_max(hx_logit_rows_of(feed), feed->hidden_rows);
}

/* As many of a step's outputs as the stage holds at once. */
typedef struct hx_output_chunk {
    const hx_stage *stage;
    const hx_batch_shape *shape;
    const hx_output *outputs; /* [count] */
    int64_t first;            /* among the step's */
    int64_t count;
} hx_output_chunk;

/* `count`, or 0 if none of them needs logits. */
int64_t hx_chunk_logit_rows(const hx_output_chunk *chunk);

/* Enqueues all that follows the chunk's logits, up to the copies to the host. */
hx_status hx_enqueue_outputs(const hx_output_chunk *chunk);

/* Issues the one of those operations that needs workspace, to a queue that only measures. */
hx_status hx_measure_outputs(const hx_output_chunk *chunk);

/* Hands the results to the feeds, once the queue has been waited for. */
hx_status hx_deliver_outputs(const hx_output_chunk *chunk);

#endif
