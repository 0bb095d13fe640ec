/* The JSON of completions, whole or in chunks. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "server/state.h"

enum { ID_CHARACTERS = 24, MAX_SHOWN_BYTES = 256 };

/* What OpenAI reports for a token that has no chance. */
static const double LEAST_LOGPROB = -9999;

static void make_id(char id[40], const char *prefix) {
    static const char ALPHABET[] = "abcdefghijklmnopqrstuvwxyz234567";
    unsigned char random[ID_CHARACTERS] = {0};
    (void)!getrandom(random, sizeof random, 0);
    char *end = stpcpy(id, prefix);
    for (size_t i = 0; i < sizeof random; i++) {
        *end++ = ALPHABET[random[i] % strlen(ALPHABET)];
    }
    *end = '\0';
}

static bool is_chat(const hx_api_request *request) {
    return request->route == HX_ROUTE_CHAT;
}

static json_t *envelope(const hx_api_request *request, json_t *choices) {
    const char *object = !is_chat(request) ? "text_completion"
                         : request->stream ? "chat.completion.chunk"
                                           : "chat.completion";
    return json_pack("{s:s, s:s, s:I, s:o, s:o}", "id", request->id, "object", object, "created",
                     (json_int_t)request->created, "model",
                     hx_json_lossy(request->server->settings.model_name), "choices", choices);
}

/* Takes the log-probabilities that have gathered since the last call. */
static json_t *choice_json(hx_choice *choice, json_t *text) {
    const hx_api_request *request = choice->request;
    json_t *logprobs = choice->logprobs;
    choice->logprobs = NULL;
    return json_pack("{s:I, s:o, s:o?, s:s?}", "index", (json_int_t)choice->index,
                     !is_chat(request) ? "text"
                     : request->stream ? "delta"
                                       : "message",
                     text, "logprobs", logprobs, "finish_reason", choice->finish_reason);
}

/* ---- Log-probabilities ---------------------------------------------------------------------- */

/* A token that is only part of a character is spelled as OpenAI spells it: bytes:\xe2\x82. */
static json_t *token_json(const char *bytes, size_t length) {
    json_t *whole = json_stringn(bytes, length);
    char spelled[4 * MAX_SHOWN_BYTES + 8] = "bytes:";
    for (size_t i = 0; !whole && i < length && i < MAX_SHOWN_BYTES; i++) {
        snprintf(spelled + strlen("bytes:") + 4 * i, 5, "\\x%02x", (unsigned char)bytes[i]);
    }
    return whole ? whole : json_string(spelled);
}

static json_t *logprob_json(const hx_model *model, hx_logprob logprob) {
    size_t length = 0;
    const char *text = hx_token_text(model, logprob.token, &length);
    json_t *bytes = json_array();
    for (size_t i = 0; i < length; i++) {
        json_array_append_new(bytes, json_integer((unsigned char)text[i]));
    }
    return json_pack("{s:o, s:f, s:o}", "token", token_json(text, length), "logprob",
                     fmax(logprob.value, LEAST_LOGPROB), "bytes", bytes);
}

/* /v1/completions has the older layout, of parallel lists. */
static void add_in_lists(hx_choice *choice, const json_t *entry, const json_t *top) {
    json_t *by_text = json_object();
    for (size_t i = json_array_size(top); i-- > 0;) {
        const json_t *other = json_array_get(top, i);
        json_object_set(by_text, json_string_value(json_object_get(other, "token")),
                        json_object_get(other, "logprob"));
    }
    const json_t *lists = choice->logprobs;
    json_array_append(json_object_get(lists, "tokens"), json_object_get(entry, "token"));
    json_array_append(json_object_get(lists, "token_logprobs"), json_object_get(entry, "logprob"));
    json_array_append_new(json_object_get(lists, "top_logprobs"), by_text);
    json_array_append_new(json_object_get(lists, "text_offset"), json_integer(choice->characters));
    const json_t *bytes = json_object_get(entry, "bytes");
    for (size_t i = 0; i < json_array_size(bytes); i++) {
        choice->characters += (json_integer_value(json_array_get(bytes, i)) & 0xc0) != 0x80;
    }
}

void hx_response_add_logprobs(hx_choice *choice, const hx_logprob *logprobs) {
    const hx_model *model = choice->request->server->settings.model;
    if (!choice->logprobs) {
        choice->logprobs = is_chat(choice->request)
                               ? json_pack("{s:[], s:n}", "content", "refusal")
                               : json_pack("{s:[], s:[], s:[], s:[]}", "tokens", "token_logprobs",
                                           "top_logprobs", "text_offset");
    }
    if (hx_token_is_end(model, logprobs[0].token)) {
        return;
    }
    json_t *entry = logprob_json(model, logprobs[0]);
    json_t *top = json_array();
    for (int64_t i = 1; i <= choice->request->top_logprobs; i++) {
        json_array_append_new(top, logprob_json(model, logprobs[i]));
    }
    if (is_chat(choice->request)) {
        json_object_set(entry, "top_logprobs", top);
        json_array_append(json_object_get(choice->logprobs, "content"), entry);
    } else {
        add_in_lists(choice, entry, top);
    }
    json_decref(entry);
    json_decref(top);
}

/* ---- Pieces --------------------------------------------------------------------------------- */

static void send_chunk(hx_choice *choice, json_t *delta) {
    hx_api_request *request = choice->request;
    request->last_write = hx_server_clock();
    hx_send_event(request->http, envelope(request, json_pack("[o]", choice_json(choice, delta))));
}

static json_t *new_call(const char *name, size_t length) {
    char id[40];
    make_id(id, "call_");
    return json_pack("{s:s, s:s, s:{s:s%, s:s}}", "id", id, "type", "function", "function", "name",
                     name, length, "arguments", "");
}

static json_t *delta_json(const hx_choice *choice, hx_piece kind, const char *text, size_t length) {
    if (!is_chat(choice->request)) {
        return json_stringn(text, length);
    }
    if (kind == HX_PIECE_CONTENT || kind == HX_PIECE_REASONING) {
        return json_pack("{s:s%}", kind == HX_PIECE_CONTENT ? "content" : "reasoning_content", text,
                         length);
    }
    json_t *call = kind == HX_PIECE_CALL
                       ? new_call(text, length)
                       : json_pack("{s:{s:s%}}", "function", "arguments", text, length);
    json_object_set_new(call, "index", json_integer(choice->calls - 1));
    return json_pack("{s:[o]}", "tool_calls", call);
}

static json_t *take_text(struct evbuffer *buffer) {
    const size_t length = evbuffer_get_length(buffer);
    json_t *text = json_stringn(length ? (const char *)evbuffer_pullup(buffer, -1) : "", length);
    evbuffer_drain(buffer, length);
    return text;
}

static void store_arguments(hx_choice *choice) {
    const size_t count = json_array_size(choice->tool_calls);
    if (count > 0) {
        json_t *function =
            json_object_get(json_array_get(choice->tool_calls, count - 1), "function");
        json_object_set_new(function, "arguments", take_text(choice->arguments));
    }
}

void hx_response_begin(hx_api_request *request) {
    make_id(request->id, is_chat(request) ? "chatcmpl-" : "cmpl-");
    request->created = time(NULL);
    request->last_write = hx_server_clock();
    request->streaming = request->stream;
    if (request->stream) {
        hx_start_events(request->server, request->http);
    }
    for (int64_t i = 0; request->stream && is_chat(request) && i < request->choice_count; i++) {
        send_chunk(&request->choices[i],
                   json_pack("{s:s, s:s}", "role", "assistant", "content", ""));
    }
}

void hx_response_add(hx_choice *choice, hx_piece kind, const char *text, size_t length) {
    choice->calls += kind == HX_PIECE_CALL;
    if (choice->request->stream) {
        send_chunk(choice, delta_json(choice, kind, text, length));
    } else if (kind == HX_PIECE_CALL) {
        store_arguments(choice);
        json_array_append_new(choice->tool_calls, new_call(text, length));
    } else {
        evbuffer_add(kind == HX_PIECE_CONTENT     ? choice->content
                     : kind == HX_PIECE_REASONING ? choice->reasoning
                                                  : choice->arguments,
                     text, length);
    }
}

void hx_response_finish_choice(hx_choice *choice) {
    if (choice->request->stream) {
        send_chunk(choice, is_chat(choice->request) ? json_object() : json_string(""));
    }
}

/* ---- The end -------------------------------------------------------------------------------- */

static json_t *message_json(hx_choice *choice) {
    const bool has_content = evbuffer_get_length(choice->content) > 0 || choice->calls == 0;
    const bool has_reasoning = evbuffer_get_length(choice->reasoning) > 0;
    store_arguments(choice);
    return json_pack("{s:s, s:o?, s:o*, s:O*}", "role", "assistant", "content",
                     has_content ? take_text(choice->content) : NULL, "reasoning_content",
                     has_reasoning ? take_text(choice->reasoning) : NULL, "tool_calls",
                     choice->calls > 0 ? choice->tool_calls : NULL);
}

static json_t *usage_json(const hx_api_request *request) {
    json_int_t generated = 0;
    for (int64_t i = 0; i < request->choice_count; i++) {
        generated += request->choices[i].generated;
    }
    return json_pack("{s:I, s:I, s:I, s:{s:I}}", "prompt_tokens",
                     (json_int_t)request->prompt_tokens, "completion_tokens", generated,
                     "total_tokens", request->prompt_tokens + generated, "prompt_tokens_details",
                     "cached_tokens", (json_int_t)request->cached_tokens);
}

void hx_response_end(hx_api_request *request, struct evhttp_request *http) {
    json_t *choices = json_array();
    for (int64_t i = 0; !request->stream && i < request->choice_count; i++) {
        hx_choice *choice = &request->choices[i];
        json_t *text = is_chat(request) ? message_json(choice) : take_text(choice->content);
        json_array_append_new(choices, choice_json(choice, text));
    }
    json_t *response = envelope(request, choices);
    json_object_set_new(response, "usage", usage_json(request));
    if (!request->stream) {
        hx_send_json(request->server, http, 200, response);
        return;
    }
    if (request->stream_usage) {
        hx_send_event(http, json_incref(response));
    }
    json_decref(response);
    hx_send_raw_event(http, "data: [DONE]\n\n");
    evhttp_send_reply_end(http);
}
