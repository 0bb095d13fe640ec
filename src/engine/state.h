/* The inside of an engine. */
#ifndef HX_ENGINE_STATE_H
#define HX_ENGINE_STATE_H

#include "engine/ngrams.h"
#include "engine/outputs.h"
#include "engine/pipeline.h"

/* Where the head's table has the hidden states of a sequence's tokens. */
typedef struct hx_state_rows {
    int64_t first_position;
    int64_t end_position;
    int64_t first_row;
    int64_t drafted_row; /* that the head gave for its latest draft */
} hx_state_rows;

/* From its submission until it is collected. */
typedef struct hx_step {
    bool is_pending;
    hx_batch_shape shape;
    hx_batch_shape padded; /* what the stages run (shapes.h) */
    hx_feed *feeds;        /* [sequences] */
    bool *is_fed;          /* [sequences] */
    hx_output *outputs;    /* [batch] */
    hx_failure failure;    /* of the draws that hx_engine_submit enqueued */

    int64_t head_pass;     /* from 1 while the head drafts, and 0 in a step of the whole model */
    hx_feed *head_feeds;   /* [sequences] */
    hx_state_rows *states; /* [sequences]; they last until the next step of the whole model */
} hx_step;

struct hx_engine {
    const hx_model *model;
    hx_engine_info plan;
    bool has_gpu;
    hx_pages pages;
    hx_ngram_reader ngrams;
    hx_pipeline pipeline;
    hx_stage *last; /* its last stage, which has the outputs and any head */
    hx_step step;
};

#endif
