/* Deterministic finite automata (DFAs) over code points. Everything here runs inside hx_heap_run().
 */
#ifndef HX_GRAMMAR_DFA_H
#define HX_GRAMMAR_DFA_H

#include "grammar/intern.h"
#include "template/value.h"

enum { HX_LAST_CHAR = 0x10ffff, HX_UNBOUNDED = INT32_MAX, HX_NO_STATE = -1 };

typedef struct hx_edge {
    hx_char first, last;
    int32_t to;
} hx_edge;

typedef struct hx_dfa_state {
    int32_t first_edge, edge_count; /* in order of their characters */
    int32_t distance;               /* characters to the nearest match: 0 where it accepts */
    bool open;                      /* any run of plain characters may follow */
} hx_dfa_state;

/* It starts in state 0. Every edge leads to a state from which a match can be reached. */
typedef struct hx_dfa {
    const hx_dfa_state *states;
    const hx_edge *edges;
    int32_t count;
    int32_t farthest; /* the greatest distance */
} hx_dfa;

/* Plain characters are those that nearly all free text allows: all but control characters, line
 * ends, the two that JSON escapes, and the one that ends a chat format's markers. */
bool hx_char_is_plain(hx_char c);

/* Matches every text. */
extern const hx_dfa hx_any_text;

static inline bool hx_dfa_is_empty(const hx_dfa *dfa) {
    return dfa->states[0].distance == HX_UNBOUNDED;
}

/* The first of a state's edges that ends at `c` or later, or the end of its edges. */
const hx_edge *hx_dfa_seek(const hx_dfa *dfa, int32_t state, hx_char c);

static inline const hx_edge *hx_dfa_edges_end(const hx_dfa *dfa, int32_t state) {
    return dfa->edges + dfa->states[state].first_edge + dfa->states[state].edge_count;
}

bool hx_dfa_matches(const hx_dfa *dfa, hx_str text);

/* What `a` matches and `b` matches too, or with `negated`, does not. */
const hx_dfa *hx_dfa_intersect(hx_heap *h, const hx_dfa *a, const hx_dfa *b, bool negated);

/* Matches just these strings. */
const hx_dfa *hx_dfa_of_words(hx_heap *h, hx_list words);

/* ---- Building ------------------------------------------------------------------------------- */

/* States are known by keys. Name the start, and then describe each named state in turn. */
typedef struct hx_dfa_builder {
    hx_heap *heap;
    hx_interner keys;
    HX_LIST_OF(hx_dfa_state) states;
    HX_LIST_OF(hx_edge) edges;
} hx_dfa_builder;

int32_t hx_dfa_name(hx_dfa_builder *b, const void *key, size_t size);

/* Starts on the next state that has no edges yet. False if there is none. */
bool hx_dfa_next(hx_dfa_builder *b, hx_entry *key);
void hx_dfa_accept_if(hx_dfa_builder *b, bool accepts);
void hx_dfa_add_edge(hx_dfa_builder *b, hx_char first, hx_char last, int32_t to);
const hx_dfa *hx_dfa_finish(hx_dfa_builder *b);

#endif
