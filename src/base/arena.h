/* A bump allocator: carves one buffer into aligned pieces. */
#ifndef HX_BASE_ARENA_H
#define HX_BASE_ARENA_H

#include <stddef.h>

enum { HX_ALIGNMENT = 256 };

/* Past the capacity it gives NULL but goes on counting, so that `used` always tells the size
 * needed: the code that lays a buffer out also measures it. */
typedef struct hx_arena {
    char *base;
    size_t capacity;
    size_t used;
} hx_arena;

static inline void *hx_arena_take(hx_arena *arena, size_t bytes) {
    const size_t start = arena->used;
    arena->used += (bytes + HX_ALIGNMENT - 1) / HX_ALIGNMENT * HX_ALIGNMENT;
    return arena->base && arena->used <= arena->capacity ? arena->base + start : NULL;
}

#define HX_ARENA_ARRAY(arena, type, count)                                                         \
    ((type *)hx_arena_take((arena), sizeof(type) * (size_t)(count)))

#endif
