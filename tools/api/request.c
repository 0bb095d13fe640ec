#include "api/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/flag_names.h"

json_t *hx_openai_error(const hx_fault *fault) {
    const char *message = fault->message;
    const char *type = fault->status >= 500   ? "server_error"
                       : fault->status == 429 ? "rate_limit_error"
                                              : "invalid_request_error";
    json_t *parameter =
        message[0] == '`' ? hx_json_text(message + 1, strcspn(message + 1, "`")) : NULL;
    return json_pack("{s:{s:o, s:s, s:o?, s:s?}}", "error", "message", hx_json_string(message),
                     "type", type, "param", parameter, "code", fault->code);
}

json_t *hx_prefixed_id(const char *prefix, const char *id) {
    return json_sprintf("%s%s", prefix, id);
}

/* ---- Parts ---------------------------------------------------------------------------------- */

/* One without functions, unless the response is streamed. */
static const hx_stream_writer *stream_of(const hx_api_request *request) {
    static const hx_stream_writer NONE = {0};
    return request->form.stream ? &request->protocol->stream : &NONE;
}

static void close_part(hx_choice *choice) {
    if (choice->last_part && stream_of(choice->request)->close_part) {
        stream_of(choice->request)->close_part(choice, choice->last_part);
    }
}

static bool open_part(hx_choice *choice, hx_piece kind, const char *name, size_t length) {
    hx_reply_part *part = hx_watched_alloc(sizeof *part);
    if (!part || !(part->text = evbuffer_new())) {
        free(part);
        return false;
    }
    close_part(choice);
    part->kind = kind;
    part->index = choice->last_part ? choice->last_part->index + 1 : 0;
    part->name = kind == HX_PIECE_CALL ? hx_json_text(name, length) : NULL;
    hx_make_id(part->id);
    *(choice->last_part ? &choice->last_part->next : &choice->first_part) = part;
    choice->last_part = part;
    choice->calls += kind == HX_PIECE_CALL;
    choice->request->kept_bytes += 1 << 10; /* the least that a buffer takes */
    if (stream_of(choice->request)->open_part) {
        stream_of(choice->request)->open_part(choice, part);
    }
    return true;
}

void hx_choice_add_text(hx_choice *choice, hx_piece piece, const char *text, size_t length) {
    const bool goes_on =
        choice->last_part && (piece == choice->last_part->kind || piece == HX_PIECE_ARGUMENTS);
    if (piece == HX_PIECE_CALL) {
        open_part(choice, piece, text, length);
    } else if (goes_on || open_part(choice, piece, NULL, 0)) {
        evbuffer_add(choice->last_part->text, text, length);
        choice->request->kept_bytes += length;
        if (stream_of(choice->request)->add_text) {
            stream_of(choice->request)
                ->add_text(choice, choice->last_part, hx_json_text(text, length));
        }
    }
}

/* ---- Events --------------------------------------------------------------------------------- */

void hx_api_request_begin(hx_api_request *request) {
    if (stream_of(request)->begin) {
        stream_of(request)->begin(request);
    }
}

static void end_choice(hx_choice *choice, const hx_event *event) {
    hx_api_request *request = choice->request;
    choice->finish = event->finish;
    choice->stop = event->length > 0 ? hx_json_text(event->text, event->length) : NULL;
    hx_request_destroy(choice->generation);
    choice->generation = NULL;
    close_part(choice);
    if (stream_of(request)->end_choice) {
        stream_of(request)->end_choice(choice);
    }
    if (--request->unfinished == 0) {
        request->protocol->end(request);
    }
}

/* A prompt counts once, however many choices it has. */
static void count_prompt(const hx_choice *choice, const hx_event *event) {
    hx_api_request *request = choice->request;
    if (choice->generated == 0 && choice->index % request->choices_per_prompt == 0) {
        request->read_tokens += choice->prompt_tokens;
        request->cached_tokens += event->cached_tokens;
    }
}

static bool take_event(hx_choice *choice) {
    hx_api_request *request = choice->request;
    hx_event event = {.size = sizeof event};
    const hx_status status = hx_request_next(choice->generation, &event);
    if (status != HX_OK) {
        const int code = status == HX_ERROR_MEMORY ? 503 : status == HX_ERROR_ARGUMENT ? 400 : 500;
        hx_fault_set(&request->fault, code, NULL, "%s", hx_error_with_flags());
    } else if (event.kind == HX_EVENT_TEXT) {
        hx_choice_add_text(choice, event.piece, event.text, event.length);
    } else if (event.kind != HX_EVENT_NONE && request->protocol->on_event) {
        request->protocol->on_event(choice, &event);
    }
    if (event.kind == HX_EVENT_TOKEN) {
        count_prompt(choice, &event);
        choice->generated++;
        request->generated_tokens++;
        choice->reasoning_tokens +=
            choice->last_part && choice->last_part->kind == HX_PIECE_REASONING;
    } else if (event.kind == HX_EVENT_DONE) {
        count_prompt(choice, &event);
        end_choice(choice, &event);
    }
    return event.kind != HX_EVENT_NONE;
}

bool hx_api_request_advance(hx_api_request *request) {
    bool had_event = false;
    for (int64_t i = 0; i < request->submitted && request->fault.status == 0; i++) {
        had_event |= request->choices[i].generation && take_event(&request->choices[i]);
    }
    return had_event;
}

/* ---- Memory --------------------------------------------------------------------------------- */

static size_t bytes_in(const struct evbuffer *buffer) {
    return buffer ? evbuffer_get_length(buffer) : 0;
}

size_t hx_api_request_bytes(const hx_api_request *request) {
    size_t bytes = request->kept_bytes + bytes_in(request->out) + bytes_in(request->repeated) +
                   bytes_in(request->history);
    for (int64_t i = 0; i < request->submitted; i++) {
        for (int list = 0; list < HX_CHOICE_LISTS; list++) {
            bytes += hx_json_list_bytes(&request->choices[i].lists[list]);
        }
    }
    return bytes;
}

static void free_choice(hx_choice *choice) {
    hx_request_destroy(choice->generation);
    free(choice->waiting_prompt);
    json_decref(choice->stop);
    for (hx_reply_part *part = choice->first_part, *next; part; part = next) {
        next = part->next;
        json_decref(part->name);
        evbuffer_free(part->text);
        free(part);
    }
    for (int list = 0; list < HX_CHOICE_LISTS; list++) {
        hx_free_buffer(choice->lists[list].items);
    }
}

static void free_fields(hx_api_request *request) {
    json_decref(request->field_names);
    json_decref(request->tools);
    hx_free_buffer(request->repeated);
    hx_free_buffer(request->history);
}

void hx_api_request_reset(hx_api_request *request) {
    free_fields(request);
    request->field_names = request->tools = NULL;
    request->repeated = request->history = NULL;
    request->kept_bytes = 0;
    evbuffer_drain(request->out, evbuffer_get_length(request->out));
}

void hx_api_request_free(hx_api_request *request) {
    for (int64_t i = 0; i < request->choice_count; i++) {
        free_choice(&request->choices[i]);
    }
    request->service->texts -= request->texts;
    free(request->choices);
    free_fields(request);
    hx_free_buffer(request->out);
}
