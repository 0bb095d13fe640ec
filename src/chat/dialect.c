#include "chat/dialect.h"

#include <inttypes.h>
#include <string.h>

#include "chat/toolset.h"
#include "template/json.h"
#include "template/print.h"

static const hx_json_field PART_FIELDS[] = {{"type", NULL}, {"text", NULL}, {"refusal", NULL}, {0}};

static const hx_json_field MESSAGE_FIELDS[] = {
    {"role", NULL},
    {"content", PART_FIELDS},
    {"name", NULL},
    {"tool_calls", NULL},
    {"tool_call_id", NULL},
    {"reasoning_content", NULL},
    {"reasoning", NULL},
    {"thinking", NULL},
    {"refusal", NULL},
    {"function_call", NULL},
    {0},
};

const hx_json_field hx_request_fields[] = {
    {"messages", MESSAGE_FIELDS},
    {"tools", NULL},
    {"tool_choice", NULL},
    {"parallel_tool_calls", NULL},
    {"response_format", NULL},
    {"reasoning_effort", NULL},
    {"chat_template_kwargs", NULL},
    {"add_generation_prompt", NULL},
    {"continue_final_message", NULL},
    {0},
};

/* ---- Tools ---------------------------------------------------------------------------------- */

static void check_tool(hx_heap *h, const hx_dialect *d, hx_value tool, int64_t index) {
    const hx_value function = hx_field(tool, "function");
    if (!hx_is_word(hx_field(tool, "type"), "function") ||
        hx_field(function, "name").kind != HX_STRING) {
        hx_raise(h, "`tools[%" PRId64 "]` must have the type \"function\" and a function.name",
                 index);
    }
    if (hx_truth(hx_field(function, "strict"))) {
        hx_raise(h,
                 "`tools[%" PRId64 "].function.strict` can't be honoured, because nothing holds "
                 "the model to a schema; leave it out",
                 index);
    }
    if (d->habits.needs_descriptions && hx_is_absent(hx_field(function, "description"))) {
        hx_set_field(h, function, "description", hx_string((hx_str){0}));
    }
    if (d->habits.needs_descriptions && hx_is_absent(hx_field(function, "parameters"))) {
        hx_set_field(h, function, "parameters", hx_container(h, HX_DICT));
    }
}

/* Gives none if the model is to call no tool. */
static hx_value read_tools(hx_heap *h, const hx_dialect *d, hx_value request) {
    const hx_value tools = hx_field(request, "tools");
    const hx_value choice = hx_field(request, "tool_choice");
    if (!hx_is_absent(tools) && tools.kind != HX_LIST) {
        hx_raise(h, "`tools` must be a list");
    }
    if (!hx_is_absent(choice) && !hx_is_word(choice, "auto") && !hx_is_word(choice, "none")) {
        hx_raise(h, "`tool_choice` can only be \"auto\" or \"none\": a call can't be forced");
    }
    if (!hx_truth(tools) || hx_is_word(choice, "none")) {
        return hx_none();
    }
    for (int64_t i = 0; i < tools.list->count; i++) {
        check_tool(h, d, tools.list->items[i], i);
    }
    if (!d->convention->calls) {
        hx_raise(h, "`tools` can't be honoured: this chat template has no known way to call tools");
    }
    return tools;
}

static hx_str describe_tools(hx_heap *h, const hx_dialect *d, hx_value tools) {
    const hx_convention *c = d->convention;
    hx_builder text = {.heap = h};
    if (tools.kind == HX_NONE || d->habits.shows_tools) {
        return hx_built(&text);
    }
    hx_put_ascii(&text, "You have these tools, each described in JSON:\n", HX_OWN);
    for (int64_t i = 0; i < tools.list->count; i++) {
        hx_put(&text,
               hx_to_json(h, hx_field(tools.list->items[i], "function"), &(hx_json_style){0}));
        hx_put_char(&text, '\n');
    }
    if (c->instructions) {
        hx_put(&text, hx_str_own(h, c->instructions));
    } else if (c->replay[0]) {
        hx_put_ascii(&text, "To call one, reply in exactly this form:\n", HX_OWN);
        hx_put_ascii(&text, c->replay[0], HX_OWN);
        hx_put_ascii(&text, "{\"name\": NAME, \"arguments\": JSON_OBJECT}", HX_OWN);
        hx_put_ascii(&text, c->replay[1], HX_OWN);
    }
    return hx_built(&text);
}

/* ---- Rendering ------------------------------------------------------------------------------ */

static void set_effort(hx_heap *h, const hx_dialect *d, hx_value effort, hx_value variables) {
    if (hx_is_absent(effort)) {
        return;
    }
    const bool thinks = !hx_is_word(effort, "none");
    if (effort.kind != HX_STRING ||
        !(d->has_thinking_switch || thinks == (d->has_effort || d->reasons))) {
        hx_raise(h, "`reasoning_effort` can't be honoured: this chat template has no such setting");
    }
    hx_set_field(h, variables, "reasoning_effort", effort);
    hx_set_field(h, variables, "enable_thinking", hx_boolean(thinks));
    hx_set_field(h, variables, "thinking", hx_boolean(thinks));
}

static hx_value caller_settings(hx_heap *h, const hx_dialect *d, hx_value request) {
    const hx_value variables = hx_container(h, HX_DICT);
    const hx_value given = hx_field(request, "chat_template_kwargs");
    if (!hx_is_absent(given) && given.kind != HX_DICT) {
        hx_raise(h, "`chat_template_kwargs` must be an object");
    }
    hx_set_field(h, variables, "documents", hx_none());
    set_effort(h, d, hx_field(request, "reasoning_effort"), variables);
    for (int64_t i = 0; given.kind == HX_DICT && i < given.list->count; i += 2) {
        hx_store(h, variables, given.list->items[i], given.list->items[i + 1]);
    }
    return variables;
}

static bool flag_or_true(hx_heap *h, hx_value request, const char *name) {
    const hx_value flag = hx_field(request, name);
    if (!hx_is_absent(flag) && flag.kind != HX_BOOLEAN) {
        hx_raise(h, "`%s` must be true or false", name);
    }
    return hx_is_absent(flag) || flag.integer;
}

static bool ends_in_reasoning(hx_heap *h, const hx_convention *convention, hx_str text) {
    text = hx_str_strip(h, text, NULL, HX_RIGHT);
    for (const hx_rule *rule = convention->reasoning; rule->marker; rule++) {
        const int64_t start = text.length - (int64_t)strlen(rule->marker);
        if (rule->to == HX_PART_REASONING && start >= 0 &&
            hx_str_has_at(text, start, rule->marker) && hx_origin(text.chars[start]) == HX_OWN) {
            return true;
        }
    }
    return false;
}

hx_str hx_dialect_render(hx_heap *h, const hx_dialect *d, hx_value request, hx_reply_form *form) {
    const hx_value tools = read_tools(h, d, request);
    const hx_value variables = caller_settings(h, d, request);
    hx_set_field(
        h, variables, "messages",
        hx_adapt_messages(h, d, hx_field(request, "messages"), describe_tools(h, d, tools)));
    hx_set_field(h, variables, "tools", tools);
    hx_set_field(h, variables, "add_generation_prompt",
                 hx_boolean(flag_or_true(h, request, "add_generation_prompt")));
    hx_set_field(h, variables, "bos_token", hx_string(d->bos));
    hx_set_field(h, variables, "eos_token", hx_string(d->eos));
    *form = (hx_reply_form){
        .convention = d->convention,
        .one_call = !flag_or_true(h, request, "parallel_tool_calls"),
        .tools = tools.kind == HX_NONE ? NULL : hx_toolset_create(h, tools),
    };
    const hx_str text = hx_template_render(h, d->parsed, variables);
    form->starts_in_reasoning = ends_in_reasoning(h, d->convention, text);
    return text;
}

/* ---- Learning ------------------------------------------------------------------------------- */

static const char FIRST_SYSTEM[] = "{\"messages\":["
                                   "{\"role\":\"system\",\"content\":\"Aardvark\"},"
                                   "{\"role\":\"user\",\"content\":\"Zymurgy\"}]}";
static const char LATER_SYSTEM[] = "{\"messages\":["
                                   "{\"role\":\"system\",\"content\":\"Aardvark\"},"
                                   "{\"role\":\"user\",\"content\":\"a\"},"
                                   "{\"role\":\"assistant\",\"content\":\"b\"},"
                                   "{\"role\":\"system\",\"content\":\"Zymurgy\"},"
                                   "{\"role\":\"user\",\"content\":\"c\"}]}";
static const char TOOL[] =
    "{\"messages\":[{\"role\":\"user\",\"content\":\"Aardvark\"}],"
    "\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"Zymurgy\"}}]}";
static const char CALL[] = "{\"messages\":[{\"role\":\"user\",\"content\":\"Aardvark\"},"
                           "{\"role\":\"assistant\",\"tool_calls\":[{\"id\":\"1\",\"function\":"
                           "{\"name\":\"f\",\"arguments\":{\"a\":\"Zymurgy\"}}}]},"
                           "{\"role\":\"tool\",\"tool_call_id\":\"1\",\"content\":\"x\"}]}";

typedef struct probe {
    const hx_dialect *dialect;
    const char *request;
    bool shown;
} probe;

/* Every probe holds the two words, and tests whether both get through. */
static void run_probe(hx_heap *h, void *context) {
    probe *p = context;
    hx_reply_form form;
    const hx_value request = hx_from_json(h, hx_str_own(h, p->request));
    const hx_value text = hx_string(hx_dialect_render(h, p->dialect, request, &form));
    p->shown = hx_contains(h, text, hx_string(hx_str_own(h, "Aardvark"))) &&
               hx_contains(h, text, hx_string(hx_str_own(h, "Zymurgy")));
}

static bool shows(const hx_heap *h, const hx_dialect *d, const char *request) {
    probe p = {d, request, false};
    hx_heap scratch = {.limits = h->limits};
    scratch.limits.steps /= 16; /* so that all probes together stay within the limit */
    const bool shown = hx_heap_run(&scratch, run_probe, &p) == HX_OK && p.shown;
    hx_heap_free(&scratch);
    return shown;
}

static void learn_calls(const hx_heap *h, hx_dialect *d) {
    for (int variant = 0; variant < 4; variant++) {
        d->habits.needs_null_content = variant & 1;
        d->habits.needs_string_arguments = variant & 2;
        if (shows(h, d, CALL)) {
            return;
        }
    }
    d->habits.shows_calls = d->habits.needs_null_content = d->habits.needs_string_arguments = false;
}

hx_dialect hx_dialect_learn(hx_heap *h, hx_str source, hx_str bos, hx_str eos) {
    const char *text = hx_str_encode(h, source, NULL);
    hx_dialect d = {
        .parsed = hx_template_parse(h, source),
        .convention = hx_convention_of(text),
        .habits = {true, true, true, .shows_calls = true},
        .reasons = strstr(text, "think>") || strstr(text, "[THINK]"),
        .has_effort = strstr(text, "reasoning_effort") != NULL,
        .has_thinking_switch = strstr(text, "enable_thinking") || strstr(text, "thinking is def"),
        .bos = bos,
        .eos = eos,
    };
    hx_habits *habits = &d.habits;
    habits->shows_later_system = shows(h, &d, LATER_SYSTEM);
    habits->shows_first_system = shows(h, &d, FIRST_SYSTEM);
    habits->needs_descriptions = !shows(h, &d, TOOL);
    habits->shows_tools = shows(h, &d, TOOL);
    learn_calls(h, &d);
    return d;
}
