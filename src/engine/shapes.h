/* A step's shape, and the looser one that the stages run, so that one graph serves many steps. */
#ifndef HX_ENGINE_SHAPES_H
#define HX_ENGINE_SHAPES_H

#include "engine/state.h"

/* Of the step's first `count` feeds, before their sequences grow. It leaves `outputs` 0. */
hx_batch_shape hx_shape_of_feeds(const hx_engine *engine, int64_t count);

/* The step's shape with a loose bound on the keys, and perhaps with more sequences. It ignores
 * `no_graphs`, so that switching graphs off changes no result. */
hx_batch_shape hx_padded_shape(const hx_engine *engine);

/* Fills in those sequences, once the real ones are written. */
void hx_write_padding(const hx_step *step, const hx_batch *batch);

#endif
