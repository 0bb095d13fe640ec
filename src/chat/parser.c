#include "chat/parser.h"

#include <string.h>

#include "chat/trial.h"

enum {
    MAX_LABEL_BYTES = 512,
    OPENERS = HX_PART_NAME | HX_PART_ENVELOPE,
    TEXT_PARTS = HX_PART_START | HX_PART_CONTENT | HX_PART_REASONING,
};

static void add(hx_parser *p, hx_bytes *bytes, const char *text, int64_t length) {
    hx_bytes_add(&p->heap, bytes, text, length);
}

/* ---- Text ----------------------------------------------------------------------------------- */

static void put_text(hx_parser *p, char byte) {
    const bool reasons = p->part == HX_PART_REASONING;
    const bool is_dropped = byte == '\n' && p->line_ends_to_drop > 0;
    p->line_ends_to_drop = is_dropped ? p->line_ends_to_drop - 1 : 0;
    if (is_dropped) {
        return;
    }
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

static void put_bytes(hx_parser *p, const hx_bytes *bytes, int64_t start) {
    for (int64_t i = start; i < bytes->length; i++) {
        put_text(p, bytes->data[i]);
    }
}

static void forget_raw(hx_parser *p) {
    p->raw.length = p->label.length = p->lead_in = 0;
    p->was_reasoning = false;
}

/* What looked like a call is none, and is text from `start` on. */
static void fall_back(hx_parser *p, int64_t start) {
    hx_caller_close(&p->caller);
    p->part = p->was_reasoning ? HX_PART_REASONING : HX_PART_START;
    put_bytes(p, &p->raw, start);
    forget_raw(p);
}

static bool has_only(const hx_bytes *bytes, int64_t start, const char *set) {
    return start >= bytes->length ||
           (int64_t)strspn(bytes->data + start, set) >= bytes->length - start;
}

/* ---- Calls ---------------------------------------------------------------------------------- */

static void forget_lead_in(hx_parser *p) {
    forget_raw(p);
    p->spaces.length = 0;
    p->trims = true;
}

/* Whether nothing but brackets follows a call's opening marker. */
static bool call_is_empty(const hx_parser *p) {
    return p->lead_in > 0 && has_only(&p->raw, p->lead_in, " \n\t\r[]{}");
}

static void release_stray(hx_parser *p) {
    const hx_part part = p->part;
    p->part = HX_PART_START;
    put_bytes(p, &p->stray, 0);
    p->stray.length = 0;
    p->part = part;
}

static void close_call(hx_parser *p) {
    if (hx_caller_add_encoded(&p->caller, p->stray.data, p->stray.length)) {
        p->stray.length = 0;
    }
    hx_caller_close(&p->caller);
    forget_lead_in(p);
    release_stray(p);
    if (p->form.one_call) {
        hx_pieces_add(&p->out, HX_PIECE_END, "", 0);
    }
}

static void add_stray(hx_parser *p, char byte) {
    add(p, &p->stray, &byte, p->stray.length > 0 || !hx_byte_is_space(byte));
}

static void add_to_envelope(hx_parser *p, char byte) {
    if (hx_caller_in_json(&p->caller) || byte == '{') {
        if (!hx_caller_add_envelope(&p->caller, byte)) {
            return;
        }
        if (p->caller.open) {
            close_call(p);
        } else if (call_is_empty(p)) {
            hx_caller_close(&p->caller);
            forget_lead_in(p);
        } else {
            fall_back(p, 0);
        }
    } else if (!hx_byte_is_in(byte, " \n\t\r[]},;")) {
        fall_back(p, 0);
    } else if (byte == ']' && call_is_empty(p)) {
        forget_lead_in(p);
    } else if (p->raw.length == 1) {
        p->raw.length = 0;
    }
}

static void add_to_json(hx_parser *p, char byte) {
    if (!hx_caller_in_json(&p->caller)) {
        const bool is_encoded = p->stray.length > 0 && p->stray.data[0] == '"';
        if (is_encoded || !hx_byte_is_in(byte, p->part == HX_PART_BARE ? "{(" : "{")) {
            add_stray(p, byte);
            return;
        }
        p->stray.length = has_only(&p->stray, 0, "`json \n") ? 0 : p->stray.length; /* a fence */
    }
    if (hx_caller_add_json(&p->caller, byte)) {
        close_call(p);
        p->part = HX_PART_START;
    }
}

static void begin_value(hx_parser *p) {
    hx_caller_begin_value(&p->caller, p->label.data, p->label.length);
    p->label.length = 0;
    p->skips_line_end = p->form.convention->values_on_own_lines;
    p->owes_line_end = false;
    p->part = HX_PART_VALUE;
}

static void add_to_value(hx_parser *p, char byte) {
    const bool is_frame = byte == '\n' && p->form.convention->values_on_own_lines;
    if (p->owes_line_end) {
        hx_caller_add_value(&p->caller, '\n');
    }
    p->owes_line_end = is_frame && !p->skips_line_end;
    p->skips_line_end = false;
    if (!is_frame) {
        hx_caller_add_value(&p->caller, byte);
    }
}

/* Text after a key is a value that lacks its opening tag. */
static void add_to_gap(hx_parser *p, char byte) {
    if (p->label.length > 0 && !hx_byte_is_space(byte)) {
        begin_value(p);
        add_to_value(p, byte);
    } else if (hx_has_tagged_values(&p->form)) {
        add_stray(p, byte);
    }
}

static void add_to_part(hx_parser *p, char byte) {
    if (p->part & TEXT_PARTS && p->raw.length == 0) {
        put_text(p, byte);
        return;
    }
    add(p, &p->raw, &byte, !p->caller.open);
    if (p->part & TEXT_PARTS) {
        if (!hx_byte_is_space(byte)) {
            fall_back(p, 0);
        }
    } else if (p->part == HX_PART_ENVELOPE) {
        add_to_envelope(p, byte);
    } else if (p->part & (HX_PART_JSON | HX_PART_BARE)) {
        add_to_json(p, byte);
    } else if (p->part == HX_PART_VALUE) {
        add_to_value(p, byte);
    } else if (p->part == HX_PART_GAP) {
        add_to_gap(p, byte);
    } else if (p->part == HX_PART_KEY || p->label.length < MAX_LABEL_BYTES ||
               (byte & 0xc0) == 0x80) {
        add(p, &p->label, &byte, 1);
    } else {
        fall_back(p, 0);
    }
}

/* ---- Markers -------------------------------------------------------------------------------- */

/* A header reads like "assistant analysis", or "assistant commentary to=functions.f json". */
static hx_part part_after_header(hx_parser *p) {
    add(p, &p->label, " ", 1);
    const char *recipient = p->form.tools ? strstr(p->label.data, "to=") : NULL;
    const bool calls = recipient && hx_caller_open(&p->caller, recipient + 3,
                                                   (int64_t)strcspn(recipient + 3, " \n"), false);
    const bool reasons = strstr(p->label.data, "analysis") != NULL;
    forget_lead_in(p);
    return calls ? HX_PART_JSON : reasons ? HX_PART_REASONING : HX_PART_START;
}

static bool label_is_blank(const hx_parser *p) {
    return has_only(&p->label, 0, " \n\t\r");
}

/* A key that no value follows is given back as text. */
static void drop_key(hx_parser *p) {
    add(p, &p->stray, p->label.data, p->label.length);
    p->label.length = 0;
}

/* Ends the current part before a marker that leads to `to`. Says whether the marker counts. */
static bool leave(hx_parser *p, hx_part to) {
    const bool goes_on = to & HX_PARTS_OF_ARGUMENTS;
    if (p->part == HX_PART_NAME && (goes_on || !label_is_blank(p))) {
        if (to == HX_PART_ENVELOPE ||
            !hx_caller_open(&p->caller, p->label.data, p->label.length, !goes_on)) {
            return false;
        }
        forget_lead_in(p);
    } else if (p->part == HX_PART_ENVELOPE && !p->caller.open && hx_caller_in_json(&p->caller)) {
        if (!hx_caller_end_envelope(&p->caller)) {
            return false;
        }
    } else if (p->part == HX_PART_VALUE) {
        hx_caller_end_value(&p->caller);
    } else if (p->part & (HX_PART_KEY | HX_PART_GAP) && (!goes_on || to == HX_PART_KEY)) {
        drop_key(p);
    }
    if (p->caller.open && !goes_on) {
        close_call(p);
    }
    return true;
}

/* Keeps a marker that may begin a call, in case none follows. */
static void add_to_lead_in(hx_parser *p, hx_match m) {
    const bool is_bracket = m.length == 1;
    if (p->raw.length == 0) {
        p->was_reasoning = p->part == HX_PART_REASONING;
        p->caller.only_known_names = p->form.convention->only_known_names || p->is_trial ||
                                     (m.table == HX_SLIP_TABLE && p->part & TEXT_PARTS);
    }
    p->called_after_reasoning |= p->left_reasoning && m.rule->to & OPENERS;
    add(p, &p->raw, m.rule->marker, m.rule->marker[0] == '{' ? 0 : m.length);
    p->lead_in = is_bracket ? p->lead_in : p->raw.length;
    p->label.length = 0;
}

/* Verbatim content keeps the white space that it starts with. Only the line ends with which models
 * follow their reasoning are no part of it. */
static hx_part begin_verbatim(hx_parser *p) {
    const bool has_headers = p->form.convention->framing != NULL;
    p->trims = false;
    p->line_ends_to_drop = has_headers ? 0 : 2;
    return has_headers ? HX_PART_CONTENT : HX_PART_START;
}

static void enter(hx_parser *p, hx_part to, hx_match m) {
    /* In prose, even a marker that begins or ends a list of calls may only be quoted. */
    const bool is_in_prose = m.table != HX_REASONING_TABLE && to == HX_PART_START &&
                             (p->raw.length > 0 || p->part & (HX_PART_CONTENT | HX_PART_REASONING));
    p->left_reasoning |= m.table == HX_REASONING_TABLE;
    if (p->part == HX_PART_HEADER && to == HX_PART_CONTENT) {
        to = part_after_header(p);
    } else if (p->part == HX_PART_HEADER && to == HX_PART_HEADER) {
        add(p, &p->label, " ", 1);
    } else if (to & OPENERS || is_in_prose) {
        if (p->part == HX_PART_HEADER) {
            forget_lead_in(p); /* the call repeats the name */
        }
        add_to_lead_in(p, m);
    } else if (to & (TEXT_PARTS | HX_PART_HEADER)) {
        forget_lead_in(p);
    } else if (to == HX_PART_VALUE) {
        begin_value(p);
    }
    const bool ends_reasoning = m.table == HX_REASONING_TABLE && to == HX_PART_START;
    p->part = p->form.is_verbatim && ends_reasoning ? begin_verbatim(p) : to;
}

/* Says whether the marker is used up. If not, it must be read again, in another part. */
static bool follow(hx_parser *p, hx_match m) {
    const char *marker = m.rule->marker;
    const bool is_brace = m.length == 1 && hx_byte_is_in(marker[0], "{(");
    const bool lacks_name = marker[0] == '{' && p->part == HX_PART_NAME && label_is_blank(p);
    const hx_part to = lacks_name ? HX_PART_ENVELOPE : m.rule->to;
    if (p->form.is_verbatim && p->part == HX_PART_CONTENT) {
        return true; /* it is the end of the message, and the content keeps its last white space */
    }
    if (to == HX_PART_QUOTED) {
        add_to_json(p, HX_RAW_QUOTE);
    } else if (leave(p, to)) {
        enter(p, to, m);
        if (is_brace) {
            add_to_part(p, marker[0]);
        }
    } else {
        add(p, &p->raw, marker, to & OPENERS ? 0 : m.length);
        fall_back(p, 0);
        return !(to & OPENERS);
    }
    return true;
}

/* ---- Reading -------------------------------------------------------------------------------- */

/* Reads a marker or some text, and gives its length, or -1 if it must wait for more. */
static int64_t step(hx_parser *p, hx_unread unread, bool completed) {
    const hx_unread so_far = {unread.text, unread.length, false};
    if (unread.is_all && !completed && !(p->part & TEXT_PARTS) &&
        hx_match_marker(&p->form, (int)p->part, so_far).verdict == HX_UNDECIDED) {
        return unread.length; /* half a marker, where the reply was cut off */
    }
    const hx_match m = hx_next_marker(p, unread);
    if (m.verdict != HX_NO) {
        return m.verdict == HX_UNDECIDED ? -1 : follow(p, m) ? m.length : 0;
    }
    const hx_verdict calls = hx_call_ends_reasoning(p, unread, completed);
    if (calls == HX_YES) {
        forget_lead_in(p);
        p->part = HX_PART_START;
    }
    for (int64_t i = 0; calls == HX_NO && i < m.length; i++) {
        add_to_part(p, unread.text[i]);
    }
    return calls == HX_UNDECIDED ? -1 : calls == HX_YES ? 0 : m.length;
}

static void drain(hx_parser *p, bool is_all, bool completed) {
    int64_t at = 0;
    for (int64_t used = 0; at < p->held.length; at += used) {
        used = step(p, (hx_unread){p->held.data + at, p->held.length - at, is_all}, completed);
        if (used < 0) {
            break;
        }
    }
    hx_bytes_drop_front(&p->held, at);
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
}

hx_status hx_parser_init(hx_parser *p, const hx_reply_form *form, const char *const *stops,
                         int64_t stop_count) {
    *p = (hx_parser){
        .heap.limits = hx_template_limits,
        .form = *form,
        .out = {.heap = &p->heap, .stops = (const char **)stops, .stop_count = stop_count},
        .caller = {&p->out, form->tools, .repair.heap = &p->heap},
        .part = !form->convention                               ? HX_PART_CONTENT
                : form->convention->framing && !form->continues ? HX_PART_HEADER
                : form->starts_in_reasoning                     ? HX_PART_REASONING
                                                                : HX_PART_START,
        .trims = form->starts_in_reasoning && !form->continues,
    };
    return hx_heap_run(&p->heap, copy_settings, p);
}

void hx_parser_free(hx_parser *p) {
    hx_trial_end(p);
    p->trial = NULL;
    hx_heap_free(&p->heap);
}

static void add_bytes(hx_heap *h, void *context) {
    (void)h;
    const task *t = context;
    for (size_t i = 0; i < t->length; i++) {
        hold_byte(t->parser, (unsigned char)t->bytes[i]);
    }
    drain(t->parser, false, false);
}

hx_status hx_parser_add(hx_parser *p, const char *bytes, size_t length) {
    return p->out.ended ? HX_OK
                        : hx_heap_run(&p->heap, add_bytes, &(task){p, bytes, length, false});
}

static void flush(hx_heap *h, void *parser) {
    (void)h;
    drain(parser, true, true);
}

hx_status hx_parser_flush(hx_parser *p) {
    return hx_heap_run(&p->heap, flush, p);
}

/* The reply has ended in a call that has no name. Its markers are not shown, unless what follows
 * them is prose. Where it was cut off, neither is the start of the call. */
static void end_nameless_call(hx_parser *p, bool completed) {
    int64_t start = p->lead_in;
    while (start < p->raw.length && hx_byte_is_space(p->raw.data[start])) {
        start++;
    }
    const bool is_call = p->part != HX_PART_NAME || has_only(&p->raw, start, HX_NAME_BYTES ".:\n");
    if (p->part == HX_PART_HEADER) {
        fall_back(p, completed ? 0 : p->raw.length);
    } else if (p->lead_in == 0 || !(is_call || call_is_empty(p))) {
        fall_back(p, 0);
    } else if (completed && !call_is_empty(p)) {
        fall_back(p, start);
    } else {
        forget_lead_in(p);
    }
}

static void finish(hx_heap *h, void *context) {
    (void)h;
    const task *t = context;
    hx_parser *p = t->parser;
    replace_partial(p);
    drain(p, true, t->completed);
    if (t->completed) {
        leave(p, HX_PART_START);
    }
    release_stray(p);
    if (!p->caller.open && p->raw.length > 0) {
        end_nameless_call(p, t->completed);
    }
    if (p->part & (HX_PART_START | HX_PART_CONTENT) && !p->trims) {
        hx_pieces_add(&p->out, HX_PIECE_CONTENT, p->spaces.data, p->spaces.length);
    }
    /* Any other kind of piece lets out the content that waits on a stop string. */
    hx_pieces_add(&p->out, t->completed ? HX_PIECE_END : HX_PIECE_NONE, "", 0);
    p->out.ended = true;
    /* As after any stop string, the tail tells which it was. */
    add(p, &p->out.tail, t->bytes, p->out.tail.length == 0 ? (int64_t)t->length : 0);
}

hx_status hx_parser_finish(hx_parser *p, bool completed) {
    return p->out.ended ? HX_OK : hx_heap_run(&p->heap, finish, &(task){p, NULL, 0, completed});
}

static bool is_in_marker(const hx_parser *p, const char *spelling, size_t length) {
    for (hx_table table = 0; table < HX_TABLES; table++) {
        for (const hx_rule *rule = hx_rules_of(&p->form, table); rule->marker; rule++) {
            if (memmem(rule->marker, strlen(rule->marker), spelling, length)) {
                return true;
            }
        }
    }
    return false;
}

hx_status hx_parser_add_control(hx_parser *p, const char *spelling, size_t length) {
    bool is_read = is_in_marker(p, spelling, length);
    for (int64_t i = 0; i < p->out.stop_count; i++) {
        const char *stop = p->out.stops[i];
        const bool is_in_stop = memmem(stop, strlen(stop), spelling, length) != NULL;
        if (is_in_stop && strlen(stop) == length) {
            return p->out.ended ? HX_OK
                                : hx_heap_run(&p->heap, finish, &(task){p, stop, length, true});
        }
        is_read |= is_in_stop && p->part & (HX_PART_START | HX_PART_CONTENT);
    }
    return hx_parser_add(p, spelling, is_read ? length : 0);
}
