/* The inside of an engine. */
#ifndef HX_ENGINE_STATE_H
#define HX_ENGINE_STATE_H

#include "engine/launcher.h"
#include "engine/outputs.h"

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
    hx_feed *feeds;     /* [sequences] */
    bool *is_fed;       /* [sequences] */
    hx_output *outputs; /* [batch] */
    hx_failure failure; /* of what ran before hx_engine_submit returned */

    int64_t head_pass;     /* from 1 while the head drafts, and 0 in a step of the whole model */
    hx_feed *head_feeds;   /* [sequences] */
    hx_state_rows *states; /* [sequences]; they last until the next step of the whole model */
} hx_step;

struct hx_engine {
    hx_engine_info plan;
    bool no_graphs;
    hx_pages pages;
    hx_stage stage;
    hx_launcher launcher;
    hx_step step;
};

#endif
