/* The part of a step that serves a head for multi-token prediction.
 *
 * A head takes each token with the trunk's hidden state from before it. So what it caches at a
 * position follows from the tokens up to there alone, and it can share the trunk's pages. Only the
 * states of the latest step are kept. Where a sequence goes on from elsewhere, as after a hit in
 * the prefix cache, one token meets zeros instead, which costs at most a few drafts. */
#ifndef HX_ENGINE_HEAD_H
#define HX_ENGINE_HEAD_H

#include "engine/state.h"

/* Adds to a step's input, once the rest has been written. */
void hx_write_head_input(hx_engine *engine, const hx_batch *batch);

/* Enqueue what follows the trunk's layers, and all of a head's own pass. */
hx_status hx_enqueue_after_trunk(const hx_stage *stage, const hx_pass *trunk);
hx_status hx_enqueue_head_pass(const hx_stage *stage, hx_pass *pass);

/* Notes where a step has left its states, if it has succeeded. */
void hx_note_states(hx_engine *engine, bool has_succeeded);

#endif
