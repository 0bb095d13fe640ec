/* Prints bytes that arrive in arbitrary pieces as whole UTF-8 characters. */
#ifndef HX_CLI_UTF8_STREAM_H
#define HX_CLI_UTF8_STREAM_H

#include <stdio.h>

/* Start with `file` set and the rest zero. */
typedef struct hx_utf8_stream {
    FILE *file;
    unsigned char held[4]; /* the start of a character */
    size_t count;
} hx_utf8_stream;

/* What can't be part of a character comes out as U+FFFD. */
void hx_utf8_write(hx_utf8_stream *stream, const char *bytes, size_t length);

/* Gives up on a character that was begun. */
void hx_utf8_finish(hx_utf8_stream *stream);

#endif
