#include "chat/pieces.h"

#include <string.h>

typedef struct hx_span {
    hx_piece kind;
    int64_t start, length;
} span;

void hx_bytes_add(hx_heap *h, hx_bytes *bytes, const char *data, int64_t length) {
    bytes->data =
        hx_grow(h, bytes->data, bytes->length, bytes->length + length + 1, &bytes->capacity, 1);
    if (length > 0) {
        memcpy(bytes->data + bytes->length, data, (size_t)length);
    }
    bytes->length += length;
    bytes->data[bytes->length] = '\0';
}

void hx_bytes_drop_front(hx_bytes *bytes, int64_t count) {
    if (count > 0) {
        bytes->length -= count;
        memmove(bytes->data, bytes->data + count, (size_t)bytes->length + 1);
    }
}

static void enqueue(hx_pieces *out, hx_piece kind, const char *text, int64_t length) {
    if (length == 0 && kind != HX_PIECE_END) {
        return;
    }
    if (out->taken == out->count) {
        out->taken = out->count = out->text.length = 0;
    }
    if (out->count == 0 || out->spans[out->count - 1].kind != kind || kind == HX_PIECE_CALL) {
        out->spans = hx_grow(out->heap, out->spans, out->count, out->count + 1, &out->capacity,
                             sizeof *out->spans);
        out->spans[out->count++] = (span){kind, out->text.length, 0};
    }
    hx_bytes_add(out->heap, &out->text, text, length);
    out->spans[out->count - 1].length += length;
    out->ended = kind == HX_PIECE_END;
}

static void release_tail(hx_pieces *out, int64_t count) {
    enqueue(out, HX_PIECE_CONTENT, out->tail.data, count);
    hx_bytes_drop_front(&out->tail, count);
}

/* Whether the tail, from `start` on, is a whole stop string, or else the beginning of one. */
static bool tail_matches(const hx_pieces *out, int64_t start, bool whole) {
    const size_t length = (size_t)(out->tail.length - start);
    for (int64_t i = 0; i < out->stop_count; i++) {
        const char *stop = out->stops[i];
        if (stop[0] == out->tail.data[start] && strnlen(stop, length) == length &&
            memcmp(stop, out->tail.data + start, length) == 0 && (!whole || !stop[length])) {
            return true;
        }
    }
    return false;
}

static int64_t first_match(const hx_pieces *out, bool whole) {
    int64_t start = 0;
    while (start < out->tail.length && !tail_matches(out, start, whole)) {
        start++;
    }
    return start;
}

/* A byte at a time, so that the result can't depend on how the text was cut into tokens. */
static void add_content(hx_pieces *out, char byte) {
    hx_bytes_add(out->heap, &out->tail, &byte, 1);
    const int64_t stop = first_match(out, true);
    if (stop < out->tail.length) {
        release_tail(out, stop);
        enqueue(out, HX_PIECE_END, "", 0);
    } else {
        release_tail(out, first_match(out, false));
    }
}

void hx_pieces_add(hx_pieces *out, hx_piece kind, const char *text, int64_t length) {
    if (kind == HX_PIECE_CONTENT) {
        for (int64_t i = 0; i < length && !out->ended; i++) {
            add_content(out, text[i]);
        }
    } else if (!out->ended) {
        release_tail(out, out->tail.length);
        enqueue(out, kind, text, length);
    }
}

hx_piece hx_pieces_next(hx_pieces *out, const char **text, size_t *length) {
    if (out->taken == out->count) {
        *text = "";
        *length = 0;
        return HX_PIECE_NONE;
    }
    const span *next = &out->spans[out->taken++];
    *text = out->text.data + next->start;
    *length = (size_t)next->length;
    return next->kind;
}
