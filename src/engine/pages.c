#include "engine/pages.h"

#include <stdlib.h>

hx_status hx_pages_init(hx_pages *pages, int64_t count, int64_t sequences, int64_t context) {
    *pages = (hx_pages){.per_sequence = hx_pages_for(context), .free_count = count};
    pages->lengths = calloc((size_t)sequences, sizeof *pages->lengths);
    pages->tables = calloc((size_t)(sequences * pages->per_sequence), sizeof *pages->tables);
    pages->free_pages = calloc((size_t)count, sizeof *pages->free_pages);
    if (!pages->lengths || !pages->tables || !pages->free_pages) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the page tables; use a smaller context");
    }
    for (int64_t i = 0; i < count; i++) {
        pages->free_pages[i] = (int32_t)(count - 1 - i);
    }
    return HX_OK;
}

void hx_pages_free(hx_pages *pages) {
    free(pages->lengths);
    free(pages->tables);
    free(pages->free_pages);
}

void hx_pages_resize(hx_pages *pages, int64_t sequence, int64_t length) {
    int32_t *table = pages->tables + sequence * pages->per_sequence;
    int64_t held = hx_pages_for(pages->lengths[sequence]);
    while (held < hx_pages_for(length)) {
        table[held++] = pages->free_pages[--pages->free_count];
    }
    while (held > hx_pages_for(length)) {
        pages->free_pages[pages->free_count++] = table[--held];
    }
    pages->lengths[sequence] = length;
}
