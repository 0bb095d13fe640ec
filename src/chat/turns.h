/* A conversation on its way from OpenAI's messages to a template's: it is read, reshaped so that
 * the template loses none of its text, and written. All of it runs inside hx_heap_run(). */
#ifndef HX_CHAT_TURNS_H
#define HX_CHAT_TURNS_H

#include "chat/dialect.h"

typedef enum hx_speaker {
    HX_SPEAKER_SYSTEM,
    HX_SPEAKER_USER,
    HX_SPEAKER_ASSISTANT,
    HX_SPEAKER_TOOL
} hx_speaker;

typedef struct hx_call {
    hx_value id, name;
    hx_value arguments; /* a dict */
} hx_call;

typedef struct hx_turn {
    hx_speaker role;
    hx_str content, reasoning;
    hx_value name;
    hx_value call_id; /* that a tool result answers */
    const hx_call *calls;
    int64_t call_count;
} hx_turn;

typedef struct hx_turns {
    hx_turn *items;
    int64_t count, capacity;
} hx_turns;

hx_turns hx_read_turns(hx_heap *h, hx_value messages);

/* A lower bound on the characters that any template renders for these messages. */
int64_t hx_least_text(hx_value messages);

/* `preamble` is added to the system prompt. */
hx_turns hx_reshape_turns(hx_heap *h, const hx_habits *habits, hx_turns given, hx_str preamble);

hx_value hx_write_turns(hx_heap *h, const hx_dialect *dialect, hx_turns turns);

/* Leaves out the separator if either text is empty. */
hx_str hx_joined(hx_heap *h, hx_str first, const char *separator, hx_str second);

#endif
