#include "grammar/lexeme.h"

#include <string.h>

enum {
    BETWEEN,
    SKIPPING, /* the rest of a UTF-8 character that can't change the outcome */
    UTF8,     /* plus its number of continuation bytes, less one */
    BACKSLASH = UTF8 + 3,
    HEX,        /* the digits of \u, with `left` to come */
    PAIR_START, /* the \u of a low surrogate */
    PAIR_HEX,
};

static int32_t distance_from(const hx_lexeme *l, int32_t state, int32_t at_least) {
    return at_least > 0 ? l->detours[(int64_t)(at_least - 1) * l->dfa->count + state]
                        : l->dfa->states[state].distance;
}

static bool is_alive(const hx_lexeme *l, int32_t state, int32_t length) {
    if (length == HX_UNBOUNDED) {
        return true;
    }
    const int32_t distance = distance_from(l, state, l->min - length);
    return distance != HX_UNBOUNDED && distance <= l->max - length;
}

const hx_lexeme *hx_lexeme_create(hx_heap *h, hx_lexeme lexeme) {
    const hx_dfa *dfa = lexeme.dfa;
    if (lexeme.min > lexeme.max || hx_dfa_is_empty(dfa)) {
        return NULL;
    }
    int32_t *detour = hx_take(h, (int64_t)lexeme.min * dfa->count, sizeof *detour);
    lexeme.detours = detour;
    for (int32_t k = 0; k < lexeme.min; k++) {
        for (int32_t state = 0; state < dfa->count; state++) {
            int64_t best = HX_UNBOUNDED;
            const hx_edge *edge = dfa->edges + dfa->states[state].first_edge;
            hx_spend(h, 1 + dfa->states[state].edge_count / 4);
            for (; edge < hx_dfa_edges_end(dfa, state); edge++) {
                best = hx_min(best, (int64_t)distance_from(&lexeme, edge->to, k) + 1);
            }
            *detour++ = (int32_t)best;
        }
    }
    return is_alive(&lexeme, 0, 0) ? memcpy(HX_NEW(h, hx_lexeme), &lexeme, sizeof lexeme) : NULL;
}

/* ---- Characters ----------------------------------------------------------------------------- */

static int32_t longer(const hx_lexeme *l, int32_t length) {
    const bool matters = length < l->min || (l->max != HX_UNBOUNDED && length != HX_UNBOUNDED);
    return length + matters;
}

/* The first edge that one of these characters can take on the way to a match, or NULL. */
static const hx_edge *find_edge(const hx_lexeme *l, hx_cursor at, int64_t first, int64_t last) {
    const hx_edge *end = hx_dfa_edges_end(l->dfa, at.state);
    const hx_edge *edge = first <= last ? hx_dfa_seek(l->dfa, at.state, (hx_char)first) : end;
    for (; edge < end && edge->first <= last; edge++) {
        if (is_alive(l, edge->to, longer(l, at.length))) {
            return edge;
        }
    }
    return NULL;
}

static bool take_char(const hx_lexeme *l, hx_cursor *at, hx_char c) {
    const hx_edge *edge = find_edge(l, *at, c, c);
    if (edge) {
        *at = (hx_cursor){.state = edge->to, .length = longer(l, at->length)};
    }
    return edge != NULL;
}

/* Checks a UTF-8 character whose leading bits are known. */
static bool continue_utf8(const hx_lexeme *l, hx_cursor *at) {
    static const int64_t LEAST[] = {0x80, 0x800, 0x10000};
    const uint16_t left = at->left;
    const int64_t first = (int64_t)at->bits << 6 * left;
    const int64_t last = first + (1 << 6 * left) - 1;
    const int64_t low = hx_max(first, LEAST[at->mode - UTF8]);
    const int64_t high = hx_min(last, first >> 12 == 0xd ? 0xd7ff : HX_LAST_CHAR);
    const hx_edge *edge = find_edge(l, *at, low, high);
    if (edge && low == first && high == last && edge->first <= first && edge->last >= last) {
        *at = (hx_cursor){edge->to, longer(l, at->length), 0, left ? SKIPPING : BETWEEN, left};
    }
    return edge != NULL;
}

/* ---- Escapes -------------------------------------------------------------------------------- */

static int64_t from_pair(int64_t high, int64_t low) {
    return 0x10000 + (high - 0xd800) * 0x400 + low - 0xdc00;
}

/* Checks a \u whose leading digits are known. Printable ASCII has no need of one. */
static bool continue_hex(const hx_lexeme *l, hx_cursor *at) {
    const int64_t first = (int64_t)at->bits << 4 * at->left;
    const int64_t last = first + (1 << 4 * at->left) - 1;
    if (at->mode == PAIR_HEX) {
        const int64_t low = from_pair(first >> 16, hx_max(first & 0xffff, 0xdc00));
        const int64_t high = from_pair(first >> 16, hx_min(last & 0xffff, 0xdfff));
        return find_edge(l, *at, low, high) && (at->left > 0 || take_char(l, at, (hx_char)low));
    }
    if (find_edge(l, *at, first, hx_min(last, 0x1f)) ||
        find_edge(l, *at, hx_max(first, 0x7f), hx_min(last, 0xd7ff)) ||
        find_edge(l, *at, hx_max(first, 0xe000), last)) {
        return at->left > 0 || take_char(l, at, at->bits);
    }
    if (at->left == 0) {
        at->mode = PAIR_START;
        at->left = 2;
    }
    return find_edge(l, *at, from_pair(hx_max(first, 0xd800), 0xdc00),
                     from_pair(hx_min(last, 0xdbff), 0xdfff));
}

static bool start_hex(const hx_lexeme *l, hx_cursor *at, uint16_t mode) {
    at->mode = mode;
    at->left = 4;
    return continue_hex(l, at);
}

static const char ESCAPE_LETTERS[] = "\"\\/bfnrt";
static const char ESCAPE_MEANINGS[] = "\"\\/\b\f\n\r\t";

static bool start_escape(const hx_lexeme *l, hx_cursor *at) {
    at->mode = BACKSLASH;
    for (const char *meaning = ESCAPE_MEANINGS; *meaning; meaning++) {
        if (find_edge(l, *at, *meaning, *meaning)) {
            return true;
        }
    }
    hx_cursor hex = *at;
    return start_hex(l, &hex, HEX);
}

static bool continue_escape(const hx_lexeme *l, hx_cursor *at, uint8_t byte) {
    if (at->mode == BACKSLASH) {
        const char *letter = memchr(ESCAPE_LETTERS, byte, sizeof ESCAPE_LETTERS - 1);
        return letter ? take_char(l, at, (hx_char)ESCAPE_MEANINGS[letter - ESCAPE_LETTERS])
                      : byte == 'u' && start_hex(l, at, HEX);
    }
    at->left--;
    if (at->mode == PAIR_START) {
        return at->left > 0 ? byte == '\\' : byte == 'u' && start_hex(l, at, PAIR_HEX);
    }
    const int64_t digit = hx_str_hex((hx_str){&(hx_char){byte}, 1}, 0, 1);
    at->bits = at->bits << 4 | (uint32_t)(digit & 15);
    return digit >= 0 && continue_hex(l, at);
}

/* ---- Bytes ---------------------------------------------------------------------------------- */

bool hx_lexeme_step(const hx_lexeme *l, hx_cursor *at, uint8_t byte) {
    if (at->mode >= BACKSLASH) {
        return continue_escape(l, at, byte);
    }
    if ((at->mode != BETWEEN) != (byte >> 6 == 2) || byte > 0xf4) {
        return false;
    }
    if (at->mode == SKIPPING) {
        at->mode = --at->left > 0 ? SKIPPING : BETWEEN;
        return true;
    }
    if (at->mode != BETWEEN) {
        at->left--;
        at->bits = at->bits << 6 | (byte & 0x3f);
        return continue_utf8(l, at);
    }
    if (byte >= 0x80) {
        at->left = (uint16_t)(1 + (byte >= 0xe0) + (byte >= 0xf0));
        at->mode = (uint16_t)(UTF8 + at->left - 1);
        at->bits = byte & 0x3fU >> at->left;
        return continue_utf8(l, at);
    }
    if (l->escaped && (byte == '\\' || byte == '"' || byte < ' ')) {
        return byte == '\\' && start_escape(l, at);
    }
    return take_char(l, at, byte);
}

bool hx_lexeme_may_end(const hx_lexeme *l, hx_cursor at) {
    return at.mode == BETWEEN && at.length >= l->min && l->dfa->states[at.state].distance == 0;
}

void hx_lexeme_mark_bytes(const hx_lexeme *l, hx_cursor at, uint16_t *bytes, uint16_t value) {
    const hx_edge whole = {0, HX_LAST_CHAR, 0};
    const bool between = at.mode == BETWEEN;
    const hx_edge *edge = between ? l->dfa->edges + l->dfa->states[at.state].first_edge : &whole;
    const hx_edge *end = between ? hx_dfa_edges_end(l->dfa, at.state) : &whole + 1;
    if (l->escaped) {
        bytes['\\'] = value;
    }
    for (hx_char last = 0; edge < end && last < 0xff; edge++) {
        last = edge->last < 0x80 ? edge->last : 0xff;
        for (hx_char byte = edge->first < 0x80 ? edge->first : 0x80; byte <= last; byte++) {
            bytes[byte] = value;
        }
    }
}

bool hx_lexeme_has_room(const hx_lexeme *l, hx_cursor at, int32_t count) {
    return l->max == HX_UNBOUNDED || at.length == HX_UNBOUNDED ||
           l->max - hx_max((int64_t)at.length + count, l->min) >= l->dfa->farthest;
}
