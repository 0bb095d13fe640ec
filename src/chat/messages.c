/* Checks the messages that clients send, and reads them into turns. */
#include <inttypes.h>

#include "chat/turns.h"
#include "template/json.h"

typedef struct reader {
    hx_heap *heap;
    int64_t index; /* of the message being read */
} reader;

_Noreturn static void refuse(const reader *r, const char *field, const char *problem) {
    hx_raise(r->heap, "`messages[%" PRId64 "]%s` %s", r->index, field, problem);
}

static hx_speaker read_role(const reader *r, hx_value message) {
    static const struct {
        const char *name;
        hx_speaker role;
    } ROLES[] = {
        {"system", HX_SPEAKER_SYSTEM}, {"developer", HX_SPEAKER_SYSTEM},
        {"user", HX_SPEAKER_USER},     {"assistant", HX_SPEAKER_ASSISTANT},
        {"tool", HX_SPEAKER_TOOL},     {"function", HX_SPEAKER_TOOL},
    };
    for (size_t i = 0; i < HX_COUNT_OF(ROLES); i++) {
        if (hx_is_word(hx_field(message, "role"), ROLES[i].name)) {
            return ROLES[i].role;
        }
    }
    refuse(r, ".role", "must be system, developer, user, assistant or tool");
}

/* An agent sends a tool's result again on every turn, so refusing a part of it would end the
 * conversation for good. */
static void put_other_part(const reader *r, hx_builder *text, hx_value type, hx_speaker role) {
    if (type.kind != HX_STRING || hx_is_word(type, "text")) {
        refuse(r, ".content", "has a part without a type or without its text");
    }
    const hx_str name = hx_str_slice(type.string, 0, hx_min(type.string.length, 40));
    if (role != HX_SPEAKER_TOOL) {
        hx_raise(r->heap,
                 "`messages[%" PRId64
                 "].content` has a part of type \"%s\", and only text is supported",
                 r->index, hx_str_encode(r->heap, name, NULL));
    }
    hx_put_ascii(text, "[A part of type ", HX_FOREIGN);
    hx_put(text, name);
    hx_put_ascii(text, " is left out: this model reads only text.]", HX_FOREIGN);
}

static hx_str read_content(const reader *r, hx_value content, hx_speaker role) {
    if (content.kind == HX_STRING || hx_is_absent(content)) {
        return content.kind == HX_STRING ? content.string : (hx_str){0};
    }
    if (content.kind != HX_LIST) {
        refuse(r, ".content", "must be a string or a list of text parts");
    }
    hx_builder text = {.heap = r->heap};
    for (int64_t i = 0; i < content.list->count; i++) {
        const hx_value part = content.list->items[i];
        const hx_value type = hx_field(part, "type");
        const hx_value words = hx_field(part, hx_is_word(type, "refusal") ? "refusal" : "text");
        hx_put_ascii(&text, i > 0 ? "\n" : "", HX_FOREIGN);
        if (words.kind == HX_STRING) {
            hx_put(&text, words.string);
        } else {
            put_other_part(r, &text, type, role);
        }
    }
    return hx_built(&text);
}

/* ---- The assistant's turns ------------------------------------------------------------------ */

/* A model may have written arguments that are no JSON object. Refusing them in a replay would
 * end the conversation for good, so they are wrapped. */
static hx_value read_arguments(hx_heap *h, hx_value given, bool is_free_text) {
    const bool is_json = given.kind == HX_STRING && !is_free_text;
    const hx_value value = is_json ? hx_try_json(h, given.string) : given;
    if (value.kind == HX_DICT) {
        return value;
    }
    const hx_value wrapper = hx_container(h, HX_DICT);
    if (hx_truth(given)) {
        hx_set_field(h, wrapper, "input", given);
    }
    return wrapper;
}

static hx_call read_call(const reader *r, hx_value id, hx_value function, bool is_custom) {
    const hx_value name = hx_field(function, "name");
    if (name.kind != HX_STRING) {
        refuse(r, ".tool_calls", "has a call without a function.name");
    }
    const hx_value arguments = hx_field(function, is_custom ? "input" : "arguments");
    return (hx_call){id.kind == HX_STRING ? id : name, name,
                     read_arguments(r->heap, arguments, is_custom)};
}

/* In OpenAI's older form, a `function_call` has no id, and its result gives its name. */
static void read_calls(const reader *r, hx_value message, hx_turn *turn) {
    const hx_value given = hx_field(message, "tool_calls");
    const hx_value older = hx_field(message, "function_call");
    if (!hx_is_absent(given) && given.kind != HX_LIST) {
        refuse(r, ".tool_calls", "must be a list");
    }
    const int64_t listed = given.kind == HX_LIST ? given.list->count : 0;
    hx_call *calls = hx_take(r->heap, listed + 1, sizeof *calls);
    for (int64_t i = 0; i < listed; i++) {
        const hx_value call = given.list->items[i];
        const bool is_custom = hx_is_word(hx_field(call, "type"), "custom");
        calls[turn->call_count++] = read_call(
            r, hx_field(call, "id"), hx_field(call, is_custom ? "custom" : "function"), is_custom);
    }
    if (listed == 0 && older.kind == HX_DICT) {
        calls[turn->call_count++] = read_call(r, hx_none(), older, false);
    }
    turn->calls = calls;
}

static hx_str text_of(hx_value message, const char *key) {
    const hx_value text = hx_field(message, key);
    return text.kind == HX_STRING ? text.string : (hx_str){0};
}

static void read_assistant(const reader *r, hx_value message, hx_turn *turn) {
    static const char *const NAMES[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < HX_COUNT_OF(NAMES) && turn->reasoning.length == 0; i++) {
        turn->reasoning = text_of(message, NAMES[i]);
    }
    turn->content = hx_joined(r->heap, turn->content, "\n", text_of(message, "refusal"));
    read_calls(r, message, turn);
}

/* ---- Conversations -------------------------------------------------------------------------- */

static hx_turn read_turn(const reader *r, hx_value message) {
    hx_turn turn = {read_role(r, message), .name = hx_field(message, "name")};
    turn.content = read_content(r, hx_field(message, "content"), turn.role);
    if (turn.role == HX_SPEAKER_ASSISTANT) {
        read_assistant(r, message, &turn);
    } else if (turn.role == HX_SPEAKER_TOOL) {
        const bool is_older = hx_is_word(hx_field(message, "role"), "function");
        turn.call_id = is_older ? turn.name : hx_field(message, "tool_call_id");
        if (turn.call_id.kind != HX_STRING) {
            refuse(r, is_older ? ".name" : ".tool_call_id", "must be a string");
        }
    }
    return turn;
}

hx_turns hx_read_turns(hx_heap *h, hx_value messages) {
    if (messages.kind != HX_LIST || messages.list->count == 0) {
        hx_raise(h, "`messages` must be a list of at least one message");
    }
    const int64_t count = messages.list->count;
    const hx_turns turns = {hx_take(h, count, sizeof(hx_turn)), count, count};
    bool has_turn = false;
    for (reader r = {h, 0}; r.index < count; r.index++) {
        hx_turn *turn = &turns.items[r.index];
        *turn = read_turn(&r, messages.list->items[r.index]);
        const bool is_last = r.index == count - 1;
        if (turn->role != HX_SPEAKER_SYSTEM && (is_last || !has_turn)) {
            turn->content = hx_str_with_origin(h, turn->content,
                                               is_last ? HX_FROM_LAST_MESSAGE : HX_FROM_FIRST_TURN);
            has_turn = true;
        }
    }
    return turns;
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
