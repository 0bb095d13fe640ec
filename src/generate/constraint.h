/* Holds one request to its grammar and to its budget for reasoning, by masking its draws. */
#ifndef HX_GENERATE_CONSTRAINT_H
#define HX_GENERATE_CONSTRAINT_H

#include "generate/grammar_cache.h"
#include "grammar/matcher.h"
#include "hexpert/generate.h"
#include "text/tokenizer.h"

/* Start it zeroed. */
typedef struct hx_constraint {
    hx_cached_grammar *grammar; /* NULL if there is only a budget, or nothing */
    hx_reply_form form;         /* of that grammar, whose entry has the content */
    hx_matcher *matcher;        /* once it is compiled */
    int64_t matcher_bytes;
    bool holds_content;
    int32_t untaken[1 + HX_MAX_DRAFTS]; /* the last step's tokens, until the matcher takes them */
    int64_t untaken_count;
    int64_t foreseen; /* how many of that step's draws had their true masks */
    int64_t words;    /* of a mask */
    hx_failure failure;

    int64_t budget;       /* tokens of reasoning that are left */
    hx_token_list ending; /* of the reasoning; empty if there is no budget */
    size_t forced;        /* how many of those tokens have just been drawn */
    bool is_reasoning;
} hx_constraint;

/* Checks the arguments, and looks up what they and the prompt demand. The prompt must outlive it.
 * Free it also after a failure. */
hx_status hx_constraint_init(hx_constraint *c, hx_grammar_cache *cache,
                             const hx_request_args *args);
void hx_constraint_free(hx_constraint *c);

/* Makes it ready. A `brief` call leaves one that would take long as it is. */
hx_status hx_constraint_compile(hx_constraint *c, bool brief);

static inline bool hx_constraint_is_ready(const hx_constraint *c) {
    return !c->grammar || c->matcher;
}

bool hx_constraint_is_masked(const hx_constraint *c); /* at the next draw */

/* False while it could fill no masks for them. */
bool hx_constraint_takes_drafts(const hx_constraint *c);

/* Writes up to `most` tokens that the grammar leaves next to no choice about, and counts them. */
int64_t hx_constraint_forced(hx_constraint *c, const hx_tokenizer *tokenizer, int32_t *tokens,
                             int64_t most);

/* Fills the mask of the next draw, and one to follow each draft. This is the costly part, and needs
 * no lock. */
void hx_constraint_fill(hx_constraint *c, const int32_t *drafts, int64_t count, uint32_t *masks);

/* Whether the next draw's mask was right among those, given that the tokens since were the drafts.
 */
bool hx_constraint_foresaw_next(const hx_constraint *c);

/* Notes a drawn token, and whether the reply is reasoning after it. */
void hx_constraint_add(hx_constraint *c, int32_t token, bool is_reasoning);

#endif
