#include "text/tokenizer.h"

#include <stdlib.h>

#include "text/rules.h"

/* Ollama's files of these two families don't name theirs. Gives `stated` for any other. */
static hx_gguf_text implied_pretokenizer(const hx_vocabulary *vocabulary, hx_gguf_text stated) {
    static const struct {
        int32_t token;
        const char *spelling, *name;
    } SIGNS[] = {{128006, "<|start_header_id|>", "llama-bpe"}, {200005, "<|channel|>", "gpt-4o"}};
    for (size_t i = 0; i < HX_COUNT_OF(SIGNS); i++) {
        if (SIGNS[i].token < vocabulary->size &&
            hx_gguf_text_is(hx_string_at(&vocabulary->spellings, SIGNS[i].token),
                            SIGNS[i].spelling)) {
            return (hx_gguf_text){SIGNS[i].name, strlen(SIGNS[i].name)};
        }
    }
    return stated;
}

static hx_status read_pretokenizer(hx_tokenizer *tokenizer, const hx_gguf *file) {
    hx_gguf_text name = {0};
    HX_TRY(hx_gguf_get_text(file, HX_KEY_PRETOKENIZER, HX_GGUF_OPTIONAL, &name));
    if (!name.data || hx_gguf_text_is(name, "default")) {
        name = implied_pretokenizer(&tokenizer->vocabulary, name);
    }
    if (!name.data) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_PRETOKENIZER
                       " is missing, as in files from before May "
                       "2024, so words would be split wrongly; convert it again");
    }
    const hx_pretokenizer *pretokenizer = hx_pretokenizer_named(name);
    if (!pretokenizer) {
        hx_set_error(HX_KEY_PRETOKENIZER " is '%.*s'", HX_GGUF_TEXT_ARGS(name));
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
    HX_TRY(hx_gguf_get_bool(file, HX_KEY_ADDS_SPACE, HX_GGUF_OPTIONAL, &prefixed));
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

/* Published files of Gemma 4 say that it needs no BOS, and it writes nonsense without one. */
static hx_status read_adds_bos(hx_tokenizer *tokenizer, const hx_gguf *file) {
    const bool has_bos = tokenizer->vocabulary.roles.bos >= 0;
    tokenizer->adds_bos = tokenizer->adds_bos && has_bos;
    HX_TRY(hx_gguf_get_bool(file, HX_KEY_ADDS_BOS, HX_GGUF_OPTIONAL, &tokenizer->adds_bos));
    if (tokenizer->adds_bos && !has_bos) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_ADDS_BOS " is set, but " HX_KEY_BOS_ID " is missing");
    }
    tokenizer->adds_bos |= has_bos && hx_is_gemma(&tokenizer->vocabulary);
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
    HX_TRY(read_adds_bos(tokenizer, file));
    HX_TRY(hx_gguf_check_unchanged(file));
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
    return tokenizer->vocabulary.roles.bos;
}

bool hx_tokenizer_adds_bos(const hx_tokenizer *tokenizer) {
    return tokenizer->adds_bos;
}

bool hx_tokenizer_is_control(const hx_tokenizer *tokenizer, int32_t token) {
    return has_token(tokenizer, token) && !hx_vocabulary_is_text(&tokenizer->vocabulary, token) &&
           tokenizer->vocabulary.kinds[token] != HX_TOKEN_BYTE;
}

bool hx_tokenizer_is_end(const hx_tokenizer *tokenizer, int32_t token) {
    return has_token(tokenizer, token) && tokenizer->vocabulary.roles.is_end[token];
}

int64_t hx_tokenizer_suppressed(const hx_tokenizer *tokenizer, const int32_t **tokens) {
    *tokens = tokenizer ? tokenizer->vocabulary.roles.suppressed : NULL;
    return tokenizer ? tokenizer->vocabulary.roles.suppressed_count : 0;
}
