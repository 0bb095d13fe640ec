/* A file's tokens, checked, with the tables that look them up. */
#ifndef HX_TEXT_VOCABULARY_H
#define HX_TEXT_VOCABULARY_H

#include "base/status.h"
#include "gguf/gguf.h"
#include "text/alphabet.h"
#include "text/roles.h"

/* Many short strings in one buffer: string i lies between starts[i] and starts[i + 1]. */
typedef struct hx_strings {
    char *data;
    uint32_t *starts;
} hx_strings;

static inline hx_gguf_text hx_string_at(const hx_strings *strings, int32_t index) {
    const uint32_t start = strings->starts[index];
    return (hx_gguf_text){strings->data + start, strings->starts[index + 1] - start};
}

/* Two neighbours may join into `token`. The lowest cost goes first. */
typedef struct hx_merge {
    int32_t token;
    float cost;
} hx_merge;

typedef struct hx_vocabulary {
    bool byte_level;   /* BPE over bytes; otherwise over characters, as in SentencePiece */
    bool lists_merges; /* otherwise tokens have scores */
    int32_t size;
    hx_strings spellings; /* as the file has them */
    hx_strings bytes;     /* what they stand for */
    int32_t *kinds;
    hx_roles roles;
    float *scores;            /* of SentencePiece */
    int32_t byte_tokens[256]; /* -1 for a byte that has none */

    /* Open-addressed hash tables. The seed is random, so that no file can make them slow. */
    uint64_t seed;
    int32_t *token_slots;
    size_t token_mask;
    struct hx_merge_slot *merge_slots;
    size_t merge_mask;
} hx_vocabulary;

/* Fills a zeroed vocabulary, which the caller frees even if this fails. */
hx_status hx_vocabulary_load(hx_vocabulary *vocabulary, const hx_gguf *file);
void hx_vocabulary_free(hx_vocabulary *vocabulary);

static inline bool hx_is_gemma(const hx_vocabulary *vocabulary) {
    return vocabulary->lists_merges && !vocabulary->byte_level;
}

/* Whether a token may come from ordinary text. */
static inline bool hx_vocabulary_is_text(const hx_vocabulary *vocabulary, int32_t token) {
    const int32_t kind = vocabulary->kinds[token];
    return kind == HX_TOKEN_NORMAL || kind == HX_TOKEN_ADDED;
}

/* The token that ordinary text with this spelling gives, or -1. */
int32_t hx_vocabulary_find(const hx_vocabulary *vocabulary, const char *spelling, size_t length);

/* The listed merge of two tokens. Its token is -1 if there is none. */
hx_merge hx_vocabulary_find_merge(const hx_vocabulary *vocabulary, int32_t left, int32_t right);

#endif
