/* Reads the requests of OpenAI's Responses. */
#include <stdio.h>
#include <string.h>

#include "api/conversation.h"
#include "api/parsing.h"
#include "api/responses.h"

enum { MOST_NAMESPACE_BYTES = 128 }; /* each of its tools has a copy */

static const hx_unsupported UNSUPPORTED[] = {
    {"background", NULL, "wait for the response, or stream it"},
    {"conversation", NULL, "use `previous_response_id`"},
    {"prompt", NULL, "the server keeps no prompts"},
    {"top_logprobs", "0", "use /v1/chat/completions"},
    {0},
};

/* The model knows only functions, and a tool of a namespace by both names. */
static json_t *visible_name(json_t *namespace, json_t *name) {
    return json_is_string(namespace) && json_is_string(name)
               ? json_sprintf("%s__%s", json_string_value(namespace), json_string_value(name))
               : json_incref(name);
}

static json_t *visible_name_of(const json_t *item) {
    return visible_name(json_object_get(item, "namespace"), json_object_get(item, "name"));
}

/* ---- Items ---------------------------------------------------------------------------------- */

static json_t *joined_texts(const json_t *parts) {
    struct evbuffer *all = evbuffer_new();
    for (size_t i = 0; all && i < json_array_size(parts); i++) {
        const json_t *text = json_object_get(json_array_get(parts, i), "text");
        evbuffer_add(all, "\n\n", i > 0 ? 2 : 0);
        evbuffer_add(all, json_is_string(text) ? json_string_value(text) : "",
                     json_string_length(text));
    }
    json_t *joined = hx_json_of_buffer(all);
    hx_free_buffer(all);
    return joined;
}

static void add_reasoning(json_t *messages, const json_t *item) {
    const size_t mark = strlen(HX_REASONING_MARK);
    const json_t *sealed = json_object_get(item, "encrypted_content");
    const json_t *content = json_object_get(item, "content");
    json_t *text =
        json_string_length(sealed) > mark &&
                memcmp(json_string_value(sealed), HX_REASONING_MARK, mark) == 0
            ? json_stringn(json_string_value(sealed) + mark, json_string_length(sealed) - mark)
            : joined_texts(json_array_size(content) > 0 ? content
                                                        : json_object_get(item, "summary"));
    hx_add_reasoning(messages, text);
    json_decref(text);
}

static void add_message(json_t *messages, const json_t *item, size_t index, hx_fault *fault) {
    const char *role = json_string_value(json_object_get(item, "role"));
    json_t *content = hx_content_of(json_object_get(item, "content"), false, "input", index, fault);
    if (hx_member_is(item, "role", "assistant")) {
        hx_add_answer(messages, content);
    } else if (hx_member_is(item, "role", "user") || hx_member_is(item, "role", "system") ||
               hx_member_is(item, "role", "developer")) {
        hx_add_message(messages, role, content);
    } else {
        HX_INVALID(fault, "`input[%zu].role` must be user, assistant, system or developer", index);
        json_decref(content);
    }
}

/* Those of tools that would run on OpenAI's side mean nothing to the model, and are left out. */
static void add_item(json_t *messages, const json_t *item, size_t index, hx_fault *fault) {
    json_t *call_id = json_object_get(item, "call_id");
    if (hx_member_is(item, "type", "function_call") ||
        hx_member_is(item, "type", "custom_tool_call")) {
        hx_needed_text(item, "name", "input", index, fault);
    }
    if (hx_member_is(item, "type", "reasoning")) {
        add_reasoning(messages, item);
    } else if (hx_member_is(item, "type", "function_call")) {
        hx_add_call(messages, call_id, visible_name_of(item), json_object_get(item, "arguments"));
    } else if (hx_member_is(item, "type", "custom_tool_call")) {
        json_t *arguments = json_pack("{s:O*}", "input", json_object_get(item, "input"));
        hx_add_call(messages, call_id, visible_name_of(item), arguments);
        json_decref(arguments);
    } else if (hx_member_is(item, "type", "function_call_output") ||
               hx_member_is(item, "type", "custom_tool_call_output")) {
        hx_add_result(messages, hx_needed_text(item, "call_id", "input", index, fault),
                      hx_content_of(json_object_get(item, "output"), true, "input", index, fault));
    } else if (hx_member_is(item, "type", "item_reference")) {
        HX_INVALID(fault,
                   "`input[%zu]` refers to a stored item; send the item itself, or use "
                   "`previous_response_id`",
                   index);
    } else if (hx_member_is(item, "type", "message") ||
               !json_is_string(json_object_get(item, "type"))) {
        add_message(messages, item, index, fault);
    }
}

static void add_items(json_t *messages, const json_t *items, hx_fault *fault) {
    for (size_t i = 0; i < json_array_size(items); i++) {
        add_item(messages, json_array_get(items, i), i, fault);
    }
}

/* The messages up to the end of the previous response, if the request names one. */
static json_t *earlier_messages(const hx_reading *r) {
    const char *id = hx_field_text(&r->fields, "previous_response_id");
    struct evbuffer *text = id ? evbuffer_new() : NULL;
    json_t *messages = json_array();
    if (text && hx_store_get(&r->request->service->store, id, text) > 0) {
        char *whole = (char *)evbuffer_pullup(text, -1);
        json_t *stored =
            whole ? hx_parse_object(whole, evbuffer_get_length(text), r->fields.fault) : NULL;
        json_array_extend(messages, json_object_get(stored, "messages"));
        add_items(messages, json_object_get(stored, "output"), r->fields.fault);
        json_decref(stored);
    } else if (id) {
        hx_fault_set(r->fields.fault, 400, "previous_response_not_found",
                     "`previous_response_id` names no response that is still stored; send the "
                     "whole conversation in `input`");
    }
    hx_free_buffer(text);
    return messages;
}

/* Instructions are not stored: each request brings its own. */
static json_t *read_messages(const hx_reading *r) {
    const hx_fields *f = &r->fields;
    json_t *input = hx_field_value(f, "input");
    json_t *messages = earlier_messages(r);
    if (json_is_string(input)) {
        hx_add_message(messages, "user", json_incref(input));
    } else {
        add_items(messages, hx_field_list(f, "input"), f->fault);
    }
    if (hx_field_flag(f, "store", true) && (r->request->history = evbuffer_new())) {
        evbuffer_add_printf(r->request->history, "{\"messages\":");
        hx_write_json(r->request->history, json_incref(messages));
        evbuffer_add_printf(r->request->history, ",\"output\":");
    }
    if (hx_field_text(f, "instructions")) {
        json_array_insert_new(messages, 0,
                              json_pack("{s:s, s:O}", "role", "system", "content",
                                        hx_field_value(f, "instructions")));
    }
    if (json_array_size(messages) == 0) {
        HX_INVALID(f->fault, "`input` must be a string, or a list of at least one item");
    }
    return messages;
}

/* ---- Tools ---------------------------------------------------------------------------------- */

/* A custom tool takes free text, which the model gives as a function's one argument. */
static json_t *custom_parameters(const json_t *tool) {
    const json_t *format = json_object_get(tool, "format");
    const char *grammar = json_string_value(json_object_get(format, "definition"));
    json_t *description = grammar ? json_sprintf("Text that follows this grammar:\n%s", grammar)
                                  : json_string("Free text");
    return json_pack("{s:s, s:{s:{s:s, s:o}}, s:[s]}", "type", "object", "properties", "input",
                     "type", "string", "description", description, "required", "input");
}

/* One that would run on OpenAI's side is left out. */
static void add_tool(hx_api_request *request, json_t *tools, json_t *tool, json_t *namespace,
                     const char *place) {
    const bool is_custom = hx_member_is(tool, "type", "custom");
    if (!is_custom && !hx_member_is(tool, "type", "function")) {
        return;
    }
    json_t *name = visible_name(namespace, json_object_get(tool, "name"));
    json_t *parameters =
        is_custom ? custom_parameters(tool) : json_incref(json_object_get(tool, "parameters"));
    if ((is_custom || namespace) && json_is_string(name)) {
        json_object_set_new(request->tools, json_string_value(name),
                            json_pack("{s:O, s:O*, s:b}", "name", json_object_get(tool, "name"),
                                      "namespace", namespace, "custom", is_custom));
        request->kept_bytes += (1 << 10) + 2 * json_string_length(name);
    }
    hx_add_tool(request, tools, tool, place, name, "parameters", parameters);
    json_decref(parameters);
    if (!is_custom) { /* the response repeats the tool, and must have both */
        json_object_update_missing_new(tool,
                                       json_pack("{s:n, s:b}", "parameters", "strict", false));
    }
}

static json_t *read_tools(const hx_reading *r) {
    const json_t *given = hx_field_list(&r->fields, "tools");
    json_t *tools = json_array();
    r->request->tools = json_object();
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *tool = json_array_get(given, i);
        const json_t *members =
            hx_member_is(tool, "type", "namespace") ? json_object_get(tool, "tools") : NULL;
        if (members && json_string_length(json_object_get(tool, "name")) > MOST_NAMESPACE_BYTES) {
            HX_INVALID(r->fields.fault, "`tools[%zu].name` is over the limit of %d bytes", i,
                       MOST_NAMESPACE_BYTES);
            break;
        }
        hx_refuse_built_in_tool(tool, i, r->fields.fault);
        char place[64];
        for (size_t j = 0; j < json_array_size(members); j++) {
            snprintf(place, sizeof place, "tools[%zu].tools[%zu]", i, j);
            add_tool(r->request, tools, json_array_get(members, j), json_object_get(tool, "name"),
                     place);
        }
        snprintf(place, sizeof place, "tools[%zu]", i);
        add_tool(r->request, tools, tool, NULL, place);
    }
    return tools;
}

static json_t *tool_choice_of(json_t *given) {
    if (!hx_member_is(given, "type", "allowed_tools")) {
        return json_object_get(given, "name") ? hx_function_choice(visible_name_of(given))
                                              : json_incref(given);
    }
    const json_t *named = json_object_get(given, "tools");
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(named); i++) {
        if (json_object_get(json_array_get(named, i), "name")) {
            json_array_append_new(tools,
                                  hx_function_choice(visible_name_of(json_array_get(named, i))));
        }
    }
    return json_pack("{s:s, s:{s:O*, s:o}}", "type", "allowed_tools", "allowed_tools", "mode",
                     json_object_get(given, "mode"), "tools", tools);
}

/* ---- The request ---------------------------------------------------------------------------- */

static json_t *read_format(const hx_reading *r) {
    const hx_fields text = hx_field_object(&r->fields, "text");
    return hx_response_format(r->request, hx_field_object(&text, "format").root, "text.format");
}

/* What a request goes on from counts as its own text. */
static bool turns_out_large(const hx_reading *r) {
    const char *id = hx_field_text(&r->fields, "previous_response_id");
    return id && !r->request->is_large &&
           r->length + hx_store_get(&r->request->service->store, id, NULL) > HX_SMALL_REQUEST_BYTES;
}

static void keep_repeated_fields(const hx_reading *r) {
    json_t *fields =
        json_pack("{s:n, s:n, s:n, s:n, s:n, s:n, s:b, s:s, s:[]}", "instructions",
                  "max_output_tokens", "metadata", "previous_response_id", "temperature", "top_p",
                  "parallel_tool_calls", true, "tool_choice", "auto", "tools");
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at)) {
        json_object_iter_set(fields, at, hx_field_value(&r->fields, json_object_iter_key(at)));
    }
    if ((r->request->repeated = evbuffer_new())) {
        hx_write_members(r->request->repeated, json_incref(fields));
    }
    json_decref(fields);
}

static bool includes(const hx_fields *f, const char *what) {
    const json_t *list = hx_field_list(f, "include");
    bool found = false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *text = json_string_value(json_array_get(list, i));
        found |= text && strcmp(text, what) == 0;
    }
    return found;
}

void hx_read_response_request(hx_reading *r) {
    const hx_fields *f = &r->fields;
    const hx_fields reasoning = hx_field_object(f, "reasoning");
    if (turns_out_large(r)) {
        r->request->deferral = HX_DEFERRED_READING;
        return;
    }
    hx_name_field(r->request, "messages", json_string("input"));
    hx_name_field(r->request, "reasoning_effort", json_string("reasoning.effort"));
    hx_fields_refuse(f, UNSUPPORTED);
    hx_read_settings(r);
    r->max_tokens = hx_field_integer(f, "max_output_tokens", 1, INT32_MAX, HX_NO_LIMIT);
    if (includes(f, "message.output_text.logprobs")) {
        HX_INVALID(f->fault, "`include` asks for log-probabilities; use /v1/chat/completions");
    }
    r->request->form.encrypted_reasoning = includes(f, "reasoning.encrypted_content");
    json_t *conversation = json_pack(
        "{s:o, s:o, s:o*, s:b, s:O*, s:o*, s:O*}", "messages", read_messages(r), "tools",
        read_tools(r), "tool_choice", tool_choice_of(hx_field_value(f, "tool_choice")),
        "parallel_tool_calls", hx_field_flag(f, "parallel_tool_calls", true), "reasoning_effort",
        hx_field_value(&reasoning, "effort"), "response_format", read_format(r),
        "chat_template_kwargs", hx_field_value(f, "chat_template_kwargs"));
    keep_repeated_fields(r);
    hx_answer_conversation(r, conversation, "input");
}
