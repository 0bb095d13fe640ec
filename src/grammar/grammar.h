/* A grammar is a recursive transition network: a graph of nodes that each take some text, or
 * branch, or call a rule. It is built backwards, so each function takes the node that comes `next`
 * and gives the node to start from. Building runs inside hx_grammar_create(). */
#ifndef HX_GRAMMAR_GRAMMAR_H
#define HX_GRAMMAR_GRAMMAR_H

#include "grammar/lexeme.h"
#include "grammar/lexicon.h"

/* Two nodes that every grammar has. What can only lead to the dead end is the dead end itself. */
enum { HX_DEAD_END = 0, HX_RULE_END = 1 };

typedef enum hx_step_kind {
    HX_STEP_NOTHING,
    HX_STEP_RETURN,
    HX_STEP_BYTES,
    HX_STEP_LEXEME,
    HX_STEP_TOKEN,
    HX_STEP_FORK,
    HX_STEP_CALL,
    HX_STEP_COUNT, /* each call of a rule has one counter, for items or properties */
    HX_STEP_GUARD,
} hx_step_kind;

typedef struct hx_grammar_node {
    hx_step_kind kind;
    int32_t next;
    int32_t other; /* the second branch, the rule, the token, or the number of bytes */
    union {
        const char *bytes;
        const hx_lexeme *lexeme;
        struct {
            int32_t min, max;
        };
    };
} hx_grammar_node;

/* It never changes once it is created, so threads may share one. */
typedef struct hx_grammar {
    hx_heap heap;
    const hx_lexicon *lexicon;
    HX_LIST_OF(hx_grammar_node) nodes;
    int32_t start;
    hx_interner patterns;
    const hx_lexeme *space;
    bool counts_on_calls; /* a guard is exact only if no called rule turns out to be a dead end */

    /* For errors while it is built. Either may be NULL. */
    const char *keyword;  /* that is being worked on, if a limit is met */
    const char *obstacle; /* that made a dead end of something valid, if no way is left */
} hx_grammar;

/* `build` gives the start of a rule, at whose end the output may end. It fails with hx_raise(). */
hx_status hx_grammar_create(const hx_lexicon *lexicon, int32_t (*build)(hx_grammar *, void *),
                            void *context, hx_grammar **grammar);
void hx_grammar_destroy(hx_grammar *grammar);

/* Fails if `node` is the dead end, and else gives it back. */
int32_t hx_grammar_require(hx_grammar *g, int32_t node);

int32_t hx_grammar_text(hx_grammar *g, hx_str text, int32_t next);

/* Fixed text, in which ~ stands for optional white space of bounded length, and a marker that is
 * a token of the vocabulary stands for that token. */
int32_t hx_grammar_phrase(hx_grammar *g, const char *phrase, int32_t next);

int32_t hx_grammar_lexeme(hx_grammar *g, hx_lexeme lexeme, int32_t next);
int32_t hx_grammar_match(hx_grammar *g, const hx_dfa *dfa, int32_t next);
int32_t hx_grammar_either(hx_grammar *g, int32_t first, int32_t second);

/* A rule must take some text before it calls itself. */
int32_t hx_grammar_call(hx_grammar *g, int32_t rule, int32_t next);

/* Adds one to the counter, which stops at `most`. */
int32_t hx_grammar_count(hx_grammar *g, int64_t most, int32_t next);

/* Goes on only while the counter is within these bounds. */
int32_t hx_grammar_guard(hx_grammar *g, int64_t min, int64_t max, int32_t next);

/* For loops and recursion: a node whose meaning is given later. */
int32_t hx_grammar_declare(hx_grammar *g);
void hx_grammar_define(hx_grammar *g, int32_t declared, int32_t node);

/* Compiles each regular expression once. See hx_regex_compile(). */
const hx_dfa *hx_grammar_pattern(hx_grammar *g, hx_str pattern, bool whole);
const hx_dfa *hx_grammar_regex(hx_grammar *g, const char *whole_pattern);

/* The texts of `dfa` that don't hold `marker`, or with `at_start`, that don't start with it after
 * white space. */
const hx_dfa *hx_grammar_avoid(hx_grammar *g, const hx_dfa *dfa, const char *marker, bool at_start);

#endif
