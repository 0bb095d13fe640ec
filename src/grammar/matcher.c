#include "grammar/matcher.h"

#include <stdlib.h>
#include <string.h>

#include "grammar/automaton.h"

enum {
    KEPT_STATES = 4096, /* with more states, or bytes, the automaton starts afresh */
    KEPT_BYTES = 4 << 20,
    KEPT_MASKS = 16,
    LONG_WALK = 2000, /* nodes of a trie, past which a mask is worth keeping */
};

/* Every request of a batch waits for the slowest mask. So work comes out of an allowance, which
 * each token tops up. It is ample for real schemas, and ends a reply that would hold up others. */
enum { STEPS_PER_TOKEN = 100000 };
static const hx_limits LIMITS = {.steps = 4000000, .depth = 1, .bytes = 64 << 20};

typedef struct kept_mask {
    hx_state_id state;
    uint32_t *words;
} kept_mask;

struct hx_matcher {
    hx_automaton automaton;
    const hx_lexicon *lexicon;
    hx_state_id state;
    kept_mask last;              /* whole; free text stays in one state for long */
    kept_mask plain[KEPT_MASKS]; /* of plain tokens alone */
    int64_t plain_count;
    int64_t steps_ahead; /* looking ahead has an allowance of its own */
    bool has_failed_ahead;

    /* The arguments of the current call. */
    uint32_t *mask;
    int32_t token;
    const int32_t *tokens, *tokens_end;
    char *text, *text_end;
};

static size_t mask_bytes(const hx_matcher *m) {
    return (size_t)m->lexicon->words * sizeof(uint32_t);
}

static void allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

static void keep(hx_matcher *m, kept_mask *kept, hx_state_id state) {
    if (!kept->words) {
        kept->words = hx_take(&m->automaton.heap, m->lexicon->words, sizeof(uint32_t));
    }
    memcpy(kept->words, m->mask, mask_bytes(m));
    kept->state = state;
}

static inline hx_state_id after_byte(hx_automaton *a, hx_state_id state, int byte) {
    const hx_state_id known = a->next[state][byte];
    return known == HX_STATE_UNKNOWN ? hx_automaton_explore(a, state, (uint8_t)byte) : known;
}

/* Allows the tokens of a trie that lead on from `start`, and gives the number of nodes visited. */
static int64_t walk(hx_automaton *a, const hx_trie *trie, hx_state_id start, uint32_t *mask) {
    hx_state_id path[HX_LONGEST_TOKEN + 1];
    path[0] = start;
    int64_t visited = 0;
    for (int64_t i = 0; i < trie->count; visited++) {
        const hx_trie_node *node = &trie->items[i];
        const hx_state_id state = after_byte(a, path[node->depth], node->byte);
        if (state == HX_STATE_DEAD) {
            i = node->after;
            continue;
        }
        const uint32_t token = node->token < 0 ? 0 : (uint32_t)node->token;
        mask[token / 32] |= (uint32_t)(node->token >= 0) << token % 32;
        path[node->depth + 1] = state;
        i++;
    }
    return visited;
}

/* ---- Plain tokens --------------------------------------------------------------------------- */

static const hx_lexeme *lexeme_of(const hx_matcher *m, const hx_thread *t) {
    const hx_grammar_node *node = &m->automaton.grammar->nodes.items[t->node];
    return node->kind == HX_STEP_LEXEME && hx_cursor_is_between_chars(t->cursor) ? node->lexeme
                                                                                 : NULL;
}

/* The slice that is exactly the plain tokens allowed, or -1 if there is none. */
static int64_t find_slice(const hx_matcher *m, hx_threads threads) {
    for (const hx_thread *t = threads.items; t < threads.items + threads.count; t++) {
        const hx_lexeme *l = lexeme_of(m, t);
        if (!l || !l->dfa->states[t->cursor.state].open) {
            continue;
        }
        if (hx_lexeme_has_room(l, t->cursor, HX_LONGEST_PLAIN)) {
            return HX_LONGEST_PLAIN;
        }
        /* The one other thread of a string that may end here waits for the closing quote. */
        const bool is_alone = threads.count == 1 + hx_lexeme_may_end(l, t->cursor);
        if (l->escaped && l->dfa->farthest == 0 && is_alone) {
            return l->max - t->cursor.length;
        }
    }
    return -1;
}

/* A plain token can't leave a JSON string, so there the stack and a distant limit on the length
 * make no difference. Without them, many states are one. */
static hx_state_id simplify(hx_matcher *m, hx_threads threads) {
    hx_automaton *a = &m->automaton;
    for (int64_t i = 0; i < threads.count; i++) {
        hx_thread t = threads.items[i];
        const hx_lexeme *l = lexeme_of(m, &t);
        const hx_grammar_node *node = &a->grammar->nodes.items[t.node];
        if (node->kind == HX_STEP_BYTES && node->bytes[t.cursor.length] == '"') {
            continue;
        }
        if (l && l->escaped) {
            t.frame = HX_NO_FRAME;
            t.counter = 0;
        }
        if (l && t.cursor.length >= l->min && hx_lexeme_has_room(l, t.cursor, HX_LONGEST_PLAIN)) {
            t.cursor.length = l->max == HX_UNBOUNDED ? t.cursor.length : HX_UNBOUNDED;
        }
        HX_PUSH(&a->heap, &a->reached, t);
    }
    return hx_automaton_settle(a);
}

static void start_with_plain_tokens(hx_matcher *m, hx_threads threads) {
    const int64_t slice = find_slice(m, threads);
    if (slice >= 0) {
        memcpy(m->mask, m->lexicon->slices + slice * m->lexicon->words, mask_bytes(m));
        return;
    }
    const hx_state_id state = simplify(m, threads);
    for (int64_t i = 0; i < hx_min(m->plain_count, KEPT_MASKS); i++) {
        if (m->plain[i].state == state) {
            memcpy(m->mask, m->plain[i].words, mask_bytes(m));
            return;
        }
    }
    memset(m->mask, 0, mask_bytes(m));
    if (walk(&m->automaton, &m->lexicon->plain, state, m->mask) > LONG_WALK) {
        keep(m, &m->plain[m->plain_count % KEPT_MASKS], state);
        m->plain_count++;
    }
}

/* ---- Entry points --------------------------------------------------------------------------- */

static hx_status run(hx_matcher *m, void (*work)(hx_heap *, void *)) {
    const hx_status status = hx_heap_run(&m->automaton.heap, work, m);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "the constraint failed: %s", hx_last_error());
}

static void start(hx_heap *h, void *context) {
    (void)h;
    hx_matcher *m = context;
    m->state = hx_automaton_start(&m->automaton);
}

hx_status hx_matcher_create(const hx_grammar *grammar, hx_matcher **matcher) {
    hx_matcher *m = malloc(sizeof *m);
    if (!m) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a constraint");
    }
    *m = (hx_matcher){.automaton = {grammar, .heap.limits = LIMITS}, .lexicon = grammar->lexicon};
    const hx_status status = run(m, start);
    if (status != HX_OK) {
        hx_matcher_destroy(m);
        return status;
    }
    *matcher = m;
    return HX_OK;
}

void hx_matcher_destroy(hx_matcher *matcher) {
    if (matcher) {
        hx_automaton_free(&matcher->automaton);
        free(matcher);
    }
}

int64_t hx_matcher_bytes(const hx_matcher *m) {
    return m->automaton.heap.bytes + m->automaton.rows * (int64_t)sizeof *m->automaton.next;
}

static void fill_mask(hx_heap *h, void *context) {
    (void)h;
    hx_matcher *m = context;
    if (m->last.state == m->state) {
        memcpy(m->mask, m->last.words, mask_bytes(m));
        return;
    }
    const hx_threads threads = hx_automaton_threads(&m->automaton, m->state);
    start_with_plain_tokens(m, threads);
    const int64_t visited = walk(&m->automaton, &m->lexicon->others, m->state, m->mask);
    for (int64_t i = 0; i < threads.count; i++) {
        const hx_grammar_node *node = &m->automaton.grammar->nodes.items[threads.items[i].node];
        if (node->kind == HX_STEP_TOKEN) {
            allow(m->mask, node->other);
        }
        for (int64_t j = 0; node->kind == HX_STEP_RETURN && j < m->lexicon->ends.count; j++) {
            allow(m->mask, m->lexicon->ends.items[j]);
        }
    }
    if (visited > LONG_WALK) {
        keep(m, &m->last, m->state);
    }
}

hx_status hx_matcher_mask(hx_matcher *m, uint32_t *mask) {
    m->mask = mask;
    return run(m, fill_mask);
}

static void advance(hx_heap *h, void *context) {
    hx_matcher *m = context;
    if (m->lexicon->tokens[m->token].role == HX_LEXICON_END) {
        const hx_threads threads = hx_automaton_threads(&m->automaton, m->state);
        for (int64_t i = 0; i < threads.count; i++) {
            if (threads.items[i].node == HX_RULE_END) {
                return;
            }
        }
    }
    m->state = hx_automaton_after_token(&m->automaton, m->state, m->token);
    if (m->state == HX_STATE_DEAD) {
        hx_raise(h, "it does not allow token %d here", m->token);
    }
}

static void move_state(hx_heap *h, void *context) {
    (void)h;
    hx_matcher **pair = context;
    pair[1]->state =
        hx_automaton_copy_state(&pair[1]->automaton, &pair[0]->automaton, pair[0]->state);
}

/* Forgets all states but the current one, so that a long reply needs no more memory than a short.
 */
static hx_status start_afresh(hx_matcher *m) {
    hx_matcher old = *m;
    *m = (hx_matcher){.automaton = {old.automaton.grammar, .heap.limits = LIMITS},
                      .lexicon = old.lexicon,
                      .steps_ahead = old.steps_ahead,
                      .has_failed_ahead = old.has_failed_ahead};
    const hx_status status = hx_heap_run(&m->automaton.heap, move_state, (hx_matcher *[]){&old, m});
    m->automaton.heap.steps = old.automaton.heap.steps;
    hx_automaton_free(&old.automaton);
    return status;
}

hx_status hx_matcher_advance(hx_matcher *m, int32_t token) {
    HX_REQUIRE(token >= 0 && token < m->lexicon->size, "token %d is not in the vocabulary", token);
    if (m->automaton.states.count > KEPT_STATES || m->automaton.heap.bytes > KEPT_BYTES) {
        HX_TRY(start_afresh(m));
    }
    m->automaton.heap.steps = hx_max(m->automaton.heap.steps - STEPS_PER_TOKEN, 0);
    m->steps_ahead = hx_max(m->steps_ahead - STEPS_PER_TOKEN, 0);
    m->token = token;
    return run(m, advance);
}

/* ---- Looking ahead -------------------------------------------------------------------------- */

bool hx_matcher_looks_ahead(const hx_matcher *m) {
    return !m->has_failed_ahead;
}

/* The reply may never go where a guess leads, so a limit that is met there is no error. */
static hx_status run_ahead(hx_matcher *m, void (*work)(hx_heap *, void *)) {
    hx_heap *heap = &m->automaton.heap;
    const hx_state_id present = m->state;
    const int64_t steps = heap->steps;
    heap->steps = m->steps_ahead;
    m->has_failed_ahead |= hx_heap_run(heap, work, m) != HX_OK;
    m->steps_ahead = heap->steps;
    heap->steps = steps;
    m->state = present;
    return m->has_failed_ahead ? start_afresh(m) : HX_OK;
}

static void fill_mask_after(hx_heap *h, void *context) {
    hx_matcher *m = context;
    while (m->tokens < m->tokens_end) {
        m->token = *m->tokens++;
        advance(h, m);
    }
    fill_mask(h, m);
}

hx_status hx_matcher_mask_after(hx_matcher *m, const int32_t *tokens, int64_t count,
                                uint32_t *mask) {
    m->tokens = tokens;
    m->tokens_end = tokens + count;
    m->mask = mask;
    return run_ahead(m, fill_mask_after);
}

/* The one byte that leads on, or -1. A state with many threads is costly to try, and seldom has
 * only one. */
static int forced_byte(hx_automaton *a, hx_state_id state) {
    enum { MOST_THREADS = 4 };
    int forced = -1;
    if (hx_automaton_threads(a, state).count > MOST_THREADS) {
        return -1;
    }
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        if (after_byte(a, state, byte) != HX_STATE_DEAD) {
            if (forced >= 0) {
                return -1;
            }
            forced = byte;
        }
    }
    return forced;
}

static void find_forced_text(hx_heap *h, void *context) {
    (void)h;
    hx_matcher *m = context;
    hx_state_id state = m->state;
    for (int byte; m->text < m->text_end && (byte = forced_byte(&m->automaton, state)) >= 0;) {
        *m->text++ = (char)byte;
        state = after_byte(&m->automaton, state, byte);
    }
}

hx_status hx_matcher_forced_text(hx_matcher *m, char *text, size_t capacity, size_t *length) {
    m->text = text;
    m->text_end = text + capacity;
    const hx_status status = run_ahead(m, find_forced_text);
    *length = m->has_failed_ahead ? 0 : (size_t)(m->text - text);
    return status;
}
