/* Running a case on each tier: once to check the results, and again to check that they repeat. */
#include <stdlib.h>
#include <string.h>

#include "guarded.h"
#include "kernel/backend.h"

/* A case's buffers on a device. */
typedef struct placement {
    const hx_trial *trial;
    hx_queue *queue;
    bool fuses;
    bool first; /* the first of two, which differ in all that must not matter */
    hx_guarded buffers[HX_MAX_BUFFERS];
    hx_guarded workspace;
    hx_call call;
} placement;

static hx_status upload(const placement *placed, hx_role role) {
    for (int i = 0; i < placed->trial->buffer_count; i++) {
        const hx_buffer *buffer = &placed->trial->buffers[i];
        for (size_t piece = 0; buffer->role == role && piece < buffer->extent.pieces; piece++) {
            const size_t offset = piece * buffer->extent.stride;
            HX_TRY(hx_copy(placed->queue, placed->buffers[i].data + offset,
                           buffer->initial + offset, buffer->extent.piece_bytes));
        }
    }
    return HX_OK;
}

static hx_status place(placement *placed) {
    const hx_trial *trial = placed->trial;
    char *bases[HX_MAX_BUFFERS] = {0};
    for (int i = 0; i < trial->buffer_count; i++) {
        HX_TRY(hx_guarded_allocate(&placed->buffers[i], placed->queue,
                                   hx_extent_bytes(trial->buffers[i].extent),
                                   trial->buffers[i].role, placed->first));
        bases[i] = placed->buffers[i].data;
    }
    placed->call = hx_trial_relocated(trial, bases);
    placed->call.fuses = placed->fuses;
    return upload(placed, HX_INPUT);
}

static void unplace(placement *placed) {
    for (int i = 0; i < placed->trial->buffer_count; i++) {
        hx_guarded_free(&placed->buffers[i]);
    }
    hx_guarded_free(&placed->workspace);
}

/* Exactly as much as the call asks for, full of NaN and -1, or of huge floats and integers. */
static hx_status give_workspace(placement *placed, bool first_run) {
    size_t bytes = 0;
    HX_TRY(hx_call_measure(placed->queue, &placed->call, &bytes));
    hx_guarded *workspace = &placed->workspace;
    if (!workspace->data || workspace->bytes != bytes) {
        hx_guarded_free(workspace);
        HX_TRY(hx_guarded_allocate(workspace, placed->queue, bytes, HX_OUTPUT, placed->first));
    }
    static char junk[1 << 18];
    size_t filled = bytes < sizeof junk ? bytes : sizeof junk;
    memset(junk, first_run ? HX_POISON : 0x7f, filled);
    HX_TRY(hx_copy(placed->queue, workspace->data, junk, filled));
    for (; filled < bytes; filled *= 2) {
        HX_TRY(hx_copy(placed->queue, workspace->data + filled, workspace->data,
                       filled < bytes - filled ? filled : bytes - filled));
    }
    return hx_queue_set_workspace(placed->queue, workspace->data, bytes);
}

static hx_status replay_as_graph(const placement *placed) {
    const hx_device_functions *device = placed->queue->backend->device;
    hx_graph *graph = NULL;
    hx_status status = hx_call_record(placed->queue, &placed->call, 1, &graph);
    status = status != HX_OK ? status : device->launch_graph(placed->queue, graph);
    status = status != HX_OK ? status : hx_queue_wait(placed->queue);
    if (graph) {
        device->free_graph(graph);
    }
    return status;
}

/* Complains with `problem` unless some device memory equals `wanted`. */
static hx_status expect_same(const placement *placed, int index, const char *wanted,
                             const char *problem) {
    const hx_buffer *buffer = &placed->trial->buffers[index];
    const size_t bytes = buffer->extent.piece_bytes;
    char *copy = placed->queue->device == HX_DEVICE_CPU ? NULL : hx_must_allocate(bytes);
    hx_status status = HX_OK;
    for (size_t piece = 0; piece < buffer->extent.pieces && status == HX_OK; piece++) {
        const size_t offset = piece * buffer->extent.stride;
        const char *seen = placed->buffers[index].data + offset;
        if (copy) {
            status = hx_copy(placed->queue, copy, seen, bytes);
            status = status != HX_OK ? status : hx_queue_wait(placed->queue);
            seen = copy;
        }
        if (status == HX_OK && memcmp(seen, wanted + offset, bytes) != 0) {
            size_t at = 0;
            while (seen[at] == wanted[offset + at]) {
                at++;
            }
            hx_complain("byte %zu of %s %s", offset + at, buffer->name, problem);
        }
    }
    free(copy);
    return status;
}

static hx_status collect(const placement *placed, bool first_run) {
    for (int i = 0; i < placed->trial->buffer_count; i++) {
        const hx_buffer *buffer = &placed->trial->buffers[i];
        HX_TRY(hx_guarded_inspect(&placed->buffers[i], buffer->name));
        if (buffer->role == HX_INPUT) {
            HX_TRY(first_run ? expect_same(placed, i, buffer->initial, "(an input) was changed")
                             : HX_OK);
        } else if (first_run) {
            HX_TRY(hx_copy(placed->queue, buffer->actual, placed->buffers[i].data,
                           buffer->extent.piece_bytes));
        } else {
            HX_TRY(expect_same(placed, i, buffer->actual, "differs from the first run"));
        }
    }
    HX_TRY(hx_guarded_inspect(&placed->workspace, "the workspace"));
    return hx_queue_wait(placed->queue);
}

static hx_status run(placement *placed, hx_queue *queue, bool first_run) {
    placed->queue = queue;
    hx_tally_enter(queue);
    HX_TRY(upload(placed, HX_OUTPUT));
    HX_TRY(give_workspace(placed, first_run));
    if (!first_run && hx_queue_is_gpu(queue)) {
        HX_TRY(replay_as_graph(placed));
    } else {
        HX_TRY(hx_call_run(queue, &placed->call));
    }
    HX_TRY(hx_queue_wait(queue));
    return collect(placed, first_run);
}

/* The CPU's second run moves the buffers to their other guard page. A GPU's is a graph. */
static hx_status check_tier(const hx_tier *tier, placement *first, placement *second) {
    HX_TRY(place(first));
    HX_TRY(run(first, tier->queues[0], true));
    hx_trial_compare(first->trial);
    for (int i = 1; i < tier->queue_count && !hx_tally_has_complaints(); i++) {
        HX_TRY(run(first, tier->queues[i], false));
    }
    if (hx_tally_has_complaints()) {
        return HX_OK;
    }
    if (first->queue->device == HX_DEVICE_CUDA) {
        return run(first, tier->queues[0], false);
    }
    HX_TRY(place(second));
    return run(second, tier->queues[0], false);
}

static void try_tier(const hx_trial *trial, const hx_tier *tier, bool fuses) {
    placement first = {.trial = trial, .queue = tier->queues[0], .fuses = fuses, .first = true};
    placement second = {.trial = trial, .queue = tier->queues[0]};
    hx_tally_enter(tier->queues[0]);
    const hx_status status = check_tier(tier, &first, &second);
    if (status != HX_OK) {
        hx_complain("%s", hx_last_error());
    }
    if (fuses && hx_tally_has_complaints()) {
        hx_complain("that was with the megakernel allowed");
    }
    /* After a fault in a kernel, CUDA refuses all further work in the process. */
    if (status == HX_ERROR_DEVICE && hx_queue_wait(tier->queues[0]) != HX_OK) {
        hx_tally_restart();
    }
    unplace(&first);
    unplace(&second);
    hx_tally_verdict();
}

/* A case that the megakernel takes is checked again without it. */
void hx_trial_finish(hx_trial *trial) {
    const hx_session *session = trial->session;
    for (const hx_tier *tier = session->tiers; tier < session->tiers + session->tier_count;
         tier++) {
        if (tier->is_reference && trial->spare_reference) {
            continue;
        }
        const int64_t fused = hx_fused_operations(tier->queues[0]);
        try_tier(trial, tier, hx_queue_is_gpu(tier->queues[0]));
        if (hx_fused_operations(tier->queues[0]) > fused) {
            try_tier(trial, tier, false);
        }
    }
    hx_trial_free(trial);
}
