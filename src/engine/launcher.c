#include "engine/launcher.h"

#include <string.h>

static void drop_graph(const hx_launcher *launcher, hx_known_work *known) {
    hx_free_graph(launcher->queue, known->graph);
    known->graph = NULL;
}

void hx_launcher_drop_graphs(hx_launcher *launcher) {
    for (int i = 0; i < HX_REMEMBERED_SHAPES; i++) {
        drop_graph(launcher, &launcher->known[i]);
    }
}

/* Graphs hold addresses in the workspace, so they go with it. */
void hx_launcher_free(hx_launcher *launcher) {
    hx_launcher_drop_graphs(launcher);
    memset(launcher->known, 0, sizeof launcher->known);
    hx_free(launcher->queue, launcher->workspace); /* which waits for any step in flight */
    hx_queue_set_workspace(launcher->queue, NULL, 0);
    launcher->workspace = NULL;
    launcher->workspace_bytes = 0;
}

/* Smaller work may need more, by taking another kernel, so no one shape gives a bound. */
hx_status hx_launcher_fit(hx_launcher *launcher, hx_enqueue_function *enqueue, void *context) {
    size_t needed = 0;
    hx_queue_measure(launcher->queue, &needed);
    const hx_status status = enqueue(context, false);
    hx_queue_measure(launcher->queue, NULL);
    if (status != HX_OK || needed <= launcher->workspace_bytes) {
        return status;
    }
    needed = (size_t)hx_round_up((int64_t)needed, HX_WORKSPACE_STEP);
    if (launcher->workspace_limit > 0 && needed > launcher->workspace_limit) {
        return HX_FAIL(HX_ERROR_MEMORY,
                       "a step needs %zu MiB of workspace and `gpu_memory` leaves %zu MiB for it; "
                       "use a smaller `batch`",
                       needed >> 20, launcher->workspace_limit >> 20);
    }
    hx_launcher_free(launcher);
    const hx_status allocated = hx_alloc(launcher->queue, needed, &launcher->workspace);
    if (allocated == HX_ERROR_MEMORY) {
        hx_queue_info device = {.size = sizeof device};
        HX_TRY(hx_queue_describe(launcher->queue, &device));
        return HX_FAIL(HX_ERROR_MEMORY,
                       "a step needs %zu MiB of workspace and %s has %zu MiB free; use a smaller "
                       "`batch` or `context`",
                       needed >> 20, device.name, (size_t)(device.free_memory >> 20));
    }
    launcher->workspace_bytes = allocated == HX_OK ? needed : 0;
    return allocated;
}

static hx_known_work *find(hx_launcher *launcher, const hx_work_shape *shape) {
    for (int i = 0; i < HX_REMEMBERED_SHAPES; i++) {
        hx_known_work *known = &launcher->known[i];
        if (known->last_use && memcmp(&known->shape, shape, sizeof *shape) == 0) {
            return known;
        }
    }
    return NULL;
}

static void remember(hx_launcher *launcher, const hx_work *work) {
    const int end = work->wants_graph ? HX_GRAPH_SHAPES : HX_REMEMBERED_SHAPES;
    const int first = work->wants_graph ? 0 : HX_GRAPH_SHAPES;
    hx_known_work *oldest = &launcher->known[first];
    for (int i = first + 1; i < end; i++) {
        oldest = launcher->known[i].last_use < oldest->last_use ? &launcher->known[i] : oldest;
    }
    drop_graph(launcher, oldest);
    *oldest = (hx_known_work){.shape = work->shape, .last_use = ++launcher->clock};
}

static hx_status enqueue_fused(hx_queue *queue, const hx_work *work, bool is_captured) {
    HX_TRY(work->may_fuse ? hx_begin_fusing(queue, HX_LEAST_WORTH_FUSING) : HX_OK);
    const hx_status enqueued = work->enqueue(work->context, is_captured);
    const hx_status ended = hx_end_fusing(queue);
    return ended == HX_OK ? enqueued : ended;
}

static hx_status capture(hx_queue *queue, const hx_work *work, hx_graph **graph) {
    hx_graph *captured = NULL;
    HX_TRY(hx_begin_graph(queue));
    const hx_status enqueued = enqueue_fused(queue, work, true);
    const hx_status ended = hx_end_graph(queue, &captured);
    if (ended != HX_OK) {
        return ended;
    }
    if (enqueued != HX_OK) {
        hx_free_graph(queue, captured);
        return enqueued;
    }
    *graph = captured;
    return HX_OK;
}

hx_status hx_launcher_prepare(hx_launcher *launcher, const hx_work *work) {
    if (!find(launcher, &work->shape)) {
        HX_TRY(hx_launcher_fit(launcher, work->enqueue, work->context));
        remember(launcher, work);
    }
    return HX_OK;
}

/* No shape is captured when it first comes: most prompts' shapes come only once. */
static int64_t runs_before_capture(const hx_work_shape *shape) {
    return shape->batch.sequences > HX_MOST_FUSED_TOKENS ? HX_RUNS_BEFORE_LARGE_CAPTURE : 1;
}

hx_status hx_launch(hx_launcher *launcher, const hx_work *work) {
    hx_queue *queue = launcher->queue;
    hx_known_work *known = find(launcher, &work->shape);
    const bool replays = known->runs++ >= runs_before_capture(&work->shape) && work->wants_graph;
    known->last_use = ++launcher->clock;
    HX_TRY(hx_queue_set_workspace(queue, launcher->workspace, launcher->workspace_bytes));
    if (!replays) {
        return enqueue_fused(queue, work, false);
    }
    if (!known->graph) {
        HX_TRY(capture(queue, work, &known->graph));
    }
    HX_TRY(hx_launch_graph(queue, known->graph));
    return work->accompany(work->context);
}
