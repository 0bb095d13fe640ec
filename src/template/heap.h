/* The memory and the budgets of one piece of template work.
 *
 * Nothing in a heap is freed before the whole heap is. So a failure, however deep, jumps straight
 * back to hx_heap_run(), and the interpreter's functions return values and not statuses. */
#ifndef HX_TEMPLATE_HEAP_H
#define HX_TEMPLATE_HEAP_H

#include <setjmp.h>
#include <stdatomic.h>

#include "base/status.h"

typedef struct hx_limits {
    int64_t steps;
    int64_t depth;
    int64_t characters; /* of any one string, the output included */
    int64_t bytes;
} hx_limits;

extern const hx_limits hx_template_limits;

/* Start it zeroed, but for `limits`. The next two fields are optional. */
typedef struct hx_heap {
    hx_limits limits;
    hx_status at_limit;           /* of steps or bytes, in place of HX_ERROR_DATA */
    const atomic_bool *cancelled; /* is looked at whenever the heap grows */

    int64_t steps, depth, bytes;
    int line; /* of the template, for messages; 0 outside one */

    /* The latest long string that was joined, which the next join may extend in place. */
    struct {
        void *chars;
        int64_t length, capacity;
    } joined;

    struct hx_heap_block *blocks;
    char *free_space;
    size_t free_bytes;
    jmp_buf *escape;
    hx_status failure;
} hx_heap;

/* Calls `work` in the C locale, and gives the status of its failure, if any. Calls may nest. */
hx_status hx_heap_run(hx_heap *h, void (*work)(hx_heap *h, void *context), void *context);

/* A nested run whose failure with HX_ERROR_DATA is no failure of the outer one. Says whether `work`
 * succeeded. */
bool hx_heap_try(hx_heap *h, void (*work)(hx_heap *h, void *context), void *context);

void hx_heap_free(hx_heap *h);

/* Fails with HX_ERROR_DATA, or after a nested run has failed, with the status of that. */
_Noreturn void hx_raise(hx_heap *h, const char *format, ...) __attribute__((format(printf, 2, 3)));
_Noreturn void hx_raise_no_memory(hx_heap *h);

/* Gives uninitialized memory. */
void *hx_take(hx_heap *h, int64_t count, size_t size) __attribute__((returns_nonnull));

#define HX_NEW(h, type) ((type *)hx_take((h), 1, sizeof(type)))

/* Gives an array with room for `needed` items, which holds the `count` items of `items`. */
void *hx_grow(hx_heap *h, void *items, int64_t count, int64_t needed, int64_t *capacity,
              size_t size) __attribute__((returns_nonnull));

/* Counts work that allocates nothing, and so would meet no other limit. */
void hx_spend(hx_heap *h, int64_t steps);

void hx_descend(hx_heap *h);

static inline void hx_ascend(hx_heap *h) {
    h->depth--;
}

#endif
