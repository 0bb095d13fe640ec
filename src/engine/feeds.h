/* From the caller's feeds to a step's input. */
#ifndef HX_ENGINE_FEEDS_H
#define HX_ENGINE_FEEDS_H

#include "engine/state.h"

hx_status hx_check_tokens(const int32_t *tokens, int64_t count, int64_t vocabulary);

/* Checks a feed's settings for the draw: sampling, penalties, biases and top_logprobs. */
hx_status hx_check_draw(const hx_feed *feed, int64_t vocabulary);

/* Checks them, and fills the step's feeds, outputs and shape. Its bound on the keys is exact. */
hx_status hx_read_feeds(hx_engine *engine, const hx_feed *feeds, int64_t count);

/* Fills a microbatch's input, once the sequences have grown. */
void hx_write_input(hx_engine *engine, hx_microbatch *microbatch);

#endif
