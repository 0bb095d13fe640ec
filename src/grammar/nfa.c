/* From a parsed regular expression to a DFA: Thompson's construction, and then subsets. */
#include <stdlib.h>
#include <string.h>

#include "grammar/regex.h"

enum { MAX_NODES = 100000 };

/* Two nodes that every NFA has. The second does nothing but set a subset apart. */
enum { MATCH, START_MARK };

typedef enum node_kind { ACCEPT, CHARS, SPLIT, AT_START, PAST_START, AT_END, IN_DFA } node_kind;

typedef struct node {
    node_kind kind;
    int32_t next, other; /* IN_DFA: the node of the DFA's first state, and its own state */
    const hx_char_set *chars;
    const hx_dfa *dfa;
    int64_t seen; /* in which closure last */
} node;

typedef HX_LIST_OF(int32_t) node_list;

static const hx_char_set EVERYTHING = {&(hx_char_range){0, HX_LAST_CHAR}, 1, 1};

typedef struct nfa {
    hx_heap *heap;
    HX_LIST_OF(node) nodes;
    bool open_after; /* any text may follow the match */
    bool has_start;  /* one of the nodes so far is AT_START */
    int open_loops;  /* whose nodes are not all there yet */
    int64_t closures;
    node_list pending, reached;
    HX_LIST_OF(hx_char) cuts;
} nfa;

static int32_t add(nfa *n, node_kind kind, int32_t next, int32_t other, const hx_char_set *chars) {
    if (n->nodes.count == MAX_NODES) {
        hx_raise(n->heap, "its repeats expand to more than the limit of %d parts", MAX_NODES);
    }
    HX_PUSH(n->heap, &n->nodes, (node){kind, next, other, chars, NULL, 0});
    return (int32_t)n->nodes.count - 1;
}

static nfa new_nfa(hx_heap *h, bool open_after) {
    nfa n = {.heap = h, .open_after = open_after};
    add(&n, ACCEPT, MATCH, 0, open_after ? &EVERYTHING : NULL);
    add(&n, CHARS, MATCH, 0, NULL);
    return n;
}

static int32_t build(nfa *n, const hx_regex *regex, int32_t next);
static const hx_dfa *determinize(nfa *n, int32_t start, bool at_start);

static int32_t embed(nfa *n, const hx_dfa *dfa) {
    const int32_t first = (int32_t)n->nodes.count;
    for (int32_t state = 0; state < dfa->count; state++) {
        const int32_t added = add(n, IN_DFA, first, state, NULL);
        n->nodes.items[added].dfa = dfa;
    }
    return first;
}

/* The rest of the text must match both the lookahead and the rest of the pattern, whose nodes are
 * all there, since they are built backwards. So the product of the two takes their place. */
static int32_t build_lookahead(nfa *n, const hx_regex *regex, int32_t next) {
    if (n->open_loops > 0) {
        hx_raise(n->heap, "lookahead is not supported in a group that repeats without a limit");
    }
    nfa ahead = new_nfa(n->heap, true);
    const int32_t start = build(&ahead, regex->parts.items, MATCH);
    n->has_start |= ahead.has_start;
    int32_t products[2] = {0};
    for (int at_start = 0; at_start <= n->has_start; at_start++) {
        const hx_dfa *rest = determinize(n, next, at_start);
        products[at_start] =
            embed(n, hx_dfa_intersect(n->heap, rest, determinize(&ahead, start, at_start),
                                      regex->kind == HX_REGEX_NOT_AHEAD));
    }
    if (!n->has_start) {
        return products[0];
    }
    const int32_t later = add(n, PAST_START, products[0], 0, NULL);
    return add(n, SPLIT, later, add(n, AT_START, products[1], 0, NULL), NULL);
}

static int32_t build_repeat(nfa *n, const hx_regex *regex, int32_t next) {
    int32_t start = next;
    if (regex->max == HX_UNBOUNDED) {
        start = add(n, SPLIT, next, next, NULL);
        n->open_loops++;
        const int32_t body = build(n, regex->parts.items, start);
        n->open_loops--;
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
    case HX_REGEX_AHEAD:
    case HX_REGEX_NOT_AHEAD:
        return build_lookahead(n, regex, next);
    default:
        n->has_start |= regex->kind == HX_REGEX_START;
        return add(n, regex->kind == HX_REGEX_START ? AT_START : AT_END, next, 0, NULL);
    }
}

/* ---- Subsets -------------------------------------------------------------------------------- */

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
        if (at->kind == IN_DFA && at_end && at->dfa->states[at->other].distance == 0) {
            HX_PUSH(n->heap, &n->pending, MATCH);
        }
        const bool tests_start = at->kind == AT_START || at->kind == PAST_START;
        if (at->kind == SPLIT || (tests_start && at_start == (at->kind == AT_START)) ||
            (at->kind == AT_END && at_end)) {
            HX_PUSH(n->heap, &n->pending, at->next);
        } else if (!tests_start) {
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

static bool may_end(nfa *n, const int32_t *subset, size_t count, bool at_start) {
    for (size_t i = 0; i < count; i++) {
        HX_PUSH(n->heap, &n->pending, subset[i]);
    }
    return close_over(n, at_start, true);
}

static int compare_to_range(const void *c, const void *range) {
    const hx_char_range *r = range;
    return (*(const hx_char *)c > r->last) - (*(const hx_char *)c < r->first);
}

static bool holds(const hx_char_set *set, hx_char c) {
    return set && set->count > 0 &&
           bsearch(&c, set->items, (size_t)set->count, sizeof *set->items, compare_to_range);
}

/* The node that a character leads to, or HX_NO_STATE. */
static int32_t after_char(const node *at, hx_char c) {
    if (at->kind != IN_DFA) {
        return holds(at->chars, c) ? at->next : HX_NO_STATE;
    }
    const hx_edge *edge = hx_dfa_seek(at->dfa, at->other, c);
    const bool takes = edge < hx_dfa_edges_end(at->dfa, at->other) && edge->first <= c;
    return takes ? at->next + edge->to : HX_NO_STATE;
}

static int compare_chars(const void *a, const void *b) {
    return (int)*(const hx_char *)a - (int)*(const hx_char *)b;
}

static void cut_around(nfa *n, hx_char first, hx_char last) {
    HX_PUSH(n->heap, &n->cuts, first);
    HX_PUSH(n->heap, &n->cuts, last + 1);
}

/* Finds the characters at which any of the subset's sets starts or stops. */
static void find_cuts(nfa *n, const int32_t *subset, size_t count) {
    n->cuts.count = 0;
    HX_PUSH(n->heap, &n->cuts, 0);
    for (size_t i = 0; i < count; i++) {
        const node *at = &n->nodes.items[subset[i]];
        for (int64_t j = 0; at->chars && j < at->chars->count; j++) {
            cut_around(n, at->chars->items[j].first, at->chars->items[j].last);
        }
        for (const hx_edge *edge = at->dfa ? hx_dfa_seek(at->dfa, at->other, 0) : NULL;
             edge && edge < hx_dfa_edges_end(at->dfa, at->other); edge++) {
            cut_around(n, edge->first, edge->last);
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
            const int32_t to = after_char(&n->nodes.items[subset[j]], first);
            if (to != HX_NO_STATE) {
                HX_PUSH(n->heap, &n->pending, to);
            }
        }
        if (n->pending.count > 0) {
            hx_dfa_add_edge(b, first, n->cuts.items[i] - 1, name_subset(n, b, false));
        }
    }
}

static const hx_dfa *determinize(nfa *n, int32_t start, bool at_start) {
    HX_PUSH(n->heap, &n->pending, start);
    close_over(n, at_start, false);
    const node *only = n->reached.count == 1 ? &n->nodes.items[n->reached.items[0]] : NULL;
    if (only && only->kind == IN_DFA) {
        return only->dfa;
    }
    /* With `$^`, the empty text matches where a longer one with the same subset would not. */
    if (may_end(n, &start, 1, at_start) != may_end(n, &start, 1, false)) {
        HX_PUSH(n->heap, &n->pending, START_MARK);
    }
    hx_dfa_builder b = {.heap = n->heap};
    HX_PUSH(n->heap, &n->pending, start);
    name_subset(n, &b, at_start);
    for (hx_entry key; hx_dfa_next(&b, &key);) {
        const size_t count = key.size / sizeof(int32_t);
        hx_dfa_accept_if(&b, may_end(n, key.key, count, at_start && b.states.count == 1));
        add_edges(n, &b, key.key, count);
    }
    return hx_dfa_finish(&b);
}

static bool is_anchored(const hx_regex *choice) {
    const hx_regex *sequence = choice->parts.items;
    return choice->parts.count == 1 && sequence->parts.count > 0 &&
           sequence->parts.items->kind == HX_REGEX_START;
}

const hx_dfa *hx_regex_to_dfa(hx_heap *h, const hx_regex *regex, bool whole) {
    nfa n = new_nfa(h, !whole);
    int32_t start = build(&n, regex, MATCH);
    if (!whole && !is_anchored(regex)) {
        const int32_t skip = add(&n, CHARS, (int32_t)n.nodes.count + 1, 0, &EVERYTHING);
        start = add(&n, SPLIT, start, skip, NULL);
    }
    return determinize(&n, start, true);
}
