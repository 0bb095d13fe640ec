/* The compiler of schemas and regular expressions, and the matcher. The first byte picks a notation
 * for a schema, or a regular expression. A grammar that compiles is followed at random: no mask may
 * be empty, each must agree with what the matcher takes, and finished JSON must parse. */
#include <string.h>

#include "fuzz.h"
#include "grammar/matcher.h"
#include "grammar/schema.h"
#include "template/json.h"

enum { JSON, QUOTED, TAGGED, REGEX, KINDS, STEPS = 48, MOST_TOKENS = 512, MOST_TOKEN_BYTES = 40 };

static const char PIECES[] = "\":,}]{[ \\a1.-";
static const char *const WORDS[] = {"<|\"|>",
                                    "</v>",
                                    "\\u00",
                                    "\\ud83d",
                                    "é",
                                    "\xf0\x9f",
                                    "\xa9\"",
                                    "\": \"",
                                    "\"},",
                                    "null",
                                    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
                                    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
                                    "\n  ",
                                    "a"};

/* Token 0 is the end. */
static const hx_lexicon *make_lexicon(void) {
    static char bytes[MOST_TOKENS][2];
    hx_spelling tokens[MOST_TOKENS] = {{"", 0, HX_LEXICON_END}};
    const size_t pieces = sizeof PIECES - 1;
    int32_t count = 1;
    for (size_t i = 0; i < 256 + pieces * pieces; i++, count++) {
        bytes[count][0] = (char)(i < 256 ? (int)i : PIECES[(i - 256) / pieces]);
        bytes[count][1] = PIECES[i % pieces];
        tokens[count] = (hx_spelling){bytes[count], i < 256 ? 1 : 2, HX_LEXICON_TEXT};
    }
    for (size_t i = 0; i < HX_COUNT_OF(WORDS); i++) {
        tokens[count++] =
            (hx_spelling){WORDS[i], strlen(WORDS[i]), i ? HX_LEXICON_TEXT : HX_LEXICON_CONTROL};
    }
    hx_lexicon *lexicon = NULL;
    EXPECT(hx_lexicon_create(tokens, count, &lexicon) == HX_OK);
    return lexicon;
}

static const char *misread(hx_heap *h, const void *reader, hx_str key) {
    (void)h;
    (void)reader;
    return key.length % 2 ? "null|\\d+" : NULL;
}

static int32_t build(hx_grammar *g, void *input) {
    static const hx_object_syntax TAGS = {"", "<k>", "</k>~<v>", "</v>", "", "", ""};
    static const hx_notation NOTATIONS[] = {
        [QUOTED] = {true, .quote = "<|\"|>"},
        [TAGGED] = {true, .tags = &TAGS, .value_end = "</v>", .misread = misread},
    };
    const char *text = input;
    const int kind = (uint8_t)text[0] % KINDS;
    g->heap.limits.steps /= 100; /* for more runs a second */
    return kind == REGEX
               ? hx_grammar_match(g, hx_grammar_regex(g, text + 1), HX_RULE_END)
               : hx_grammar_schema(g, hx_grammar_read_json(g, text + 1), &NOTATIONS[kind]);
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static int32_t draw(const hx_lexicon *lexicon, const uint32_t *mask, bool allowed, uint32_t *seed) {
    *seed = *seed * 1664525 + 1013904223;
    for (int32_t i = 0; i < lexicon->size; i++) {
        const int32_t token = ((int32_t)(*seed >> 8) + i) % lexicon->size;
        if (allows(mask, token) == allowed) {
            return token;
        }
    }
    return -1;
}

static void parse(hx_heap *h, void *context) {
    const hx_spelling *text = context;
    hx_from_json(h, hx_str_decode(h, text->bytes, text->length, HX_OWN));
}

static bool met_a_limit(hx_status status) {
    EXPECT(status == HX_OK || strstr(hx_last_error(), "the limit of"));
    return status != HX_OK;
}

static void follow(const hx_lexicon *lexicon, hx_matcher *matcher, bool is_json, uint32_t seed) {
    char text[STEPS * MOST_TOKEN_BYTES];
    size_t length = 0;
    uint32_t mask[MOST_TOKENS / 32];
    for (int step = 0; !met_a_limit(hx_matcher_mask(matcher, mask)); step++) {
        if (is_json && allows(mask, 0)) {
            hx_heap heap = {.limits = hx_template_limits};
            EXPECT(hx_heap_run(&heap, parse, &(hx_spelling){text, length, HX_LEXICON_TEXT}) ==
                   HX_OK);
            hx_heap_free(&heap);
        }
        const int32_t token = draw(lexicon, mask, true, &seed);
        EXPECT(token >= 0);
        if (step == (int)(seed >> 8) % STEPS || step == STEPS) {
            EXPECT(hx_matcher_advance(matcher, draw(lexicon, mask, false, &seed)) != HX_OK);
            return;
        }
        if (met_a_limit(hx_matcher_advance(matcher, token))) {
            return;
        }
        memcpy(text + length, lexicon->tokens[token].bytes, lexicon->tokens[token].length);
        length += lexicon->tokens[token].length;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const hx_lexicon *lexicon;
    lexicon = lexicon ? lexicon : make_lexicon();
    char *input = calloc(size + 2, 1);
    EXPECT(input != NULL);
    uint32_t seed = 0;
    for (size_t i = 0; i < size; i++) {
        input[i] = (char)data[i];
        seed = seed * 31 + data[i];
    }
    hx_grammar *grammar = NULL;
    hx_matcher *matcher = NULL;
    if (hx_grammar_create(lexicon, build, input, &grammar) == HX_OK &&
        !met_a_limit(hx_matcher_create(grammar, &matcher))) {
        follow(lexicon, matcher, (uint8_t)input[0] % KINDS == JSON, seed);
    }
    hx_matcher_destroy(matcher);
    hx_grammar_destroy(grammar);
    free(input);
    return 0;
}
