/* A stage: a run of layers on one queue, with their weights, cache and buffers. An engine has one,
 * which holds the whole model. */
#ifndef HX_ENGINE_STAGE_H
#define HX_ENGINE_STAGE_H

#include "engine/offload/disk.h"
#include "engine/offload/offload.h"
#include "engine/placement.h"
#include "kernel/logits.h"

/* What every step sends to the device. It is laid out twice in the same way, in pinned memory and
 * on the device, and crosses in one copy. */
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
    const hx_model *model;
    hx_queue *queue;
    bool exact;
    int64_t logit_rows;  /* how many outputs are held at once */
    int64_t cache_pages; /* of the full kind */
    hx_profile *profile; /* while operations are timed */
    atomic_bool cancelled;

    hx_placement placement;
    hx_offload *offload; /* if some experts are in RAM */
    hx_disk *disk;       /* if those of a CPU are paged */
    hx_head head;
    hx_exchange host;
    int32_t *bias_indices; /* [vocabulary], on the host: where a token was last put in `biases` */
    hx_exchange device;
    hx_activations activations;
    float *raw_logits; /* on the device: copies of scored rows, from before biases and masks */
} hx_stage;

/* Fills in a zeroed stage, but for its memory. */
void hx_stage_init(hx_stage *stage, const hx_engine_args *args, const hx_model *head,
                   const hx_engine_info *plan);

/* Carves its buffers on the device out of `arena`. */
void hx_stage_lay_out(hx_stage *stage, const hx_engine_info *plan, hx_arena *arena);
int64_t hx_stage_buffer_bytes(const hx_engine_args *args, const hx_model *head,
                              const hx_engine_info *plan);

/* Takes the buffers and the cache. Free the stage also after a failure. */
hx_status hx_stage_allocate(hx_stage *stage, const hx_engine_info *plan);
void hx_stage_free(hx_stage *stage);

/* A step's input in one of the two exchanges. It sets `*bytes` to their size, unless that is NULL.
 */
hx_step_input hx_stage_input(const hx_stage *stage, const hx_exchange *side,
                             const hx_batch_shape *shape, size_t *bytes);

/* The trunk's pass, or the head's if the shape says so. */
hx_pass hx_stage_pass(const hx_stage *stage, const hx_batch_shape *shape);

/* The head's pass over the batch of the trunk's. */
hx_pass hx_head_pass(const hx_stage *stage, hx_pass pass);

#endif
