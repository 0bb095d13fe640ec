#include "api/reading.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "api/parsing.h"
#include "generate/request.h"

/* A choice pauses this far ahead of a client that reads slowly. */
enum { READ_AHEAD = 256 };

bool hx_is_sound(const hx_reading *r) {
    hx_fault_if_out_of_memory(&r->request->fault);
    return r->request->fault.status == 0 && !r->request->abandoned &&
           r->request->deferral == HX_NOT_DEFERRED;
}

int64_t hx_room_for_prompt(const hx_reading *r) {
    return r->request->service->context - (r->max_tokens != 0);
}

bool hx_reserve_choices(hx_reading *r, int64_t count, int64_t at_once) {
    hx_api_request *request = r->request;
    hx_service *service = request->service;
    if (at_once > service->parallel + service->max_queue) {
        HX_INVALID(&request->fault,
                   "`n` asks for %" PRId64 " texts, and the server has room for %" PRId64
                   "; ask for fewer, or serve with a larger --max-queue",
                   at_once, service->parallel + service->max_queue);
    }
    if (hx_is_sound(r)) {
        request->texts = at_once;
        const int64_t others = atomic_fetch_add(&service->texts, at_once);
        hx_fault_if_queue_full(&request->fault, service, others + at_once);
        request->choices = hx_watched_alloc((size_t)count * sizeof *request->choices);
    }
    return hx_is_sound(r);
}

hx_choice *hx_add_choice(hx_reading *r, int64_t prompt_tokens) {
    hx_api_request *request = r->request;
    hx_choice *choice = &request->choices[request->choice_count];
    choice->request = request;
    choice->index = request->choice_count++;
    choice->prompt_tokens = prompt_tokens;
    request->unfinished++;
    request->prompt_tokens += choice->index % request->choices_per_prompt == 0 ? prompt_tokens : 0;
    return choice;
}

hx_choice *hx_prepare_choice(hx_reading *r, const int32_t *tokens, int64_t count) {
    hx_api_request *request = r->request;
    hx_choice *choice = hx_add_choice(r, count);
    const int64_t room = request->service->context - count;
    /* An odd multiplier, so that a later choice repeats none of a neighbouring seed's. */
    const uint64_t seed =
        (uint64_t)request->seed +
        (uint64_t)(choice->index % request->choices_per_prompt) * 0x9e3779b97f4a7c15;
    hx_request_args args = r->args;
    args.prompt = r->prompt;
    args.tokens = r->prompt ? NULL : tokens;
    args.count = count;
    args.max_tokens = r->max_tokens == HX_NO_LIMIT ? room : hx_min(r->max_tokens, room);
    args.no_reply = r->max_tokens == 0;
    args.seed = &seed;
    args.read_ahead = READ_AHEAD;
    hx_succeeds(request,
                hx_request_create(request->service->generator, &args, &choice->generation));
    return choice;
}

void hx_answer_conversation(hx_reading *r, json_t *conversation, const char *field) {
    const hx_prompt_info prompt =
        hx_read_conversation(r, conversation, hx_room_for_prompt(r), field);
    if (hx_reserve_choices(r, 1, 1)) {
        hx_prepare_choice(r, NULL, prompt.count);
    }
}

static void submit_prepared(hx_api_request *request, bool brief) {
    request->deferral = HX_NOT_DEFERRED;
    while (request->submitted < request->choice_count &&
           request->choices[request->submitted].generation && request->fault.status == 0 &&
           !request->abandoned) {
        bool has_started = false;
        hx_request *generation = request->choices[request->submitted].generation;
        if (hx_succeeds(request, hx_request_start(generation, brief, &has_started)) &&
            !has_started) {
            request->deferral = HX_DEFERRED_COMPILING;
            return;
        }
        request->submitted++;
    }
    json_decref(request->field_names);
    request->field_names = NULL;
}

void hx_api_request_compile(hx_api_request *request) {
    submit_prepared(request, false);
}

void hx_api_request_read(hx_api_request *request, char *body, size_t length) {
    hx_reading r = {request, {NULL, &request->fault},   body,
                    length,  .max_tokens = HX_NO_LIMIT, .args = request->service->defaults};
    request->deferral = HX_NOT_DEFERRED;
    request->created = time(NULL);
    request->choices_per_prompt = 1;
    hx_make_id(request->id);
    r.fields.root = hx_parse_object(body, length, &request->fault);
    if (hx_is_sound(&r)) {
        request->protocol->read(&r);
    }
    hx_fault_if_out_of_memory(&request->fault);
    hx_prompt_destroy(r.prompt);
    hx_free_buffer(r.schema);
    free((void *)r.choices);
    json_decref(r.fields.root);
    if (request->deferral == HX_DEFERRED_READING) {
        request->is_large = true;
        hx_api_request_reset(request);
    } else {
        submit_prepared(request, true);
    }
}
