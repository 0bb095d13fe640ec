#include "generate/drafts/lookup.h"

#include <stdlib.h>

#include "base/common.h"
#include "kernel/random.h"

enum {
    KEY_TOKENS = 2, /* one token alone predicts too little to be worth a draft */
    LONG_MATCH = 8,
    LONGEST_COMPARED = 32,
    MOST_CANDIDATES = 64,
    PLACES_PER_BUCKET = 8,
    FEWEST_BUCKETS = 1024,
};

bool hx_lookup_init(hx_prompt_lookup *lookup, int64_t limit) {
    const int64_t buckets = hx_max(limit / PLACES_PER_BUCKET, FEWEST_BUCKETS);
    *lookup = (hx_prompt_lookup){calloc((size_t)buckets, sizeof(int32_t)),
                                 malloc((size_t)limit * sizeof(int32_t)), .buckets = buckets};
    return lookup->latest && lookup->earlier;
}

void hx_lookup_free(hx_prompt_lookup *lookup) {
    free(lookup->latest);
    free(lookup->earlier);
    *lookup = (hx_prompt_lookup){0};
}

static int32_t *chain_of(const hx_prompt_lookup *lookup, const int32_t *text, int64_t place) {
    const uint64_t hash = hx_random_mix((uint64_t)text[place - 2], (uint64_t)text[place - 1]);
    return &lookup->latest[hash % (uint64_t)lookup->buckets];
}

static int64_t match_before(const int32_t *text, int64_t place, int64_t length) {
    int64_t same = 0;
    while (same < hx_min(place, LONGEST_COMPARED) &&
           text[place - 1 - same] == text[length - 1 - same]) {
        same++;
    }
    return same;
}

/* Of equal matches it takes the nearest to the one that was lost, since a copy goes on there after
 * an edit. */
static void search(hx_prompt_lookup *lookup, const int32_t *text) {
    const int64_t near = lookup->lost > 0 ? lookup->lost : lookup->length;
    int64_t place = lookup->length >= KEY_TOKENS ? *chain_of(lookup, text, lookup->length) : 0;
    lookup->source = lookup->matched = 0;
    for (int i = 0; place > 0 && i < MOST_CANDIDATES; i++, place = lookup->earlier[place]) {
        const int64_t matched = match_before(text, place, lookup->length);
        const bool is_nearer = llabs(place - near) < llabs(lookup->source - near);
        if (matched >= KEY_TOKENS &&
            (matched > lookup->matched || (matched == lookup->matched && is_nearer))) {
            lookup->source = place;
            lookup->matched = matched;
        }
    }
}

void hx_lookup_follow(hx_prompt_lookup *lookup, const int32_t *text, int64_t length) {
    const bool goes_on = lookup->source > 0 && length == lookup->length + 1 &&
                         text[lookup->source] == text[length - 1];
    for (int64_t place = hx_max(lookup->length, KEY_TOKENS); place < length; place++) {
        int32_t *chain = chain_of(lookup, text, place);
        lookup->earlier[place] = *chain;
        *chain = (int32_t)place;
    }
    lookup->length = length;
    if (goes_on) {
        lookup->source++;
        lookup->matched++;
    } else {
        lookup->lost = lookup->matched >= LONG_MATCH ? lookup->source : lookup->lost;
        search(lookup, text);
    }
}

/* Token by token, so that a match which overlaps the end repeats itself. */
void hx_lookup_draft(const hx_prompt_lookup *lookup, int32_t *text, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        text[lookup->length + i] = text[lookup->source + i];
    }
}
