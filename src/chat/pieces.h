/* The output of a reply's parser: a queue of pieces, with stop strings applied to the content. */
#ifndef HX_CHAT_PIECES_H
#define HX_CHAT_PIECES_H

#include <string.h>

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

#define HX_NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

static inline bool hx_byte_is_in(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static inline bool hx_byte_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* The answer to a question that may need more of the reply. */
typedef enum hx_verdict { HX_NO, HX_YES, HX_UNDECIDED } hx_verdict;

static inline hx_verdict hx_verdict_of(bool truth) {
    return truth ? HX_YES : HX_NO;
}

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
