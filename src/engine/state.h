/* The inside of an engine. */
#ifndef HX_ENGINE_STATE_H
#define HX_ENGINE_STATE_H

#include "engine/launcher.h"
#include "engine/offload/offload.h"
#include "engine/pages.h"
#include "engine/placement.h"

/* All that a step sends to the device. It is laid out twice in the same way, in pinned memory and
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

hx_step_input hx_lay_out_input(const hx_model *model, const hx_batch_shape *shape, hx_arena *arena);

/* Biases are added to the logits in pieces, so that a few long rows spread over a device. */
enum { HX_LOGIT_PIECE = 512 };

static inline int64_t hx_padded_logits(int64_t rows, int64_t vocabulary) {
    return hx_round_up(rows * vocabulary, HX_LOGIT_PIECE);
}

/* The memory that one side keeps for what crosses to or from the other. */
typedef struct hx_exchange {
    void *memory;
    hx_arena input;   /* with room for the largest step */
    int32_t *sampled; /* [logit_rows] */
    float *logits;    /* [logit_rows, vocabulary] */
    float *biases;    /* likewise */
    int32_t *history; /* [logit_rows, HX_MAX_HISTORY] */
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
    bool exact;
    hx_profile *profile; /* while stages are timed */
    int64_t logit_rows;  /* how many are held at once */

    atomic_bool cancelled;

    hx_placement placement;
    hx_offload *offload; /* if some experts are in RAM */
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

/* The device's exchange memory and activations. */
int64_t hx_buffer_bytes(const hx_model *model, const hx_engine_info *plan);

/* The most workspace that a sample of the possible steps needs. It allocates nothing on the device.
 */
hx_status hx_estimate_workspace(const hx_engine_args *args, const hx_engine_info *plan,
                                int64_t *bytes);

/* Issues the operations of a step, to a queue that only measures them. */
hx_status hx_measure_step(hx_engine *engine, const hx_work_shape *shape);

hx_status hx_check_sequence(const hx_engine *engine, int64_t sequence);

/* Gives each fed sequence its new length, and pages of its own to write to. After a failure, all
 * have the lengths that they had. */
hx_status hx_grow_sequences(hx_engine *engine, const hx_feed *feeds, int64_t count);

/* ---- Draws, in the order of a step ---------------------------------------------------------- */

hx_status hx_check_draw(const hx_feed *feed, int64_t vocabulary);
void hx_shape_draw(const hx_feed *feed, hx_work_shape *shape);
void hx_write_draw(const hx_output *output, uint64_t position, const hx_step_input *input,
                   int64_t index);

/* For each launch: stages its histories and biases, and enqueues what changes its logits. */
void hx_write_draw_rows(const hx_engine *engine, const hx_work_shape *shape, int64_t rows);
hx_status hx_enqueue_draws(const hx_engine *engine, const hx_work_shape *shape,
                           const hx_step_input *input, int64_t rows);

#endif
