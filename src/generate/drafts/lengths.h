/* Chooses how many drafts each request gets in a round. */
#ifndef HX_GENERATE_DRAFTS_LENGTHS_H
#define HX_GENERATE_DRAFTS_LENGTHS_H

#include "generate/drafts/acceptance.h"
#include "generate/drafts/costs.h"

/* The drafts that one request could get. */
typedef struct hx_draft_offer {
    hx_draft_source source;
    int64_t most;
    double chances[HX_MAX_DRAFTS]; /* that each holds, and all before it */
    int64_t length;                /* as chosen */
} hx_draft_offer;

/* Gives out up to `budget` drafts, the likeliest first, and stops where the step would yield the
 * most tokens for its cost. Without `costs`, it gives out all that it can. */
void hx_choose_draft_lengths(hx_draft_offer *offers, int64_t count, int64_t budget,
                             const hx_draft_costs *costs);

#endif
