/* The lines of a terminal chat that are for the program, such as /clear. */
#ifndef HX_CLI_CHAT_COMMANDS_H
#define HX_CLI_CHAT_COMMANDS_H

#include "cli/transcript.h"

typedef struct hx_chat_state {
    hx_transcript *transcript;
    char *system; /* from /system, for the caller to free; the transcript points at it */
    bool ended;
} hx_chat_state;

/* Returns false if the line is for the model, as a path or Qwen's /no_think is. */
bool hx_obey_chat_command(hx_chat_state *state, const char *line);

#endif
