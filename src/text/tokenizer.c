#include "text/tokenizer.h"

#include <stdlib.h>

#include "text/rules.h"

static const char *const end_keys[] = {
    "tokenizer.ggml.eos_token_id",
    "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.eom_token_id",
};

/* Many files name only one of their end tokens in a key. */
static const char *const end_spellings[] = {
    "<|endoftext|>",    "<|end_of_text|>",
    "<|im_end|>",       "<|eot_id|>",
    "<|eom_id|>",       "<|EOT|>",
    "<end_of_turn>",    "<turn|>",
    "<|tool_response>", "<|return|>",
    "<|call|>",         "<|user|>",
    "<|observation|>",  "<｜end▁of▁sentence｜>",
};

static hx_status read_pretokenizer(hx_tokenizer *tokenizer, const hx_gguf *file) {
    hx_gguf_text name = {0};
    HX_TRY(hx_gguf_get_text(file, "tokenizer.ggml.pre", HX_GGUF_OPTIONAL, &name));
    if (!name.data) {
        return HX_FAIL(HX_ERROR_DATA, "tokenizer.ggml.pre is missing, as in files from before May "
                                      "2024, so words would be split wrongly; convert it again");
    }
    const hx_pretokenizer *pretokenizer = hx_pretokenizer_named(name);
    if (!pretokenizer) {
        hx_set_error("tokenizer.ggml.pre is '%.*s'", HX_GGUF_TEXT_ARGS(name));
        return hx_refuse_pretokenizer();
    }
    tokenizer->adds_bos = pretokenizer->adds_bos;
    tokenizer->nfc = pretokenizer->nfc;
    tokenizer->whole_words = pretokenizer->whole_words;
    HX_TRY(hx_gguf_get_bool(file, HX_KEY_NFC, HX_GGUF_OPTIONAL, &tokenizer->nfc));
    HX_TRY(hx_gguf_get_bool(file, HX_KEY_WHOLE_WORDS, HX_GGUF_OPTIONAL, &tokenizer->whole_words));
    return hx_splitter_create(pretokenizer, &tokenizer->splitter);
}

static hx_status read_space_prefix(hx_tokenizer *tokenizer, const hx_gguf *file) {
    bool prefixed = !tokenizer->vocabulary.lists_merges;
    hx_gguf_text scheme = {0};
    HX_TRY(hx_gguf_get_bool(file, "tokenizer.ggml.add_space_prefix", HX_GGUF_OPTIONAL, &prefixed));
    HX_TRY(hx_gguf_get_text(file, HX_KEY_PREPEND_SCHEME, HX_GGUF_OPTIONAL, &scheme));
    if (!prefixed || !scheme.data) {
        tokenizer->space_prefix = prefixed ? HX_PREFIX_EVERY_STRETCH : HX_PREFIX_NEVER;
    } else if (hx_gguf_text_is(scheme, "always")) {
        tokenizer->space_prefix = HX_PREFIX_EVERY_STRETCH_WITHOUT_ONE;
    } else if (hx_gguf_text_is(scheme, "first")) {
        tokenizer->space_prefix = HX_PREFIX_FIRST_STRETCH_WITHOUT_ONE;
    } else {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_PREPEND_SCHEME " is '%.*s', not always or first",
                       HX_GGUF_TEXT_ARGS(scheme));
    }
    return HX_OK;
}

static bool spaces_part_words(const hx_vocabulary *vocabulary) {
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const hx_gguf_text bytes = hx_string_at(&vocabulary->bytes, id);
        for (size_t i = 1; i < bytes.length && hx_vocabulary_is_text(vocabulary, id); i++) {
            if (bytes.data[i] == ' ' && bytes.data[i - 1] != ' ') {
                return false;
            }
        }
    }
    return true;
}

/* `usual` is the id that SentencePiece vocabularies have for it, if the file does not say. */
static hx_status read_token_id(const hx_tokenizer *tokenizer, const hx_gguf *file, const char *key,
                               int32_t usual, int32_t *token) {
    const hx_vocabulary *vocabulary = &tokenizer->vocabulary;
    int64_t id = vocabulary->lists_merges || usual >= vocabulary->size ? -1 : usual;
    /* Some converters write "none" as an unsigned -1. */
    HX_TRY(hx_gguf_get_int(file, key, HX_GGUF_OPTIONAL, -1, UINT32_MAX, &id));
    if (id >= vocabulary->size && id != UINT32_MAX) {
        return HX_FAIL(HX_ERROR_DATA, "%s is %lld, but there are only %d tokens", key,
                       (long long)id, vocabulary->size);
    }
    *token = id == UINT32_MAX ? -1 : (int32_t)id;
    return HX_OK;
}

static hx_status read_token_ids(hx_tokenizer *tokenizer, const hx_gguf *file) {
    _Static_assert(HX_COUNT_OF(end_keys) == HX_COUNT_OF(tokenizer->ends), "one id for each key");
    HX_TRY(
        read_token_id(tokenizer, file, "tokenizer.ggml.unknown_token_id", 0, &tokenizer->unknown));
    HX_TRY(read_token_id(tokenizer, file, "tokenizer.ggml.bos_token_id", 1, &tokenizer->bos));
    for (size_t i = 0; i < HX_COUNT_OF(end_keys); i++) {
        HX_TRY(read_token_id(tokenizer, file, end_keys[i], i == 0 ? 2 : -1, &tokenizer->ends[i]));
    }
    const char *key = "tokenizer.ggml.add_bos_token";
    tokenizer->adds_bos = tokenizer->adds_bos && tokenizer->bos >= 0;
    HX_TRY(hx_gguf_get_bool(file, key, HX_GGUF_OPTIONAL, &tokenizer->adds_bos));
    if (tokenizer->adds_bos && tokenizer->bos < 0) {
        return HX_FAIL(HX_ERROR_DATA, "%s is set, but tokenizer.ggml.bos_token_id is missing", key);
    }
    return HX_OK;
}

static size_t longest_token(const hx_vocabulary *vocabulary) {
    int64_t longest = 4; /* the unknown token stands for any character */
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const hx_strings *text =
            vocabulary->byte_level ? &vocabulary->bytes : &vocabulary->spellings;
        longest = hx_max(longest, (int64_t)hx_string_at(text, id).length);
    }
    return (size_t)longest;
}

static hx_status read_tokenizer(hx_tokenizer *tokenizer, const hx_gguf *file) {
    HX_TRY(hx_vocabulary_load(&tokenizer->vocabulary, file));
    if (tokenizer->vocabulary.byte_level) {
        HX_TRY(read_pretokenizer(tokenizer, file));
    } else {
        tokenizer->adds_bos = true;
        tokenizer->spaces_part_words = spaces_part_words(&tokenizer->vocabulary);
        HX_TRY(read_space_prefix(tokenizer, file));
    }
    HX_TRY(read_token_ids(tokenizer, file));
    tokenizer->longest_token = longest_token(&tokenizer->vocabulary);
    return hx_literals_collect(&tokenizer->literals, &tokenizer->vocabulary);
}

hx_status hx_tokenizer_load(const hx_gguf *file, hx_tokenizer **tokenizer) {
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while loading the tokenizer");
    }
    const hx_status status = read_tokenizer(*tokenizer, file);
    if (status != HX_OK) {
        hx_tokenizer_free(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void hx_tokenizer_free(hx_tokenizer *tokenizer) {
    if (!tokenizer) {
        return;
    }
    hx_splitter_destroy(tokenizer->splitter);
    free(tokenizer->literals.sorted);
    hx_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer);
}

static bool has_token(const hx_tokenizer *tokenizer, int32_t token) {
    return token >= 0 && token < tokenizer->vocabulary.size;
}

const char *hx_tokenizer_bytes(const hx_tokenizer *tokenizer, int32_t token, size_t *length) {
    const hx_gguf_text bytes = has_token(tokenizer, token)
                                   ? hx_string_at(&tokenizer->vocabulary.bytes, token)
                                   : (hx_gguf_text){"", 0};
    *length = bytes.length;
    return bytes.data;
}

int32_t hx_tokenizer_size(const hx_tokenizer *tokenizer) {
    return tokenizer->vocabulary.size;
}

int32_t hx_tokenizer_bos(const hx_tokenizer *tokenizer) {
    return tokenizer->bos;
}

bool hx_tokenizer_adds_bos(const hx_tokenizer *tokenizer) {
    return tokenizer->adds_bos;
}

bool hx_tokenizer_is_control(const hx_tokenizer *tokenizer, int32_t token) {
    return has_token(tokenizer, token) && !hx_vocabulary_is_text(&tokenizer->vocabulary, token) &&
           tokenizer->vocabulary.kinds[token] != HX_TOKEN_BYTE;
}

bool hx_tokenizer_is_end(const hx_tokenizer *tokenizer, int32_t token) {
    if (!has_token(tokenizer, token)) {
        return false;
    }
    for (size_t i = 0; i < HX_COUNT_OF(tokenizer->ends); i++) {
        if (token == tokenizer->ends[i]) {
            return true;
        }
    }
    const hx_gguf_text spelling = hx_string_at(&tokenizer->vocabulary.spellings, token);
    for (size_t i = 0; i < HX_COUNT_OF(end_spellings); i++) {
        if (hx_gguf_text_is(spelling, end_spellings[i])) {
            return true;
        }
    }
    return false;
}
