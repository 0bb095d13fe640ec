#include "chat/demands.h"

#include <inttypes.h>
#include <string.h>

#include "template/json.h"
#include "template/print.h"

/* The schema of the content, or NULL. */
static const char *read_format(hx_heap *h, hx_value format) {
    const hx_value type = hx_field(format, "type");
    const hx_value schema = hx_field(hx_field(format, "json_schema"), "schema");
    if (hx_is_absent(format) || hx_is_word(type, "text")) {
        return NULL;
    }
    if (hx_is_word(type, "json_object")) {
        return "{\"type\": \"object\"}";
    }
    if (!hx_is_word(type, "json_schema")) {
        hx_raise(h, "`response_format` must have the type text, json_object or json_schema");
    }
    if (schema.kind != HX_DICT && schema.kind != HX_BOOLEAN) {
        hx_raise(h, "`response_format` needs a JSON Schema as json_schema.schema");
    }
    return hx_encode_json(h, schema);
}

static hx_value name_of(hx_value tool) {
    return hx_field(hx_field(tool, "function"), "name");
}

static bool lists_tool(hx_heap *h, hx_value tools, hx_value name) {
    bool lists = false;
    for (int64_t i = 0; tools.kind == HX_LIST && i < tools.list->count && !lists; i++) {
        lists = name.kind == HX_STRING && hx_equal(h, name_of(tools.list->items[i]), name);
    }
    return lists;
}

/* Gives the tools that the choice names, or none if it leaves them all. */
static hx_value read_choice(hx_heap *h, hx_value choice, hx_value tools, bool *forces) {
    hx_value named = hx_none();
    hx_value mode = choice;
    if (hx_is_word(hx_field(choice, "type"), "function")) {
        named = hx_container(h, HX_LIST);
        hx_append(h, named, choice);
        mode = hx_string(hx_str_own(h, "required"));
    } else if (hx_is_word(hx_field(choice, "type"), "allowed_tools")) {
        named = hx_field(hx_field(choice, "allowed_tools"), "tools");
        mode = named.kind == HX_LIST ? hx_field(hx_field(choice, "allowed_tools"), "mode") : choice;
    }
    *forces = hx_is_word(mode, "required");
    if (!*forces && !hx_is_absent(mode) && !hx_is_word(mode, "auto") && !hx_is_word(mode, "none")) {
        hx_raise(h, "`tool_choice` must be auto, none, required, a function, or allowed_tools with "
                    "a mode and tools");
    }
    for (int64_t i = 0; named.kind == HX_LIST && i < named.list->count; i++) {
        if (!lists_tool(h, tools, name_of(named.list->items[i]))) {
            hx_raise(h, "`tool_choice` must name a tool that `tools` has");
        }
    }
    if (*forces && !hx_truth(named.kind == HX_LIST ? named : tools)) {
        hx_raise(h, "`tool_choice` requires a call, but there is no tool to call");
    }
    return named;
}

static hx_value describe_tool(hx_heap *h, hx_value tool, int64_t index, hx_demands *demands) {
    static const char NO_PARAMETERS[] = "{\"maxProperties\": 0}";
    const hx_value function = hx_field(tool, "function");
    const hx_value strict = hx_field(function, "strict");
    const hx_value parameters = hx_field(function, "parameters");
    if (!hx_is_absent(strict) && strict.kind != HX_BOOLEAN) {
        hx_raise(h, "`tools[%" PRId64 "].function.strict` must be true or false", index);
    }
    const hx_value entry = hx_container(h, HX_DICT);
    hx_set_field(h, entry, "index", hx_integer(index));
    if (demands->forces_call || hx_truth(strict)) {
        demands->holds_calls = true;
        hx_set_field(h, entry, "loose", hx_boolean(!hx_truth(strict)));
        hx_set_field(h, entry, "parameters",
                     hx_truth(parameters) ? parameters
                                          : hx_from_json(h, hx_str_own(h, NO_PARAMETERS)));
    }
    return entry;
}

hx_demands hx_read_demands(hx_heap *h, hx_value request, hx_value tools) {
    hx_demands demands = {.field = "response_format"};
    demands.content = read_format(h, hx_field(request, "response_format"));
    demands.form = demands.content ? HX_CONTENT_SCHEMA : HX_CONTENT_FREE;
    const hx_value named =
        read_choice(h, hx_field(request, "tool_choice"), tools, &demands.forces_call);
    const hx_value entries = hx_container(h, HX_LIST);
    for (int64_t i = 0; tools.kind == HX_LIST && i < tools.list->count; i++) {
        const hx_value tool = tools.list->items[i];
        const bool is_allowed = named.kind != HX_LIST || lists_tool(h, named, name_of(tool));
        const hx_value entry =
            is_allowed ? describe_tool(h, tool, i, &demands) : hx_container(h, HX_DICT);
        hx_set_field(h, entry, "name", name_of(tool));
        hx_append(h, entries, entry);
        demands.holds_calls |= !is_allowed;
    }
    demands.tools = tools.kind == HX_LIST ? hx_encode_json(h, entries) : NULL;
    return demands;
}

static const char *copy_text(hx_heap *h, const char *text) {
    const size_t size = text ? strlen(text) + 1 : 0;
    return text ? memcpy(hx_take(h, (int64_t)size, 1), text, size) : NULL;
}

hx_demands hx_copy_demands(hx_heap *h, hx_demands demands) {
    demands.content = copy_text(h, demands.content);
    demands.tools = copy_text(h, demands.tools);
    return demands;
}
