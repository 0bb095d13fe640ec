#include "engine/pages.h"

#include <stdlib.h>
#include <string.h>

/* How far a sequence with a window can always be cut back. */
enum { REWIND_TOKENS = HX_MAX_DRAFTS };

/* ---- Sizes ---------------------------------------------------------------------------------- */

int64_t hx_pages_per_sequence(const hx_model_info *model, hx_page_kind kind) {
    if (kind == HX_PAGE_WINDOW && model->window > 0) {
        return hx_pages_for(model->window + REWIND_TOKENS) + 2; /* either end may be part full */
    }
    return kind == HX_PAGE_STATE && model->recurrent;
}

/* A window's pages are shared just as the full ones are, so they never outnumber them. */
int64_t hx_pool_pages(const hx_model_info *model, const hx_engine_info *plan, hx_page_kind kind) {
    const int64_t full = hx_pages_for(plan->cache_tokens);
    const int64_t held = plan->sequences * hx_pages_per_sequence(model, kind);
    if (kind == HX_PAGE_WINDOW && model->window > 0) {
        return hx_min(full, held + hx_pages_for(plan->batch));
    }
    return kind == HX_PAGE_FULL ? full : held + (held > 0 ? plan->draft_tokens : 0);
}

static bool fill_pool(hx_page_pool *pool, int64_t sequences) {
    pool->tables = calloc((size_t)(sequences * pool->per_sequence), sizeof *pool->tables);
    pool->reference_counts = calloc((size_t)pool->count, sizeof *pool->reference_counts);
    pool->free_pages = calloc((size_t)pool->count, sizeof *pool->free_pages);
    if (!pool->tables || !pool->reference_counts || !pool->free_pages) {
        return false;
    }
    for (int64_t page = pool->count - 1; page >= 0; page--) {
        pool->free_pages[pool->free_count++] = (int32_t)page;
    }
    return true;
}

hx_status hx_pages_init(hx_pages *pages, const hx_model_info *model, const hx_engine_info *plan) {
    *pages = (hx_pages){.window = model->window};
    pages->lengths = calloc((size_t)plan->sequences, sizeof *pages->lengths);
    pages->first_window_page = calloc((size_t)plan->sequences, sizeof *pages->first_window_page);
    pages->checkpoints = calloc((size_t)plan->draft_tokens + 1, sizeof *pages->checkpoints);
    pages->tokens = calloc((size_t)hx_pool_pages(model, plan, HX_PAGE_FULL) + 1,
                           HX_PAGE_TOKENS * sizeof *pages->tokens);
    bool has_memory =
        pages->tokens && pages->lengths && pages->first_window_page && pages->checkpoints;
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        hx_page_pool *pool = &pages->pools[kind];
        pool->count = hx_pool_pages(model, plan, kind);
        pool->per_sequence = kind == HX_PAGE_STATE ? 1 : hx_pages_for(plan->context);
        has_memory = has_memory && (pool->count == 0 || fill_pool(pool, plan->sequences));
    }
    return has_memory
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for the page tables; use a smaller context");
}

void hx_pages_free(hx_pages *pages) {
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        free(pages->pools[kind].tables);
        free(pages->pools[kind].reference_counts);
        free(pages->pools[kind].free_pages);
    }
    free(pages->lengths);
    free(pages->first_window_page);
    free(pages->checkpoints);
    free(pages->tokens);
}

/* ---- Reference counting --------------------------------------------------------------------- */

static int32_t take(hx_page_pool *pool) {
    const int32_t page = pool->free_pages[--pool->free_count];
    pool->reference_counts[page] = 1;
    return page;
}

static void release(hx_page_pool *pool, int32_t page) {
    if (--pool->reference_counts[page] == 0) {
        pool->free_pages[pool->free_count++] = page;
    }
}

/* ---- Checkpoints ---------------------------------------------------------------------------- */

int32_t hx_pages_add_checkpoint(hx_pages *pages, int64_t sequence, int64_t length) {
    const int32_t page = take(&pages->pools[HX_PAGE_STATE]);
    pages->checkpoints[pages->checkpoint_count++] = (hx_checkpoint){sequence, length, page};
    return page;
}

static void remove_checkpoint(hx_pages *pages, int64_t index) {
    release(&pages->pools[HX_PAGE_STATE], pages->checkpoints[index].page);
    pages->checkpoints[index] = pages->checkpoints[--pages->checkpoint_count];
}

void hx_pages_clear_checkpoints(hx_pages *pages) {
    while (pages->checkpoint_count > 0) {
        remove_checkpoint(pages, 0);
    }
}

static void remove_checkpoints_from(hx_pages *pages, int64_t sequence, int64_t length) {
    for (int64_t i = pages->checkpoint_count - 1; i >= 0; i--) {
        if (pages->checkpoints[i].sequence == sequence && pages->checkpoints[i].length >= length) {
            remove_checkpoint(pages, i);
        }
    }
}

/* A sequence's longest of up to `length` tokens. Its length is 0 if there is none. */
static hx_checkpoint find_checkpoint(const hx_pages *pages, int64_t sequence, int64_t length) {
    hx_checkpoint found = {0};
    for (const hx_checkpoint *c = pages->checkpoints;
         c < pages->checkpoints + pages->checkpoint_count; c++) {
        found =
            c->sequence == sequence && c->length <= length && c->length > found.length ? *c : found;
    }
    return found;
}

/* ---- Growing and shrinking ------------------------------------------------------------------ */

/* A sequence holds the entries of its table from the first of these up to the second. */
static int64_t first_entry(const hx_pages *pages, hx_page_kind kind, int64_t sequence) {
    return kind == HX_PAGE_WINDOW ? pages->first_window_page[sequence] : 0;
}

static int64_t end_entry(const hx_pages *pages, hx_page_kind kind, int64_t length) {
    const hx_page_pool *pool = &pages->pools[kind];
    return pool->count > 0 ? hx_min(hx_pages_for(length), pool->per_sequence) : 0;
}

void hx_pages_resize(hx_pages *pages, int64_t sequence, int64_t length) {
    remove_checkpoints_from(pages, sequence, length);
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        const int64_t end =
            hx_max(end_entry(pages, kind, length), first_entry(pages, kind, sequence));
        int64_t held = end_entry(pages, kind, pages->lengths[sequence]);
        while (held < end) {
            hx_pages_of(pages, kind, sequence)[held++] = take(&pages->pools[kind]);
        }
        while (held > end) {
            release(&pages->pools[kind], hx_pages_of(pages, kind, sequence)[--held]);
        }
    }
    pages->lengths[sequence] = length;
    pages->first_window_page[sequence] = length > 0 ? pages->first_window_page[sequence] : 0;
}

/* The first page that the token after `length` others sees through the window. */
static int64_t first_seen(const hx_pages *pages, int64_t length) {
    return pages->window > 0 ? hx_max(length + 1 - pages->window, 0) / HX_PAGE_TOKENS : 0;
}

void hx_pages_slide(hx_pages *pages, int64_t sequence) {
    int64_t *first = &pages->first_window_page[sequence];
    while (*first < first_seen(pages, pages->lengths[sequence] - REWIND_TOKENS)) {
        release(&pages->pools[HX_PAGE_WINDOW],
                hx_pages_of(pages, HX_PAGE_WINDOW, sequence)[(*first)++]);
    }
}

/* ---- Sharing -------------------------------------------------------------------------------- */

int64_t hx_pages_reusable(const hx_pages *pages, int64_t sequence, int64_t length) {
    if (length >= pages->lengths[sequence]) {
        return pages->lengths[sequence];
    }
    if (pages->pools[HX_PAGE_STATE].count > 0) {
        length = find_checkpoint(pages, sequence, length).length;
    }
    return first_seen(pages, length) < pages->first_window_page[sequence] ? 0 : hx_max(length, 0);
}

static void share_pages(hx_pages *pages, int64_t target, int64_t source, int64_t length) {
    hx_pages_resize(pages, target, target == source ? length : 0);
    if (target == source || length == 0) {
        return;
    }
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        for (int64_t i = first_entry(pages, kind, source); i < end_entry(pages, kind, length);
             i++) {
            const int32_t page = hx_pages_of(pages, kind, source)[i];
            hx_pages_of(pages, kind, target)[i] = page;
            pages->pools[kind].reference_counts[page]++;
        }
    }
    pages->lengths[target] = length;
    pages->first_window_page[target] = pages->first_window_page[source];
}

void hx_pages_share(hx_pages *pages, int64_t target, int64_t source, int64_t length) {
    const hx_checkpoint checkpoint = find_checkpoint(pages, source, length);
    if (length == 0 || checkpoint.length < length) {
        share_pages(pages, target, source, length);
        return;
    }
    hx_page_pool *states = &pages->pools[HX_PAGE_STATE];
    int32_t *state = hx_pages_of(pages, HX_PAGE_STATE, target);
    states->reference_counts[checkpoint.page]++; /* first, since a cut removes the checkpoint */
    share_pages(pages, target, source, length);
    release(states, *state);
    *state = checkpoint.page;
}

int32_t hx_pages_shared_end(const hx_pages *pages, hx_page_kind kind, int64_t sequence) {
    const int64_t length = pages->lengths[sequence];
    const int64_t end = end_entry(pages, kind, length);
    if (end == 0 || end < end_entry(pages, kind, length + 1)) {
        return -1;
    }
    const int32_t page = hx_pages_of(pages, kind, sequence)[end - 1];
    return pages->pools[kind].reference_counts[page] > 1 ? page : -1;
}

void hx_pages_own_end(hx_pages *pages, hx_page_kind kind, int64_t sequence) {
    int32_t *entry =
        hx_pages_of(pages, kind, sequence) + end_entry(pages, kind, pages->lengths[sequence]) - 1;
    const int64_t shared = *entry;
    release(&pages->pools[kind], *entry);
    *entry = take(&pages->pools[kind]);
    if (kind == HX_PAGE_FULL) {
        memcpy(pages->tokens + (int64_t)*entry * HX_PAGE_TOKENS,
               pages->tokens + shared * HX_PAGE_TOKENS, HX_PAGE_TOKENS * sizeof *pages->tokens);
    }
}
