/* Which pages of the cache hold which sequence. This is bookkeeping alone: it touches no device.
 *
 * Layers that keep every token share one numbering of pages, and those with a window another. A
 * recurrent state is a single page that is rewritten at every step. Sequences share pages by
 * reference count, with copy-on-write. */
#ifndef HX_ENGINE_PAGES_H
#define HX_ENGINE_PAGES_H

#include "model/pass.h"

typedef enum hx_page_kind {
    HX_PAGE_FULL,
    HX_PAGE_WINDOW,
    HX_PAGE_STATE,
    HX_PAGE_KINDS
} hx_page_kind;

/* The pages of one kind. */
typedef struct hx_page_pool {
    int64_t count; /* 0 if the model has no use for them */
    int64_t per_sequence;
    int32_t *tables;           /* [sequences, per_sequence] */
    int32_t *reference_counts; /* [count]: how many sequences have the page */

    /* A stack, so that a page in use before is taken ahead of one whose memory is untouched. */
    int32_t *free_pages;
    int64_t free_count;
} hx_page_pool;

/* A recurrent state from the middle of a feed, to which its sequence can go back. */
typedef struct hx_checkpoint {
    int64_t sequence;
    int64_t length;
    int32_t page;
} hx_checkpoint;

typedef struct hx_pages {
    hx_page_pool pools[HX_PAGE_KINDS];
    int64_t window;
    int64_t *lengths;           /* [sequences], in tokens */
    int64_t *first_window_page; /* [sequences]: those before it have been left behind */
    hx_checkpoint *checkpoints; /* [draft_tokens] */
    int64_t checkpoint_count;
    int32_t *tokens; /* [full pages, HX_PAGE_TOKENS]: for a model that looks n-grams up */
} hx_pages;

static inline int64_t hx_pages_for(int64_t tokens) {
    return hx_ceil_div(tokens, HX_PAGE_TOKENS);
}

/* How many pages of a kind an engine needs, so that only the full ones can ever run out. */
int64_t hx_pool_pages(const hx_model_info *model, const hx_engine_info *plan, hx_page_kind kind);

/* The most pages of a kind that one sequence has to itself, beyond those for its length. */
int64_t hx_pages_per_sequence(const hx_model_info *model, hx_page_kind kind);

/* Call hx_pages_free also after a failure. */
hx_status hx_pages_init(hx_pages *pages, const hx_model_info *model, const hx_engine_info *plan);
void hx_pages_free(hx_pages *pages);

static inline int32_t *hx_pages_of(const hx_pages *pages, hx_page_kind kind, int64_t sequence) {
    return pages->pools[kind].tables + sequence * pages->pools[kind].per_sequence;
}

static inline int32_t *hx_token_at(const hx_pages *pages, int64_t sequence, int64_t position) {
    const int64_t page = hx_pages_of(pages, HX_PAGE_FULL, sequence)[position / HX_PAGE_TOKENS];
    return pages->tokens + page * HX_PAGE_TOKENS + position % HX_PAGE_TOKENS;
}

/* As hx_sequence_reusable. */
int64_t hx_pages_reusable(const hx_pages *pages, int64_t sequence, int64_t length);

/* Takes or returns pages to give a sequence this length. Enough must be free. */
void hx_pages_resize(hx_pages *pages, int64_t sequence, int64_t length);

/* Returns the pages that have fallen out of a sequence's window. */
void hx_pages_slide(hx_pages *pages, int64_t sequence);

/* Gives the page for a sequence's state at this length. */
int32_t hx_pages_add_checkpoint(hx_pages *pages, int64_t sequence, int64_t length);
void hx_pages_clear_checkpoints(hx_pages *pages);

/* `length` must be reusable. */
void hx_pages_share(hx_pages *pages, int64_t target, int64_t source, int64_t length);

/* The page that a sequence's next token goes to, if another sequence has it too; else -1. */
int32_t hx_pages_shared_end(const hx_pages *pages, hx_page_kind kind, int64_t sequence);

/* Swaps that page for the one on top of the free stack. */
void hx_pages_own_end(hx_pages *pages, hx_page_kind kind, int64_t sequence);

#endif
