/* Reads the requests of Anthropic's Messages. */
#include <stdio.h>
#include <string.h>

#include "api/conversation.h"
#include "api/messages.h"

static const hx_unsupported UNSUPPORTED[] = {
    {"mcp_servers", NULL, "the server calls no tools itself"}, {0}};

/* ---- Messages ------------------------------------------------------------------------------- */

/* It is no text for the model, and in some versions it changes with every request, which would
 * spoil the prefix cache. */
static bool is_billing_header(const json_t *part) {
    static const char START[] = "x-anthropic-billing-header:";
    const char *text = json_string_value(json_object_get(part, "text"));
    return text && strncmp(text, START, strlen(START)) == 0 && !strchr(text, '\n');
}

static void add_system(json_t *messages, const hx_fields *f) {
    json_t *given = hx_field_value(f, "system");
    if (given && !json_is_string(given) && !json_is_array(given)) {
        HX_INVALID(f->fault, "`system` must be a string or a list of text blocks");
    }
    json_t *parts = hx_content_of(given, false, "system", HX_EACH_PART, f->fault);
    if (is_billing_header(json_array_get(parts, 0))) {
        json_array_remove(parts, 0);
    }
    if (json_array_size(parts) > 0) {
        hx_add_message(messages, "system", json_incref(parts));
    }
    json_decref(parts);
}

static void add_result(json_t *messages, const json_t *block, size_t index, hx_fault *fault) {
    json_t *content =
        hx_content_of(json_object_get(block, "content"), true, "messages", index, fault);
    if (json_is_true(json_object_get(block, "is_error"))) {
        json_array_insert_new(content, 0,
                              json_pack("{s:s, s:s}", "type", "text", "text", "Error:"));
    }
    hx_add_result(messages, hx_needed_text(block, "tool_use_id", "messages", index, fault),
                  content);
}

/* New kinds of block keep coming, and those of hosted tools mean nothing to the model. */
static bool is_for_the_model(const json_t *block) {
    return !json_is_object(block) || json_object_get(block, "text") ||
           hx_member_is(block, "type", "image") || hx_member_is(block, "type", "document") ||
           hx_member_is(block, "type", "search_result");
}

/* Adds all but text, which it leaves in `rest`. */
static void add_block(json_t *messages, json_t *block, json_t *rest, size_t index,
                      hx_fault *fault) {
    if (hx_member_is(block, "type", "tool_result")) {
        add_result(messages, block, index, fault);
    } else if (hx_member_is(block, "type", "tool_use")) {
        hx_add_call(messages, json_object_get(block, "id"),
                    json_incref(hx_needed_text(block, "name", "messages", index, fault)),
                    json_object_get(block, "input"));
    } else if (hx_member_is(block, "type", "thinking")) {
        hx_add_reasoning(messages, json_object_get(block, "thinking"));
    } else if (is_for_the_model(block)) {
        json_array_append(rest, block);
    }
}

static void add_message(json_t *messages, const json_t *message, size_t index, hx_fault *fault) {
    json_t *content = json_object_get(message, "content");
    json_t *rest = json_is_array(content) ? json_array() : json_incref(content);
    for (size_t i = 0; i < json_array_size(content); i++) {
        add_block(messages, json_array_get(content, i), rest, index, fault);
    }
    json_t *parts = hx_content_of(rest, false, "messages", index, fault);
    json_decref(rest);
    if (hx_member_is(message, "role", "assistant")) {
        hx_add_answer(messages, parts);
        return;
    }
    if (!hx_member_is(message, "role", "user") && !hx_member_is(message, "role", "system")) {
        HX_INVALID(fault, "`messages[%zu].role` must be user, assistant or system", index);
    } else if (json_array_size(parts) > 0) {
        hx_add_message(messages, json_string_value(json_object_get(message, "role")),
                       json_incref(parts));
    }
    json_decref(parts);
}

/* ---- Tools and settings --------------------------------------------------------------------- */

/* One without a schema would run on Anthropic's side, and is left out. */
static json_t *read_tools(const hx_reading *r) {
    const hx_fields *f = &r->fields;
    const json_t *given = hx_field_list(f, "tools");
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i);
        json_t *schema = json_object_get(tool, "input_schema");
        hx_refuse_built_in_tool(tool, i, f->fault);
        if (schema) {
            char place[32];
            snprintf(place, sizeof place, "tools[%zu]", i);
            hx_add_tool(r->request, tools, tool, place, json_incref(json_object_get(tool, "name")),
                        "input_schema", schema);
        }
    }
    return tools;
}

static json_t *read_tool_choice(const hx_fields *choice) {
    const char *type = hx_field_text(choice, "type");
    if (type && strcmp(type, "tool") == 0) {
        return hx_function_choice(json_incref(hx_field_value(choice, "name")));
    }
    if (type && strcmp(type, "any") != 0 && strcmp(type, "auto") != 0 &&
        strcmp(type, "none") != 0) {
        HX_INVALID(choice->fault, "`tool_choice.type` must be auto, any, tool or none");
    }
    return type ? json_string(strcmp(type, "any") == 0 ? "required" : type) : NULL;
}

static json_t *read_effort(const hx_fields *thinking, const hx_fields *output) {
    const char *effort = hx_field_text(output, "effort");
    if (hx_member_is(thinking->root, "type", "disabled")) {
        return json_string("none");
    }
    if (effort) {
        return json_string(effort);
    }
    return thinking->root ? json_string("medium") : NULL;
}

static json_t *read_format(const hx_reading *r, const hx_fields *output) {
    const json_t *older = hx_field_object(&r->fields, "output_format").root;
    return older ? hx_response_format(r->request, older, "output_format")
                 : hx_response_format(r->request, hx_field_object(output, "format").root,
                                      "output_config.format");
}

static json_t *read_conversation(const hx_reading *r) {
    const hx_fields *f = &r->fields;
    const hx_fields choice = hx_field_object(f, "tool_choice");
    const hx_fields thinking = hx_field_object(f, "thinking");
    const hx_fields output = hx_field_object(f, "output_config");
    const json_t *given = hx_field_list(f, "messages");
    json_t *messages = json_array();
    hx_fields_refuse(f, UNSUPPORTED);
    if (json_array_size(given) == 0) {
        HX_INVALID(f->fault, "`messages` must be a list of at least one message");
    }
    add_system(messages, f);
    for (size_t i = 0; i < json_array_size(given); i++) {
        add_message(messages, json_array_get(given, i), i, f->fault);
    }
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const bool continues =
        hx_member_is(json_array_get(given, json_array_size(given) - 1), "role", "assistant") &&
        !json_object_get(last, "tool_calls");
    if (continues) {
        hx_name_field(r->request, "continue_final_message",
                      json_sprintf("messages[%zu]", json_array_size(given) - 1));
    }
    return json_pack("{s:o, s:o, s:o*, s:b, s:o*, s:o*, s:b, s:O*}", "messages", messages, "tools",
                     read_tools(r), "tool_choice", read_tool_choice(&choice), "parallel_tool_calls",
                     !hx_field_flag(&choice, "disable_parallel_tool_use", false),
                     "reasoning_effort", read_effort(&thinking, &output), "response_format",
                     read_format(r, &output), "continue_final_message", continues,
                     "chat_template_kwargs", hx_field_value(f, "chat_template_kwargs"));
}

void hx_read_messages(hx_reading *r) {
    hx_read_settings(r);
    hx_read_stops(r, "stop_sequences");
    const hx_fields thinking = hx_field_object(&r->fields, "thinking");
    hx_read_reasoning_budget(r, &thinking, "budget_tokens");
    r->max_tokens = hx_field_integer(&r->fields, "max_tokens", 0, INT32_MAX, HX_NO_LIMIT);
    hx_answer_conversation(r, read_conversation(r), "messages");
}

void hx_count_message_tokens(hx_reading *r) {
    const hx_prompt_info prompt =
        hx_read_conversation(r, read_conversation(r), HX_NO_LIMIT, "messages");
    hx_write_json(r->request->out, json_pack("{s:I}", "input_tokens", (json_int_t)prompt.count));
}
