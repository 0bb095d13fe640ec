#include "engine/ranks.h"

#include <stdio.h>
#include <string.h>

#include "gguf/fingerprint.h"

typedef struct greeting {
    char version[32];
    uint64_t layout; /* of the messages */
    uint64_t fingerprint;
    hx_stage_device device;
} greeting;

typedef enum request_kind { PLAN, START, DISMISS } request_kind;

typedef struct request {
    request_kind kind;
    hx_stage_task task;
} request;

static hx_status introduce(const hx_ranks *ranks, hx_stage_plan *plan, greeting *own) {
    HX_TRY(hx_describe_device(plan, ranks->on_device));
    plan->device.rank = ranks->rank;
    snprintf(plan->device.host, sizeof plan->device.host, "%s", ranks->host);
    *own = (greeting){
        .layout = sizeof(request) << 32 | sizeof(hx_stage_needs) << 16 | sizeof(hx_microbatch),
        .fingerprint = hx_gguf_fingerprint(plan->args.model->file),
        .device = plan->device,
    };
    snprintf(own->version, sizeof own->version, "%s", hx_version());
    return HX_OK;
}

/* ---- The ring ------------------------------------------------------------------------------- */

static size_t crossing_bytes(const hx_stage *stage, int64_t tokens) {
    const hx_crossing crossing = hx_crossing_of(stage->model, &stage->activations, tokens);
    size_t bytes = 0;
    for (int i = 0; i < HX_MOST_CROSSING_ARRAYS; i++) {
        bytes += (size_t)crossing.arrays[i].count * sizeof(float);
    }
    return bytes;
}

hx_status hx_inbox_allocate(hx_inbox *inbox, const hx_stage *stage) {
    void *memory = NULL;
    inbox->capacity = hx_largest_microbatch_bytes(stage->model, &stage->plan) +
                      crossing_bytes(stage, stage->plan.batch);
    HX_TRY(hx_alloc_pinned(stage->queue, inbox->capacity, &memory));
    inbox->microbatch = memory;
    return HX_OK;
}

static int64_t crossing_tokens(const hx_microbatch *microbatch) {
    return hx_passes_through_layers(&microbatch->shape) ? microbatch->shape.tokens : 0;
}

/* Between the stage and the end of the message. */
static hx_status move_activations(hx_stage *stage, hx_microbatch *microbatch, bool inwards) {
    const hx_crossing crossing =
        hx_crossing_of(stage->model, &stage->activations, crossing_tokens(microbatch));
    char *sent = (char *)microbatch + hx_microbatch_bytes(stage->model, microbatch);
    for (int i = 0; i < HX_MOST_CROSSING_ARRAYS; i++) {
        void *own = crossing.arrays[i].values;
        const size_t bytes = (size_t)crossing.arrays[i].count * sizeof(float);
        HX_TRY(hx_copy(stage->queue, inwards ? own : sent, inwards ? sent : own, bytes));
        sent += bytes;
    }
    return HX_OK;
}

hx_status hx_receive_microbatch(const hx_ranks *ranks, const hx_inbox *inbox, hx_stage *stage) {
    const int32_t before = (ranks->rank + ranks->count - 1) % ranks->count;
    HX_TRY(ranks->receive(before, inbox->microbatch, inbox->capacity));
    return before > 0 ? move_activations(stage, inbox->microbatch, true) : HX_OK;
}

/* ---- The other ranks ------------------------------------------------------------------------ */

static hx_status run_and_pass_on(const hx_ranks *ranks, hx_stage *stage,
                                 hx_microbatch *microbatch) {
    hx_status status = hx_stage_launch(stage, microbatch);
    status = status == HX_OK ? move_activations(stage, microbatch, false) : status;
    HX_TRY(hx_stage_wait(stage));
    HX_TRY(hx_gguf_check_unchanged(stage->model->file));
    HX_TRY(status);
    return ranks->send((ranks->rank + 1) % ranks->count, microbatch,
                       hx_microbatch_bytes(stage->model, microbatch) +
                           crossing_bytes(stage, crossing_tokens(microbatch)));
}

static hx_status load_and_run(const hx_ranks *ranks, const hx_stage_plan *plan, hx_stage *stage,
                              hx_inbox *inbox) {
    HX_TRY(hx_stage_allocate(stage, plan, NULL));
    HX_TRY(hx_inbox_allocate(inbox, stage));
    HX_TRY(hx_stage_load(stage, plan));
    HX_TRY(ranks->send(0, &stage->plan, sizeof stage->plan));
    do {
        HX_TRY(hx_receive_microbatch(ranks, inbox, stage));
        HX_TRY(run_and_pass_on(ranks, stage, inbox->microbatch));
    } while (!inbox->microbatch->is_end);
    return HX_OK;
}

static hx_status be_stage(const hx_ranks *ranks, const hx_stage_plan *plan) {
    hx_stage stage = {0};
    hx_inbox inbox = {0};
    const hx_status status = load_and_run(ranks, plan, &stage, &inbox);
    hx_free_pinned(stage.queue, inbox.microbatch);
    hx_stage_free(&stage);
    return status;
}

hx_status hx_serve_as_rank(const hx_ranks *ranks, const hx_engine_args *args) {
    hx_stage_plan plan = {*args, .extras.ranks = ranks};
    greeting own;
    HX_TRY(introduce(ranks, &plan, &own));
    HX_TRY(ranks->send(0, &own, sizeof own));
    for (;;) {
        request asked;
        HX_TRY(ranks->receive(0, &asked, sizeof asked));
        if (asked.kind == DISMISS) {
            return HX_OK;
        }
        plan.task = asked.task;
        HX_TRY(hx_plan_stage(&plan));
        HX_TRY(asked.kind == PLAN ? ranks->send(0, &plan.needs, sizeof plan.needs)
                                  : be_stage(ranks, &plan));
    }
}

/* ---- Rank 0 --------------------------------------------------------------------------------- */

hx_status hx_meet_ranks(hx_ranks *ranks, const hx_engine_args *args) {
    greeting own;
    HX_TRY(introduce(ranks, &(hx_stage_plan){.args = *args}, &own));
    ranks->devices[0] = own.device;
    for (int32_t rank = 1; rank < ranks->count; rank++) {
        greeting other = {.layout = 0};
        HX_TRY(ranks->receive(rank, &other, sizeof other));
        HX_REQUIRE(strncmp(other.version, own.version, sizeof own.version) == 0 &&
                       other.layout == own.layout,
                   "rank %d runs another build of hexpert (%.31s) than rank 0 (%s); install the "
                   "same one on every machine",
                   rank, other.version, own.version);
        HX_REQUIRE(other.fingerprint == own.fingerprint,
                   "rank %d on %s has another model file than rank 0; give every machine a copy "
                   "of the same one",
                   rank, other.device.host);
        ranks->devices[rank] = other.device;
    }
    return HX_OK;
}

static hx_status ask(const hx_ranks *ranks, int32_t rank, request asked) {
    return ranks->send(rank, &asked, sizeof asked);
}

hx_status hx_plan_on_rank(const hx_ranks *ranks, hx_stage_plan *plan) {
    HX_TRY(ask(ranks, plan->device.rank, (request){PLAN, plan->task}));
    return ranks->receive(plan->device.rank, &plan->needs, sizeof plan->needs);
}

hx_status hx_start_on_rank(const hx_ranks *ranks, const hx_stage_plan *plan) {
    return ask(ranks, plan->device.rank, (request){START, plan->task});
}

hx_status hx_await_rank(const hx_ranks *ranks, int32_t rank, hx_engine_info *loaded) {
    return ranks->receive(rank, loaded, sizeof *loaded);
}

hx_status hx_dismiss_ranks(const hx_ranks *ranks) {
    for (int32_t rank = 1; rank < ranks->count; rank++) {
        HX_TRY(ask(ranks, rank, (request){.kind = DISMISS}));
    }
    return HX_OK;
}
