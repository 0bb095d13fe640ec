#include "engine/pages.h"

#include <stdlib.h>

/* How far a sequence with a window can always be cut back. */
enum { REWIND_TOKENS = HX_PAGE_TOKENS };

/* ---- Sizes ---------------------------------------------------------------------------------- */

int64_t hx_stock_per_sequence(const hx_model_info *model, hx_stock_kind kind) {
    if (kind == HX_STOCK_WINDOW && model->window > 0) {
        return hx_pages_for(model->window + REWIND_TOKENS) + 2; /* either end may be part full */
    }
    return kind == HX_STOCK_STATE && model->recurrent;
}

/* A window's pages are shared just as the full ones are, so they never outnumber them. */
int64_t hx_stock_count(const hx_model_info *model, const hx_engine_info *plan, hx_stock_kind kind) {
    const int64_t full = hx_pages_for(plan->cache_tokens);
    const int64_t held = plan->sequences * hx_stock_per_sequence(model, kind);
    if (kind == HX_STOCK_WINDOW && model->window > 0) {
        return hx_min(full, held + hx_pages_for(plan->batch));
    }
    return kind == HX_STOCK_FULL ? full : held;
}

static bool fill_stock(hx_stock *stock, int64_t sequences) {
    stock->tables = calloc((size_t)(sequences * stock->per_sequence), sizeof *stock->tables);
    stock->holders = calloc((size_t)stock->count, sizeof *stock->holders);
    stock->free_pages = calloc((size_t)stock->count, sizeof *stock->free_pages);
    if (!stock->tables || !stock->holders || !stock->free_pages) {
        return false;
    }
    for (int64_t page = stock->count - 1; page >= 0; page--) {
        stock->free_pages[stock->free_count++] = (int32_t)page;
    }
    return true;
}

hx_status hx_pages_init(hx_pages *pages, const hx_model_info *model, const hx_engine_info *plan) {
    *pages = (hx_pages){.window = model->window};
    pages->lengths = calloc((size_t)plan->sequences, sizeof *pages->lengths);
    pages->window_pages = calloc((size_t)plan->sequences, sizeof *pages->window_pages);
    bool has_memory = pages->lengths && pages->window_pages;
    for (hx_stock_kind kind = 0; kind < HX_STOCK_KINDS; kind++) {
        hx_stock *stock = &pages->stocks[kind];
        stock->count = hx_stock_count(model, plan, kind);
        stock->per_sequence = kind == HX_STOCK_STATE ? 1 : hx_pages_for(plan->context);
        has_memory = has_memory && (stock->count == 0 || fill_stock(stock, plan->sequences));
    }
    return has_memory
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for the page tables; use a smaller context");
}

void hx_pages_free(hx_pages *pages) {
    for (hx_stock_kind kind = 0; kind < HX_STOCK_KINDS; kind++) {
        free(pages->stocks[kind].tables);
        free(pages->stocks[kind].holders);
        free(pages->stocks[kind].free_pages);
    }
    free(pages->lengths);
    free(pages->window_pages);
}

/* ---- Holding -------------------------------------------------------------------------------- */

static int32_t take(hx_stock *stock) {
    const int32_t page = stock->free_pages[--stock->free_count];
    stock->holders[page] = 1;
    return page;
}

static void release(hx_stock *stock, int32_t page) {
    if (--stock->holders[page] == 0) {
        stock->free_pages[stock->free_count++] = page;
    }
}

/* A sequence holds the entries of its table from the first of these up to the second. */
static int64_t first_entry(const hx_pages *pages, hx_stock_kind kind, int64_t sequence) {
    return kind == HX_STOCK_WINDOW ? pages->window_pages[sequence] : 0;
}

static int64_t end_entry(const hx_pages *pages, hx_stock_kind kind, int64_t length) {
    const hx_stock *stock = &pages->stocks[kind];
    return stock->count > 0 ? hx_min(hx_pages_for(length), stock->per_sequence) : 0;
}

void hx_pages_resize(hx_pages *pages, int64_t sequence, int64_t length) {
    for (hx_stock_kind kind = 0; kind < HX_STOCK_KINDS; kind++) {
        const int64_t end =
            hx_max(end_entry(pages, kind, length), first_entry(pages, kind, sequence));
        int64_t held = end_entry(pages, kind, pages->lengths[sequence]);
        while (held < end) {
            hx_pages_of(pages, kind, sequence)[held++] = take(&pages->stocks[kind]);
        }
        while (held > end) {
            release(&pages->stocks[kind], hx_pages_of(pages, kind, sequence)[--held]);
        }
    }
    pages->lengths[sequence] = length;
    pages->window_pages[sequence] = length > 0 ? pages->window_pages[sequence] : 0;
}

/* The first page that the token after `length` others sees through the window. */
static int64_t first_seen(const hx_pages *pages, int64_t length) {
    return pages->window > 0 ? hx_max(length + 1 - pages->window, 0) / HX_PAGE_TOKENS : 0;
}

void hx_pages_slide(hx_pages *pages, int64_t sequence) {
    int64_t *first = &pages->window_pages[sequence];
    while (*first < first_seen(pages, pages->lengths[sequence] - REWIND_TOKENS)) {
        release(&pages->stocks[HX_STOCK_WINDOW],
                hx_pages_of(pages, HX_STOCK_WINDOW, sequence)[(*first)++]);
    }
}

/* ---- Sharing -------------------------------------------------------------------------------- */

int64_t hx_pages_reusable(const hx_pages *pages, int64_t sequence, int64_t length) {
    if (length >= pages->lengths[sequence]) {
        return pages->lengths[sequence];
    }
    const bool is_recurrent = pages->stocks[HX_STOCK_STATE].count > 0;
    return is_recurrent || first_seen(pages, length) < pages->window_pages[sequence]
               ? 0
               : hx_max(length, 0);
}

void hx_pages_share(hx_pages *pages, int64_t target, int64_t source, int64_t length) {
    hx_pages_resize(pages, target, target == source ? length : 0);
    if (target == source || length == 0) {
        return;
    }
    for (hx_stock_kind kind = 0; kind < HX_STOCK_KINDS; kind++) {
        for (int64_t i = first_entry(pages, kind, source); i < end_entry(pages, kind, length);
             i++) {
            const int32_t page = hx_pages_of(pages, kind, source)[i];
            hx_pages_of(pages, kind, target)[i] = page;
            pages->stocks[kind].holders[page]++;
        }
    }
    pages->lengths[target] = length;
    pages->window_pages[target] = pages->window_pages[source];
}

int32_t hx_pages_shared_end(const hx_pages *pages, hx_stock_kind kind, int64_t sequence) {
    const int64_t length = pages->lengths[sequence];
    const int64_t end = end_entry(pages, kind, length);
    if (end == 0 || end < end_entry(pages, kind, length + 1)) {
        return -1;
    }
    const int32_t page = hx_pages_of(pages, kind, sequence)[end - 1];
    return pages->stocks[kind].holders[page] > 1 ? page : -1;
}

void hx_pages_own_end(hx_pages *pages, hx_stock_kind kind, int64_t sequence) {
    int32_t *entry =
        hx_pages_of(pages, kind, sequence) + end_entry(pages, kind, pages->lengths[sequence]) - 1;
    release(&pages->stocks[kind], *entry);
    *entry = take(&pages->stocks[kind]);
}
