/* What the generator and the program need of an engine beyond hexpert/engine.h. */
#ifndef HX_ENGINE_ENGINE_H
#define HX_ENGINE_ENGINE_H

#include "engine/plan.h"

/* hx_engine_create, from a plan that has been made already. */
hx_status hx_engine_build(const hx_memory_plan *plan, hx_engine **engine);

/* A text to draft for. */
typedef struct hx_drafting {
    const hx_feed *feed; /* names its sequence, and has its settings for the draw */
    int32_t *tokens;     /* [length + count]: the sequence's, one more, and room for the drafts */
    int64_t length;
    int64_t count; /* how many drafts are wanted, and then how many there are */
} hx_drafting;

/* The feed that draws the draft after `depth` others. It has the random numbers of the draw that
 * will judge it, so the two agree more often than by chance. */
hx_feed hx_drafting_feed(const hx_drafting *text, int64_t sequence, int64_t depth);

/* Writes drafts from the engine's head, and leaves the sequences as they were. The engine's latest
 * step should have fed them. A failure only gives fewer drafts. */
void hx_engine_draft(hx_engine *engine, hx_drafting *texts, int64_t count);

/* Between steps: waits for those that hx_engine_collect has left in flight. */
hx_status hx_engine_drain(hx_engine *engine);

/* Has every step add its times on the last stage to `profile`, until this is called with NULL. The
 * device runs such a step as it does any other, but the host takes longer over it. */
void hx_engine_set_profile(hx_engine *engine, hx_profile *profile);

#endif
