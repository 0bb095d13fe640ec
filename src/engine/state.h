/* The inside of an engine. */
#ifndef HX_ENGINE_STATE_H
#define HX_ENGINE_STATE_H

#include "engine/launcher.h"
#include "engine/pages.h"
#include "engine/placement.h"

/* All that a step sends to the device. It is laid out twice in the same way, in staging memory and
 * on the device, and crosses in one copy. */
typedef struct hx_step_input {
    hx_batch batch;
    float *temperature; /* this and the rest: [outputs] */
    int32_t *top_k;
    float *top_p;
    float *min_p;
    uint64_t *seeds;
    uint64_t *offsets;
} hx_step_input;

hx_step_input hx_lay_out_input(const hx_batch_shape *shape, hx_arena *arena);

/* The memory that one side keeps for what crosses to or from the other. */
typedef struct hx_exchange {
    void *memory;
    hx_arena input;   /* with room for the largest step */
    int32_t *sampled; /* [logit_rows] */
    float *logits;    /* [logit_rows, vocabulary] */
} hx_exchange;

/* Where an output's results go. */
typedef struct hx_output {
    const hx_feed *feed;
    bool sampled;
    bool returns_logits;
} hx_output;

struct hx_engine {
    const hx_model *model;
    hx_queue *queue;
    hx_engine_info plan;
    bool no_graphs;
    hx_profile *profile; /* while stages are timed */
    int64_t logit_rows;  /* how many are held at once */

    hx_placement placement;
    hx_pages pages;
    hx_launcher launcher;
    hx_exchange host;
    hx_exchange device;
    hx_activations activations; /* in the device's exchange memory, after the rest */

    /* Of the step under way. */
    hx_feed *feeds;     /* [sequences] */
    bool *is_fed;       /* [sequences] */
    hx_output *outputs; /* [batch] */
};

#endif
