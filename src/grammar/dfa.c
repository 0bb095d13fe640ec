#include "grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_STATES = 100000 };

static const hx_edge PLAIN[] = {
    {' ', '"' - 1, 0},     {'"' + 1, '>' - 1, 0}, {'>' + 1, '\\' - 1, 0},
    {'\\' + 1, 0x2027, 0}, {0x202a, 0xd7ff, 0},   {0xe000, HX_LAST_CHAR, 0},
};

const hx_dfa hx_any_text = {
    .states = &(const hx_dfa_state){.edge_count = 1, .open = true},
    .edges = &(const hx_edge){0, HX_LAST_CHAR, 0},
    .count = 1,
};

bool hx_char_is_plain(hx_char c) {
    for (size_t i = 0; i < HX_COUNT_OF(PLAIN); i++) {
        if (c <= PLAIN[i].last) {
            return c >= PLAIN[i].first;
        }
    }
    return false;
}

const hx_edge *hx_dfa_seek(const hx_dfa *dfa, int32_t state, hx_char c) {
    const hx_edge *low = dfa->edges + dfa->states[state].first_edge;
    for (const hx_edge *high = hx_dfa_edges_end(dfa, state); low < high;) {
        const hx_edge *middle = low + (high - low) / 2;
        if (middle->last < c) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Where `c` leads, and the `last` character of the run that leads to the same place. */
static int32_t follow(const hx_dfa *dfa, int32_t state, hx_char c, hx_char *last) {
    const hx_edge *edge = state == HX_NO_STATE ? NULL : hx_dfa_seek(dfa, state, c);
    if (!edge || edge == hx_dfa_edges_end(dfa, state)) {
        *last = HX_LAST_CHAR;
        return HX_NO_STATE;
    }
    *last = edge->first > c ? edge->first - 1 : edge->last;
    return edge->first > c ? HX_NO_STATE : edge->to;
}

static bool accepts(const hx_dfa *dfa, int32_t state) {
    return state != HX_NO_STATE && dfa->states[state].distance == 0;
}

bool hx_dfa_matches(const hx_dfa *dfa, hx_str text) {
    int32_t state = 0;
    for (int64_t i = 0; i < text.length; i++) {
        state = follow(dfa, state, hx_str_at(text, i), &(hx_char){0});
    }
    return accepts(dfa, state);
}

/* ---- Building ------------------------------------------------------------------------------- */

int32_t hx_dfa_name(hx_dfa_builder *b, const void *key, size_t size) {
    if (b->keys.count > MAX_STATES) {
        hx_raise(b->heap, "this needs more than the limit of %d states", MAX_STATES);
    }
    return hx_intern(b->heap, &b->keys, key, size);
}

bool hx_dfa_next(hx_dfa_builder *b, hx_entry *key) {
    if (b->states.count == b->keys.count) {
        return false;
    }
    *key = b->keys.entries[b->states.count];
    HX_PUSH(b->heap, &b->states, (hx_dfa_state){(int32_t)b->edges.count, 0, HX_UNBOUNDED, true});
    return true;
}

void hx_dfa_accept_if(hx_dfa_builder *b, bool accepts) {
    b->states.items[b->states.count - 1].distance = accepts ? 0 : HX_UNBOUNDED;
}

void hx_dfa_add_edge(hx_dfa_builder *b, hx_char first, hx_char last, int32_t to) {
    hx_dfa_state *state = &b->states.items[b->states.count - 1];
    hx_edge *previous = state->edge_count > 0 ? &b->edges.items[b->edges.count - 1] : NULL;
    const bool only_surrogates = first >= 0xd800 && last <= 0xdfff;
    if (previous && previous->to == to && previous->last + 1 == first) {
        previous->last = last;
    } else if (!only_surrogates) {
        HX_PUSH(b->heap, &b->edges, (hx_edge){first, last, to});
        state->edge_count++;
    }
}

/* States are numbered breadth first, so a few sweeps from the end settle this. */
static void measure_distances(hx_dfa_builder *b) {
    hx_dfa_state *states = b->states.items;
    for (bool changed = true; changed;) {
        changed = false;
        hx_spend(b->heap, (b->states.count + b->edges.count) / 4);
        for (int64_t i = b->states.count - 1; i >= 0; i--) {
            for (int32_t j = 0; j < states[i].edge_count; j++) {
                const int32_t after = states[b->edges.items[states[i].first_edge + j].to].distance;
                if (after < states[i].distance - 1) {
                    states[i].distance = after + 1;
                    changed = true;
                }
            }
        }
    }
}

static void drop_dead_ends(hx_dfa_builder *b) {
    for (int64_t i = 0; i < b->states.count; i++) {
        hx_dfa_state *state = &b->states.items[i];
        int32_t kept = 0;
        for (int32_t j = 0; j < state->edge_count; j++) {
            const hx_edge edge = b->edges.items[state->first_edge + j];
            if (b->states.items[edge.to].distance != HX_UNBOUNDED) {
                b->edges.items[state->first_edge + kept++] = edge;
            }
        }
        state->edge_count = kept;
    }
}

static bool stays_open(const hx_dfa *dfa, int32_t state) {
    for (size_t i = 0; i < HX_COUNT_OF(PLAIN); i++) {
        for (hx_char c = PLAIN[i].first, last = 0; c <= PLAIN[i].last; c = last + 1) {
            const int32_t to = follow(dfa, state, c, &last);
            if (to == HX_NO_STATE || !dfa->states[to].open) {
                return false;
            }
        }
    }
    return true;
}

const hx_dfa *hx_dfa_finish(hx_dfa_builder *b) {
    HX_PUSH(b->heap, &b->edges, (hx_edge){0}); /* so that the array exists */
    measure_distances(b);
    drop_dead_ends(b);
    hx_dfa *dfa = HX_NEW(b->heap, hx_dfa);
    *dfa = (hx_dfa){b->states.items, b->edges.items, (int32_t)b->states.count, 0};
    for (bool changed = true; changed;) {
        changed = false;
        hx_spend(b->heap, b->states.count + b->edges.count);
        for (int32_t i = dfa->count - 1; i >= 0; i--) {
            hx_dfa_state *state = &b->states.items[i];
            if (state->open && !stays_open(dfa, i)) {
                state->open = false;
                changed = true;
            }
            if (state->distance != HX_UNBOUNDED && state->distance > dfa->farthest) {
                dfa->farthest = state->distance;
            }
        }
    }
    return dfa;
}

/* ---- Products and lists of words ------------------------------------------------------------ */

const hx_dfa *hx_dfa_intersect(hx_heap *h, const hx_dfa *a, const hx_dfa *b, bool negated) {
    if (!negated && (a == &hx_any_text || b == &hx_any_text)) {
        return a == &hx_any_text ? b : a;
    }
    hx_dfa_builder product = {.heap = h};
    hx_dfa_name(&product, (int32_t[2]){0, 0}, sizeof(int32_t[2]));
    for (hx_entry key; hx_dfa_next(&product, &key);) {
        const int32_t *from = key.key;
        hx_dfa_accept_if(&product, accepts(a, from[0]) && accepts(b, from[1]) != negated);
        for (hx_char c = 0, last = 0, last_of_b = 0; c <= HX_LAST_CHAR; c = last + 1) {
            const int32_t to[2] = {follow(a, from[0], c, &last), follow(b, from[1], c, &last_of_b)};
            hx_spend(h, 1);
            if (to[0] != HX_NO_STATE) {
                last = last_of_b < last ? last_of_b : last;
                if (negated || to[1] != HX_NO_STATE) {
                    hx_dfa_add_edge(&product, c, last, hx_dfa_name(&product, to, sizeof to));
                }
            }
        }
    }
    return hx_dfa_finish(&product);
}

static int compare_words(const void *first, const void *second) {
    const hx_str a = *(const hx_str *)first;
    const hx_str b = *(const hx_str *)second;
    for (int64_t i = 0; i < a.length && i < b.length; i++) {
        if (hx_str_at(a, i) != hx_str_at(b, i)) {
            return hx_str_at(a, i) < hx_str_at(b, i) ? -1 : 1;
        }
    }
    return (a.length > b.length) - (a.length < b.length);
}

const hx_dfa *hx_dfa_of_words(hx_heap *h, hx_list words) {
    /* A state is the run of sorted words that share their first `depth` characters. */
    typedef struct run {
        int32_t start, end, depth;
    } run;
    hx_str *sorted = hx_take(h, words.count, sizeof *sorted);
    for (int64_t i = 0; i < words.count; i++) {
        sorted[i] = words.items[i].string;
        hx_spend(h, 4 + sorted[i].length);
    }
    qsort(sorted, (size_t)words.count, sizeof *sorted, compare_words);
    hx_dfa_builder trie = {.heap = h};
    hx_dfa_name(&trie, &(run){0, (int32_t)words.count, 0}, sizeof(run));
    for (hx_entry key; hx_dfa_next(&trie, &key);) {
        const run *from = key.key;
        int32_t at = from->start;
        while (at < from->end && sorted[at].length == from->depth) {
            at++;
        }
        hx_dfa_accept_if(&trie, at > from->start);
        while (at < from->end) {
            const hx_char c = hx_str_at(sorted[at], from->depth);
            run to = {at, at, from->depth + 1};
            while (at < from->end && hx_str_at(sorted[at], from->depth) == c) {
                to.end = ++at;
            }
            hx_dfa_add_edge(&trie, c, c, hx_dfa_name(&trie, &to, sizeof to));
        }
    }
    return hx_dfa_finish(&trie);
}
