/* The messages of a terminal chat. */
#ifndef HX_CLI_TRANSCRIPT_H
#define HX_CLI_TRANSCRIPT_H

#include "base/status.h"
#include "hexpert/engine.h"

typedef struct hx_message {
    char *text;
    size_t length;
} hx_message;

/* Start it zeroed, but for the first two fields, which it does not own. */
typedef struct hx_transcript {
    const char *system; /* or NULL */
    const char *effort; /* likewise */

    hx_message *messages; /* the user's and the assistant's in turn */
    int64_t count;
} hx_transcript;

/* Takes the text over, and frees it if it fails. */
hx_status hx_transcript_add(hx_transcript *t, hx_message message);

/* Removes the messages from `first` up to `end`. */
void hx_transcript_remove(hx_transcript *t, int64_t first, int64_t end);

void hx_transcript_free(hx_transcript *t);

/* Leaves out the messages before `first`, which is even. */
hx_status hx_transcript_prompt(const hx_transcript *t, int64_t first, const hx_chat *chat,
                               hx_prompt **prompt);

#endif
