/* A stage: a run of layers on one queue, with their weights, cache and buffers. The last of an
 * engine's also computes the logits, samples, and runs any head. */
#ifndef HX_ENGINE_STAGE_H
#define HX_ENGINE_STAGE_H

#include "engine/launcher.h"
#include "engine/microbatch.h"
#include "engine/offload/disk.h"
#include "engine/placement.h"
#include "engine/stage_plan.h"
#include "engine/streamer.h"
#include "kernel/logits.h"

/* The memory that one side keeps for what crosses to or from the other. All but the input cross
 * only for the rows that use them. */
typedef struct hx_exchange {
    void *memory;
    hx_arena input; /* with room for the largest step */

    int32_t *history;           /* [logit_rows, HX_MAX_HISTORY] */
    hx_logit_bias *biases;      /* [vocabulary], which one row's always fit */
    int32_t *masked_rows;       /* [logit_rows] */
    uint32_t *masks;            /* [logit_rows, hx_mask_words] */
    hx_scored_row *scored_rows; /* [logit_rows] */

    int32_t *sampled;      /* [logit_rows] */
    hx_row_scores *scores; /* [logit_rows] */
    float *logits;         /* [logit_rows, vocabulary] */
    float *hidden_states;  /* [logit_rows, hidden size] */
} hx_exchange;

/* A head for multi-token prediction, which shares the stage's pages and activations. */
typedef struct hx_head {
    const hx_model *model; /* NULL if there is none */
    hx_placement placement;
    hx_pass trunk; /* with the weights and the cache that the head borrows */
    float *residual;

    /* Final hidden states: up to `step_rows` from the trunk's latest step, and after those one for
     * each sequence that is being run. */
    float *states;
    int64_t step_rows;
    int64_t rows;
} hx_head;

typedef struct hx_stage {
    const hx_model *model; /* its part */
    hx_queue *queue;
    hx_queue *own_queue;
    hx_engine_info plan;
    bool exact;
    bool no_graphs;
    int64_t logit_rows;  /* how many outputs are held at once */
    int64_t cache_pages; /* of the full kind */
    hx_profile *profile; /* while operations are timed */

    hx_placement placement;
    hx_offload *offload;   /* if some experts are in RAM */
    hx_disk *disk;         /* if those of a CPU are paged */
    hx_streamer *streamer; /* in a CPU's stage and the GPU's after it, which owns it */
    hx_head head;
    hx_exchange host;
    int32_t *bias_indices; /* [vocabulary], on the host: where a token was last put in `biases` */
    hx_exchange device;
    hx_activations activations;
    float *raw_logits; /* on the device: copies of scored rows, from before biases and masks */
    hx_launcher launcher;

    /* Of the step that it runs. */
    const atomic_bool *cancelled;
    bool is_running;
    bool is_offloading;
} hx_stage;

/* ---- Life ----------------------------------------------------------------------------------- */

/* Fills in a zeroed stage, but for its memory. */
void hx_stage_init(hx_stage *stage, const hx_stage_plan *plan, const hx_model *part);

/* Carves its buffers on the device out of `arena`. */
void hx_stage_lay_out(hx_stage *stage, hx_arena *arena);
int64_t hx_stage_buffer_bytes(const hx_stage_plan *plan, const hx_model *part);

/* These two make a zeroed stage ready: the first is quick, and the second loads the weights.
 * `before` is the stage before it, if that is in this process. Free it also after a failure. */
hx_status hx_stage_allocate(hx_stage *stage, const hx_stage_plan *plan, hx_stage *before);
hx_status hx_stage_load(hx_stage *stage, const hx_stage_plan *plan);
void hx_stage_free(hx_stage *stage);

/* ---- Steps ---------------------------------------------------------------------------------- */

/* Above this, launching costs little beside the work. */
enum { HX_MAX_GRAPH_TOKENS = 256 };

/* A mixed batch seldom has the shape of another, and capturing costs as much as a step. */
static inline bool hx_suits_graph(const hx_batch_shape *shape) {
    return shape->tokens <= HX_MAX_GRAPH_TOKENS && !hx_is_mixed(shape);
}

/* Takes the workspace that a microbatch needs. Only its header has to be filled in. */
hx_status hx_stage_prepare(hx_stage *stage, const hx_microbatch *microbatch);

/* Starts it, once the stage has been waited for and has been given the activations. */
hx_status hx_stage_launch(hx_stage *stage, const hx_microbatch *microbatch);

/* This must follow a launch that has failed too, whose first operations may still be running. */
hx_status hx_stage_wait(hx_stage *stage);

/* A step's input in one of the two exchanges. */
hx_step_input hx_stage_input(const hx_stage *stage, const hx_exchange *side,
                             const hx_batch_shape *shape);

/* The trunk's pass, or the head's if the shape says so. */
hx_pass hx_stage_pass(const hx_stage *stage, const hx_batch_shape *shape);

/* The head's pass over the batch of the trunk's. */
hx_pass hx_head_pass(const hx_stage *stage, hx_pass pass);

#endif
