#include "chat/parser.h"

#include <string.h>

#include "template/json.h"

enum {
    MAX_LABEL_BYTES = 512,
    TEXT_PARTS = HX_PART_START | HX_PART_CONTENT | HX_PART_REASONING,
};

static void add(hx_parser *p, hx_bytes *bytes, const char *text, int64_t length) {
    hx_bytes_add(&p->heap, bytes, text, length);
}

/* ---- Text ----------------------------------------------------------------------------------- */

static void put_text(hx_parser *p, char byte) {
    const bool reasons = p->part == HX_PART_REASONING;
    if (hx_byte_is_space(byte) && (p->part != HX_PART_CONTENT || p->form.tools)) {
        add(p, &p->spaces, &byte, 1);
        return;
    }
    const hx_piece kind = reasons ? HX_PIECE_REASONING : HX_PIECE_CONTENT;
    hx_pieces_add(&p->out, kind, p->spaces.data, p->trims ? 0 : p->spaces.length);
    hx_pieces_add(&p->out, kind, &byte, 1);
    p->spaces.length = 0;
    p->trims = false;
    p->part = reasons ? HX_PART_REASONING : HX_PART_CONTENT;
}

/* What looked like a call is none. */
static void fall_back(hx_parser *p) {
    hx_caller_close(&p->caller);
    p->part = HX_PART_START;
    for (int64_t i = 0; i < p->raw.length; i++) {
        put_text(p, p->raw.data[i]);
    }
    p->raw.length = p->label.length = 0;
}

/* ---- Calls ---------------------------------------------------------------------------------- */

static void forget_lead_in(hx_parser *p) {
    p->raw.length = p->spaces.length = p->label.length = 0;
    p->trims = true;
}

static void close_call(hx_parser *p) {
    const bool was_open = p->caller.open;
    hx_caller_close(&p->caller);
    forget_lead_in(p);
    if (was_open && p->form.one_call) {
        hx_pieces_add(&p->out, HX_PIECE_END, "", 0);
    }
}

static void add_to_envelope(hx_parser *p, char byte) {
    if (p->caller.depth == 0 && byte != '{') {
        const bool separates = hx_byte_is_space(byte) || (byte && strchr("[],;", byte));
        if (!separates) {
            fall_back(p);
        } else if (p->caller.calls > 0 && p->raw.length == 1) {
            p->raw.length = 0;
        }
    } else if (hx_caller_add_envelope(&p->caller, byte)) {
        if (p->caller.open) {
            close_call(p);
        } else {
            fall_back(p);
        }
    }
}

static void add_to_call(hx_parser *p, char byte) {
    const bool skips = p->skips_line_end && byte == '\n';
    p->skips_line_end = false;
    if (p->part == HX_PART_KEY) {
        add(p, &p->label, &byte, 1);
    } else if (p->part == HX_PART_VALUE && !skips) {
        hx_caller_add_value(&p->caller, byte);
    } else if (p->part == HX_PART_QUOTED) {
        hx_caller_add_quoted(&p->caller, byte);
    } else if ((p->part == HX_PART_JSON && hx_caller_add_json(&p->caller, byte)) ||
               (p->part == HX_PART_BARE && hx_caller_add_bare(&p->caller, byte))) {
        close_call(p);
        p->part = HX_PART_START;
    }
}

static void add_to_part(hx_parser *p, char byte) {
    if (p->part & TEXT_PARTS) {
        put_text(p, byte);
        return;
    }
    add(p, &p->raw, &byte, !p->caller.open);
    if (p->part & HX_PARTS_OF_ARGUMENTS) {
        add_to_call(p, byte);
    } else if (p->part == HX_PART_ENVELOPE) {
        add_to_envelope(p, byte);
    } else if (p->label.length < MAX_LABEL_BYTES || (byte & 0xc0) == 0x80) {
        add(p, &p->label, &byte, 1);
    } else {
        fall_back(p);
    }
}

/* ---- Markers -------------------------------------------------------------------------------- */

/* A header reads like "assistant analysis", or "assistant commentary to=functions.f json". */
static hx_part part_after_header(hx_parser *p) {
    add(p, &p->label, " ", 1);
    const char *recipient = p->form.tools ? strstr(p->label.data, "to=") : NULL;
    const bool calls = recipient && hx_caller_open(&p->caller, recipient + 3,
                                                   (int64_t)strcspn(recipient + 3, " \n"));
    const bool reasons = strstr(p->label.data, "analysis") != NULL;
    forget_lead_in(p);
    return calls ? HX_PART_JSON : reasons ? HX_PART_REASONING : HX_PART_START;
}

static bool label_is_blank(const hx_parser *p) {
    return p->label.length == 0 || !p->label.data[strspn(p->label.data, " \n\t\r")];
}

/* Ends the current part before a marker that leads to `to`. Says whether the marker counts. */
static bool leave(hx_parser *p, hx_part to) {
    const bool restarts = to & (HX_PART_NAME | HX_PART_ENVELOPE);
    if (p->part == HX_PART_NAME && !(restarts && label_is_blank(p)) &&
        (restarts || !hx_caller_open(&p->caller, p->label.data, p->label.length))) {
        return false;
    }
    if (p->part == HX_PART_ENVELOPE && !p->caller.open && p->caller.depth > 0) {
        return false;
    }
    if (p->part == HX_PART_VALUE) {
        hx_caller_end_value(&p->caller);
    } else if (p->part == HX_PART_QUOTED) {
        hx_caller_quote(&p->caller);
    }
    if (p->caller.open && !(to & HX_PARTS_OF_ARGUMENTS)) {
        close_call(p);
    }
    return true;
}

static void enter(hx_parser *p, hx_part to) {
    if (p->part == HX_PART_HEADER && to == HX_PART_CONTENT) {
        to = part_after_header(p);
    } else if (p->part == HX_PART_HEADER) {
        add(p, &p->label, " ", 1);
    } else if (to & (TEXT_PARTS | HX_PART_HEADER)) {
        forget_lead_in(p);
    } else if (to == HX_PART_VALUE) {
        hx_caller_begin_value(&p->caller, p->label.data, p->label.length);
        p->skips_line_end = p->form.convention->values_on_own_lines;
    } else if (to == HX_PART_QUOTED) {
        hx_caller_quote(&p->caller);
    } else if (to != HX_PART_GAP) {
        p->label.length = 0;
    }
    p->part = to;
}

static void follow(hx_parser *p, const hx_rule *rule) {
    const bool is_brace = strcmp(rule->marker, "{") == 0;
    const int64_t length = (int64_t)strlen(rule->marker);
    if (!leave(p, rule->to)) {
        add(p, &p->raw, rule->marker, length);
        fall_back(p);
        return;
    }
    if (!is_brace && rule->to & (HX_PART_NAME | HX_PART_ENVELOPE)) {
        add(p, &p->raw, rule->marker, length);
    }
    enter(p, rule->to);
    if (is_brace) {
        add_to_part(p, '{');
    }
}

static const hx_rule *rules_of(const hx_parser *p, bool calls) {
    static const hx_rule NONE[] = {{0}};
    if (!p->form.convention || (calls && !p->form.tools)) {
        return NONE;
    }
    return calls ? p->form.convention->calls : p->form.convention->reasoning;
}

/* The longest marker at the start of `text`. It is `undecided` if more text could give another. */
static const hx_rule *find_rule(const hx_parser *p, const char *text, size_t length,
                                bool *undecided) {
    const hx_rule *best = NULL;
    for (int calls = 0; calls < 2 && !p->caller.in_string; calls++) {
        for (const hx_rule *rule = rules_of(p, calls); rule->marker; rule++) {
            if (!(rule->from & (int)p->part) || rule->marker[0] != text[0]) {
                continue;
            }
            const size_t size = strlen(rule->marker);
            if (size > length) {
                *undecided |= memcmp(rule->marker, text, length) == 0;
            } else if (memcmp(rule->marker, text, size) == 0 &&
                       (!best || size > strlen(best->marker))) {
                best = rule;
            }
        }
    }
    return best;
}

static void drain(hx_parser *p, bool final) {
    int64_t at = 0;
    while (at < p->held.length) {
        bool undecided = false;
        const hx_rule *rule =
            find_rule(p, p->held.data + at, (size_t)(p->held.length - at), &undecided);
        if (undecided && !final) {
            break;
        }
        if (rule) {
            follow(p, rule);
        } else {
            add_to_part(p, p->held.data[at]);
        }
        at += rule ? (int64_t)strlen(rule->marker) : 1;
    }
    hx_bytes_drop_front(&p->held, at);
}

bool hx_parser_knows(const hx_parser *p, const char *spelling, size_t length) {
    for (int calls = 0; calls < 2; calls++) {
        for (const hx_rule *rule = rules_of(p, calls); rule->marker; rule++) {
            if (memmem(rule->marker, strlen(rule->marker), spelling, length)) {
                return true;
            }
        }
    }
    return false;
}

/* ---- Characters ----------------------------------------------------------------------------- */

/* 0 for a byte that starts no character. */
static size_t character_length(unsigned char first) {
    if (first < 0xc2 || first > 0xf4) {
        return first < 0x80;
    }
    return 2 + (size_t)(first >= 0xe0) + (size_t)(first >= 0xf0);
}

/* The narrower ranges rule out overlong forms, surrogates, and code points past U+10FFFF. */
static bool continues(const hx_parser *p, unsigned char byte) {
    const int first = p->partial_count == 1 ? p->partial[0] : 0;
    const int low = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
    const int high = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
    return byte >= low && byte <= high;
}

static void replace_partial(hx_parser *p) {
    add(p, &p->held, "\xef\xbf\xbd", p->partial_count > 0 ? 3 : 0);
    p->partial_count = 0;
}

static void hold_byte(hx_parser *p, unsigned char byte) {
    if (!continues(p, byte)) {
        replace_partial(p);
    }
    p->partial[p->partial_count++] = byte;
    const size_t whole = character_length(p->partial[0]);
    if (whole == 0) {
        replace_partial(p);
    } else if (p->partial_count == whole) {
        add(p, &p->held, (const char *)p->partial, (int64_t)whole);
        p->partial_count = 0;
    }
}

/* ---- Entry points --------------------------------------------------------------------------- */

typedef struct task {
    hx_parser *parser;
    const char *bytes;
    size_t length;
    bool completed;
} task;

static void copy_settings(hx_heap *h, void *context) {
    hx_parser *p = context;
    const char **stops = hx_take(h, p->out.stop_count, sizeof *stops);
    for (int64_t i = 0; i < p->out.stop_count; i++) {
        stops[i] = hx_str_encode(h, hx_str_own(h, p->out.stops[i]), NULL);
    }
    p->out.stops = stops;
    if (p->form.tools) {
        p->caller.tools = hx_from_json(h, hx_str_own(h, p->form.tools));
        p->caller.only_known_names = p->form.convention->only_known_names;
        p->form.tools = ""; /* from here on only its presence matters */
    }
}

hx_status hx_parser_init(hx_parser *p, const hx_reply_form *form, const char *const *stops,
                         int64_t stop_count) {
    *p = (hx_parser){
        .heap.limits = hx_template_limits,
        .form = *form,
        .out = {.heap = &p->heap, .stops = (const char **)stops, .stop_count = stop_count},
        .caller.out = &p->out,
        .part = !form->convention               ? HX_PART_CONTENT
                : form->convention->has_headers ? HX_PART_HEADER
                : form->starts_in_reasoning     ? HX_PART_REASONING
                                                : HX_PART_START,
        .trims = form->starts_in_reasoning,
    };
    return hx_heap_run(&p->heap, copy_settings, p);
}

void hx_parser_free(hx_parser *p) {
    hx_heap_free(&p->heap);
}

static void add_bytes(hx_heap *h, void *context) {
    (void)h;
    const task *t = context;
    for (size_t i = 0; i < t->length; i++) {
        hold_byte(t->parser, (unsigned char)t->bytes[i]);
    }
    drain(t->parser, false);
}

hx_status hx_parser_add(hx_parser *p, const char *bytes, size_t length) {
    return p->out.ended ? HX_OK
                        : hx_heap_run(&p->heap, add_bytes, &(task){p, bytes, length, false});
}

static void finish(hx_heap *h, void *context) {
    (void)h;
    const task *t = context;
    hx_parser *p = t->parser;
    replace_partial(p);
    drain(p, true);
    if (p->caller.open && t->completed) {
        leave(p, HX_PART_START);
    } else if (!p->caller.open && !(p->part & TEXT_PARTS) &&
               (p->part != HX_PART_HEADER || t->completed)) {
        fall_back(p);
    }
    if (p->part & (HX_PART_START | HX_PART_CONTENT) && !p->trims) {
        hx_pieces_add(&p->out, HX_PIECE_CONTENT, p->spaces.data, p->spaces.length);
    }
    /* Any other kind of piece lets out the content that waits on a stop string. */
    hx_pieces_add(&p->out, t->completed ? HX_PIECE_END : HX_PIECE_NONE, "", 0);
    p->out.ended = true;
}

hx_status hx_parser_finish(hx_parser *p, bool completed) {
    return p->out.ended ? HX_OK : hx_heap_run(&p->heap, finish, &(task){p, NULL, 0, completed});
}
