#include "text/merge.h"

/* A merge that was possible when it was queued. Symbols only grow, so it still is if the two
 * have the same length together. */
typedef struct candidate {
    hx_merge merge;
    int32_t left;
    int32_t length;
} candidate;

typedef struct merger {
    const hx_vocabulary *vocabulary;
    const char *text;
    hx_symbol *symbols;
    candidate *heap;
    size_t queued;
} merger;

static bool goes_first(candidate a, candidate b) {
    return a.merge.cost != b.merge.cost ? a.merge.cost < b.merge.cost : a.left < b.left;
}

static void push(merger *m, candidate added) {
    size_t at = m->queued++;
    for (; at > 0 && goes_first(added, m->heap[(at - 1) / 2]); at = (at - 1) / 2) {
        m->heap[at] = m->heap[(at - 1) / 2];
    }
    m->heap[at] = added;
}

static candidate pop(merger *m) {
    const candidate first = m->heap[0];
    const candidate moved = m->heap[--m->queued];
    size_t at = 0;
    for (size_t child = 1; child < m->queued; at = child, child = 2 * at + 1) {
        child += child + 1 < m->queued && goes_first(m->heap[child + 1], m->heap[child]);
        if (!goes_first(m->heap[child], moved)) {
            break;
        }
        m->heap[at] = m->heap[child];
    }
    m->heap[at] = moved;
    return first;
}

static hx_merge find_merge(const merger *m, const hx_symbol *left, const hx_symbol *right) {
    if (m->vocabulary->lists_merges) {
        return hx_vocabulary_find_merge(m->vocabulary, left->token, right->token);
    }
    const size_t length = (size_t)left->length + (size_t)right->length;
    const int32_t token = hx_vocabulary_find(m->vocabulary, m->text + left->start, length);
    return (hx_merge){token, token < 0 ? 0 : -m->vocabulary->scores[token]};
}

static void consider(merger *m, int32_t index) {
    if (index < 0 || m->symbols[index].next < 0) {
        return;
    }
    const hx_symbol *left = &m->symbols[index];
    const hx_symbol *right = &m->symbols[left->next];
    const hx_merge merge = find_merge(m, left, right);
    if (merge.token >= 0) {
        push(m, (candidate){merge, index, left->length + right->length});
    }
}

static void apply(merger *m, candidate best) {
    hx_symbol *left = &m->symbols[best.left];
    if (left->next < 0 || left->length + m->symbols[left->next].length != best.length) {
        return;
    }
    hx_symbol *right = &m->symbols[left->next];
    left->token = best.merge.token;
    left->length = best.length;
    left->next = right->next;
    if (right->next >= 0) {
        m->symbols[right->next].previous = best.left;
    }
    right->next = -1;
    consider(m, left->previous);
    consider(m, best.left);
}

hx_status hx_merge_symbols(const hx_vocabulary *vocabulary, const char *text, hx_symbol *symbols,
                           int32_t count, hx_text_buffer *scratch) {
    /* Each merge takes one candidate out and puts at most two in. */
    HX_TRY(hx_text_reserve(scratch, 2 * (size_t)count * sizeof(candidate)));
    merger m = {.vocabulary = vocabulary, .text = text, .symbols = symbols, .heap = scratch->data};
    for (int32_t i = 0; i < count; i++) {
        symbols[i].previous = i - 1;
        symbols[i].next = i + 1 < count ? i + 1 : -1;
    }
    for (int32_t i = 0; i < count; i++) {
        consider(&m, i);
    }
    while (m.queued > 0) {
        apply(&m, pop(&m));
    }
    return HX_OK;
}
