/* From the messages that clients send to those that templates expect. */
#include <inttypes.h>
#include <stdio.h>

#include "chat/dialect.h"
#include "template/json.h"
#include "template/print.h"

typedef enum speaker { SYSTEM, USER, ASSISTANT, TOOL } speaker;

static const char *const ROLES[] = {"system", "user", "assistant", "tool"};

typedef struct adapter {
    hx_heap *heap;
    const hx_dialect *dialect;
    int64_t index; /* of the message being read */
    hx_value ids;  /* the latest calls' new ids, by their old ones */
    int64_t calls;
    hx_value out;
    hx_str waiting; /* system text that is to go before the next user message */
} adapter;

_Noreturn static void refuse(const adapter *a, const char *field, const char *problem) {
    hx_raise(a->heap, "`messages[%" PRId64 "]%s` %s", a->index, field, problem);
}

static hx_value own_string(hx_heap *h, const char *text) {
    return hx_string(hx_str_own(h, text));
}

static hx_str joined(hx_heap *h, hx_str first, const char *separator, hx_str second) {
    if (first.length == 0 || second.length == 0) {
        return first.length == 0 ? second : first;
    }
    return hx_str_join(h, hx_str_join(h, first, hx_str_own(h, separator)), second);
}

static speaker read_role(const adapter *a, hx_value message) {
    const hx_value role = hx_field(message, "role");
    for (speaker who = SYSTEM; who <= TOOL; who++) {
        if (hx_is_word(role, ROLES[who]) || hx_is_word(role, "developer")) {
            return who;
        }
    }
    refuse(a, ".role", "must be system, developer, user, assistant or tool");
}

static hx_str read_content(const adapter *a, hx_value content) {
    if (content.kind == HX_STRING || hx_is_absent(content)) {
        return content.kind == HX_STRING ? content.string : (hx_str){0};
    }
    if (content.kind != HX_LIST) {
        refuse(a, ".content", "must be a string or a list of text parts");
    }
    hx_builder text = {.heap = a->heap};
    for (int64_t i = 0; i < content.list->count; i++) {
        const hx_value part = content.list->items[i];
        const bool is_refusal = hx_is_word(hx_field(part, "type"), "refusal");
        const hx_value words = hx_field(part, is_refusal ? "refusal" : "text");
        if (words.kind != HX_STRING) {
            refuse(a, ".content", "has a part that is not text, and only text is supported");
        }
        hx_put_ascii(&text, i > 0 ? "\n" : "", HX_FOREIGN);
        hx_put(&text, words.string);
    }
    return hx_built(&text);
}

/* ---- Calls ---------------------------------------------------------------------------------- */

/* A model may have written arguments that are no JSON object. Refusing them in a replay would
 * end the conversation for good, so they are wrapped. */
static hx_value read_arguments(hx_heap *h, hx_value given) {
    const hx_value value = given.kind == HX_STRING ? hx_try_json(h, given.string) : given;
    if (value.kind == HX_DICT) {
        return value;
    }
    const hx_value wrapper = hx_container(h, HX_DICT);
    if (hx_truth(given)) {
        hx_set_field(h, wrapper, "input", given);
    }
    return wrapper;
}

/* Some families were trained on ids of one shape, and their templates refuse others. */
static hx_value adapt_id(adapter *a, hx_value id, hx_str name) {
    hx_heap *h = a->heap;
    char text[32];
    const hx_id_style style = a->dialect->convention->ids;
    if (style == HX_IDS_AS_GIVEN && id.kind == HX_STRING) {
        return id;
    }
    snprintf(text, sizeof text, style == HX_IDS_BY_NAME ? ":%" PRId64 : "call%05" PRId64,
             a->calls++);
    const hx_str start =
        style == HX_IDS_BY_NAME ? hx_str_join(h, hx_str_own(h, "functions."), name) : (hx_str){0};
    const hx_value fresh = hx_string(hx_str_join(h, start, hx_str_own(h, text)));
    hx_store(h, a->ids, id, fresh);
    return fresh;
}

static hx_value adapt_call(adapter *a, hx_value given) {
    hx_heap *h = a->heap;
    const hx_value name = hx_field(hx_field(given, "function"), "name");
    if (name.kind != HX_STRING) {
        refuse(a, ".tool_calls", "has a call without a function.name");
    }
    hx_value arguments = read_arguments(h, hx_field(hx_field(given, "function"), "arguments"));
    if (a->dialect->habits.needs_string_arguments) {
        arguments = hx_string(hx_to_json(h, arguments, &(hx_json_style){0}));
    }
    const hx_value function = hx_container(h, HX_DICT);
    hx_set_field(h, function, "name", name);
    hx_set_field(h, function, "arguments", arguments);
    const hx_value call = hx_container(h, HX_DICT);
    hx_set_field(h, call, "id", adapt_id(a, hx_field(given, "id"), name.string));
    hx_set_field(h, call, "type", own_string(h, "function"));
    hx_set_field(h, call, "function", function);
    return call;
}

static hx_str with_calls_as_text(const adapter *a, hx_str content, hx_value calls) {
    hx_heap *h = a->heap;
    const char *const *replay = a->dialect->convention->replay;
    for (int64_t i = 0; i < calls.list->count; i++) {
        hx_builder text = {.heap = h};
        hx_put_ascii(&text, replay[0] ? replay[0] : "", HX_OWN);
        hx_put(&text,
               hx_to_json(h, hx_field(calls.list->items[i], "function"), &(hx_json_style){0}));
        hx_put_ascii(&text, replay[1] ? replay[1] : "", HX_OWN);
        content = joined(h, content, "\n", hx_built(&text));
    }
    return content;
}

static hx_value adapt_calls(adapter *a, hx_value given) {
    if (!hx_is_absent(given) && given.kind != HX_LIST) {
        refuse(a, ".tool_calls", "must be a list");
    }
    const hx_value calls = hx_container(a->heap, HX_LIST);
    a->ids = hx_container(a->heap, HX_DICT);
    for (int64_t i = 0; given.kind == HX_LIST && i < given.list->count; i++) {
        hx_append(a->heap, calls, adapt_call(a, given.list->items[i]));
    }
    return calls;
}

static hx_str read_reasoning(hx_value given) {
    static const char *const NAMES[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < HX_COUNT_OF(NAMES); i++) {
        if (hx_field(given, NAMES[i]).kind == HX_STRING) {
            return hx_field(given, NAMES[i]).string;
        }
    }
    return (hx_str){0};
}

static void adapt_assistant(adapter *a, hx_value given, hx_value message) {
    hx_heap *h = a->heap;
    const hx_habits *habits = &a->dialect->habits;
    const hx_value calls = adapt_calls(a, hx_field(given, "tool_calls"));
    const bool lists_calls = hx_truth(calls) && habits->shows_calls;
    hx_str content = hx_field(message, "content").string;
    hx_str reasoning = read_reasoning(given);
    if (lists_calls) {
        hx_set_field(h, message, "tool_calls", calls);
    } else {
        content = with_calls_as_text(a, content, calls);
    }
    /* Beside a call, these templates take one text, or none. */
    if (lists_calls && a->dialect->convention->has_headers) {
        reasoning = joined(h, reasoning, "\n\n", content);
        content = (hx_str){0};
    }
    hx_set_field(h, message, "content",
                 lists_calls && habits->needs_null_content ? hx_none() : hx_string(content));
    if (reasoning.length > 0) {
        hx_set_field(h, message, "reasoning_content", hx_string(reasoning));
        hx_set_field(h, message, "thinking", hx_string(reasoning));
    }
}

/* ---- Messages ------------------------------------------------------------------------------- */

/* The role is the template's own text, since some templates build <|user|> from it. */
static hx_value add_message(adapter *a, speaker role, hx_str content) {
    const hx_value message = hx_container(a->heap, HX_DICT);
    hx_set_field(a->heap, message, "role", own_string(a->heap, ROLES[role]));
    hx_set_field(a->heap, message, "content", hx_string(content));
    hx_append(a->heap, a->out, message);
    return message;
}

static void add_waiting_text(adapter *a) {
    if (a->waiting.length > 0) {
        add_message(a, USER, a->waiting);
    }
    a->waiting = (hx_str){0};
}

/* Where the template has no place for it, system text joins a user message next to it. That keeps
 * the roles in turn, and the earlier prompt as it was. */
static void add_system_text(adapter *a, hx_str text) {
    const hx_list *out = a->out.list;
    const hx_habits *habits = &a->dialect->habits;
    const hx_value last = out->count > 0 ? out->items[out->count - 1] : hx_none();
    const bool has_place =
        out->count == 0 ? habits->shows_first_system : habits->shows_later_system;
    if (hx_is_word(hx_field(last, "role"), "system") ||
        (!has_place && hx_is_word(hx_field(last, "role"), "user"))) {
        hx_set_field(a->heap, last, "content",
                     hx_string(joined(a->heap, hx_field(last, "content").string, "\n\n", text)));
    } else if (has_place) {
        add_message(a, SYSTEM, text);
    } else {
        a->waiting = joined(a->heap, a->waiting, "\n\n", text);
    }
}

static void add_turn(adapter *a, hx_value given, speaker role, hx_str content) {
    hx_heap *h = a->heap;
    if (role == USER) {
        content = joined(h, a->waiting, "\n\n", content);
        a->waiting = (hx_str){0};
    }
    add_waiting_text(a);
    const hx_value message = add_message(a, role, content);
    if (hx_field(given, "name").kind == HX_STRING) {
        hx_set_field(h, message, "name", hx_field(given, "name"));
    }
    if (role == ASSISTANT) {
        adapt_assistant(a, given, message);
    } else if (role == TOOL) {
        const hx_value id = hx_field(given, "tool_call_id");
        if (id.kind != HX_STRING) {
            refuse(a, ".tool_call_id", "must be a string");
        }
        const hx_value *fresh = hx_lookup(h, a->ids, id);
        hx_set_field(h, message, "tool_call_id", fresh ? *fresh : id);
    }
}

hx_value hx_adapt_messages(hx_heap *h, const hx_dialect *dialect, hx_value messages,
                           hx_str preamble) {
    if (messages.kind != HX_LIST || messages.list->count == 0) {
        hx_raise(h, "`messages` must be a list of at least one message");
    }
    adapter a = {h, dialect, .ids = hx_container(h, HX_DICT), .out = hx_container(h, HX_LIST)};
    bool has_turn = false;
    for (; a.index < messages.list->count; a.index++) {
        const hx_value given = messages.list->items[a.index];
        const speaker role = read_role(&a, given);
        hx_str content = read_content(&a, hx_field(given, "content"));
        const bool is_last = a.index == messages.list->count - 1;
        if (role == SYSTEM) {
            add_system_text(&a, content);
            continue;
        }
        if (!has_turn && preamble.length > 0) {
            add_system_text(&a, preamble);
        }
        if (is_last || !has_turn) {
            content =
                hx_str_with_origin(h, content, is_last ? HX_FROM_LAST_MESSAGE : HX_FROM_FIRST_TURN);
        }
        has_turn = true;
        add_turn(&a, given, role, content);
    }
    add_waiting_text(&a);
    return a.out;
}

/* White space doesn't count, since templates trim it. */
static int64_t visible_length(hx_value text) {
    int64_t length = 0;
    for (int64_t i = 0; text.kind == HX_STRING && i < text.string.length; i++) {
        const hx_char c = hx_code(text.string.chars[i]);
        length += (c > ' ' && c < 0x80) || !hx_char_is_space(c);
    }
    return length;
}

/* Nor does the assistant's text, from which they cut old reasoning. */
int64_t hx_least_text(hx_value messages) {
    int64_t length = 0;
    for (int64_t i = 0; messages.kind == HX_LIST && i < messages.list->count; i++) {
        const hx_value message = messages.list->items[i];
        const hx_value content = hx_field(message, "content");
        if (hx_is_word(hx_field(message, "role"), "assistant")) {
            continue;
        }
        length += visible_length(content);
        for (int64_t j = 0; content.kind == HX_LIST && j < content.list->count; j++) {
            length += visible_length(hx_field(content.list->items[j], "text"));
        }
    }
    return length;
}
