#include "api/logprobs.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_SHOWN_BYTES = 256 };

/* A chat's entries take the first list. Text completions have the older layout, of four. */
enum { TOKENS, VALUES, TOPS, OFFSETS, OF_PROMPT };

/* What OpenAI reports for a token that has no chance. */
static const double LEAST_LOGPROB = -9999;

static json_t *value_json(hx_logprob logprob) {
    return json_real(fmax(logprob.value, LEAST_LOGPROB));
}

static const char *bytes_of(const hx_choice *choice, int32_t token, size_t *length) {
    return hx_token_text(choice->request->service->model, token, length);
}

/* A token that is only part of a character is spelled as OpenAI spells it: bytes:\xe2\x82. */
static json_t *token_json(const hx_choice *choice, int32_t token) {
    size_t length = 0;
    const char *bytes = bytes_of(choice, token, &length);
    json_t *whole = json_stringn(bytes, length);
    char spelled[4 * MAX_SHOWN_BYTES + 8] = "bytes:";
    for (size_t i = 0; !whole && i < length && i < MAX_SHOWN_BYTES; i++) {
        snprintf(spelled + strlen("bytes:") + 4 * i, 5, "\\x%02x", (unsigned char)bytes[i]);
    }
    return whole ? whole : json_string(spelled);
}

static json_t *chat_entry(const hx_choice *choice, hx_logprob logprob) {
    size_t length = 0;
    const char *text = bytes_of(choice, logprob.token, &length);
    json_t *bytes = json_array();
    for (size_t i = 0; i < length; i++) {
        json_array_append_new(bytes, json_integer((unsigned char)text[i]));
    }
    return json_pack("{s:o, s:o, s:o}", "token", token_json(choice, logprob.token), "logprob",
                     value_json(logprob), "bytes", bytes);
}

void hx_add_chat_logprobs(hx_choice *choice, const hx_logprob *logprobs) {
    json_t *entry = chat_entry(choice, logprobs[0]);
    json_t *top = json_array();
    for (int64_t rank = 1; rank <= choice->request->form.top_logprobs; rank++) {
        json_array_append_new(top, chat_entry(choice, logprobs[rank]));
    }
    json_object_set_new(entry, "top_logprobs", top);
    hx_json_list_add(&choice->lists[TOKENS], entry);
}

/* Of tokens with the same text, the likeliest counts. */
static json_t *top_by_text(const hx_choice *choice, const hx_logprob *logprobs) {
    json_t *top = json_object();
    for (int64_t rank = choice->request->form.top_logprobs; rank >= 1; rank--) {
        json_t *text = token_json(choice, logprobs[rank].token);
        json_object_set_new(top, json_string_value(text), value_json(logprobs[rank]));
        json_decref(text);
    }
    return top;
}

void hx_add_text_logprobs(hx_choice *choice, int32_t token, const hx_logprob *logprobs) {
    hx_json_list_add(&choice->lists[TOKENS], token_json(choice, token));
    hx_json_list_add(&choice->lists[VALUES], logprobs ? value_json(logprobs[0]) : json_null());
    hx_json_list_add(&choice->lists[TOPS], logprobs ? top_by_text(choice, logprobs) : json_null());
    hx_json_list_add(&choice->lists[OFFSETS], json_integer(choice->characters));
    size_t length = 0;
    const char *bytes = bytes_of(choice, token, &length);
    for (size_t i = 0; i < length; i++) {
        choice->characters += (bytes[i] & 0xc0) != 0x80;
    }
}

/* By token id. The prompt's own has a rank only if it is among the likeliest. */
void hx_add_prompt_logprobs(hx_choice *choice, const hx_logprob *logprobs) {
    json_t *entry = logprobs ? json_object() : json_null();
    for (int64_t rank = 0; logprobs && rank <= choice->request->form.prompt_logprobs; rank++) {
        char id[16];
        snprintf(id, sizeof id, "%d", logprobs[rank].token);
        json_object_set_new(entry, id,
                            json_pack("{s:o, s:o?, s:o}", "logprob", value_json(logprobs[rank]),
                                      "rank", rank > 0 ? json_integer(rank) : NULL, "decoded_token",
                                      token_json(choice, logprobs[rank].token)));
    }
    hx_json_list_add(&choice->lists[OF_PROMPT], entry);
}

void hx_write_chat_logprobs(hx_choice *choice) {
    struct evbuffer *out = choice->request->out;
    evbuffer_add_printf(out, "{\"content\":");
    hx_write_list(out, &choice->lists[TOKENS]);
    evbuffer_add_printf(out, ",\"refusal\":null}");
}

void hx_write_text_logprobs(hx_choice *choice) {
    static const char *const NAMES[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    struct evbuffer *out = choice->request->out;
    for (int list = TOKENS; list <= OFFSETS; list++) {
        evbuffer_add_printf(out, "%c\"%s\":", list == TOKENS ? '{' : ',', NAMES[list]);
        hx_write_list(out, &choice->lists[list]);
    }
    evbuffer_add_printf(out, "}");
}

void hx_write_prompt_logprobs(hx_choice *choice) {
    hx_write_list(choice->request->out, &choice->lists[OF_PROMPT]);
}
