/* Which pages of the cache hold which sequence. This is bookkeeping alone: it touches no device. */
#ifndef HX_ENGINE_PAGES_H
#define HX_ENGINE_PAGES_H

#include "model/pass.h"

typedef struct hx_pages {
    int64_t per_sequence;
    int64_t *lengths; /* [sequences], in tokens */
    int32_t *tables;  /* [sequences, per_sequence] */

    /* A stack, so that a page in use before is taken ahead of one whose memory is untouched. */
    int32_t *free_pages;
    int64_t free_count;
} hx_pages;

static inline int64_t hx_pages_for(int64_t tokens) {
    return hx_ceil_div(tokens, HX_PAGE_TOKENS);
}

/* Call hx_pages_free also after a failure. */
hx_status hx_pages_init(hx_pages *pages, int64_t count, int64_t sequences, int64_t context);
void hx_pages_free(hx_pages *pages);

/* Takes or returns pages to give a sequence this length. Enough must be free. */
void hx_pages_resize(hx_pages *pages, int64_t sequence, int64_t length);

static inline const int32_t *hx_pages_of(const hx_pages *pages, int64_t sequence) {
    return pages->tables + sequence * pages->per_sequence;
}

#endif
