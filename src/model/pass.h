/* One pass of a model over a ragged batch: what the engine hands to the model's code. */
#ifndef HX_MODEL_PASS_H
#define HX_MODEL_PASS_H

#include <stdatomic.h>

#include "base/arena.h"
#include "model/model.h"
#include "model/profile.h"

/* Neighbouring sequences of a batch. Its sizes are as in hx_batch_shape. */
typedef struct hx_sub_batch {
    int64_t first_sequence;
    int64_t first_token;
    int64_t tokens;
    int64_t sequences;
    int64_t max_queries;
    int64_t max_keys;
    int64_t has_drafts;
} hx_sub_batch;

enum { HX_DECODE, HX_PREFILL, HX_PHASES };

/* All that the host knows of a batch. Two batches of one shape issue the very same operations. */
typedef struct hx_batch_shape {
    int64_t tokens;
    int64_t sequences;
    int64_t max_queries; /* no sequence has more tokens in the batch */
    int64_t max_keys;    /* nor in the cache, afterwards; a whole number of pages */
    int64_t outputs;     /* how many tokens need logits or hidden states */
    int64_t has_drafts;  /* this and the next two are 0 or 1 */
    int64_t keeps_rows;  /* every token gets a final hidden state, and not only the outputs */
    int64_t is_for_head; /* the head runs alone, on one token of each sequence */

    /* In a mixed batch, sequences that decode are followed by prompts, and each phase has its own
     * kernels for attention. In any other, these are zeros. */
    hx_sub_batch phases[HX_PHASES];
} hx_batch_shape;

static inline bool hx_is_mixed(const hx_batch_shape *shape) {
    return shape->phases[HX_PREFILL].tokens > 0;
}

/* The sub-batches that mix their tokens apart: the phases, or else the whole batch. */
static inline int hx_sub_batch_count(const hx_batch_shape *shape) {
    return hx_is_mixed(shape) ? HX_PHASES : 1;
}

hx_sub_batch hx_sub_batch_at(const hx_batch_shape *shape, int index);

/* Where a batch's tokens stand in one page pool. */
typedef struct hx_page_map {
    int32_t *kv_positions; /* [tokens] */
    int32_t *table;        /* [sequences, max_keys / HX_PAGE_TOKENS] */
} hx_page_map;

/* What differs between batches of one shape. The sequences stand end to end. */
typedef struct hx_batch {
    int32_t *tokens;        /* [tokens] */
    int32_t *positions;     /* [tokens] */
    int32_t *query_starts;  /* [sequences + 1] */
    int32_t *prompt_starts; /* the same for the prompts of a mixed batch alone, from 0 again */
    int32_t *key_counts;    /* [sequences] */
    int32_t *output_rows;   /* [outputs], rising */
    hx_page_map pages;
    hx_page_map window_pages;    /* if the model has a window */
    int32_t *state_indices;      /* [sequences], if it is recurrent */
    int32_t *checkpoint_indices; /* [tokens], if it is recurrent and there are drafts */
    float *ngram_embeddings;     /* [tokens, embedding_size], if it has a table of n-grams */

    /* With a head: rows of its table of hidden states, or -1 for a state that is not known. */
    int32_t *carried_rows;  /* [sequences]: of the state before each one's first token */
    int32_t *previous_rows; /* [tokens]: of the state before each token, once those are carried */
} hx_batch;

enum { HX_PAGE_TOKENS = 64 };

/* All of a page lies within one batch stride of `k`, and a recurrent state within one of `state`.
 */
typedef struct hx_layer_cache {
    hx_tensor k;
    hx_tensor v;
    void *index; /* the first page's part for an indexer */
    hx_tensor state;
} hx_layer_cache;

/* Room for latent attention to expand the keys and values of prompts, in F16. */
typedef struct hx_expansion {
    void *latents; /* a row for each key */
    void *heads;
    int64_t key_capacity;
    int64_t head_capacity; /* keys times heads */
} hx_expansion;

/* A row for each token. */
typedef struct hx_activations {
    float *residual;
    float *output_residual; /* the rows that need logits, unless all do */
    float *qkv;
    float *absorbed;
    float *attended;
    float *hidden;
    float *router_logits;
    int32_t *expert_ids;
    float *slot_weights;
    float *branches[2]; /* blocks' results that are normalized before they are added */
    float *layer_inputs;
    float *depth_sums; /* several arrays, each of the step's rows */
    int32_t *head_ids; /* constant: 0, 1, ... for each token */
    hx_expansion expansion;

    /* Hyper-connections (streams.h). Without them, `mixed` is NULL. */
    float *streams;
    float *normalized_streams;
    float *low; /* as hx_mix_streams_args has it */
    float *mixed;

    /* What an indexer has picked. */
    int32_t *block_table;
    int32_t *picked_key_counts;
} hx_activations;

/* They also serve `head`, if that is given. */
hx_activations hx_lay_out_activations(const hx_model *model, const hx_model *head,
                                      const hx_engine_info *plan, hx_arena *arena);

/* Fills those that are constant. */
hx_status hx_prepare_activations(const hx_model *model, const hx_engine_info *plan,
                                 const hx_activations *activations, hx_queue *queue);

typedef struct hx_pass hx_pass;

/* The arrays that it points to are on the queue's device. */
struct hx_pass {
    const hx_model *model;
    const hx_pass *trunk; /* if the model is a head */
    hx_queue *queue;
    const void *const *addresses; /* of the weights, by index */
    const hx_layer_cache *caches; /* by layer */
    int64_t cache_pages;          /* in a full or latent one */
    hx_activations activations;
    hx_batch_shape shape;
    hx_batch batch;
    bool exact;     /* as in hx_engine_args */
    bool for_graph; /* it is being recorded, so nothing runs yet */
    const atomic_bool *cancelled;

    /* With expert offload, this takes the place of hx_moe. It gets the routing done. */
    hx_status (*run_experts)(void *offload, const hx_pass *pass, const hx_moe_args *args);
    void *offload;

    /* For the optional profile: how many keys the batch's sequences hold, and how many of them are
     * in their windows. */
    hx_profile *profile;
    int64_t keys;
    int64_t window_keys;

    /* The model's own: the layer and the rows that are being worked on, and the first failure. */
    int64_t layer;
    float *residual;
    int64_t rows;
    hx_status status;
};

/* Fails if the step has been cancelled. */
hx_status hx_check_cancelled(const atomic_bool *cancelled);

/* How many rows reach a layer's feed-forward block. In the last, only those that need logits do. */
int64_t hx_feed_forward_rows(const hx_model *model, const hx_batch_shape *shape, int64_t layer);

/* The routed experts of the pass's layer, on its rows and the picks in its activations. They add to
 * the residual stream, or replace any other target. */
hx_moe_args hx_routed_experts(const hx_pass *pass, float *target);

/* A unit's weights and their scales, as hx_moe takes them. */
void hx_view_unit(const hx_pass *pass, const hx_gated_unit *unit, hx_experts *weights,
                  const float *scales[3]);

/* The share of the experts that some tokens are expected to name between them, if routing is even.
 */
double hx_expert_share(const hx_model_info *info, int64_t tokens);

/* Enqueues the embedding and the layers, which write the batch's keys and values to the cache. A
 * part of a model runs its own share of them. */
hx_status hx_model_forward(hx_pass *pass);

/* Its two halves. The first fills all that crosses into a layer (part.h). */
hx_status hx_model_embed(hx_pass *pass);
hx_status hx_model_layers(hx_pass *pass, int64_t first, int64_t end);

/* After that, these enqueue results of `count` outputs, starting with output number `first`. */
hx_status hx_model_logits(hx_pass *pass, int64_t first, int64_t count, float *logits);
hx_status hx_model_hidden_states(hx_pass *pass, int64_t first, int64_t count, float *states);

/* Enqueues what a head takes from the first `count` tokens: their hidden states, or their residual
 * streams where there are several. */
hx_status hx_model_states(hx_pass *pass, int64_t count, float *states);

#endif
