/* Interning: a hash table that numbers its distinct keys from 0, in the order that they come. */
#ifndef HX_GRAMMAR_INTERN_H
#define HX_GRAMMAR_INTERN_H

#include "template/heap.h"

typedef struct hx_entry {
    const void *key;
    uint32_t size, hash;
    union { /* the caller's; zero at first */
        int64_t number;
        const void *pointer;
    };
} hx_entry;

/* Start it zeroed. */
typedef struct hx_interner {
    hx_entry *entries;
    int64_t count, capacity;
    int32_t *slots;
    int64_t slot_count;
} hx_interner;

/* Gives the key's number, which is the old `count` if it is new. Keys are copied, and their size is
 * a multiple of four bytes. */
int32_t hx_intern(hx_heap *h, hx_interner *table, const void *key, size_t size);

/* Sorts items by their bytes and drops repeats, so that equal sets make equal keys. Gives how many
 * are left. */
int64_t hx_make_set(hx_heap *h, void *items, int64_t count, size_t size);

/* Appends to any struct with `items`, `count` and `capacity`. */
#define HX_PUSH(h, list, ...)                                                                      \
    do {                                                                                           \
        if (!(list)->items || (list)->count >= (list)->capacity) {                                 \
            (list)->items = hx_grow((h), (list)->items, (list)->count, (list)->count + 1,          \
                                    &(list)->capacity, sizeof *(list)->items);                     \
        }                                                                                          \
        (list)->items[(list)->count] = __VA_ARGS__;                                                \
        (list)->count++;                                                                           \
    } while (0)

#define HX_LIST_OF(type)                                                                           \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        int64_t count, capacity;                                                                   \
    }

#endif
