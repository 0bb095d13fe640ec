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
    int64_t first_output; /* the logits of a batch may take several launches */
    int32_t samples;
    int32_t returns_logits;
    int32_t has_biases;
    int32_t history; /* a bound on the tokens that penalties fall on */
} hx_work_shape;

enum { HX_REMEMBERED_SHAPES = 32, HX_WORKSPACE_STEP = 1 << 20 };

typedef struct hx_known_work {
    hx_work_shape shape;
    hx_graph *graph;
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

typedef struct hx_work {
    hx_work_shape shape;
    bool wants_graph;
    hx_status (*enqueue)(void *context, bool for_graph); /* for one, it only calls the queue */
    hx_status (*accompany)(void *context); /* the host's part while a graph of it runs */
    void *context;
} hx_work;

/* Runs the work to its end. */
hx_status hx_launch(hx_launcher *launcher, const hx_work *work);

/* Keeps the shapes, so each is captured again when it next comes. */
void hx_launcher_drop_graphs(hx_launcher *launcher);

void hx_launcher_free(hx_launcher *launcher);

#endif
