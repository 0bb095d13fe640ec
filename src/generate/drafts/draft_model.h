/* Drafts from a smaller model, in an engine of its own. It reads a request's text only when drafts
 * are wanted, so it costs nothing otherwise, and never delays a first token. */
#ifndef HX_GENERATE_DRAFTS_DRAFT_MODEL_H
#define HX_GENERATE_DRAFTS_DRAFT_MODEL_H

#include "engine/engine.h"
#include "generate/prefix_cache.h"

enum {
    HX_MOST_DRAFTED_TEXTS = 8,                  /* in a round; each takes two sequences */
    HX_DRAFT_SPARE_TOKENS = 4 * HX_PAGE_TOKENS, /* for the last pages of those two */
    HX_DRAFT_MODEL_BATCH = 256,
};

typedef struct hx_draft_model {
    hx_prefix_cache cache;
    int64_t cache_tokens;
    int64_t vocabulary; /* that it has in common with the target */
} hx_draft_model;

/* What it has taken on for a round. */
typedef struct hx_draft_load {
    int64_t texts, tokens;
} hx_draft_load;

/* Refuses a model whose tokens are not the target's. */
hx_status hx_check_draft_model(const hx_model *target, const hx_model *draft);

/* Start it zeroed, and free it also after a failure. */
hx_status hx_draft_model_init(hx_draft_model *model, const hx_memory_plan *plan,
                              int64_t vocabulary);
void hx_draft_model_free(hx_draft_model *model);

/* Adds a text to the load if it has room for one of `length` tokens with its drafts. */
bool hx_draft_model_takes(const hx_draft_model *model, hx_draft_load *load, int64_t length);

/* As hx_engine_draft. A long text is read over several rounds, which get no drafts. */
void hx_draft_model_draft(hx_draft_model *model, hx_drafting *texts, int64_t count);

#endif
