#include "grammar/grammar.h"

#include <stdlib.h>
#include <string.h>

#include "grammar/regex.h"

/* Steps and not seconds bound the work, so that a schema is refused everywhere or nowhere. */
static const hx_limits LIMITS = {
    .steps = 40000000,
    .depth = 400,
    .characters = 2 << 20,
    .bytes = 128 << 20,
};

/* Enough for compact and for indented JSON. */
static const char SPACE[] = " ?|\n\n?( {0,48}|\t{0,12})";

static int32_t add(hx_grammar *g, hx_grammar_node node) {
    if (node.next == HX_DEAD_END) {
        return HX_DEAD_END;
    }
    HX_PUSH(&g->heap, &g->nodes, node);
    return (int32_t)g->nodes.count - 1;
}

static int32_t add_bytes(hx_grammar *g, const char *bytes, size_t length, int32_t next) {
    return length == 0 ? next
                       : add(g, (hx_grammar_node){HX_STEP_BYTES, next, (int32_t)length, {bytes}});
}

static int32_t add_lexeme(hx_grammar *g, const hx_lexeme *lexeme, int32_t next) {
    return lexeme ? add(g, (hx_grammar_node){HX_STEP_LEXEME, next, .lexeme = lexeme}) : HX_DEAD_END;
}

int32_t hx_grammar_require(hx_grammar *g, int32_t node) {
    if (node == HX_DEAD_END) {
        hx_raise(&g->heap, "%s",
                 g->obstacle ? g->obstacle : "no output was found that would satisfy it");
    }
    g->obstacle = NULL;
    return node;
}

int32_t hx_grammar_text(hx_grammar *g, hx_str text, int32_t next) {
    size_t length = 0;
    const char *bytes = hx_str_encode(&g->heap, text, &length);
    return add_bytes(g, bytes, length, next);
}

int32_t hx_grammar_phrase(hx_grammar *g, const char *phrase, int32_t next) {
    size_t length = 0;
    int32_t token = -1;
    while (phrase[length] && phrase[length] != '~' &&
           (token = hx_lexicon_find_marker(g->lexicon, phrase + length)) < 0) {
        length++;
    }
    if (token >= 0) {
        next = hx_grammar_phrase(g, phrase + length + g->lexicon->tokens[token].length, next);
        next = add(g, (hx_grammar_node){.kind = HX_STEP_TOKEN, .next = next, .other = token});
    } else if (phrase[length]) {
        next = add_lexeme(g, g->space, hx_grammar_phrase(g, phrase + length + 1, next));
    }
    return add_bytes(g, phrase, length, next);
}

int32_t hx_grammar_lexeme(hx_grammar *g, hx_lexeme lexeme, int32_t next) {
    return add_lexeme(g, hx_lexeme_create(&g->heap, lexeme), next);
}

int32_t hx_grammar_match(hx_grammar *g, const hx_dfa *dfa, int32_t next) {
    return hx_grammar_lexeme(g, (hx_lexeme){.dfa = dfa, .max = HX_UNBOUNDED}, next);
}

int32_t hx_grammar_either(hx_grammar *g, int32_t first, int32_t second) {
    if (first == HX_DEAD_END || second == HX_DEAD_END) {
        return first == HX_DEAD_END ? second : first;
    }
    return add(g, (hx_grammar_node){.kind = HX_STEP_FORK, .next = first, .other = second});
}

int32_t hx_grammar_call(hx_grammar *g, int32_t rule, int32_t next) {
    return rule == HX_DEAD_END
               ? HX_DEAD_END
               : add(g, (hx_grammar_node){.kind = HX_STEP_CALL, .next = next, .other = rule});
}

int32_t hx_grammar_count(hx_grammar *g, int64_t most, int32_t next) {
    return most <= 0 ? next : add(g, (hx_grammar_node){HX_STEP_COUNT, next, .max = (int32_t)most});
}

int32_t hx_grammar_guard(hx_grammar *g, int64_t min, int64_t max, int32_t next) {
    if (max < hx_max(min, 0)) {
        return HX_DEAD_END;
    }
    const bool is_idle = min <= 0 && max > HX_UNBOUNDED / 2;
    return is_idle ? next
                   : add(g, (hx_grammar_node){HX_STEP_GUARD, next, .min = (int32_t)hx_max(min, 0),
                                              .max = (int32_t)max});
}

int32_t hx_grammar_declare(hx_grammar *g) {
    HX_PUSH(&g->heap, &g->nodes, (hx_grammar_node){.kind = HX_STEP_FORK});
    return (int32_t)g->nodes.count - 1;
}

void hx_grammar_define(hx_grammar *g, int32_t declared, int32_t node) {
    g->nodes.items[declared].next = node;
}

/* ---- Patterns ------------------------------------------------------------------------------- */

const hx_dfa *hx_grammar_pattern(hx_grammar *g, hx_str pattern, bool whole) {
    const hx_str key = hx_str_join(&g->heap, (hx_str){&(hx_char){whole}, 1}, pattern);
    const int32_t index =
        hx_intern(&g->heap, &g->patterns, key.chars, (size_t)key.length * sizeof *key.chars);
    if (!g->patterns.entries[index].pointer) {
        g->patterns.entries[index].pointer = hx_regex_compile(&g->heap, pattern, whole);
    }
    return g->patterns.entries[index].pointer;
}

const hx_dfa *hx_grammar_regex(hx_grammar *g, const char *whole_pattern) {
    return hx_grammar_pattern(g, hx_str_own(&g->heap, whole_pattern), true);
}

const hx_dfa *hx_grammar_avoid(hx_grammar *g, const hx_dfa *dfa, const char *marker,
                               bool at_start) {
    const hx_str text = hx_str_own(&g->heap, marker);
    hx_builder pattern = {.heap = &g->heap};
    hx_put_ascii(&pattern, at_start ? "^[ \t\r\n]*" : "", HX_OWN);
    for (int64_t i = 0; i < text.length; i++) {
        const bool is_special = text.chars[i] < 0x80 && strchr("\\^$.|?*+()[{", (int)text.chars[i]);
        hx_put_ascii(&pattern, is_special ? "\\" : "", HX_OWN);
        hx_put_char(&pattern, text.chars[i]);
    }
    return hx_dfa_intersect(&g->heap, dfa, hx_grammar_pattern(g, hx_built(&pattern), false), true);
}

/* ---- Creating ------------------------------------------------------------------------------- */

static bool leads_on(const hx_grammar_node *node, const bool *alive) {
    switch (node->kind) {
    case HX_STEP_RETURN:
        return true;
    case HX_STEP_FORK:
        return alive[node->next] || alive[node->other];
    case HX_STEP_CALL:
        return alive[node->next] && alive[node->other];
    default:
        return alive[node->next];
    }
}

/* Recursion can hide dead ends. Without them, whatever a matcher has taken can be completed. */
static void prune(hx_grammar *g) {
    bool *alive = memset(hx_take(&g->heap, g->nodes.count, 1), 0, (size_t)g->nodes.count);
    for (bool changed = true; changed;) {
        changed = false;
        hx_spend(&g->heap, g->nodes.count / 8);
        for (int64_t i = 0; i < g->nodes.count; i++) {
            if (!alive[i] && leads_on(&g->nodes.items[i], alive)) {
                alive[i] = changed = true;
            }
        }
    }
    for (int64_t i = 0; i < g->nodes.count; i++) {
        hx_grammar_node *node = &g->nodes.items[i];
        if (g->counts_on_calls && node->kind == HX_STEP_CALL && !alive[node->other]) {
            hx_raise(&g->heap, "`minProperties` is not supported beside a `$ref` that never ends");
        }
        node->kind = alive[i] ? node->kind : HX_STEP_NOTHING;
    }
    hx_grammar_require(g, alive[g->start] ? g->start : HX_DEAD_END);
}

typedef struct creation {
    hx_grammar *grammar;
    int32_t (*build)(hx_grammar *, void *);
    void *context;
} creation;

static void create(hx_heap *h, void *context) {
    const creation *c = context;
    hx_grammar *g = c->grammar;
    HX_PUSH(h, &g->nodes, (hx_grammar_node){.kind = HX_STEP_NOTHING});
    HX_PUSH(h, &g->nodes, (hx_grammar_node){.kind = HX_STEP_RETURN});
    g->space =
        hx_lexeme_create(h, (hx_lexeme){.dfa = hx_grammar_regex(g, SPACE), .max = HX_UNBOUNDED});
    g->start = c->build(g, c->context);
    prune(g);
}

hx_status hx_grammar_create(const hx_lexicon *lexicon, int32_t (*build)(hx_grammar *, void *),
                            void *context, hx_grammar **grammar) {
    hx_grammar *g = malloc(sizeof *g);
    if (!g) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a grammar");
    }
    *g = (hx_grammar){.heap.limits = LIMITS, .lexicon = lexicon};
    hx_status status = hx_heap_run(&g->heap, create, &(creation){g, build, context});
    if (status != HX_OK && g->keyword && hx_last_error()[0] != '`') {
        status = HX_FAIL(status, "`%s`: %s", g->keyword, hx_last_error());
    }
    if (status != HX_OK) {
        hx_grammar_destroy(g);
        return status;
    }
    *grammar = g;
    return HX_OK;
}

void hx_grammar_destroy(hx_grammar *grammar) {
    if (grammar) {
        hx_heap_free(&grammar->heap);
        free(grammar);
    }
}
