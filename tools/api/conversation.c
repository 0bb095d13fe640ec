#include "api/conversation.h"

#include <stdio.h>
#include <string.h>

static json_t *part_of(json_t *given, bool is_result, const char *field, size_t index,
                       hx_fault *fault) {
    json_t *text =
        json_object_get(given, hx_member_is(given, "type", "refusal") ? "refusal" : "text");
    const char *type = json_string_value(json_object_get(given, "type"));
    if (json_is_string(text)) {
        return json_pack("{s:s, s:O}", "type", "text", "text", text);
    }
    if (!type || strcmp(type, "text") == 0) {
        HX_INVALID(fault, "`%s[%zu]` has a part without a type or without its text", field, index);
    } else if (!is_result) {
        HX_INVALID(fault, "`%s[%zu]` has a part of type %.40s, and only text is supported", field,
                   index, type);
    }
    return json_pack("{s:s?}", "type", type); /* an image's data would only take up room */
}

json_t *hx_content_of(json_t *given, bool is_result, const char *field, size_t index,
                      hx_fault *fault) {
    json_t *parts = json_array();
    if (json_is_string(given)) {
        json_array_append_new(parts, json_pack("{s:s, s:O}", "type", "text", "text", given));
    } else if (given && !json_is_null(given) && !json_is_array(given)) {
        HX_INVALID(fault, "`%s[%zu]` must have a string or a list of parts as its content", field,
                   index);
    }
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_array_append_new(parts, part_of(json_array_get(given, i), is_result, field,
                                             index == HX_EACH_PART ? i : index, fault));
    }
    return parts;
}

void hx_add_message(json_t *messages, const char *role, json_t *content) {
    json_array_append_new(messages, json_pack("{s:s, s:o}", "role", role, "content", content));
}

void hx_add_result(json_t *messages, json_t *call_id, json_t *content) {
    json_array_append_new(messages, json_pack("{s:s, s:O*, s:o}", "role", "tool", "tool_call_id",
                                              call_id, "content", content));
}

static json_t *last_of(const json_t *list) {
    return json_array_get(list, json_array_size(list) - 1);
}

/* The last message if it is the assistant's and `can_join`, or else a new one. */
static json_t *assistant_turn(json_t *messages, bool can_join) {
    if (!can_join || !hx_member_is(last_of(messages), "role", "assistant")) {
        hx_add_message(messages, "assistant", json_array());
    }
    return last_of(messages);
}

/* A turn keeps its first reasoning. More between two calls starts no new turn, or the first call's
 * result would not follow its own. */
void hx_add_reasoning(json_t *messages, json_t *text) {
    if (json_string_length(text) > 0) {
        json_t *turn = assistant_turn(messages, json_object_get(last_of(messages), "tool_calls"));
        if (!json_object_get(turn, "reasoning_content")) {
            json_object_set(turn, "reasoning_content", text);
        }
    }
}

/* Text after a call joins it too, or the call's result would not follow its turn. */
void hx_add_answer(json_t *messages, json_t *content) {
    json_array_extend(json_object_get(assistant_turn(messages, true), "content"), content);
    json_decref(content);
}

void hx_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments) {
    json_t *turn = assistant_turn(messages, true);
    if (!json_object_get(turn, "tool_calls")) {
        json_object_set_new(turn, "tool_calls", json_array());
    }
    json_array_append_new(json_object_get(turn, "tool_calls"),
                          json_pack("{s:O*, s:s, s:{s:o*, s:O*}}", "id", id, "type", "function",
                                    "function", "name", name, "arguments", arguments));
}

json_t *hx_needed_text(const json_t *item, const char *name, const char *field, size_t index,
                       hx_fault *fault) {
    json_t *text = json_object_get(item, name);
    if (!hx_text_of(text)) {
        HX_INVALID(fault, "`%s[%zu]` has a %.40s without a string as its `%s`", field, index,
                   json_string_value(json_object_get(item, "type")), name);
    }
    return text;
}

void hx_add_tool(hx_api_request *request, json_t *tools, const json_t *given, const char *place,
                 json_t *name, const char *schema_name, json_t *schema) {
    json_t *description = json_object_get(given, "description");
    json_t *strict = json_object_get(given, "strict");
    char library_name[64];
    if (!hx_text_of(json_object_get(given, "name"))) {
        HX_INVALID(&request->fault, "`%s.name` must be a string", place);
    }
    snprintf(library_name, sizeof library_name, "tools[%zu].function.parameters",
             json_array_size(tools));
    hx_name_field(request, library_name, json_sprintf("%s.%s", place, schema_name));
    json_array_append_new(tools, json_pack("{s:s, s:{s:o*, s:O*, s:O*, s:O*}}", "type", "function",
                                           "function", "name", name, "description",
                                           json_is_null(description) ? NULL : description,
                                           "parameters", json_is_null(schema) ? NULL : schema,
                                           "strict", json_is_true(strict) ? strict : NULL));
}

json_t *hx_response_format(hx_api_request *request, const json_t *given, const char *place) {
    json_t *schema = json_object_get(given, "schema");
    if (!given) {
        return NULL;
    }
    if (hx_member_is(given, "type", "json_schema") && !json_is_object(schema) &&
        !json_is_boolean(schema)) {
        HX_INVALID(&request->fault, "`%s.schema` must be a JSON Schema", place);
    }
    hx_name_field(request, "response_format", json_string(place));
    return json_pack("{s:O*, s:{s:O*}}", "type", json_object_get(given, "type"), "json_schema",
                     "schema", schema);
}

void hx_refuse_built_in_tool(const json_t *tool, size_t index, hx_fault *fault) {
    static const char *const KINDS[] = {"local_shell", "shell",        "apply_patch", "computer",
                                        "bash_",       "text_editor_", "memory_"};
    const char *type = json_string_value(json_object_get(tool, "type"));
    for (size_t i = 0; type && i < sizeof KINDS / sizeof *KINDS; i++) {
        if (strncmp(type, KINDS[i], strlen(KINDS[i])) == 0) {
            HX_INVALID(fault,
                       "`tools[%zu]` is of the type %.40s, which only its vendor's models know; "
                       "give it as a function with a schema",
                       index, type);
        }
    }
}

json_t *hx_function_choice(json_t *name) {
    return json_pack("{s:s, s:{s:o*}}", "type", "function", "function", "name", name);
}
