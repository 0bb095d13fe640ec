#include "template/heap.h"

#include <inttypes.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 << 10, ALIGNMENT = 8 };

#ifdef __has_feature
#define HAS_FEATURE(feature) __has_feature(feature)
#else
#define HAS_FEATURE(feature) 0
#endif

/* AddressSanitizer sees an overrun only past a whole block, so there each piece gets its own. */
#if defined(__SANITIZE_ADDRESS__) || HAS_FEATURE(address_sanitizer)
enum { LARGEST_SHARED_PIECE = 0 };
#else
enum { LARGEST_SHARED_PIECE = BLOCK_BYTES / 8 };
#endif

const hx_limits hx_template_limits = {
    .steps = 100000000,
    .depth = 256,
    .characters = 32 << 20,
    .bytes = 1 << 30,
};

typedef struct hx_heap_block {
    struct hx_heap_block *next;
    char bytes[];
} block;

static void run_guarded(hx_heap *h, void (*work)(hx_heap *, void *), void *context) {
    jmp_buf escape;
    h->escape = &escape;
    h->failure = HX_OK;
    if (setjmp(escape) == 0) {
        work(h, context);
        h->failure = HX_OK;
    }
    h->escape = NULL;
}

hx_status hx_heap_run(hx_heap *h, void (*work)(hx_heap *, void *), void *context) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a locale");
    }
    const locale_t callers = uselocale(plain);
    const hx_heap outer = *h;
    run_guarded(h, work, context);
    h->escape = outer.escape;
    h->depth = outer.depth;
    h->line = outer.line;
    uselocale(callers);
    freelocale(plain);
    return h->failure;
}

bool hx_heap_try(hx_heap *h, void (*work)(hx_heap *, void *), void *context) {
    const hx_status status = hx_heap_run(h, work, context);
    if (status != HX_OK && status != HX_ERROR_DATA) {
        h->failure = status;
        longjmp(*h->escape, 1);
    }
    h->failure = HX_OK;
    return status == HX_OK;
}

void hx_heap_free(hx_heap *h) {
    while (h->blocks) {
        block *next = h->blocks->next;
        free(h->blocks);
        h->blocks = next;
    }
    *h = (hx_heap){.limits = h->limits};
}

void hx_raise(hx_heap *h, const char *format, ...) {
    char message[768];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (h->line > 0) {
        hx_set_error("line %d of the chat template: %s", h->line, message);
    } else {
        hx_set_error("%s", message);
    }
    h->failure = h->failure == HX_OK ? HX_ERROR_DATA : h->failure;
    longjmp(*h->escape, 1);
}

void hx_raise_no_memory(hx_heap *h) {
    h->failure = HX_ERROR_MEMORY;
    hx_raise(h, "out of memory");
}

static char *add_block(hx_heap *h, size_t bytes) {
    if (h->cancelled && *h->cancelled) {
        h->failure = HX_ERROR_CANCELLED;
        hx_raise(h, "the work was cancelled");
    }
    block *added = malloc(sizeof *added + bytes);
    if (!added) {
        hx_raise_no_memory(h);
    }
    added->next = h->blocks;
    h->blocks = added;
    return added->bytes;
}

void *hx_take(hx_heap *h, int64_t count, size_t size) {
    if (count > (h->limits.bytes - h->bytes) / (int64_t)size) {
        h->failure = h->at_limit;
        hx_raise(h, "this needs more than the limit of %" PRId64 " MiB of memory",
                 h->limits.bytes >> 20);
    }
    const size_t bytes = (size_t)hx_round_up(hx_max(count * (int64_t)size, 1), ALIGNMENT);
    h->bytes += (int64_t)bytes;
    if (bytes > LARGEST_SHARED_PIECE) {
        return add_block(h, (size_t)count * size);
    }
    if (bytes > h->free_bytes) {
        h->free_space = add_block(h, BLOCK_BYTES);
        h->free_bytes = BLOCK_BYTES;
    }
    h->free_bytes -= bytes;
    return h->free_space + h->free_bytes;
}

void *hx_grow(hx_heap *h, void *items, int64_t count, int64_t needed, int64_t *capacity,
              size_t size) {
    if (items && needed <= *capacity) {
        return items;
    }
    const int64_t room = hx_max(hx_max(needed, 2 * *capacity), 4);
    void *grown = hx_take(h, room, size);
    if (items) {
        memcpy(grown, items, (size_t)count * size);
    }
    *capacity = room;
    return grown;
}

void hx_spend(hx_heap *h, int64_t steps) {
    h->steps += steps;
    if (h->steps > h->limits.steps) {
        h->failure = h->at_limit;
        hx_raise(h, "this takes more than the limit of %" PRId64 " steps", h->limits.steps);
    }
}

void hx_descend(hx_heap *h) {
    hx_spend(h, 1);
    if (++h->depth > h->limits.depth) {
        hx_raise(h, "this nests deeper than the limit of %" PRId64 " levels", h->limits.depth);
    }
}
