/* From a parsed regular expression to a DFA: Thompson's construction, and then subsets. */
#include <stdlib.h>
#include <string.h>

#include "grammar/regex.h"

enum { MAX_NODES = 100000, MATCH = 0 };

typedef enum node_kind { ACCEPT, CHARS, SPLIT, AT_START, AT_END } node_kind;

typedef struct node {
    node_kind kind;
    int32_t next, other;
    const hx_char_set *chars;
    int64_t seen; /* in which closure last */
} node;

typedef HX_LIST_OF(int32_t) node_list;

typedef struct nfa {
    hx_heap *heap;
    HX_LIST_OF(node) nodes;
    bool open_after;
    int64_t closures;
    node_list pending, reached;
    HX_LIST_OF(hx_char) cuts;
} nfa;

static int32_t add(nfa *n, node_kind kind, int32_t next, int32_t other, const hx_char_set *chars) {
    if (n->nodes.count == MAX_NODES) {
        hx_raise(n->heap, "its repeats expand to more than the limit of %d parts", MAX_NODES);
    }
    HX_PUSH(n->heap, &n->nodes, (node){kind, next, other, chars, 0});
    return (int32_t)n->nodes.count - 1;
}

static int32_t build(nfa *n, const hx_regex *regex, int32_t next);

static int32_t build_repeat(nfa *n, const hx_regex *regex, int32_t next) {
    int32_t start = next;
    if (regex->max == HX_UNBOUNDED) {
        start = add(n, SPLIT, next, next, NULL);
        const int32_t body = build(n, regex->parts.items, start);
        n->nodes.items[start].other = body;
    }
    for (int32_t i = regex->min; regex->max != HX_UNBOUNDED && i < regex->max; i++) {
        start = add(n, SPLIT, next, build(n, regex->parts.items, start), NULL);
    }
    for (int32_t i = 0; i < regex->min; i++) {
        start = build(n, regex->parts.items, start);
    }
    return start;
}

static int32_t build(nfa *n, const hx_regex *regex, int32_t next) {
    hx_spend(n->heap, 1);
    int32_t start = next;
    switch (regex->kind) {
    case HX_REGEX_SEQUENCE:
        for (int64_t i = regex->parts.count - 1; i >= 0; i--) {
            start = build(n, &regex->parts.items[i], start);
        }
        return start;
    case HX_REGEX_CHOICE:
        start = build(n, regex->parts.items, next);
        for (int64_t i = 1; i < regex->parts.count; i++) {
            start = add(n, SPLIT, start, build(n, &regex->parts.items[i], next), NULL);
        }
        return start;
    case HX_REGEX_REPEAT:
        return build_repeat(n, regex, next);
    case HX_REGEX_CHARS:
        return add(n, CHARS, next, 0, &regex->chars);
    default:
        return add(n, regex->kind == HX_REGEX_START ? AT_START : AT_END, next, 0, NULL);
    }
}

/* Follows the pending nodes through all that takes no character, into `reached`. Says whether the
 * match is among them. */
static bool close_over(nfa *n, bool at_start, bool at_end) {
    n->closures++;
    n->reached.count = 0;
    while (n->pending.count > 0) {
        const int32_t index = n->pending.items[--n->pending.count];
        node *at = &n->nodes.items[index];
        hx_spend(n->heap, 1);
        if (at->seen == n->closures) {
            continue;
        }
        at->seen = n->closures;
        if (at->kind == SPLIT) {
            HX_PUSH(n->heap, &n->pending, at->other);
        }
        if (at->kind == SPLIT || (at->kind == AT_START && at_start) ||
            (at->kind == AT_END && at_end)) {
            HX_PUSH(n->heap, &n->pending, at->next);
        } else if (at->kind != AT_START) {
            HX_PUSH(n->heap, &n->reached, index);
        }
    }
    return n->nodes.items[MATCH].seen == n->closures;
}

static int32_t name_subset(nfa *n, hx_dfa_builder *b, bool at_start) {
    if (close_over(n, at_start, false) && n->open_after) {
        return hx_dfa_name(b, &(int32_t){MATCH}, sizeof(int32_t)); /* nothing else matters now */
    }
    const int64_t count = hx_make_set(n->heap, n->reached.items, n->reached.count, sizeof(int32_t));
    return hx_dfa_name(b, n->reached.items, (size_t)count * sizeof(int32_t));
}

static int compare_to_range(const void *c, const void *range) {
    const hx_char_range *r = range;
    return (*(const hx_char *)c > r->last) - (*(const hx_char *)c < r->first);
}

static bool holds(const hx_char_set *set, hx_char c) {
    return set && set->count > 0 &&
           bsearch(&c, set->items, (size_t)set->count, sizeof *set->items, compare_to_range);
}

static int compare_chars(const void *a, const void *b) {
    return (int)*(const hx_char *)a - (int)*(const hx_char *)b;
}

/* Finds the characters at which any of the subset's sets starts or stops. */
static void find_cuts(nfa *n, const int32_t *subset, size_t count) {
    n->cuts.count = 0;
    HX_PUSH(n->heap, &n->cuts, 0);
    for (size_t i = 0; i < count; i++) {
        const hx_char_set *set = n->nodes.items[subset[i]].chars;
        for (int64_t j = 0; set && j < set->count; j++) {
            HX_PUSH(n->heap, &n->cuts, set->items[j].first);
            HX_PUSH(n->heap, &n->cuts, set->items[j].last + 1);
        }
    }
    hx_spend(n->heap, 4 * n->cuts.count);
    qsort(n->cuts.items, (size_t)n->cuts.count, sizeof(hx_char), compare_chars);
}

static void add_edges(nfa *n, hx_dfa_builder *b, const int32_t *subset, size_t count) {
    find_cuts(n, subset, count);
    for (int64_t i = 1; i < n->cuts.count; i++) {
        const hx_char first = n->cuts.items[i - 1];
        if (first == n->cuts.items[i]) {
            continue;
        }
        hx_spend(n->heap, (int64_t)count);
        for (size_t j = 0; j < count; j++) {
            if (holds(n->nodes.items[subset[j]].chars, first)) {
                HX_PUSH(n->heap, &n->pending, n->nodes.items[subset[j]].next);
            }
        }
        if (n->pending.count > 0) {
            hx_dfa_add_edge(b, first, n->cuts.items[i] - 1, name_subset(n, b, false));
        }
    }
}

const hx_dfa *hx_regex_to_dfa(hx_heap *h, const hx_regex *regex, bool open_before,
                              bool open_after) {
    const hx_char_set everything = {&(hx_char_range){0, HX_LAST_CHAR}, 1, 1};
    nfa n = {.heap = h, .open_after = open_after};
    add(&n, ACCEPT, MATCH, 0, open_after ? &everything : NULL);
    int32_t start = build(&n, regex, MATCH);
    if (open_before) {
        const int32_t skip = add(&n, CHARS, (int32_t)n.nodes.count + 1, 0, &everything);
        start = add(&n, SPLIT, start, skip, NULL);
    }
    hx_dfa_builder b = {.heap = h};
    HX_PUSH(h, &n.pending, start);
    name_subset(&n, &b, true);
    for (hx_entry key; hx_dfa_next(&b, &key);) {
        const int32_t *subset = key.key;
        const size_t count = key.size / sizeof *subset;
        for (size_t i = 0; i < count; i++) {
            HX_PUSH(h, &n.pending, subset[i]);
        }
        hx_dfa_accept_if(&b, close_over(&n, false, true));
        add_edges(&n, &b, subset, count);
    }
    return hx_dfa_finish(&b);
}
