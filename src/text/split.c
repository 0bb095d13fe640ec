#include "text/split.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { PATTERN_CAPACITY = 4096, REASON_CAPACITY = 128 };

struct hx_splitter {
    pcre2_code *stages[HX_MAX_SPLIT_STAGES];
    int count;
    pcre2_match_context *limits;
};

/* ---- Compiling ------------------------------------------------------------------------------ */

/* PCRE2's \s also matches U+180E, which Hugging Face's does not. */
#define WHITE "\\t-\\r\\x{85}\\p{Z}"

/* Its \p{Han} also matches punctuation that is used with that script, and it can't intersect. */
#define HAN "\\p{sc:Han}"
#define NO_LETTER_OR_MARK "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"

static const struct rewrite {
    const char *from;
    const char *to;
} rewrites[] = {
    /* As published, it is tried again at every space of a long run that does not end the text. */
    {"\\s+$", "[" WHITE "]++(*SKIP)\\z"},
    {HX_UPPER_BUT_HAN, "[^\\p{Ll}" HAN NO_LETTER_OR_MARK "]"},
    {HX_LOWER_BUT_HAN, "[^\\p{Lu}\\p{Lt}" HAN NO_LETTER_OR_MARK "]"},
    {"\\p{Han}", HAN},
    {"[^\\s", "[^" WHITE},
    {"\\s", "[" WHITE "]"},
    {"\\S", "[^" WHITE "]"},
};

static const struct rewrite *rewrite_at(const char *pattern) {
    for (size_t i = 0; i < HX_COUNT_OF(rewrites); i++) {
        if (strncmp(pattern, rewrites[i].from, strlen(rewrites[i].from)) == 0) {
            return &rewrites[i];
        }
    }
    return NULL;
}

static hx_status pattern_failure(int code) {
    PCRE2_UCHAR reason[REASON_CAPACITY] = "";
    pcre2_get_error_message(code, reason, sizeof reason);
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "cannot split text into words: PCRE2 says '%s'", reason);
}

static hx_status compile(const char *published, pcre2_code **code) {
    PCRE2_UCHAR pattern[PATTERN_CAPACITY];
    size_t length = 0;
    while (*published) {
        const struct rewrite *rewrite = rewrite_at(published);
        const size_t added = rewrite ? strlen(rewrite->to) : 1;
        HX_REQUIRE(length + added <= sizeof pattern, "a pre-tokenizer's pattern is too long");
        memcpy(pattern + length, rewrite ? rewrite->to : published, added);
        length += added;
        published += rewrite ? strlen(rewrite->from) : 1;
    }
    int error = 0;
    PCRE2_SIZE offset = 0;
    *code = pcre2_compile(pattern, length, PCRE2_UTF | PCRE2_UCP, &error, &offset, NULL);
    if (!*code) {
        return pattern_failure(error);
    }
    /* Where machine code may not be made, matching falls back on the interpreter. */
    pcre2_jit_compile(*code, PCRE2_JIT_COMPLETE);
    return HX_OK;
}

static hx_status prepare(hx_splitter *splitter, const hx_pretokenizer *pretokenizer) {
    if (!splitter || !(splitter->limits = pcre2_match_context_create(NULL))) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while loading the pre-tokenizer");
    }
    /* The patterns take linear time, so a long match is no sign of trouble. */
    pcre2_set_match_limit(splitter->limits, UINT32_MAX);
    for (int i = 0; i < HX_MAX_SPLIT_STAGES && pretokenizer->patterns[i]; i++) {
        HX_TRY(compile(pretokenizer->patterns[i], &splitter->stages[i]));
        splitter->count++;
    }
    return HX_OK;
}

hx_status hx_splitter_create(const hx_pretokenizer *pretokenizer, hx_splitter **splitter) {
    *splitter = calloc(1, sizeof **splitter);
    const hx_status status = prepare(*splitter, pretokenizer);
    if (status != HX_OK) {
        hx_splitter_destroy(*splitter);
        *splitter = NULL;
    }
    return status;
}

void hx_splitter_destroy(hx_splitter *splitter) {
    if (!splitter) {
        return;
    }
    for (int i = 0; i < splitter->count; i++) {
        pcre2_code_free(splitter->stages[i]);
    }
    pcre2_match_context_free(splitter->limits);
    free(splitter);
}

/* ---- Splitting ------------------------------------------------------------------------------ */

/* How far one stage has come in the piece that the stage before gave it. */
typedef struct cursor {
    hx_gguf_text text;
    size_t at;
    size_t match_start;
    size_t match_end;
} cursor;

static hx_status find_match(const hx_splitter *splitter, int stage, pcre2_match_data *match,
                            cursor *c) {
    const PCRE2_SPTR text = (PCRE2_SPTR)c->text.data;
    const pcre2_code *code = splitter->stages[stage];
    int result =
        pcre2_match(code, text, c->text.length, c->at, PCRE2_NO_UTF_CHECK, match, splitter->limits);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
        result = pcre2_match(code, text, c->text.length, c->at, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                             match, splitter->limits);
    }
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        return pattern_failure(result);
    }
    const PCRE2_SIZE *span = pcre2_get_ovector_pointer(match);
    c->match_start = result < 0 ? c->text.length : span[0];
    c->match_end = result < 0 ? c->text.length : span[1];
    return HX_OK;
}

static hx_status visit_words(const hx_splitter *splitter, hx_gguf_text text,
                             pcre2_match_data *match, hx_word_visitor visit, void *context) {
    cursor cursors[HX_MAX_SPLIT_STAGES] = {{.text = text}};
    for (int stage = 0; stage >= 0;) {
        cursor *c = &cursors[stage];
        if (c->at == c->text.length) {
            stage--;
            continue;
        }
        if (c->at == c->match_end) {
            HX_TRY(find_match(splitter, stage, match, c));
        }
        const size_t end = c->at < c->match_start ? c->match_start : c->match_end;
        const hx_gguf_text piece = {c->text.data + c->at, end - c->at};
        c->at = end;
        if (stage + 1 < splitter->count) {
            cursors[++stage] = (cursor){.text = piece};
        } else {
            HX_TRY(visit(context, piece));
        }
    }
    return HX_OK;
}

hx_status hx_split(const hx_splitter *splitter, hx_gguf_text text, hx_word_visitor visit,
                   void *context) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) {
        return pattern_failure(PCRE2_ERROR_NOMEMORY);
    }
    const hx_status status = visit_words(splitter, text, match, visit, context);
    pcre2_match_data_free(match);
    return status;
}
