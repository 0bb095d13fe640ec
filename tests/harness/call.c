#include "call.h"

#include <pthread.h>
#include <stdlib.h>

#include "data.h"
#include "kernel/backend.h"

typedef struct member {
    pthread_t thread;
    hx_queue *queue;
    const hx_attention_args *args;
    hx_team team;
    hx_status status;
} member;

static void wait_for_team(void *barrier) {
    pthread_barrier_wait(barrier);
}

static void *run_member(void *argument) {
    member *self = argument;
    self->status = hx_attention_on_team(self->queue, self->args, &self->team);
    return NULL;
}

static hx_status run_on_team(hx_queue *queue, const hx_attention_args *args) {
    pthread_barrier_t barrier;
    hx_team team = {.count = queue->threads, .barrier = wait_for_team, .context = &barrier};
    if (queue->measured) {
        return hx_attention_on_team(queue, args, &team);
    }
    pthread_barrier_init(&barrier, NULL, (unsigned)team.count);
    member *members = hx_must_allocate(sizeof *members * (size_t)team.count);
    for (team.index = 0; team.index < team.count; team.index++) {
        member *next = &members[team.index];
        *next = (member){.queue = queue, .args = args, .team = team};
        if (pthread_create(&next->thread, NULL, run_member, next) != 0) {
            hx_must(HX_FAIL(HX_ERROR_MEMORY, "could not start a thread"));
        }
    }
    hx_status status = HX_OK;
    for (int32_t i = 0; i < team.count; i++) {
        pthread_join(members[i].thread, NULL);
        if (members[i].status != HX_OK) {
            status = HX_FAIL(members[i].status, "member %d of the team failed", i);
        }
    }
    free(members);
    pthread_barrier_destroy(&barrier);
    return status;
}

#define SIZED(args) ((args).size = sizeof(args), &(args))

static hx_status run_once(hx_queue *queue, hx_call *call) {
    const hx_distance_bias *bias = call->bias.weights ? &call->bias : NULL;
    switch (call->operation) {
    case HX_CALL_MATMUL:
        return hx_matmul(queue, SIZED(call->matmul));
    case HX_CALL_ROUTE:
        return hx_route(queue, SIZED(call->route));
    case HX_CALL_MOE:
        call->moe.args.routing = call->moe.args.router.rows ? SIZED(call->moe.routing) : NULL;
        return hx_moe(queue, SIZED(call->moe.args));
    case HX_CALL_ATTENTION:
        return hx_biased_attention(queue, NULL, SIZED(call->attention), bias);
    case HX_CALL_ATTENTION_ON_TEAM:
        return run_on_team(queue, SIZED(call->attention));
    case HX_CALL_MERGE:
        return hx_attention_merge(queue, SIZED(call->merge));
    case HX_CALL_DELTA_NET:
        return hx_delta_net(queue, SIZED(call->delta_net));
    case HX_CALL_INDEX_BLOCKS:
        return hx_index_blocks(queue, SIZED(call->index_blocks));
    case HX_CALL_MIX_STREAMS:
        return hx_mix_streams(queue, SIZED(call->mix_streams));
    case HX_CALL_ADD_NGRAMS:
        return hx_add_ngrams(queue, SIZED(call->add_ngrams));
    case HX_CALL_DEPTH_ATTENTION:
        return hx_depth_attention(queue, SIZED(call->depth_attention));
    case HX_CALL_CLIP_HEADS:
        return hx_clip_heads(queue, SIZED(call->clip_heads));
    case HX_CALL_GATE_MESSAGES:
        return hx_gate_messages(queue, SIZED(call->gate_messages));
    case HX_CALL_ROPE:
        return hx_rope(queue, SIZED(call->rope));
    case HX_CALL_ROPE_ATTENTION:
        return hx_biased_attention(queue, SIZED(call->rope_attention.rope),
                                   SIZED(call->rope_attention.attention), bias);
    case HX_CALL_TOP_P:
        return hx_sample_top_p(queue, SIZED(call->top_p));
    case HX_CALL_LOGITS:
        return hx_sample_logits(queue, SIZED(call->logits));
    case HX_CALL_GATHER:
        return hx_gather(queue, SIZED(call->gather));
    case HX_CALL_ADD_NORM:
        return hx_add_norm(queue, SIZED(call->add_norm));
    case HX_CALL_ELEMENTWISE:
        return hx_elementwise(queue, SIZED(call->elementwise));
    default:
        return queue->measured ? HX_OK
                               : hx_read_through(queue, call->read.memory, call->read.bytes);
    }
}

static hx_status dispatch(hx_queue *queue, const hx_call *call) {
    hx_call next = *call;
    HX_TRY(run_once(queue, &next));
    for (int64_t i = 0; i < call->redraws; i++) {
        if (call->operation == HX_CALL_TOP_P) {
            next.top_p.random.offset++;
            next.top_p.tokens += next.top_p.rows;
        } else {
            next.logits.random.offset++;
            next.logits.tokens += next.logits.rows;
        }
        HX_TRY(run_once(queue, &next));
    }
    return HX_OK;
}

hx_status hx_call_run(hx_queue *queue, const hx_call *call) {
    if (!call->fuses) {
        return dispatch(queue, call);
    }
    HX_TRY(hx_begin_fusing(queue, 1));
    const hx_status status = dispatch(queue, call);
    const hx_status ended = hx_end_fusing(queue);
    return ended == HX_OK ? status : ended;
}

hx_status hx_call_measure(hx_queue *queue, const hx_call *call, size_t *bytes) {
    hx_queue_measure(queue, bytes);
    const hx_status status = hx_call_run(queue, call);
    hx_queue_measure(queue, NULL);
    return status;
}

void hx_call_run_on_host(hx_queue *queue, const hx_call *call) {
    size_t bytes = 0;
    void *workspace = NULL;
    hx_must(hx_call_measure(queue, call, &bytes));
    hx_must(hx_alloc(queue, bytes, &workspace));
    hx_must(hx_queue_set_workspace(queue, workspace, bytes));
    hx_must(hx_call_run(queue, call));
    hx_free(queue, workspace);
}

hx_status hx_call_record(hx_queue *queue, const hx_call *calls, int64_t count, hx_graph **graph) {
    const hx_device_functions *device = queue->backend->device;
    HX_TRY(device->begin_graph(queue));
    hx_status status = HX_OK;
    for (int64_t i = 0; i < count && status == HX_OK; i++) {
        status = hx_call_run(queue, &calls[i]);
    }
    const hx_status ended = device->end_graph(queue, graph);
    return status != HX_OK ? status : ended;
}
