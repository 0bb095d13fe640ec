/* Puts recurring work on a queue. It remembers recent shapes of work, so that each has its
 * workspace measured once, and one that comes again is replayed from a graph. */
#ifndef HX_ENGINE_LAUNCHER_H
#define HX_ENGINE_LAUNCHER_H

#include "kernel/device.h"
#include "model/pass.h"

/* Work of one shape always issues the same operations on the same addresses. It has no padding,
 * so that it compares as bytes. */
typedef struct hx_work_shape {
    hx_batch_shape batch;
    int64_t logit_rows;
} hx_work_shape;

/* Work that wants no graph has entries of its own, after the others, so that it evicts none. */
enum { HX_GRAPH_SHAPES = 64, HX_REMEMBERED_SHAPES = HX_GRAPH_SHAPES + 32 };
/* A graph saves a step of many sequences about a thirtieth of what its capture costs, so such a
 * shape first has to come this often. */
enum { HX_RUNS_BEFORE_LARGE_CAPTURE = 8 };
enum { HX_WORKSPACE_STEP = 1 << 20 };

typedef struct hx_known_work {
    hx_work_shape shape;
    hx_graph *graph;
    int64_t runs;
    uint64_t last_use; /* 0 in an empty entry */
} hx_known_work;

/* Start with the first two set and the rest zero. */
typedef struct hx_launcher {
    hx_queue *queue;
    size_t workspace_limit; /* 0 for none */
    void *workspace;
    size_t workspace_bytes;
    hx_known_work known[HX_REMEMBERED_SHAPES];
    uint64_t clock;
} hx_launcher;

/* Issues operations. For a graph, it calls nothing but the queue. */
typedef hx_status hx_enqueue_function(void *context, bool for_graph);

typedef struct hx_work {
    hx_work_shape shape;
    bool wants_graph;
    bool may_fuse; /* or a GPU would take memory for its megakernel in vain */
    hx_enqueue_function *enqueue;
    hx_status (*accompany)(void *context); /* the host's part while a graph of it runs */
    void *context;
} hx_work;

/* Grows the workspace to what these operations need. */
hx_status hx_launcher_fit(hx_launcher *launcher, hx_enqueue_function *enqueue, void *context);

/* Does that for work whose shape is new. */
hx_status hx_launcher_prepare(hx_launcher *launcher, const hx_work *work);

/* Enqueues the work that was prepared last. */
hx_status hx_launch(hx_launcher *launcher, const hx_work *work);

/* Keeps the shapes, so each is captured again when it next comes. */
void hx_launcher_drop_graphs(hx_launcher *launcher);

void hx_launcher_free(hx_launcher *launcher);

#endif
