/* Writes the responses of OpenAI's Responses, whole or as events. A part is an item. */
#include <inttypes.h>
#include <stdio.h>

#include "api/responses.h"

/* ---- Items ---------------------------------------------------------------------------------- */

/* How the client knows a call's tool, or NULL if that is as the model does. */
static const json_t *tool_of(const hx_choice *choice, const hx_reply_part *part) {
    return part->name ? json_object_get(choice->request->tools, json_string_value(part->name))
                      : NULL;
}

static bool is_custom(const hx_choice *choice, const hx_reply_part *part) {
    return json_is_true(json_object_get(tool_of(choice, part), "custom"));
}

static json_t *item_id(const hx_reply_part *part) {
    return hx_prefixed_id(part->kind == HX_PIECE_CALL      ? "fc_"
                          : part->kind == HX_PIECE_CONTENT ? "msg_"
                                                           : "rs_",
                          part->id);
}

/* A custom tool's text is its one argument, whatever the model called that. */
static json_t *custom_input(const hx_reply_part *part) {
    json_t *whole = hx_json_of_buffer(part->text);
    json_t *arguments =
        whole ? hx_parse_json(json_string_value(whole), json_string_length(whole), NULL) : NULL;
    json_t *named = json_object_get(arguments, "input");
    json_t *argument = named ? named : json_object_iter_value(json_object_iter(arguments));
    json_t *input = json_incref(json_is_string(argument) ? argument : whole);
    json_decref(arguments);
    json_decref(whole);
    return input;
}

static json_t *content_json(const hx_reply_part *part) {
    json_t *text = hx_json_of_buffer(part->text);
    return part->kind == HX_PIECE_CONTENT
               ? json_pack("{s:s, s:o, s:[], s:[]}", "type", "output_text", "text", text,
                           "annotations", "logprobs")
               : json_pack("{s:s, s:o}", "type", "reasoning_text", "text", text);
}

static json_t *call_json(const hx_choice *choice, const hx_reply_part *part) {
    const json_t *tool = tool_of(choice, part);
    const bool custom = is_custom(choice, part);
    return json_pack("{s:s, s:o, s:O, s:O*, s:o}", "type",
                     custom ? "custom_tool_call" : "function_call", "call_id",
                     hx_prefixed_id("call_", part->id), "name",
                     tool ? json_object_get(tool, "name") : part->name, "namespace",
                     json_object_get(tool, "namespace"), custom ? "input" : "arguments",
                     custom ? custom_input(part) : hx_json_of_buffer(part->text));
}

static json_t *sealed_reasoning(const hx_reply_part *part) {
    json_t *text = hx_json_of_buffer(part->text);
    json_t *sealed = text ? json_sprintf(HX_REASONING_MARK "%s", json_string_value(text)) : NULL;
    json_decref(text);
    return sealed;
}

static json_t *item_json(const hx_choice *choice, const hx_reply_part *part, bool is_done) {
    const bool is_cut_off = !part->next && choice->finish == HX_FINISH_LENGTH;
    json_t *item = NULL;
    if (part->kind == HX_PIECE_CALL) {
        item = call_json(choice, part);
    } else if (part->kind == HX_PIECE_CONTENT) {
        item = json_pack("{s:s, s:s, s:[o*]}", "type", "message", "role", "assistant", "content",
                         is_done ? content_json(part) : NULL);
    } else {
        const bool seals = is_done && choice->request->form.encrypted_reasoning;
        item = json_pack("{s:s, s:[], s:[o*], s:o*}", "type", "reasoning", "summary", "content",
                         is_done ? content_json(part) : NULL, "encrypted_content",
                         seals ? sealed_reasoning(part) : NULL);
    }
    json_object_update_new(item, json_pack("{s:o, s:s}", "id", item_id(part), "status",
                                           !is_done     ? "in_progress"
                                           : is_cut_off ? "incomplete"
                                                        : "completed"));
    return item;
}

static json_t *output_json(const hx_choice *choice) {
    json_t *output = json_array();
    for (const hx_reply_part *part = choice->first_part; choice->finish && part;
         part = part->next) {
        json_array_append_new(output, item_json(choice, part, true));
    }
    return output;
}

/* ---- The response --------------------------------------------------------------------------- */

static const char *status_of(const hx_api_request *request) {
    const hx_finish finish = request->choices->finish;
    return request->fault.status        ? "failed"
           : !finish                    ? "in_progress"
           : finish == HX_FINISH_LENGTH ? "incomplete"
                                        : "completed";
}

static json_t *usage_json(const hx_api_request *request) {
    const json_int_t input = request->prompt_tokens;
    const json_int_t output = request->generated_tokens;
    return json_pack("{s:I, s:{s:I, s:i}, s:I, s:{s:I}, s:I}", "input_tokens", input,
                     "input_tokens_details", "cached_tokens", (json_int_t)request->cached_tokens,
                     "cache_write_tokens", 0, "output_tokens", output, "output_tokens_details",
                     "reasoning_tokens", (json_int_t)request->choices->reasoning_tokens,
                     "total_tokens", input + output);
}

static void write_response(const hx_api_request *request) {
    const hx_choice *choice = request->choices;
    json_t *error = request->fault.status
                        ? json_pack("{s:s, s:o}", "code", "server_error", "message",
                                    hx_json_string(request->fault.message))
                        : NULL;
    json_t *incomplete = choice->finish == HX_FINISH_LENGTH
                             ? json_pack("{s:s}", "reason", "max_output_tokens")
                             : NULL;
    evbuffer_add_printf(request->out, "{");
    hx_write_members(request->out,
                     json_pack("{s:o, s:s, s:I, s:o, s:s, s:o?, s:o?, s:o, s:o*, s:I}", "id",
                               hx_prefixed_id("resp_", request->id), "object", "response",
                               "created_at", (json_int_t)request->created, "model",
                               hx_json_string(request->service->model_name), "status",
                               status_of(request), "error", error, "incomplete_details", incomplete,
                               "output", output_json(choice), "usage",
                               choice->finish ? usage_json(request) : NULL, "seed",
                               (json_int_t)request->seed));
    evbuffer_add_printf(request->out, ",");
    evbuffer_add(request->out, evbuffer_pullup(request->repeated, -1),
                 evbuffer_get_length(request->repeated));
    evbuffer_add_printf(request->out, "}");
}

static void store(const hx_api_request *request) {
    char id[sizeof "resp_" + HX_ID_BYTES];
    snprintf(id, sizeof id, "resp_%s", request->id);
    hx_write_json(request->history, output_json(request->choices));
    evbuffer_add_printf(request->history, "}");
    hx_store_put(&request->service->store, id, request->history);
}

/* ---- Events --------------------------------------------------------------------------------- */

static void write_response_event(hx_api_request *request, const char *name) {
    evbuffer_add_printf(
        request->out,
        "event: response.%s\ndata: {\"type\":\"response.%s\",\"sequence_number\":%" PRId64
        ",\"response\":",
        name, name, request->events++);
    write_response(request);
    evbuffer_add_printf(request->out, "}\n\n");
}

/* The event response.SUBJECT.VERB about an item. It takes `members`. */
static void write_event(const hx_choice *choice, const hx_reply_part *part, const char *subject,
                        const char *verb, json_t *members) {
    hx_api_request *request = choice->request;
    json_t *event = json_pack(
        "{s:o, s:I, s:I}", "type", json_sprintf("response.%s.%s", subject, verb), "sequence_number",
        (json_int_t)request->events++, "output_index", (json_int_t)part->index);
    json_object_update_new(event, members);
    hx_write_event(request->out, event, true);
}

static void write_item_event(const hx_choice *choice, const hx_reply_part *part, bool is_done) {
    write_event(choice, part, "output_item", is_done ? "done" : "added",
                json_pack("{s:o}", "item", item_json(choice, part, is_done)));
}

static void write_content_event(const hx_choice *choice, const hx_reply_part *part, bool is_done) {
    if (part->kind != HX_PIECE_CALL) {
        write_event(choice, part, "content_part", is_done ? "done" : "added",
                    json_pack("{s:o, s:i, s:o}", "item_id", item_id(part), "content_index", 0,
                              "part", content_json(part)));
    }
}

/* More of an item's text, or all of it. It takes the text. */
static void write_text_event(const hx_choice *choice, const hx_reply_part *part, bool is_done,
                             json_t *text) {
    const char *subject = "reasoning_text";
    const char *name = "text";
    json_t *members = json_pack("{s:o}", "item_id", item_id(part));
    if (is_custom(choice, part)) {
        subject = "custom_tool_call_input";
        name = "input";
    } else if (part->kind == HX_PIECE_CALL) {
        const json_t *tool = tool_of(choice, part);
        subject = "function_call_arguments";
        name = "arguments";
        json_object_set(members, "name",
                        !is_done ? NULL
                        : tool   ? json_object_get(tool, "name")
                                 : part->name);
    } else {
        subject = part->kind == HX_PIECE_CONTENT ? "output_text" : subject;
        json_object_set_new(members, "content_index", json_integer(0));
        json_object_set_new(members, "logprobs",
                            part->kind == HX_PIECE_CONTENT ? json_array() : NULL);
    }
    json_object_set_new(members, is_done ? name : "delta", text);
    write_event(choice, part, subject, is_done ? "done" : "delta", members);
}

static void begin(hx_api_request *request) {
    write_response_event(request, "created");
    write_response_event(request, "in_progress");
}

static void open_part(hx_choice *choice, const hx_reply_part *part) {
    write_item_event(choice, part, false);
    write_content_event(choice, part, false);
}

/* A custom tool's text is known only once its JSON is whole. */
static void add_text(hx_choice *choice, const hx_reply_part *part, json_t *text) {
    if (is_custom(choice, part)) {
        json_decref(text);
    } else {
        write_text_event(choice, part, false, text);
    }
}

static void close_part(hx_choice *choice, const hx_reply_part *part) {
    if (is_custom(choice, part)) {
        write_text_event(choice, part, false, custom_input(part));
    }
    write_text_event(choice, part, true,
                     is_custom(choice, part) ? custom_input(part) : hx_json_of_buffer(part->text));
    write_content_event(choice, part, true);
    write_item_event(choice, part, true);
}

static void fail(hx_api_request *request) {
    write_response_event(request, "failed");
}

static void end(hx_api_request *request) {
    if (request->history) {
        store(request);
    }
    if (request->form.stream) {
        write_response_event(request, status_of(request));
    } else {
        write_response(request);
    }
}

const hx_protocol hx_responses_protocol = {
    .read = hx_read_response_request,
    .error_json = hx_openai_error,
    .end = end,
    .stream = {.begin = begin,
               .open_part = open_part,
               .add_text = add_text,
               .close_part = close_part,
               .fail = fail,
               .keep_alive = ":\n\n"},
};
