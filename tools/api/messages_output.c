/* Writes the responses of Anthropic's Messages, whole or as events. */
#include <inttypes.h>

#include "api/messages.h"
#include "api/parsing.h"

/* Clients drop a thinking block that has none. Nothing checks it. */
static const char SIGNATURE[] = "hexpert";

static json_t *error_json(const hx_fault *fault) {
    const char *type = fault->status == 401   ? "authentication_error"
                       : fault->status == 403 ? "permission_error"
                       : fault->status == 404 ? "not_found_error"
                       : fault->status == 413 ? "request_too_large"
                       : fault->status == 429 ? "rate_limit_error"
                       : fault->status == 503 ? "overloaded_error"
                       : fault->status >= 500 ? "api_error"
                                              : "invalid_request_error";
    /* Claude Code compacts its conversation only on these very words. */
    json_t *message =
        fault->prompt_tokens > 0
            ? json_sprintf("prompt is too long: %" PRId64 " tokens > %" PRId64 " maximum",
                           fault->prompt_tokens, fault->most_tokens)
            : hx_json_string(fault->message);
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type", type, "message",
                     message);
}

/* Arguments that were cut off are no object, and give an empty one. */
static json_t *input_json(const hx_reply_part *part) {
    const size_t length = evbuffer_get_length(part->text);
    char *text = (char *)evbuffer_pullup(part->text, -1);
    json_t *input = text ? hx_parse_object(text, length, &(hx_fault){0}) : NULL;
    return input ? input : json_object();
}

static json_t *block_json(const hx_reply_part *part, const char *signature) {
    if (part->kind == HX_PIECE_CALL) {
        return json_pack("{s:s, s:o, s:O, s:o}", "type", "tool_use", "id",
                         hx_prefixed_id("toolu_", part->id), "name", part->name, "input",
                         input_json(part));
    }
    json_t *text = hx_json_of_buffer(part->text);
    return part->kind == HX_PIECE_CONTENT ? json_pack("{s:s, s:o}", "type", "text", "text", text)
                                          : json_pack("{s:s, s:o, s:s}", "type", "thinking",
                                                      "thinking", text, "signature", signature);
}

static json_t *usage_json(const hx_api_request *request) {
    return json_pack("{s:I, s:I, s:i, s:I}", "input_tokens",
                     (json_int_t)(request->prompt_tokens - request->cached_tokens),
                     "cache_read_input_tokens", (json_int_t)request->cached_tokens,
                     "cache_creation_input_tokens", 0, "output_tokens",
                     (json_int_t)request->generated_tokens);
}

static json_t *ending_json(const hx_choice *choice) {
    const bool fills_context =
        choice->prompt_tokens + choice->generated == choice->request->service->context;
    const char *reason = !choice->finish                          ? NULL
                         : choice->finish == HX_FINISH_TOOL_CALLS ? "tool_use"
                         : choice->stop                           ? "stop_sequence"
                         : choice->finish == HX_FINISH_STOP       ? "end_turn"
                         : fills_context                          ? "model_context_window_exceeded"
                                                                  : "max_tokens";
    return json_pack("{s:s?, s:O?}", "stop_reason", reason, "stop_sequence", choice->stop);
}

static json_t *message_json(const hx_api_request *request) {
    json_t *content = json_array();
    for (const hx_reply_part *part = request->choices->first_part; part; part = part->next) {
        json_array_append_new(content, block_json(part, SIGNATURE));
    }
    json_t *message = json_pack(
        "{s:o, s:s, s:s, s:o, s:o, s:o, s:I}", "id", hx_prefixed_id("msg_", request->id), "type",
        "message", "role", "assistant", "model", hx_json_string(request->service->model_name),
        "content", content, "usage", usage_json(request), "seed", (json_int_t)request->seed);
    json_object_update_new(message, ending_json(request->choices));
    return message;
}

/* ---- Events --------------------------------------------------------------------------------- */

static void write_event(const hx_api_request *request, json_t *event) {
    hx_write_event(request->out, event, true);
}

/* It takes `value`, which may be NULL. */
static void write_block_event(const hx_choice *choice, const hx_reply_part *part, const char *type,
                              const char *name, json_t *value) {
    write_event(choice->request, json_pack("{s:s, s:I, s:o*}", "type", type, "index",
                                           (json_int_t)part->index, name, value));
}

static void write_delta(const hx_choice *choice, const hx_reply_part *part, const char *type,
                        const char *name, json_t *text) {
    write_block_event(choice, part, "content_block_delta", "delta",
                      json_pack("{s:s, s:o}", "type", type, name, text));
}

static void begin(hx_api_request *request) {
    write_event(request,
                json_pack("{s:s, s:o}", "type", "message_start", "message", message_json(request)));
}

static void open_part(hx_choice *choice, const hx_reply_part *part) {
    write_block_event(choice, part, "content_block_start", "content_block", block_json(part, ""));
}

static void add_text(hx_choice *choice, const hx_reply_part *part, json_t *text) {
    if (part->kind == HX_PIECE_CALL) {
        write_delta(choice, part, "input_json_delta", "partial_json", text);
    } else if (part->kind == HX_PIECE_CONTENT) {
        write_delta(choice, part, "text_delta", "text", text);
    } else {
        write_delta(choice, part, "thinking_delta", "thinking", text);
    }
}

static void close_part(hx_choice *choice, const hx_reply_part *part) {
    if (part->kind == HX_PIECE_REASONING) {
        write_delta(choice, part, "signature_delta", "signature", json_string(SIGNATURE));
    }
    write_block_event(choice, part, "content_block_stop", "", NULL);
}

static void fail(hx_api_request *request) {
    write_event(request, error_json(&request->fault));
}

static void end(hx_api_request *request) {
    if (!request->form.stream) {
        hx_write_json(request->out, message_json(request));
        return;
    }
    write_event(request, json_pack("{s:s, s:o, s:o}", "type", "message_delta", "delta",
                                   ending_json(request->choices), "usage", usage_json(request)));
    write_event(request, json_pack("{s:s}", "type", "message_stop"));
}

const hx_protocol hx_messages_protocol = {
    .read = hx_read_messages,
    .error_json = error_json,
    .end = end,
    .stream = {.begin = begin,
               .open_part = open_part,
               .add_text = add_text,
               .close_part = close_part,
               .fail = fail,
               .keep_alive = "event: ping\ndata: {\"type\":\"ping\"}\n\n"},
};

const hx_protocol hx_count_tokens_protocol = {.read = hx_count_message_tokens,
                                              .error_json = error_json};
