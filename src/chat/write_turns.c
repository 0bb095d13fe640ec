/* From turns to the messages that templates expect. */
#include <inttypes.h>
#include <stdio.h>

#include "chat/turns.h"
#include "template/print.h"

typedef struct writer {
    hx_heap *heap;
    const hx_dialect *dialect;
    hx_value ids; /* the calls' new ids, by their old ones */
    int64_t calls;
} writer;

static hx_value own_string(hx_heap *h, const char *text) {
    return hx_string(hx_str_own(h, text));
}

/* ---- Calls ---------------------------------------------------------------------------------- */

/* Some families were trained on ids of one shape, and their templates refuse others. */
static hx_value new_id(writer *w, hx_value id, hx_str name) {
    hx_heap *h = w->heap;
    char text[32];
    const hx_id_style style = w->dialect->convention->ids;
    if (style == HX_IDS_AS_GIVEN && id.kind == HX_STRING) {
        return id;
    }
    snprintf(text, sizeof text, style == HX_IDS_BY_NAME ? ":%" PRId64 : "call%05" PRId64,
             w->calls++);
    const hx_str start =
        style == HX_IDS_BY_NAME ? hx_str_join(h, hx_str_own(h, "functions."), name) : (hx_str){0};
    const hx_value fresh = hx_string(hx_str_join(h, start, hx_str_own(h, text)));
    hx_store(h, w->ids, id, fresh);
    return fresh;
}

static hx_value write_call(writer *w, const hx_call *given) {
    hx_heap *h = w->heap;
    const hx_value function = hx_container(h, HX_DICT);
    hx_set_field(h, function, "name", given->name);
    hx_set_field(h, function, "arguments",
                 w->dialect->habits.needs_string_arguments
                     ? hx_string(hx_to_json(h, given->arguments, &(hx_json_style){0}))
                     : given->arguments);
    const hx_value call = hx_container(h, HX_DICT);
    hx_set_field(h, call, "id", new_id(w, given->id, given->name.string));
    hx_set_field(h, call, "type", own_string(h, "function"));
    hx_set_field(h, call, "function", function);
    return call;
}

/* Calls that stand in a JSON list share one. */
static hx_str calls_as_text(const writer *w, const hx_list *calls) {
    const char *const *replay = w->dialect->convention->replay;
    const bool is_list = replay[1] && replay[1][0] == ']';
    hx_builder text = {.heap = w->heap};
    for (int64_t i = 0; i < calls->count; i++) {
        const hx_value function = hx_field(calls->items[i], "function");
        hx_put_ascii(&text, i == 0 ? "" : is_list ? ", " : "\n", HX_OWN);
        hx_put_ascii(&text, replay[0] && (i == 0 || !is_list) ? replay[0] : "", HX_OWN);
        hx_put(&text, hx_to_json(w->heap, function, &(hx_json_style){0}));
        hx_put_ascii(&text, replay[1] && (i == calls->count - 1 || !is_list) ? replay[1] : "",
                     HX_OWN);
    }
    return hx_built(&text);
}

/* ---- Messages ------------------------------------------------------------------------------- */

/* gpt-oss's template refuses text that quotes its channel tags, so they are hidden from it. */
static hx_str with_tags_hidden(hx_heap *h, hx_str text) {
    hx_builder out = {.heap = h};
    for (int64_t i = 0; i < text.length; i++) {
        hx_put_char(&out, text.chars[i]);
        if (hx_str_has_at(text, i, "<|channel|>")) {
            hx_put_char(&out, HX_HIDDEN_CHAR);
        }
    }
    return hx_built(&out);
}

static void add_part(hx_heap *h, hx_value parts, const char *type, hx_str text) {
    const hx_value part = hx_container(h, HX_DICT);
    hx_set_field(h, part, "type", own_string(h, type));
    hx_set_field(h, part, type, hx_string(text));
    hx_append(h, parts, part);
}

static void write_reasoning(const writer *w, hx_value message, hx_str reasoning, hx_str content) {
    hx_heap *h = w->heap;
    hx_set_field(h, message, "reasoning_content", hx_string(reasoning));
    hx_set_field(h, message, "reasoning", hx_string(reasoning));
    hx_set_field(h, message, "thinking", hx_string(reasoning));
    if (w->dialect->habits.needs_reasoning_as_part) {
        const hx_value parts = hx_container(h, HX_LIST);
        add_part(h, parts, "thinking", reasoning);
        add_part(h, parts, "text", content);
        hx_set_field(h, message, "content", parts);
    }
}

static void write_assistant(writer *w, const hx_turn *turn, hx_value message) {
    hx_heap *h = w->heap;
    const hx_habits *habits = &w->dialect->habits;
    const hx_value calls = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < turn->call_count; i++) {
        hx_append(h, calls, write_call(w, &turn->calls[i]));
    }
    const bool lists_calls = turn->call_count > 0 && habits->shows_calls;
    hx_str content = turn->content;
    hx_str reasoning = turn->reasoning;
    if (lists_calls) {
        hx_set_field(h, message, "tool_calls", calls);
    } else {
        content = hx_joined(h, content, "\n", calls_as_text(w, calls.list));
    }
    /* Beside a call, gpt-oss's templates take one text, or none. */
    const hx_framing *framing = w->dialect->convention->framing;
    if (framing && framing->ends_with_content) {
        reasoning = lists_calls ? hx_joined(h, reasoning, "\n\n", content) : reasoning;
        reasoning = with_tags_hidden(h, reasoning);
        content = lists_calls ? (hx_str){0} : with_tags_hidden(h, content);
    }
    hx_set_field(h, message, "content",
                 lists_calls && habits->needs_null_content ? hx_none() : hx_string(content));
    if (reasoning.length > 0) {
        write_reasoning(w, message, reasoning, content);
    }
}

hx_value hx_write_turns(hx_heap *h, const hx_dialect *dialect, hx_turns turns) {
    static const char *const ROLES[] = {"system", "user", "assistant", "tool"};
    writer w = {h, dialect, .ids = hx_container(h, HX_DICT)};
    const hx_value messages = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < turns.count; i++) {
        const hx_turn *turn = &turns.items[i];
        const hx_value message = hx_container(h, HX_DICT);
        /* The role is the template's own text, since some templates build <|user|> from it. */
        hx_set_field(h, message, "role", own_string(h, ROLES[turn->role]));
        hx_set_field(h, message, "content", hx_string(turn->content));
        if (turn->name.kind == HX_STRING) {
            hx_set_field(h, message, "name", turn->name);
        }
        if (turn->role == HX_SPEAKER_ASSISTANT) {
            write_assistant(&w, turn, message);
        } else if (turn->role == HX_SPEAKER_TOOL) {
            const hx_value *fresh = hx_lookup(h, w.ids, turn->call_id);
            hx_set_field(h, message, "tool_call_id",
                         fresh ? *fresh : new_id(&w, turn->call_id, (hx_str){0}));
        }
        hx_append(h, messages, message);
    }
    return messages;
}
