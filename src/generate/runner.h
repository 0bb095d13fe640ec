/* What the scheduler asks of an engine between two steps. The functions are those of
 * hexpert/engine.h, behind pointers so that tests can run the scheduler without a model. */
#ifndef HX_GENERATE_RUNNER_H
#define HX_GENERATE_RUNNER_H

#include "engine/plan.h"

typedef struct hx_runner {
    hx_engine *engine;
    int64_t sequences;
    int64_t context;
    int64_t batch;
    int64_t hidden_size;
    bool rewinds; /* whether a sequence can be cut anywhere, so that snapshots are not needed */
    bool suppresses_tokens; /* whether the model's file bans some from every draw */

    int64_t (*reusable)(const hx_engine *engine, int64_t sequence, int64_t length);
    hx_status (*copy)(hx_engine *engine, int64_t target, int64_t source, int64_t length);
    int64_t (*room)(const hx_engine *engine);
    int64_t (*cost)(const hx_engine *engine, int64_t sequence, int64_t count);
} hx_runner;

hx_runner hx_runner_of(hx_engine *engine, const hx_memory_plan *plan);

#endif
