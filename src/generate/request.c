/* The life of a request: its job's tokens go through the reply parser, and come out as events. */
#include "generate/request.h"

#include <stdlib.h>
#include <string.h>

#include "chat/reply.h"
#include "generate/constraint.h"
#include "generate/events.h"
#include "generate/pooling.h"
#include "generate/settings.h"

struct hx_request {
    hx_generator *generator;
    hx_job job;
    hx_reply *reply;
    hx_constraint constraint; /* only the thread that is stepping uses it */
    hx_pooling pooling;
    int32_t *stop_tokens;
    int64_t stop_token_count;
    bool ignores_end;
    bool has_calls;
    int64_t read_ahead;
    int64_t tokens_read;
    hx_event_queue events;

    hx_finish finish;
    hx_failure failure;
    bool is_done;      /* the scheduler has let go of the job, or never had it */
    bool is_destroyed; /* and the caller of the request; the later of the two frees it */
};

static void free_request(hx_request *request) {
    hx_job_free(&request->job);
    hx_reply_destroy(request->reply);
    hx_constraint_free(&request->constraint);
    free(request->pooling.embedding);
    free(request->stop_tokens);
    hx_events_free(&request->events);
    free(request);
}

/* ---- What the scheduler calls --------------------------------------------------------------- */

/* Keeps the first failure. */
static bool goes_on(hx_request *request, hx_status status) {
    if (request->failure.status == HX_OK) {
        hx_keep_failure(&request->failure, status);
    }
    return request->failure.status == HX_OK && !request->finish;
}

static hx_status add_token_event(hx_request *request, hx_event_kind kind, int32_t token,
                                 const hx_logprob *logprobs) {
    const size_t count = logprobs ? 1 + (size_t)request->job.sampling.top_logprobs : 0;
    return hx_events_add(&request->events, (hx_event){.kind = kind, .token = token}, logprobs,
                         count * sizeof *logprobs);
}

static hx_status add_pieces(hx_request *request) {
    hx_event event = {.kind = HX_EVENT_TEXT};
    while ((event.piece = hx_reply_next(request->reply, &event.text, &event.length))) {
        if (event.piece == HX_PIECE_END) {
            request->finish = request->has_calls ? HX_FINISH_TOOL_CALLS : HX_FINISH_STOP;
            break;
        }
        request->has_calls |= event.piece == HX_PIECE_CALL;
        HX_TRY(hx_events_add(&request->events, event, event.text, event.length));
    }
    return HX_OK;
}

static bool is_stop_token(const hx_request *request, int32_t token) {
    bool is = false;
    for (int64_t i = 0; i < request->stop_token_count; i++) {
        is |= request->stop_tokens[i] == token;
    }
    return is;
}

static hx_status add_token(hx_request *request, int32_t token, const hx_logprob *logprobs) {
    hx_constraint *constraint = &request->constraint;
    HX_TRY(hx_raise_failure(&constraint->failure));
    HX_TRY(add_token_event(request, HX_EVENT_TOKEN, token, logprobs));
    if (!constraint->matcher && is_stop_token(request, token)) {
        HX_TRY(hx_reply_complete(request->reply));
    } else if (!request->ignores_end || !hx_token_is_end(request->generator->model, token)) {
        HX_TRY(hx_reply_add(request->reply, token));
    }
    hx_constraint_add(constraint, token, hx_reply_is_reasoning(request->reply));
    request->job.is_masked = hx_constraint_is_masked(constraint);
    request->job.discards_draws = !hx_constraint_foresaw_next(constraint);
    request->job.refuses_drafts = !hx_constraint_takes_drafts(constraint);
    return add_pieces(request);
}

static hx_status cut_off(hx_request *request, hx_finish finish) {
    request->finish = finish;
    HX_TRY(hx_reply_cut_off(request->reply));
    return add_pieces(request);
}

static void on_scored(hx_job *job, const hx_logprob *logprobs) {
    if (!goes_on(job->owner,
                 add_token_event(job->owner, HX_EVENT_PROMPT_TOKEN, logprobs->token, logprobs))) {
        job->cancelled = true;
    }
}

static void on_hidden_state(hx_job *job, const float *state) {
    hx_request *request = job->owner;
    const hx_pooling *pooling = &request->pooling;
    if (hx_pooling_add(&request->pooling, state)) {
        goes_on(request,
                hx_events_add(&request->events, (hx_event){.kind = HX_EVENT_EMBEDDING},
                              pooling->embedding, (size_t)pooling->hidden_size * sizeof(float)));
    }
}

static bool on_token(hx_job *job, int32_t token, const hx_logprob *logprobs) {
    return goes_on(job->owner, add_token(job->owner, token, logprobs));
}

static int64_t draft_forced(hx_job *job, int64_t most) {
    hx_request *request = job->owner;
    return hx_constraint_forced(&request->constraint, request->generator->model->tokenizer,
                                job->tokens + job->length, most);
}

static void fill_masks(hx_job *job, int64_t drafts, uint32_t *masks) {
    hx_request *request = job->owner;
    hx_constraint_fill(&request->constraint, job->tokens + job->length, drafts, masks);
}

static void on_done(hx_job *job, hx_outcome outcome, hx_status status) {
    hx_request *request = job->owner;
    request->is_done = true;
    if (request->is_destroyed) {
        free_request(request);
    } else if (goes_on(request, status)) {
        goes_on(request, cut_off(request, outcome == HX_JOB_CANCELLED ? HX_FINISH_CANCELLED
                                                                      : HX_FINISH_LENGTH));
    }
}

/* ---- What its caller calls ------------------------------------------------------------------ */

static hx_status prepare(hx_request *request, const hx_request_args *args) {
    const hx_reply_args parsing = {sizeof parsing, request->generator->model, args->prompt,
                                   args->stops, args->stop_count};
    hx_job *job = &request->job;
    job->on_scored = on_scored;
    job->on_hidden_state = on_hidden_state;
    job->on_token = on_token;
    job->on_done = on_done;
    job->draft_forced = draft_forced;
    job->fill_masks = fill_masks;
    job->owner = request;
    request->ignores_end = args->ignore_end;
    request->read_ahead = hx_min(args->read_ahead, request->generator->plan.context + 1);
    HX_TRY(hx_job_init(job, request->generator, args));
    HX_TRY(args->embedding
               ? hx_pooling_init(&request->pooling, request->generator->model, job->prompt_length)
               : HX_OK);
    job->unpooled = request->pooling.wanted;
    request->stop_token_count = args->stop_token_count;
    request->stop_tokens = hx_copy_of(args->stop_tokens, args->stop_token_count,
                                      args->stop_token_count, sizeof(int32_t));
    HX_TRY(request->stop_tokens ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for a request"));
    HX_TRY(hx_reply_create(&parsing, &request->reply));
    HX_TRY(hx_constraint_init(&request->constraint, &request->generator->grammars, args));
    if (request->constraint.grammar) {
        hx_reply_hold(request->reply, request->constraint.holds_content);
    }
    job->is_masked = hx_constraint_is_masked(&request->constraint);
    return HX_OK;
}

hx_status hx_request_create(hx_generator *generator, const hx_request_args *args,
                            hx_request **request) {
    hx_request_args own;
    HX_TRY(hx_read_args(&own, sizeof own, args, "hx_request_args"));
    hx_request *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a request");
    }
    created->generator = generator;
    created->is_done = true;
    const hx_status status = prepare(created, &own);
    if (status != HX_OK) {
        free_request(created);
        return status;
    }
    *request = created;
    return HX_OK;
}

hx_status hx_request_start(hx_request *request, bool brief, bool *has_started) {
    hx_generator *generator = request->generator;
    *has_started = false;
    HX_TRY(hx_constraint_compile(&request->constraint, brief));
    if (hx_constraint_is_ready(&request->constraint)) {
        pthread_mutex_lock(&generator->lock);
        request->is_done = false;
        hx_scheduler_add(&generator->scheduler, &request->job);
        pthread_mutex_unlock(&generator->lock);
        *has_started = true;
    }
    return HX_OK;
}

hx_status hx_request_submit(hx_generator *generator, const hx_request_args *args,
                            hx_request **request) {
    HX_REQUIRE(generator && request,
               "hx_request_submit needs a generator and somewhere to put the request");
    *request = NULL;
    HX_TRY(hx_request_create(generator, args, request));
    const hx_status status = hx_request_start(*request, false, &(bool){false});
    if (status != HX_OK) {
        free_request(*request);
        *request = NULL;
    }
    return status;
}

/* If this comes too late and strikes the next step, the scheduler runs that one again. */
void hx_request_cancel(hx_request *request) {
    if (request) {
        request->job.cancelled = true;
        if (request->generator->prefilling == &request->job) {
            hx_engine_cancel(request->generator->engine);
        }
    }
}

void hx_request_destroy(hx_request *request) {
    if (!request) {
        return;
    }
    hx_generator *generator = request->generator;
    pthread_mutex_lock(&generator->lock);
    const bool is_done = request->is_done;
    request->is_destroyed = true;
    request->job.cancelled = true;
    pthread_mutex_unlock(&generator->lock);
    if (is_done) {
        free_request(request);
    }
}

static hx_status take_event(hx_request *request, hx_event *event) {
    hx_job *job = &request->job;
    if (!hx_events_take(&request->events, event) && request->is_done) {
        HX_TRY(hx_raise_failure(&request->failure));
        const char *stop = hx_reply_stop_string(request->reply);
        *event = (hx_event){
            .kind = HX_EVENT_DONE, .finish = request->finish, .text = stop, .length = strlen(stop)};
    }
    event->cached_tokens = job->cached;
    event->drafted_tokens = job->drafts.drafted;
    event->accepted_tokens = job->drafts.accepted;
    request->tokens_read += event->kind == HX_EVENT_TOKEN;
    if (request->read_ahead > 0) {
        hx_scheduler_allow(&request->generator->scheduler, job,
                           job->prompt_length + request->tokens_read + request->read_ahead);
    }
    return HX_OK;
}

hx_status hx_request_next(hx_request *request, hx_event *event) {
    hx_event own = {0};
    HX_REQUIRE(request, "the request is NULL");
    HX_TRY(hx_write_result(event, &own, sizeof own, "hx_event")); /* so a bad one loses no event */
    pthread_mutex_lock(&request->generator->lock);
    const hx_status status = take_event(request, &own);
    pthread_mutex_unlock(&request->generator->lock);
    return status == HX_OK ? hx_write_result(event, &own, sizeof own, "hx_event") : status;
}
