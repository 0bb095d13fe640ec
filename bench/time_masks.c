/* The side of bench/maskbench.py that calls the matcher, as a module for ctypes. */
#include "grammar/matcher.h"
#include "grammar/schema.h"

/* The state of one benchmark. */
typedef struct masks {
    hx_lexicon *lexicon;
    hx_grammar *grammar;
    hx_matcher *matcher;
} masks;

static masks state;

/* Each gives NULL, or else an error's message. */
HX_API const char *masks_load(const hx_spelling *tokens, int32_t count);
HX_API const char *masks_compile(const char *schema);
HX_API const char *masks_reset(void);
HX_API const char *masks_fill(uint32_t *mask);
HX_API const char *masks_advance(int32_t token);

static const char *message_of(hx_status status) {
    return status == HX_OK ? NULL : hx_last_error();
}

const char *masks_load(const hx_spelling *tokens, int32_t count) {
    return message_of(hx_lexicon_create(tokens, count, &state.lexicon));
}

static int32_t build(hx_grammar *g, void *schema) {
    return hx_grammar_schema(g, hx_grammar_read_json(g, schema), &(hx_notation){0});
}

const char *masks_compile(const char *schema) {
    hx_matcher_destroy(state.matcher);
    hx_grammar_destroy(state.grammar);
    state = (masks){.lexicon = state.lexicon};
    return message_of(hx_grammar_create(state.lexicon, build, (void *)schema, &state.grammar));
}

const char *masks_reset(void) {
    hx_matcher_destroy(state.matcher);
    state.matcher = NULL;
    return message_of(hx_matcher_create(state.grammar, &state.matcher));
}

const char *masks_fill(uint32_t *mask) {
    return message_of(hx_matcher_mask(state.matcher, mask));
}

const char *masks_advance(int32_t token) {
    return message_of(hx_matcher_advance(state.matcher, token));
}
