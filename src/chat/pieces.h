/* The output of a reply's parser: a queue of pieces, with stop strings applied to the content. */
#ifndef HX_CHAT_PIECES_H
#define HX_CHAT_PIECES_H

#include "hexpert/engine.h"
#include "template/heap.h"

/* Growing bytes on a heap. Once there are any, a NUL follows them. */
typedef struct hx_bytes {
    char *data;
    int64_t length;
    int64_t capacity;
} hx_bytes;

void hx_bytes_add(hx_heap *h, hx_bytes *bytes, const char *data, int64_t length);
void hx_bytes_drop_front(hx_bytes *bytes, int64_t count);

/* Start it zeroed, but for `heap` and the stops. */
typedef struct hx_pieces {
    hx_heap *heap;
    const char **stops;
    int64_t stop_count;
    bool ended;

    hx_bytes tail; /* content that may be the start of a stop string */
    hx_bytes text;
    struct hx_span *spans;
    int64_t count, capacity, taken;
} hx_pieces;

/* Does nothing once the reply has ended. */
void hx_pieces_add(hx_pieces *out, hx_piece kind, const char *text, int64_t length);

hx_piece hx_pieces_next(hx_pieces *out, const char **text, size_t *length);

#endif
