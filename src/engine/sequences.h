/* What a step needs of an engine's sequences. */
#ifndef HX_ENGINE_SEQUENCES_H
#define HX_ENGINE_SEQUENCES_H

#include "engine/state.h"

hx_status hx_check_sequence(const hx_engine *engine, int64_t sequence);

/* Refuses while a submitted step has not been collected. */
hx_status hx_check_no_step(const hx_engine *engine);

/* Gives each fed sequence its new length, and pages of its own to write to. After a failure, all
 * have the lengths that they had, but the copies that it has listed must still be made. */
hx_status hx_grow_sequences(hx_engine *engine, const hx_feed *feeds, int64_t count,
                            hx_microbatch *microbatch);

#endif
