/* A grammar as a lazy DFA over bytes. A state is the set of all places in the grammar, each with
 * its stack, where the text so far may have led. States and transitions are made when first asked
 * for, inside hx_heap_run() on `heap`. */
#ifndef HX_GRAMMAR_AUTOMATON_H
#define HX_GRAMMAR_AUTOMATON_H

#include "grammar/grammar.h"

typedef uint16_t hx_state_id;

enum { HX_STATE_DEAD = 0, HX_STATE_UNKNOWN = UINT16_MAX, HX_NO_FRAME = -1 };

/* It has no padding, because sets of them are compared as bytes. */
typedef struct hx_thread {
    int32_t node;
    int32_t frame; /* a set of threads to return to, so stacks that meet are merged */
    int32_t counter;
    hx_cursor cursor; /* in fixed bytes, `length` is the number read */
} hx_thread;

typedef HX_LIST_OF(hx_thread) hx_threads;

/* Start it zeroed, but for the grammar and the limits of `heap`. */
typedef struct hx_automaton {
    const hx_grammar *grammar;
    hx_heap heap;
    hx_interner frames, states;
    hx_state_id (*next)[256];
    int64_t rows;
    hx_threads reached, pending, calls, callers;
} hx_automaton;

void hx_automaton_free(hx_automaton *a);

hx_state_id hx_automaton_start(hx_automaton *a);

static inline hx_threads hx_automaton_threads(const hx_automaton *a, hx_state_id state) {
    const hx_entry *entry = &a->states.entries[state];
    return (hx_threads){(hx_thread *)entry->key, (int64_t)(entry->size / sizeof(hx_thread)), 0};
}

/* The state of the threads in `reached`, which it empties. */
hx_state_id hx_automaton_settle(hx_automaton *a);

/* Works out a transition that `next` has as unknown. */
hx_state_id hx_automaton_explore(hx_automaton *a, hx_state_id state, uint8_t byte);

hx_state_id hx_automaton_after_token(hx_automaton *a, hx_state_id state, int32_t token);

/* Makes `fresh` an automaton that knows only this state of `a`, and gives the state's new id. */
hx_state_id hx_automaton_copy_state(hx_automaton *fresh, const hx_automaton *a, hx_state_id state);

#endif
