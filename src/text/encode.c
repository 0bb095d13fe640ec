#include <stdlib.h>

#include "text/merge.h"
#include "text/nfc.h"
#include "text/rules.h"

/* Keeps offsets within 32 bits, even after normalizing has tripled the text. */
enum { MAX_TEXT_BYTES = 256 << 20 };

typedef struct encoder {
    const hx_tokenizer *tokenizer;
    const hx_vocabulary *vocabulary;
    hx_token_list *tokens;
    const bool *is_own; /* for each byte, if control tokens may only come from some */
    hx_text_buffer normalized;
    hx_text_buffer spelling;
    hx_text_buffer symbols;
    hx_text_buffer merges;
    bool is_middle;
} encoder;

static hx_status check_room(hx_token_list *list, size_t more) {
    if (list->most.cancelled && *list->most.cancelled) {
        return HX_FAIL(HX_ERROR_CANCELLED, "tokenizing was cancelled");
    }
    if (list->most.tokens == 0 || list->count + more <= list->most.tokens) {
        return HX_OK;
    }
    list->needed = list->count + more;
    return HX_FAIL(HX_ERROR_FULL, "the prompt has at least %zu tokens, and the limit is %zu",
                   list->needed, list->most.tokens);
}

hx_status hx_tokenizer_check_fit(const hx_tokenizer *tokenizer, size_t length,
                                 hx_token_list *tokens) {
    const size_t most_shrinkage = tokenizer->nfc ? 4 : 1;
    return check_room(tokens, length / most_shrinkage / tokenizer->longest_token);
}

static hx_status emit(encoder *e, int32_t token) {
    hx_token_list *list = e->tokens;
    HX_TRY(check_room(list, 1));
    hx_text_buffer ids = {list->ids, list->capacity * sizeof token};
    HX_TRY(hx_text_reserve(&ids, (list->count + 1) * sizeof token));
    list->ids = ids.data;
    list->capacity = ids.capacity / sizeof token;
    list->ids[list->count++] = token;
    return HX_OK;
}

/* Spells a character that is no token in byte tokens, or else as the unknown token. */
static hx_status emit_fallback(encoder *e, const char *bytes, int32_t length) {
    const int32_t *byte_tokens = e->vocabulary->byte_tokens;
    for (int32_t i = 0; i < length; i++) {
        if (byte_tokens[(uint8_t)bytes[i]] < 0) {
            return e->tokenizer->vocabulary.roles.unknown < 0
                       ? HX_OK
                       : emit(e, e->tokenizer->vocabulary.roles.unknown);
        }
    }
    for (int32_t i = 0; i < length; i++) {
        HX_TRY(emit(e, byte_tokens[(uint8_t)bytes[i]]));
    }
    return HX_OK;
}

/* Makes room for the symbols of a word. */
static hx_status reserve_symbols(encoder *e, size_t count) {
    const size_t most = e->tokens->most.symbols;
    HX_REQUIRE(most == 0 || count <= most,
               "the text runs for over %zu characters with no break between words; split it", most);
    return hx_text_reserve(&e->symbols, count * sizeof(hx_symbol));
}

static hx_status merge_and_emit(encoder *e, const char *text, int32_t count) {
    hx_symbol *symbols = e->symbols.data;
    HX_TRY(check_room(e->tokens, (size_t)count / e->tokenizer->longest_token));
    HX_TRY(hx_merge_symbols(e->vocabulary, text, symbols, count, &e->merges));
    for (int32_t i = count > 0 ? 0 : -1; i >= 0; i = symbols[i].next) {
        const hx_symbol *symbol = &symbols[i];
        HX_TRY(symbol->token >= 0 ? emit(e, symbol->token)
                                  : emit_fallback(e, text + symbol->start, symbol->length));
    }
    return HX_OK;
}

/* ---- Byte-level BPE ------------------------------------------------------------------------- */

static int32_t find_whole_word(const hx_vocabulary *vocabulary, hx_gguf_text word) {
    char spelling[HX_MAX_TOKEN_BYTES + 2];
    size_t length = 0;
    for (size_t i = 0; i < word.length; i++) {
        length += hx_spell_byte((uint8_t)word.data[i], spelling + length);
        if (length > HX_MAX_TOKEN_BYTES) {
            return -1;
        }
    }
    return hx_vocabulary_find(vocabulary, spelling, length);
}

static hx_status encode_word(void *context, hx_gguf_text word) {
    encoder *e = context;
    const int32_t whole = e->tokenizer->whole_words ? find_whole_word(e->vocabulary, word) : -1;
    if (whole >= 0) {
        return emit(e, whole);
    }
    HX_TRY(reserve_symbols(e, word.length));
    hx_symbol *symbols = e->symbols.data;
    int32_t count = 0;
    for (size_t i = 0; i < word.length; i++) {
        /* Some vocabularies lack a few control bytes. Hugging Face leaves those out too. */
        const int32_t token = e->vocabulary->byte_tokens[(uint8_t)word.data[i]];
        if (token >= 0) {
            symbols[count++] = (hx_symbol){.token = token, .start = (int32_t)i, .length = 1};
        }
    }
    return merge_and_emit(e, word.data, count);
}

static size_t valid_prefix(const char *text, size_t length) {
    size_t at = 0;
    for (size_t step = 1; at < length && step > 0; at += step) {
        int32_t character = 0;
        step = hx_read_character(text + at, length - at, &character);
    }
    return at;
}

/* The patterns see only valid UTF-8. Any other byte is a word by itself. */
static hx_status encode_byte_level(encoder *e, hx_gguf_text text) {
    for (size_t at = 0; at < text.length;) {
        hx_gguf_text valid = {text.data + at, valid_prefix(text.data + at, text.length - at)};
        if (valid.length == 0) {
            HX_TRY(encode_word(e, (hx_gguf_text){text.data + at++, 1}));
            continue;
        }
        at += valid.length;
        if (e->tokenizer->nfc) {
            HX_TRY(hx_normalize(&valid, &e->normalized));
        }
        HX_TRY(hx_split(e->tokenizer->splitter, valid, encode_word, e));
    }
    return HX_OK;
}

/* ---- SentencePiece -------------------------------------------------------------------------- */

static bool needs_space(hx_space_prefix rule, hx_gguf_text text, bool first) {
    const bool has_one =
        text.data[0] == ' ' || (text.length >= HX_SPACE_MARK_BYTES &&
                                memcmp(text.data, HX_SPACE_MARK, HX_SPACE_MARK_BYTES) == 0);
    return rule == HX_PREFIX_EVERY_STRETCH ||
           (rule == HX_PREFIX_EVERY_STRETCH_WITHOUT_ONE && !has_one) ||
           (rule == HX_PREFIX_FIRST_STRETCH_WITHOUT_ONE && !has_one && first);
}

static size_t spell_spaces(hx_gguf_text text, char *out) {
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] == ' ') {
            memcpy(out + length, HX_SPACE_MARK, HX_SPACE_MARK_BYTES);
            length += HX_SPACE_MARK_BYTES;
        } else {
            out[length++] = text.data[i];
        }
    }
    return length;
}

static hx_status encode_sentencepiece(encoder *e, hx_gguf_text text, bool first) {
    HX_TRY(hx_text_reserve(&e->spelling, (text.length + 1) * HX_SPACE_MARK_BYTES));
    char *spelling = e->spelling.data;
    const hx_gguf_text prefix = {" ", !(first && e->is_middle) &&
                                          needs_space(e->tokenizer->space_prefix, text, first)};
    size_t length = spell_spaces(prefix, spelling);
    length += spell_spaces(text, spelling + length);

    int32_t count = 0;
    bool in_word = false;
    for (size_t at = 0; at < length;) {
        int32_t character = 0;
        const size_t valid = hx_read_character(spelling + at, length - at, &character);
        const size_t step = valid ? valid : 1;
        const bool is_space = valid && character == HX_SPACE_MARK_CHARACTER;
        /* Word by word gives the same tokens, and keeps the heap of merges small. */
        if (is_space && in_word && e->tokenizer->spaces_part_words) {
            HX_TRY(merge_and_emit(e, spelling, count));
            count = 0;
        }
        in_word = !is_space;
        HX_TRY(reserve_symbols(e, (size_t)count + 1));
        hx_symbol *symbols = e->symbols.data;
        symbols[count++] = (hx_symbol){
            .token = hx_vocabulary_find(e->vocabulary, spelling + at, step),
            .start = (int32_t)at,
            .length = (int32_t)step,
        };
        at += step;
    }
    return merge_and_emit(e, spelling, count);
}

/* ---- Whole texts ---------------------------------------------------------------------------- */

static hx_status encode_stretch(encoder *e, const char *text, size_t start, size_t end) {
    if (start == end) {
        return HX_OK;
    }
    const hx_gguf_text stretch = {text + start, end - start};
    return e->vocabulary->byte_level ? encode_byte_level(e, stretch)
                                     : encode_sentencepiece(e, stretch, start == 0);
}

static const hx_literal *literal_at(const encoder *e, const char *text, size_t at, size_t length,
                                    unsigned flags) {
    const hx_literals *literals = &e->tokenizer->literals;
    const hx_literal *found =
        hx_literals_match(literals, text + at, length - at, flags & HX_ENCODE_CONTROL);
    if (found && found->control && e->is_own &&
        memchr(e->is_own + at, false, found->spelling.length)) {
        return hx_literals_match(literals, text + at, length - at, false);
    }
    return found;
}

static hx_status encode_text(encoder *e, const char *text, size_t length, unsigned flags) {
    const hx_literal *first = e->is_own ? literal_at(e, text, 0, length, flags) : NULL;
    const bool has_bos = first && first->token == e->tokenizer->vocabulary.roles.bos;
    if ((flags & HX_ENCODE_BOS) && e->tokenizer->adds_bos && !has_bos) {
        HX_TRY(emit(e, e->tokenizer->vocabulary.roles.bos));
    }
    size_t start = 0;
    for (size_t at = 0; at < length;) {
        const hx_literal *literal = literal_at(e, text, at, length, flags);
        if (!literal) {
            at++;
            continue;
        }
        HX_TRY(encode_stretch(e, text, start, at));
        HX_TRY(emit(e, literal->token));
        start = at += literal->spelling.length;
    }
    return encode_stretch(e, text, start, length);
}

static hx_status encode(const hx_tokenizer *tokenizer, const char *text, size_t length,
                        unsigned flags, const bool *is_own, hx_token_list *tokens) {
    HX_REQUIRE(length <= MAX_TEXT_BYTES, "the text has %zu bytes; pass at most %d at once", length,
               MAX_TEXT_BYTES);
    HX_TRY(hx_tokenizer_check_fit(tokenizer, length, tokens));
    encoder e = {tokenizer, &tokenizer->vocabulary, tokens, .is_own = is_own,
                 .is_middle = flags & HX_ENCODE_MIDDLE};
    const hx_status status = encode_text(&e, text, length, flags);
    free(e.normalized.data);
    free(e.spelling.data);
    free(e.symbols.data);
    free(e.merges.data);
    return status;
}

hx_status hx_tokenizer_encode(const hx_tokenizer *tokenizer, const char *text, size_t length,
                              unsigned flags, hx_token_list *tokens) {
    return encode(tokenizer, text, length, flags, NULL, tokens);
}

hx_status hx_tokenizer_encode_marked(const hx_tokenizer *tokenizer, const char *text, size_t length,
                                     const bool *is_own, hx_token_list *tokens) {
    return encode(tokenizer, text, length, HX_ENCODE_BOS | HX_ENCODE_CONTROL, is_own, tokens);
}
