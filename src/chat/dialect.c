#include "chat/dialect.h"

#include <inttypes.h>
#include <string.h>

#include "chat/effort.h"
#include "chat/splice.h"
#include "chat/toolset.h"
#include "chat/turns.h"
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
    if (d->habits.needs_descriptions && hx_is_absent(hx_field(function, "description"))) {
        hx_set_field(h, function, "description", hx_string((hx_str){0}));
    }
    if (d->habits.needs_descriptions && hx_is_absent(hx_field(function, "parameters"))) {
        hx_set_field(h, function, "parameters", hx_container(h, HX_DICT));
    }
    const hx_value parameters = hx_field(function, "parameters");
    if (d->habits.needs_descriptions && parameters.kind == HX_DICT &&
        hx_is_absent(hx_field(parameters, "properties"))) {
        hx_set_field(h, parameters, "properties", hx_container(h, HX_DICT));
    }
}

/* Gives none if the model is to call no tool. */
static hx_value read_tools(hx_heap *h, const hx_dialect *d, hx_value request) {
    const hx_value tools = hx_field(request, "tools");
    const hx_value choice = hx_field(request, "tool_choice");
    if (!hx_is_absent(tools) && tools.kind != HX_LIST) {
        hx_raise(h, "`tools` must be a list");
    }
    if (!hx_truth(tools) || hx_is_word(choice, "none")) {
        return hx_none();
    }
    for (int64_t i = 0; i < tools.list->count; i++) {
        check_tool(h, d, tools.list->items[i], i);
    }
    if (!d->convention->calls || d->habits.has_unreadable_calls) {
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

static hx_value caller_settings(hx_heap *h, const hx_dialect *d, hx_value request) {
    const hx_value variables = hx_container(h, HX_DICT);
    const hx_value given = hx_field(request, "chat_template_kwargs");
    if (!hx_is_absent(given) && given.kind != HX_DICT) {
        hx_raise(h, "`chat_template_kwargs` must be an object");
    }
    hx_set_field(h, variables, "documents", hx_none());
    hx_set_effort(h, d->efforts, hx_field(request, "reasoning_effort"), variables);
    for (int64_t i = 0; given.kind == HX_DICT && i < given.list->count; i += 2) {
        hx_store(h, variables, given.list->items[i], given.list->items[i + 1]);
    }
    return variables;
}

static bool read_flag(hx_heap *h, hx_value request, const char *name, bool usual) {
    const hx_value flag = hx_field(request, name);
    if (!hx_is_absent(flag) && flag.kind != HX_BOOLEAN) {
        hx_raise(h, "`%s` must be true or false", name);
    }
    return hx_is_absent(flag) ? usual : flag.integer;
}

/* Whether the template's last words open the reasoning, or the message that is `continued` does. */
static bool ends_in_reasoning(hx_heap *h, const hx_convention *convention, hx_str text,
                              hx_str continued) {
    text = hx_str_strip(h, text, NULL, HX_RIGHT);
    int64_t latest = -1;
    bool is_open = false;
    for (const hx_rule *rule = convention->reasoning; rule->marker; rule++) {
        const int64_t start = text.length - (int64_t)strlen(rule->marker);
        if (rule->to == HX_PART_REASONING && start >= 0 &&
            hx_str_has_at(text, start, rule->marker) && hx_origin(text.chars[start]) == HX_OWN) {
            return true;
        }
        const int64_t at = hx_str_find_last(h, continued, hx_str_own(h, rule->marker));
        is_open = at > latest ? rule->to == HX_PART_REASONING : is_open;
        latest = hx_max(latest, at);
    }
    return is_open;
}

/* Marks where the prompt is to end, and gives the text that the reply continues. */
static hx_str mark_continuation(hx_heap *h, hx_turns turns) {
    static const hx_char CUT[] = {HX_CUT_CHAR};
    hx_turn *last = &turns.items[turns.count - 1];
    if (last->role != HX_SPEAKER_ASSISTANT || last->call_count > 0) {
        hx_raise(h, "`continue_final_message` needs a last message from the assistant, without "
                    "tool calls");
    }
    const hx_str content = last->content;
    last->content = hx_str_join(h, content, (hx_str){CUT, 1});
    return content;
}

/* The text is the renderer's own, and shrinks in place. */
static hx_str without_hidden_chars(hx_heap *h, hx_str text, bool continues) {
    hx_char *chars = (hx_char *)text.chars;
    int64_t length = 0;
    int64_t at = 0;
    for (; at < text.length && chars[at] != HX_CUT_CHAR; at++) {
        chars[length] = chars[at];
        length += chars[at] != HX_HIDDEN_CHAR;
    }
    if (continues && at == text.length) {
        hx_raise(h, "`continue_final_message` can't be honoured: this chat template leaves out "
                    "the last message");
    }
    return (hx_str){chars, length};
}

hx_str hx_dialect_render(hx_heap *h, const hx_dialect *d, hx_value request, hx_reply_form *form) {
    const bool continues = read_flag(h, request, "continue_final_message", false);
    const bool adds_prompt = read_flag(h, request, "add_generation_prompt", !continues);
    if (continues && adds_prompt) {
        hx_raise(h, "`continue_final_message` and `add_generation_prompt` can't both be true");
    }
    const hx_value tools = read_tools(h, d, request);
    const hx_value variables = caller_settings(h, d, request);
    hx_turns turns = hx_read_turns(h, hx_field(request, "messages"));
    const hx_str continued = continues ? mark_continuation(h, turns) : (hx_str){0};
    turns = hx_reshape_turns(h, &d->habits, turns, describe_tools(h, d, tools));
    const hx_list lifted = d->habits.needs_text_spliced ? hx_lift_texts(h, turns) : (hx_list){0};
    hx_set_field(h, variables, "messages", hx_write_turns(h, d, turns));
    const bool lacks_list = tools.kind == HX_NONE && d->habits.needs_tool_list;
    hx_set_field(h, variables, "tools", lacks_list ? hx_container(h, HX_LIST) : tools);
    hx_set_field(h, variables, "add_generation_prompt", hx_boolean(adds_prompt));
    hx_set_field(h, variables, "bos_token", hx_string(d->bos));
    hx_set_field(h, variables, "eos_token", hx_string(d->eos));
    *form = (hx_reply_form){
        .convention = d->convention,
        .one_call = !read_flag(h, request, "parallel_tool_calls", true),
        .tools = tools.kind == HX_NONE ? NULL : hx_toolset_create(h, tools),
        .continues = continues,
        .demands = hx_read_demands(h, request, tools),
    };
    form->one_call |= hx_is_word(hx_field(hx_field(request, "tool_choice"), "type"), "function");
    form->demands.may_reason = d->reasons;
    hx_str text = hx_template_render(h, d->parsed, variables);
    text = lifted.count > 0 ? hx_splice_texts(h, text, d->convention->calls->marker, lifted) : text;
    text = without_hidden_chars(h, text, continues);
    form->starts_in_reasoning = ends_in_reasoning(h, d->convention, text, continued);
    return text;
}
