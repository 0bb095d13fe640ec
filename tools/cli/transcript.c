#include "cli/transcript.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

hx_status hx_transcript_add(hx_transcript *t, hx_message message) {
    hx_message *grown = realloc(t->messages, (size_t)(t->count + 1) * sizeof *grown);
    if (!grown) {
        free(message.text);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the conversation");
    }
    t->messages = grown;
    t->messages[t->count++] = message;
    return HX_OK;
}

void hx_transcript_remove(hx_transcript *t, int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) {
        free(t->messages[i].text);
    }
    for (int64_t i = end; i < t->count; i++) {
        t->messages[first + i - end] = t->messages[i];
    }
    t->count -= end - first;
}

void hx_transcript_free(hx_transcript *t) {
    hx_transcript_remove(t, 0, t->count);
    free(t->messages);
}

/* Not through Jansson, which would refuse a text for one byte that is not UTF-8. */
static void write_message(FILE *out, const char *role, const char *text, size_t length) {
    fprintf(out, "{\"role\":\"%s\",\"content\":\"", role);
    for (size_t i = 0; i < length; i++) {
        const unsigned char byte = (unsigned char)text[i];
        fprintf(out, byte < ' ' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
    }
    fputs("\"}", out);
}

hx_status hx_transcript_prompt(const hx_transcript *t, int64_t first, const hx_chat *chat,
                               hx_prompt **prompt) {
    char *json = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&json, &length);
    if (!out) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the conversation");
    }
    fputc('{', out);
    if (t->effort) {
        fprintf(out, "\"reasoning_effort\":\"%s\",", t->effort);
    }
    fputs("\"messages\":[", out);
    if (t->system) {
        write_message(out, "system", t->system, strlen(t->system));
    }
    for (int64_t i = first; i < t->count; i++) {
        fputs(i > first || t->system ? "," : "", out);
        write_message(out, i % 2 ? "assistant" : "user", t->messages[i].text,
                      t->messages[i].length);
    }
    fputs("]}", out);
    const hx_status status = fclose(out) == 0
                                 ? hx_prompt_create(chat, json, length, prompt)
                                 : HX_FAIL(HX_ERROR_MEMORY, "no memory for the conversation");
    free(json);
    return status;
}
