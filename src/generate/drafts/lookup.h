/* Prompt look-up: guesses that a text goes on as it did where its last tokens stood before. */
#ifndef HX_GENERATE_DRAFTS_LOOKUP_H
#define HX_GENERATE_DRAFTS_LOOKUP_H

#include <stdbool.h>
#include <stdint.h>

/* Places in the text, chained by a hash of the two tokens before them. 0 stands for no place. */
typedef struct hx_prompt_lookup {
    int32_t *latest;  /* [buckets] */
    int32_t *earlier; /* [the text's limit] */
    int64_t buckets;
    int64_t length; /* of the text so far */

    int64_t source;  /* the place of the guess for the next token */
    int64_t matched; /* how many tokens before it are the text's last */
    int64_t lost;    /* where the latest long match ended */
} hx_prompt_lookup;

/* Gives false if there is no memory. Free it in any case. */
bool hx_lookup_init(hx_prompt_lookup *lookup, int64_t limit);
void hx_lookup_free(hx_prompt_lookup *lookup);

/* Takes in the text's new tokens, and finds the best match for its end. */
void hx_lookup_follow(hx_prompt_lookup *lookup, const int32_t *text, int64_t length);

/* Writes `count` guesses after the text's end. */
void hx_lookup_draft(const hx_prompt_lookup *lookup, int32_t *text, int64_t count);

#endif
