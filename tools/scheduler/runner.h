/* What the scheduler asks of an engine. The functions are those of hexpert/engine.h, behind
 * pointers so that tests can run the scheduler without a model. */
#ifndef HX_SCHEDULER_RUNNER_H
#define HX_SCHEDULER_RUNNER_H

#include "hexpert/engine.h"

enum { HX_CACHE_PAGE = 64 }; /* tokens */

typedef struct hx_runner {
    hx_engine *engine;
    const hx_model *model;
    int64_t sequences;
    int64_t context;
    int64_t batch;
    bool rewinds; /* whether a sequence can be cut anywhere, so that snapshots are not needed */

    int64_t (*reusable)(const hx_engine *engine, int64_t sequence, int64_t length);
    hx_status (*copy)(hx_engine *engine, int64_t target, int64_t source, int64_t length);
    int64_t (*room)(const hx_engine *engine);
    int64_t (*cost)(const hx_engine *engine, int64_t sequence, int64_t count);
    hx_status (*step)(hx_engine *engine, const hx_feed *feeds, int64_t count);
    bool (*is_end)(const hx_model *model, int32_t token);
} hx_runner;

hx_status hx_runner_of(hx_engine *engine, const hx_model *model, hx_runner *runner);

#endif
