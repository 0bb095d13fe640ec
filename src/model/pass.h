/* One pass of a model over a ragged batch: what the engine hands to the model's code. */
#ifndef HX_MODEL_PASS_H
#define HX_MODEL_PASS_H

#include "base/arena.h"
#include "model/model.h"
#include "model/profile.h"

/* All that the host knows of a batch. Two batches of one shape issue the very same operations. */
typedef struct hx_batch_shape {
    int64_t tokens;
    int64_t sequences;
    int64_t max_queries; /* no sequence has more tokens in the batch */
    int64_t max_keys;    /* nor in the cache, afterwards; a whole number of pages */
    int64_t outputs;     /* how many tokens need logits */
} hx_batch_shape;

/* What differs between batches of one shape. The sequences stand end to end. */
typedef struct hx_batch {
    int32_t *tokens;       /* [tokens] */
    int32_t *positions;    /* [tokens] */
    int32_t *cache_slots;  /* [tokens] */
    int32_t *query_starts; /* [sequences + 1] */
    int32_t *key_counts;   /* [sequences] */
    int32_t *page_table;   /* [sequences, max_keys / HX_PAGE_TOKENS] */
    int32_t *output_rows;  /* [outputs], rising */
} hx_batch;

enum { HX_PAGE_TOKENS = 64 };

typedef struct hx_layer_cache {
    hx_tensor k;
    hx_tensor v;
} hx_layer_cache;

/* A row for each token. */
typedef struct hx_activations {
    float *residual;
    float *output_residual; /* the rows that need logits, unless all do */
    float *qkv;
    float *attended;
    float *hidden;
    float *router_logits;
    int32_t *expert_ids;
    float *slot_weights;
} hx_activations;

hx_activations hx_lay_out_activations(const hx_model *model, int64_t tokens, hx_arena *arena);

/* The arrays that it points to are on the queue's device. */
typedef struct hx_pass {
    const hx_model *model;
    hx_queue *queue;
    const void *const *addresses; /* of the weights, by index */
    const hx_layer_cache *caches; /* by layer */
    hx_activations activations;
    hx_batch_shape shape;
    hx_batch batch;

    hx_profile *profile; /* optional */
    double cache_bytes;  /* for the profile: what the batch's sequences hold in one layer */

    /* The model's own: the rows still being worked on, and the first failure. */
    float *residual;
    int64_t rows;
    hx_status status;
} hx_pass;

/* The share of the experts that some tokens are expected to name between them, if routing is even.
 */
double hx_expert_share(const hx_model_info *info, int64_t tokens);

/* Enqueues the embedding and the layers, which write the batch's keys and values to the cache. */
hx_status hx_model_forward(hx_pass *pass);

/* After that, enqueues the logits of `count` outputs, starting with output number `first`. */
hx_status hx_model_logits(hx_pass *pass, int64_t first, int64_t count, float *logits);

#endif
