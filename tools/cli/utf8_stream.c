#include "cli/utf8_stream.h"

#include <stdbool.h>

static const char REPLACEMENT[] = "\xef\xbf\xbd";

/* 0 for a byte that starts no character. */
static size_t character_length(unsigned char first) {
    if (first < 0xc2 || first > 0xf4) {
        return first < 0x80;
    }
    return 2 + (size_t)(first >= 0xe0) + (size_t)(first >= 0xf0);
}

/* The narrower ranges rule out overlong forms, surrogates, and code points past U+10FFFF. */
static bool continues(const hx_utf8_stream *stream, unsigned char byte) {
    const int first = stream->count == 1 ? stream->held[0] : 0;
    const int low = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
    const int high = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
    return byte >= low && byte <= high;
}

void hx_utf8_finish(hx_utf8_stream *stream) {
    if (stream->count > 0) {
        fputs(REPLACEMENT, stream->file);
        stream->count = 0;
    }
}

void hx_utf8_write(hx_utf8_stream *stream, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) {
        const unsigned char byte = (unsigned char)bytes[i];
        if (!continues(stream, byte)) {
            hx_utf8_finish(stream);
        }
        stream->held[stream->count++] = byte;
        const size_t whole = character_length(stream->held[0]);
        if (whole == 0) {
            hx_utf8_finish(stream);
        } else if (stream->count == whole) {
            fwrite(stream->held, 1, whole, stream->file);
            stream->count = 0;
        }
    }
}
