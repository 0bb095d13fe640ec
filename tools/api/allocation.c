#include "api/allocation.h"

#include <event2/event.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/queue.h>

static _Thread_local bool allocation_has_failed;

static void *noted(void *memory) {
    allocation_has_failed |= !memory;
    return memory;
}

void *hx_watched_alloc(size_t bytes) {
    return noted(calloc(1, bytes));
}

bool hx_fault_if_out_of_memory(hx_fault *fault) {
    const bool has_failed = allocation_has_failed;
    allocation_has_failed = false;
    if (has_failed) {
        *fault = (hx_fault){0};
        hx_fault_set(fault, 503, NULL, "the server is out of memory");
    }
    return has_failed;
}

/* ---- Jansson -------------------------------------------------------------------------------- */

/* Jansson 2.14's lexer goes on after an allocation has failed, and then reads past its buffer. So a
 * parse lists the blocks that it takes, and a failure jumps out of it and frees them. */
typedef struct block {
    _Alignas(max_align_t) LIST_ENTRY(block) link;
} block;

static _Thread_local jmp_buf *way_out;
static _Thread_local LIST_HEAD(, block) blocks_of_parse;

static void *alloc_for_json(size_t bytes) {
    block *taken = noted(malloc(sizeof *taken + bytes));
    if (way_out && !taken) {
        longjmp(*way_out, 1);
    }
    if (way_out) {
        LIST_INSERT_HEAD(&blocks_of_parse, taken, link);
    }
    return taken ? taken + 1 : NULL;
}

/* A parse frees only blocks of its own. */
static void free_for_json(void *memory) {
    block *taken = (block *)memory - 1;
    if (way_out) {
        LIST_REMOVE(taken, link);
    }
    free(taken);
}

json_t *hx_parse_json(const char *text, size_t length, json_error_t *error) {
    jmp_buf here;
    LIST_INIT(&blocks_of_parse);
    if (setjmp(here) != 0) {
        way_out = NULL;
        for (block *taken = LIST_FIRST(&blocks_of_parse), *next; taken; taken = next) {
            next = LIST_NEXT(taken, link);
            free(taken);
        }
        return NULL;
    }
    way_out = &here;
    json_t *json = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL, error);
    way_out = NULL;
    return json;
}

/* ---- libevent ------------------------------------------------------------------------------- */

static void *alloc_for_events(size_t bytes) {
    return noted(malloc(bytes));
}

static void *realloc_for_events(void *memory, size_t bytes) {
    return noted(realloc(memory, bytes));
}

void hx_watch_allocations(void) {
    json_set_alloc_funcs(alloc_for_json, free_for_json);
    event_set_mem_functions(alloc_for_events, realloc_for_events, free);
}
