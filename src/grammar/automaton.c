#include "grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

void hx_automaton_free(hx_automaton *a) {
    hx_heap_free(&a->heap);
    free(a->next);
}

static const hx_grammar_node *node_of(const hx_automaton *a, const hx_thread *t) {
    return &a->grammar->nodes.items[t->node];
}

static int32_t intern_set(hx_automaton *a, hx_interner *table, hx_threads *set) {
    const int64_t count = hx_make_set(&a->heap, set->items, set->count, sizeof *set->items);
    set->count = 0;
    return hx_intern(&a->heap, table, set->items, (size_t)count * sizeof *set->items);
}

/* ---- Moves that take no text ---------------------------------------------------------------- */

static void go_to(hx_automaton *a, const hx_thread *from, int32_t node) {
    HX_PUSH(&a->heap, &a->pending,
            (hx_thread){.node = node, .frame = from->frame, .counter = from->counter});
}

static void return_from(hx_automaton *a, int32_t frame) {
    if (frame == HX_NO_FRAME) {
        HX_PUSH(&a->heap, &a->reached, (hx_thread){.node = HX_RULE_END, .frame = HX_NO_FRAME});
        return;
    }
    const hx_thread *callers = a->frames.entries[frame].key;
    for (size_t i = 0; i < a->frames.entries[frame].size / sizeof *callers; i++) {
        go_to(a, &callers[i], node_of(a, &callers[i])->next);
    }
}

static void expand(hx_automaton *a, hx_thread t) {
    const hx_grammar_node *node = node_of(a, &t);
    bool goes_on = false;
    switch (node->kind) {
    case HX_STEP_NOTHING:
        break;
    case HX_STEP_RETURN:
        return_from(a, t.frame);
        break;
    case HX_STEP_CALL:
        HX_PUSH(&a->heap, &a->calls, t);
        break;
    case HX_STEP_FORK:
        go_to(a, &t, node->other);
        goes_on = true;
        break;
    case HX_STEP_COUNT:
        t.counter += t.counter < node->max;
        goes_on = true;
        break;
    case HX_STEP_GUARD:
        goes_on = t.counter >= node->min && t.counter <= node->max;
        break;
    default:
        HX_PUSH(&a->heap, &a->reached, t);
        goes_on = node->kind == HX_STEP_LEXEME && hx_lexeme_may_end(node->lexeme, t.cursor);
    }
    if (goes_on) {
        go_to(a, &t, node->next);
    }
}

static int compare_rules(const void *first, const void *second, void *a) {
    return node_of(a, first)->other - node_of(a, second)->other;
}

/* All who call one rule at one place share a frame. Otherwise an ambiguous recursive schema would
 * multiply its threads at each level. */
static void make_calls(hx_automaton *a) {
    const hx_threads calls = a->calls;
    hx_spend(&a->heap, 2 * calls.count);
    qsort_r(calls.items, (size_t)calls.count, sizeof *calls.items, compare_rules, a);
    for (const hx_thread *t = calls.items, *end = t + calls.count; t < end; t++) {
        HX_PUSH(&a->heap, &a->callers, *t);
        if (t + 1 == end || compare_rules(t, t + 1, a) != 0) {
            const hx_thread entry = {.frame = intern_set(a, &a->frames, &a->callers)};
            go_to(a, &entry, node_of(a, t)->other);
        }
    }
    a->calls.count = 0;
}

static hx_state_id close_over(hx_automaton *a) {
    while (a->pending.count > 0 || a->calls.count > 0) {
        hx_spend(&a->heap, 1);
        if (a->pending.count > 0) {
            expand(a, a->pending.items[--a->pending.count]);
        } else {
            make_calls(a);
        }
    }
    return hx_automaton_settle(a);
}

/* ---- States --------------------------------------------------------------------------------- */

/* Most bytes lead nowhere, and a new row says so at once. */
static void add_row(hx_automaton *a, hx_state_id state) {
    if (state == a->rows) {
        const int64_t rows = hx_max(2 * a->rows, 128);
        void *grown = realloc(a->next, (size_t)rows * sizeof *a->next);
        if (!grown) {
            hx_raise_no_memory(&a->heap);
        }
        a->next = grown;
        a->rows = rows;
    }
    hx_state_id *row = memset(a->next[state], HX_STATE_DEAD, sizeof *a->next);
    const hx_threads threads = hx_automaton_threads(a, state);
    for (const hx_thread *t = threads.items; t < threads.items + threads.count; t++) {
        const hx_grammar_node *node = node_of(a, t);
        if (node->kind == HX_STEP_BYTES) {
            row[(uint8_t)node->bytes[t->cursor.length]] = HX_STATE_UNKNOWN;
        } else if (node->kind == HX_STEP_LEXEME) {
            hx_lexeme_mark_bytes(node->lexeme, t->cursor, row, HX_STATE_UNKNOWN);
        }
    }
}

hx_state_id hx_automaton_settle(hx_automaton *a) {
    const int64_t known = a->states.count;
    if (known == HX_STATE_UNKNOWN) {
        hx_raise(&a->heap, "one token needs more than the limit of %d states", HX_STATE_UNKNOWN);
    }
    const hx_state_id state = (hx_state_id)intern_set(a, &a->states, &a->reached);
    if (state == known) {
        add_row(a, state);
    }
    return state;
}

hx_state_id hx_automaton_start(hx_automaton *a) {
    hx_automaton_settle(a); /* the dead state comes first */
    go_to(a, &(hx_thread){.frame = HX_NO_FRAME}, a->grammar->start);
    return close_over(a);
}

hx_state_id hx_automaton_explore(hx_automaton *a, hx_state_id state, uint8_t byte) {
    const hx_threads threads = hx_automaton_threads(a, state);
    hx_spend(&a->heap, threads.count);
    for (int64_t i = 0; i < threads.count; i++) {
        hx_thread t = threads.items[i];
        const hx_grammar_node *node = node_of(a, &t);
        if (node->kind == HX_STEP_BYTES && (uint8_t)node->bytes[t.cursor.length] == byte) {
            if (++t.cursor.length == node->other) {
                go_to(a, &t, node->next);
            } else {
                HX_PUSH(&a->heap, &a->reached, t);
            }
        } else if (node->kind == HX_STEP_LEXEME && hx_lexeme_step(node->lexeme, &t.cursor, byte)) {
            HX_PUSH(&a->heap, &a->pending, t);
        }
    }
    const hx_state_id after = close_over(a);
    a->next[state][byte] = after;
    return after;
}

hx_state_id hx_automaton_after_token(hx_automaton *a, hx_state_id state, int32_t token) {
    const hx_spelling spelling = a->grammar->lexicon->tokens[token];
    hx_state_id at =
        spelling.role == HX_LEXICON_TEXT && spelling.length > 0 ? state : HX_STATE_DEAD;
    for (size_t i = 0; i < spelling.length; i++) {
        const uint8_t byte = (uint8_t)spelling.bytes[i];
        at = a->next[at][byte] == HX_STATE_UNKNOWN ? hx_automaton_explore(a, at, byte)
                                                   : a->next[at][byte];
    }
    const hx_threads before = hx_automaton_threads(a, state);
    for (const hx_thread *t = before.items; t < before.items + before.count; t++) {
        if (node_of(a, t)->kind == HX_STEP_TOKEN && node_of(a, t)->other == token) {
            go_to(a, t, node_of(a, t)->next);
        }
    }
    if (a->pending.count == 0) {
        return at;
    }
    const hx_threads as_text = hx_automaton_threads(a, at);
    for (int64_t i = 0; i < as_text.count; i++) {
        HX_PUSH(&a->heap, &a->reached, as_text.items[i]);
    }
    return close_over(a);
}

/* ---- Starting afresh ------------------------------------------------------------------------ */

static void keep_frames_of(const hx_entry *set, int32_t *frames) {
    const hx_thread *threads = set->key;
    for (size_t i = 0; i < set->size / sizeof *threads; i++) {
        if (threads[i].frame != HX_NO_FRAME) {
            frames[threads[i].frame] = 1;
        }
    }
}

static void copy_set(hx_automaton *fresh, const hx_entry *set, const int32_t *frames) {
    for (size_t i = 0; i < set->size / sizeof(hx_thread); i++) {
        hx_thread t = ((const hx_thread *)set->key)[i];
        t.frame = t.frame == HX_NO_FRAME ? HX_NO_FRAME : frames[t.frame];
        HX_PUSH(&fresh->heap, &fresh->reached, t);
    }
}

/* A frame refers only to older ones, so one sweep finds those in use and another renumbers them. */
hx_state_id hx_automaton_copy_state(hx_automaton *fresh, const hx_automaton *a, hx_state_id state) {
    hx_automaton_settle(fresh);
    int32_t *frames = hx_take(&fresh->heap, a->frames.count, sizeof *frames);
    memset(frames, 0, (size_t)a->frames.count * sizeof *frames);
    keep_frames_of(&a->states.entries[state], frames);
    for (int64_t i = a->frames.count - 1; i >= 0; i--) {
        if (frames[i]) {
            keep_frames_of(&a->frames.entries[i], frames);
        }
    }
    for (int64_t i = 0; i < a->frames.count; i++) {
        if (frames[i]) {
            copy_set(fresh, &a->frames.entries[i], frames);
            frames[i] = intern_set(fresh, &fresh->frames, &fresh->reached);
        }
    }
    copy_set(fresh, &a->states.entries[state], frames);
    return hx_automaton_settle(fresh);
}
