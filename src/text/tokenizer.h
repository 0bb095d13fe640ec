/* Text to tokens and back, with the vocabulary that a GGUF file holds. */
#ifndef HX_TEXT_TOKENIZER_H
#define HX_TEXT_TOKENIZER_H

#include <stdatomic.h>

#include "base/status.h"

struct hx_gguf;

/* It never changes once loaded, so threads may share one. */
typedef struct hx_tokenizer hx_tokenizer;

enum {
    /* Start with the beginning-of-sequence token, if the file says that the model wants one. */
    HX_ENCODE_BOS = 1,
    /* Read the spelling of a control token, such as <|im_end|>, as that token and not as text. */
    HX_ENCODE_CONTROL = 2,
    /* The text goes on from another, so no space is put before it. */
    HX_ENCODE_MIDDLE = 4,
};

/* What may stop encoding early. 0 and NULL stop nothing. */
typedef struct hx_text_bounds {
    size_t tokens;  /* HX_ERROR_FULL, as soon as the count is sure to pass it */
    size_t symbols; /* of one word, whose merges take some 80 bytes for each */
    const atomic_bool *cancelled;
} hx_text_bounds;

/* A growing list of ids. Start it zeroed; the owner frees `ids`, also after a failure. */
typedef struct hx_token_list {
    int32_t *ids;
    size_t count;
    size_t capacity;
    hx_text_bounds most;
    size_t needed; /* after HX_ERROR_FULL: a lower bound on the whole count */
} hx_token_list;

/* Copies what it needs: the file may be closed afterwards. */
hx_status hx_tokenizer_load(const struct hx_gguf *file, hx_tokenizer **tokenizer);
void hx_tokenizer_free(hx_tokenizer *tokenizer);

/* Appends the tokens of `text`, which may hold any bytes, to `tokens`. */
hx_status hx_tokenizer_encode(const hx_tokenizer *tokenizer, const char *text, size_t length,
                              unsigned flags, hx_token_list *tokens);

/* The same for a chat prompt, into an empty list. A control token is read only where `is_own` holds
 * for each of its bytes, and the beginning-of-sequence token is added only if the text lacks it. */
hx_status hx_tokenizer_encode_marked(const hx_tokenizer *tokenizer, const char *text, size_t length,
                                     const bool *is_own, hx_token_list *tokens);

/* Fails as encoding would if `length` more bytes of text can't fit, whatever they are. */
hx_status hx_tokenizer_check_fit(const hx_tokenizer *tokenizer, size_t length,
                                 hx_token_list *tokens);

/* The bytes that a token stands for, which may be part of a UTF-8 character and have no
 * terminator. A control token gives its spelling; an id outside the vocabulary gives no bytes. */
const char *hx_tokenizer_bytes(const hx_tokenizer *tokenizer, int32_t token, size_t *length);

int32_t hx_tokenizer_size(const hx_tokenizer *tokenizer);

/* The beginning-of-sequence token, or -1 if the vocabulary has none. */
int32_t hx_tokenizer_bos(const hx_tokenizer *tokenizer);

/* Whether HX_ENCODE_BOS has any effect. */
bool hx_tokenizer_adds_bos(const hx_tokenizer *tokenizer);

/* Whether the token is a marker or padding, which is not shown as text. */
bool hx_tokenizer_is_control(const hx_tokenizer *tokenizer, int32_t token);

/* Whether the token ends generation: the end of the text or of a turn. */
bool hx_tokenizer_is_end(const hx_tokenizer *tokenizer, int32_t token);

/* Lists the tokens that are never to be drawn, and counts them. The tokenizer may be NULL. */
int64_t hx_tokenizer_suppressed(const hx_tokenizer *tokenizer, const int32_t **tokens);

#endif
