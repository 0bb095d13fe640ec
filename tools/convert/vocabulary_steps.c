/* GGUF names a tokenizer's steps where tokenizer.json spells them out. Steps that match no name are
 * refused, since the model would get the wrong tokens. */
#include <stdlib.h>

#include "convert/vocabulary_parts.h"
#include "text/alphabet.h"
#include "text/pretokenizers.h"

/* A normalizer or pre-tokenizer is null, one step, or a Sequence of steps. */
typedef struct steps {
    const json_t *whole;
    const json_t *list;
    size_t count;
} steps;

static steps steps_of(const hx_tokenizer_source *source, const char *key, const char *list_key) {
    const json_t *whole = json_object_get(source->tokenizer, key);
    const json_t *list = json_object_get(whole, list_key);
    if (hx_json_says(whole, "type", "Sequence") && json_is_array(list)) {
        return (steps){whole, list, json_array_size(list)};
    }
    return (steps){whole, NULL, whole && !json_is_null(whole)};
}

static const json_t *step_at(steps all, size_t index) {
    if (index >= all.count) {
        return NULL;
    }
    return all.list ? json_array_get(all.list, index) : all.whole;
}

static bool is_set(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static hx_status refuse(const char *what, steps all) {
    char *text = json_dumps(all.whole, JSON_COMPACT | JSON_ENCODE_ANY);
    hx_set_error("tokenizer.json has an unsupported %s, %.500s", what, text ? text : "null");
    free(text);
    return HX_ERROR_UNSUPPORTED;
}

/* ---- Byte-level BPE ------------------------------------------------------------------------- */

/* Reads a character of a pattern, whether it is written out or as \r, \n or \x{...}. Any other
 * escape gives a negative number. */
static int32_t next_in_pattern(const char **pattern) {
    const char *at = *pattern;
    if (strncmp(at, "\\x{", 3) == 0) {
        char *end = NULL;
        const int32_t character = (int32_t)strtol(at + 3, &end, 16);
        *pattern = end + (*end == '}');
        return character;
    }
    if (at[0] == '\\' && at[1]) {
        *pattern += 2;
        return at[1] == 'r' ? '\r' : at[1] == 'n' ? '\n' : -(uint8_t)at[1];
    }
    int32_t character = 0;
    const size_t length = hx_read_character(at, strnlen(at, 4), &character);
    *pattern += length ? length : 1;
    return character;
}

static bool same_pattern(const char *a, const char *b) {
    if (!a || !b) {
        return a == b;
    }
    while (*a && *b) {
        if (next_in_pattern(&a) != next_in_pattern(&b)) {
            return false;
        }
    }
    return *a == *b;
}

/* NULL if the step does something other than set its matches apart. */
static const char *pattern_of(const json_t *step, bool alone) {
    if (hx_json_says(step, "type", "Digits")) {
        return is_set(step, "individual_digits") ? HX_DIGIT_PATTERN : NULL;
    }
    /* A pattern that is used alone leaves no gaps, so keeping only its matches is the same. */
    const bool isolates = is_set(step, "invert")
                              ? alone && hx_json_says(step, "behavior", "Removed")
                              : hx_json_says(step, "behavior", "Isolated");
    const json_t *regex = json_object_get(json_object_get(step, "pattern"), "Regex");
    return hx_json_says(step, "type", "Split") && isolates ? json_string_value(regex) : NULL;
}

static bool list_patterns(steps all, const char *patterns[HX_MAX_SPLIT_STAGES]) {
    const json_t *byte_level = step_at(all, all.count - 1);
    const bool own_pattern = !json_is_false(json_object_get(byte_level, "use_regex"));
    const size_t count = all.count - 1 + own_pattern;
    if (count > HX_MAX_SPLIT_STAGES || is_set(byte_level, "add_prefix_space")) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        patterns[i] =
            i + 1 < all.count ? pattern_of(step_at(all, i), count == 1) : HX_BYTE_LEVEL_PATTERN;
        if (!patterns[i]) {
            return false;
        }
    }
    return true;
}

static const hx_pretokenizer *identify(steps all, bool whole_words) {
    const char *patterns[HX_MAX_SPLIT_STAGES] = {0};
    if (!list_patterns(all, patterns)) {
        return NULL;
    }
    const hx_pretokenizer *best = NULL;
    for (size_t i = 0; hx_pretokenizer_at(i); i++) {
        const hx_pretokenizer *known = hx_pretokenizer_at(i);
        bool same = true;
        for (size_t stage = 0; stage < HX_MAX_SPLIT_STAGES; stage++) {
            same = same && same_pattern(patterns[stage], known->patterns[stage]);
        }
        if (same && (!best || known->whole_words == whole_words)) {
            best = known;
        }
    }
    return best;
}

static hx_status put_byte_level(const hx_tokenizer_source *source, steps normalizer,
                                steps pretokenizer, hx_gguf_writer *writer) {
    const bool nfc = hx_json_says(step_at(normalizer, 0), "type", "NFC");
    if (normalizer.count > (size_t)nfc) {
        return refuse("normalizer", normalizer);
    }
    const bool whole_words = is_set(source->model, "ignore_merges");
    const hx_pretokenizer *known = identify(pretokenizer, whole_words);
    if (!known) {
        refuse("pre_tokenizer", pretokenizer);
        return hx_refuse_pretokenizer();
    }
    hx_gguf_put_string(writer, HX_KEY_TOKENIZER, "gpt2");
    hx_gguf_put_string(writer, HX_KEY_PRETOKENIZER, known->names[0]);
    if (nfc != known->nfc) {
        hx_gguf_put_bool(writer, HX_KEY_NFC, nfc);
    }
    if (whole_words != known->whole_words) {
        hx_gguf_put_bool(writer, HX_KEY_WHOLE_WORDS, whole_words);
    }
    return HX_OK;
}

/* ---- SentencePiece -------------------------------------------------------------------------- */

static bool marks_spaces(const json_t *step) {
    return hx_json_says(step, "type", "Replace") && hx_json_says(step, "content", HX_SPACE_MARK) &&
           hx_json_says(json_object_get(step, "pattern"), "String", " ");
}

/* Splitting before each space changes nothing unless some token has one inside it. */
static bool has_inner_space(const hx_tokenizer_source *source) {
    for (int64_t id = 0; id < source->size; id++) {
        const hx_gguf_text text = source->spellings[id];
        if (text.length > 0 &&
            memmem(text.data + 1, text.length - 1, HX_SPACE_MARK, HX_SPACE_MARK_BYTES)) {
            return true;
        }
    }
    return false;
}

static hx_status put_metaspace(const hx_tokenizer_source *source, steps pretokenizer,
                               hx_gguf_writer *writer) {
    const json_t *step = step_at(pretokenizer, 0);
    const bool splits = !json_is_false(json_object_get(step, "split"));
    if (pretokenizer.count != 1 || !hx_json_says(step, "type", "Metaspace") ||
        !hx_json_says(step, "replacement", HX_SPACE_MARK) || (splits && has_inner_space(source))) {
        refuse("pre_tokenizer", pretokenizer);
        return hx_refuse_pretokenizer();
    }
    const bool prefixed = !hx_json_says(step, "prepend_scheme", "never") &&
                          !json_is_false(json_object_get(step, "add_prefix_space"));
    hx_gguf_put_bool(writer, HX_KEY_ADDS_SPACE, prefixed);
    if (prefixed) {
        hx_gguf_put_string(writer, HX_KEY_PREPEND_SCHEME,
                           hx_json_says(step, "prepend_scheme", "first") ? "first" : "always");
    }
    return HX_OK;
}

static hx_status put_sentencepiece(const hx_tokenizer_source *source, steps normalizer,
                                   steps pretokenizer, hx_gguf_writer *writer) {
    hx_gguf_put_string(writer, HX_KEY_TOKENIZER, "llama");
    hx_gguf_put_string(writer, HX_KEY_PRETOKENIZER, "default");
    if (pretokenizer.count > 0) {
        HX_TRY(put_metaspace(source, pretokenizer, writer));
        return normalizer.count == 0 ? HX_OK : refuse("normalizer", normalizer);
    }
    const json_t *first = step_at(normalizer, 0);
    const bool prefixed =
        hx_json_says(first, "type", "Prepend") && hx_json_says(first, "prepend", HX_SPACE_MARK);
    if (normalizer.count != (size_t)prefixed + 1 || !marks_spaces(step_at(normalizer, prefixed))) {
        return refuse("normalizer", normalizer);
    }
    hx_gguf_put_bool(writer, HX_KEY_ADDS_SPACE, prefixed);
    return HX_OK;
}

/* Gemma splits at spaces, of which its normalizer has left none. */
static bool is_gemma(steps normalizer, steps pretokenizer) {
    const json_t *split = step_at(pretokenizer, 0);
    return normalizer.count == 1 && marks_spaces(step_at(normalizer, 0)) &&
           pretokenizer.count == 1 && hx_json_says(split, "type", "Split") &&
           !is_set(split, "invert") &&
           hx_json_says(json_object_get(split, "pattern"), "String", " ");
}

hx_status hx_put_tokenizer_steps(const hx_tokenizer_source *source, hx_gguf_writer *writer,
                                 bool *lists_merges) {
    const steps normalizer = steps_of(source, "normalizer", "normalizers");
    const steps pretokenizer = steps_of(source, "pre_tokenizer", "pretokenizers");
    *lists_merges =
        hx_json_says(step_at(pretokenizer, pretokenizer.count - 1), "type", "ByteLevel");
    if (*lists_merges) {
        return put_byte_level(source, normalizer, pretokenizer, writer);
    }
    if (!is_set(source->model, "byte_fallback")) {
        hx_set_error("tokenizer.json has neither a ByteLevel pre_tokenizer nor byte_fallback; "
                     "hexpert has byte-level BPE and SentencePiece");
        return HX_ERROR_UNSUPPORTED;
    }
    if (is_gemma(normalizer, pretokenizer)) {
        *lists_merges = true;
        hx_gguf_put_string(writer, HX_KEY_TOKENIZER, "gemma4");
        hx_gguf_put_bool(writer, HX_KEY_ADDS_SPACE, false);
        return HX_OK;
    }
    return put_sentencepiece(source, normalizer, pretokenizer, writer);
}
