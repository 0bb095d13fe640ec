#include "format/codebooks.h"

#include <pthread.h>

static _Alignas(64) hx_codebooks books;

static void fill(void) {
    hx_expand_codebooks(&books);
}

const uint32_t *hx_codebook_entries(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill);
    return books.entries;
}
