/* Writes the responses of Chat Completions and of text completions, whole or in chunks. */
#include "api/completions.h"
#include "api/logprobs.h"

static bool is_chat(const hx_api_request *request) {
    return request->protocol == &hx_chat_protocol;
}

static void on_event(hx_choice *choice, const hx_event *event) {
    const hx_api_request *request = choice->request;
    const bool is_of_prompt = event->kind == HX_EVENT_PROMPT_TOKEN;
    if (is_of_prompt && request->form.prompt_logprobs >= 0) {
        hx_add_prompt_logprobs(choice, event->logprobs);
    }
    /* Those who score a text with `echo` count on an entry for every token. */
    const bool is_listed =
        request->form.echo ||
        (!is_of_prompt && !hx_token_is_end(request->service->model, event->token));
    if (!event->logprobs || request->form.top_logprobs < 0 || !is_listed) {
        return;
    }
    if (is_chat(request)) {
        hx_add_chat_logprobs(choice, event->logprobs);
    } else {
        hx_add_text_logprobs(choice, event->token, event->logprobs);
    }
}

/* ---- What a whole response and a chunk share ------------------------------------------------ */

/* Up to the first choice. */
static void open_envelope(const hx_api_request *request) {
    const char *object = !is_chat(request)      ? "text_completion"
                         : request->form.stream ? "chat.completion.chunk"
                                                : "chat.completion";
    evbuffer_add_printf(request->out, "%s{", request->form.stream ? "data: " : "");
    hx_write_members(
        request->out,
        json_pack("{s:o, s:s, s:I, s:o, s:I}", "id",
                  hx_prefixed_id(is_chat(request) ? "chatcmpl-" : "cmpl-", request->id), "object",
                  object, "created", (json_int_t)request->created, "model",
                  hx_json_string(request->service->model_name), "seed", (json_int_t)request->seed));
    evbuffer_add_printf(request->out, ",\"choices\":[");
}

/* It takes `usage`, which may be NULL. */
static void close_envelope(const hx_api_request *request, json_t *usage) {
    evbuffer_add_printf(request->out, "]%s", usage ? ",\"usage\":" : "");
    hx_write_json(request->out, usage);
    if (is_chat(request) && request->form.prompt_logprobs >= 0) {
        evbuffer_add_printf(request->out, ",\"prompt_logprobs\":");
        hx_write_prompt_logprobs(request->choices);
    }
    evbuffer_add_printf(request->out, "}%s", request->form.stream ? "\n\n" : "");
}

static const char *finish_reason(const hx_choice *choice) {
    static const char *const REASONS[] = {[HX_FINISH_STOP] = "stop",
                                          [HX_FINISH_TOOL_CALLS] = "tool_calls",
                                          [HX_FINISH_LENGTH] = "length",
                                          [HX_FINISH_CANCELLED] = "length"};
    return REASONS[choice->finish];
}

static void write_choice(hx_choice *choice, json_t *text) {
    const hx_api_request *request = choice->request;
    const char *name = !is_chat(request) ? "text" : request->form.stream ? "delta" : "message";
    evbuffer_add_printf(request->out, "{");
    hx_write_members(request->out, json_pack("{s:I, s:o, s:s?}", "index", (json_int_t)choice->index,
                                             name, text, "finish_reason", finish_reason(choice)));
    evbuffer_add_printf(request->out, ",\"logprobs\":");
    if (request->form.top_logprobs < 0 ||
        (request->form.stream && choice->generated == 0 && !choice->finish)) {
        evbuffer_add_printf(request->out, "null");
    } else {
        (is_chat(request) ? hx_write_chat_logprobs : hx_write_text_logprobs)(choice);
    }
    if (!is_chat(request) && request->form.prompt_logprobs >= 0) {
        evbuffer_add_printf(request->out, ",\"prompt_logprobs\":");
        hx_write_prompt_logprobs(choice);
    }
    evbuffer_add_printf(request->out, "}");
}

static json_t *call_json(const hx_reply_part *part) {
    return json_pack("{s:o, s:s, s:{s:O, s:o}}", "id", hx_prefixed_id("call_", part->id), "type",
                     "function", "function", "name", part->name, "arguments",
                     hx_json_of_buffer(part->text));
}

/* ---- Chunks --------------------------------------------------------------------------------- */

static void write_chunk(hx_choice *choice, json_t *delta) {
    open_envelope(choice->request);
    write_choice(choice, delta);
    close_envelope(choice->request, choice->request->form.stream_usage ? json_null() : NULL);
}

static void write_call_chunk(hx_choice *choice, json_t *call) {
    json_object_set_new(call, "index", json_integer(choice->calls - 1));
    write_chunk(choice, json_pack("{s:[o]}", "tool_calls", call));
}

static void begin_chat(hx_api_request *request) {
    for (int64_t i = 0; i < request->choice_count; i++) {
        write_chunk(&request->choices[i],
                    json_pack("{s:s, s:s}", "role", "assistant", "content", ""));
    }
}

static void open_part(hx_choice *choice, const hx_reply_part *part) {
    if (part->kind == HX_PIECE_CALL) {
        write_call_chunk(choice, call_json(part));
    }
}

static void add_text(hx_choice *choice, const hx_reply_part *part, json_t *text) {
    if (!is_chat(choice->request)) {
        write_chunk(choice, text);
    } else if (part->kind == HX_PIECE_CALL) {
        write_call_chunk(choice, json_pack("{s:{s:o}}", "function", "arguments", text));
    } else {
        write_chunk(choice,
                    json_pack("{s:o}",
                              part->kind == HX_PIECE_CONTENT ? "content" : "reasoning_content",
                              text));
    }
}

static void end_choice(hx_choice *choice) {
    write_chunk(choice, is_chat(choice->request) ? json_object() : json_string(""));
}

static void fail(hx_api_request *request) {
    hx_write_event(request->out, hx_openai_error(&request->fault), false);
}

/* ---- The end -------------------------------------------------------------------------------- */

/* Joins a choice's parts of one kind, which it leaves empty. NULL if there are none. */
static json_t *take_text(const hx_choice *choice, hx_piece kind) {
    struct evbuffer *all = NULL;
    for (const hx_reply_part *part = choice->first_part; part; part = part->next) {
        if (part->kind == kind && all) {
            evbuffer_add_buffer(all, part->text);
        } else if (part->kind == kind) {
            all = part->text;
        }
    }
    json_t *text = all ? hx_json_of_buffer(all) : NULL;
    if (all) {
        evbuffer_drain(all, evbuffer_get_length(all));
    }
    return text;
}

static json_t *whole_text(const hx_choice *choice) {
    json_t *content = take_text(choice, HX_PIECE_CONTENT);
    content = content || choice->calls > 0 ? content : json_string("");
    if (!is_chat(choice->request)) {
        return content;
    }
    json_t *calls = choice->calls > 0 ? json_array() : NULL;
    for (const hx_reply_part *part = choice->first_part; part; part = part->next) {
        if (part->kind == HX_PIECE_CALL) {
            json_array_append_new(calls, call_json(part));
        }
    }
    return json_pack("{s:s, s:o?, s:n, s:o*, s:o*}", "role", "assistant", "content", content,
                     "refusal", "reasoning_content", take_text(choice, HX_PIECE_REASONING),
                     "tool_calls", calls);
}

static json_t *usage_json(const hx_api_request *request) {
    const json_int_t prompt = request->prompt_tokens;
    const json_int_t generated = request->generated_tokens;
    return json_pack("{s:I, s:I, s:I, s:{s:I}}", "prompt_tokens", prompt, "completion_tokens",
                     generated, "total_tokens", prompt + generated, "prompt_tokens_details",
                     "cached_tokens", (json_int_t)request->cached_tokens);
}

static void end(hx_api_request *request) {
    const hx_response_form *form = &request->form;
    if (!form->stream || form->stream_usage) {
        open_envelope(request);
        for (int64_t i = 0; !form->stream && i < request->choice_count; i++) {
            evbuffer_add(request->out, ",", i > 0);
            write_choice(&request->choices[i], whole_text(&request->choices[i]));
        }
        close_envelope(request, usage_json(request));
    }
    if (form->stream) {
        evbuffer_add_printf(request->out, "data: [DONE]\n\n");
    }
}

const hx_protocol hx_chat_protocol = {
    .read = hx_read_chat_completion,
    .error_json = hx_openai_error,
    .on_event = on_event,
    .end = end,
    .stream = {.begin = begin_chat,
               .open_part = open_part,
               .add_text = add_text,
               .end_choice = end_choice,
               .fail = fail,
               .keep_alive = ":\n\n"},
};

const hx_protocol hx_text_protocol = {
    .read = hx_read_text_completion,
    .error_json = hx_openai_error,
    .on_event = on_event,
    .end = end,
    .stream = {.add_text = add_text, .end_choice = end_choice, .fail = fail, .keep_alive = ":\n\n"},
};
