#include "generate/drafts/lengths.h"

/* Rates and costs are estimates, so a gain that they barely promise is as likely a loss. */
static const double LEAST_GAIN = 1.05;

static hx_draft_offer *likeliest(hx_draft_offer *offers, int64_t count) {
    hx_draft_offer *found = NULL;
    for (hx_draft_offer *offer = offers; offer < offers + count; offer++) {
        if (offer->length < offer->most &&
            (!found || offer->chances[offer->length] > found->chances[found->length])) {
            found = offer;
        }
    }
    return found;
}

static void give_out(hx_draft_offer *offers, int64_t count, int64_t drafts) {
    for (int64_t i = 0; i < count; i++) {
        offers[i].length = 0;
    }
    for (hx_draft_offer *next; drafts > 0 && (next = likeliest(offers, count)); drafts--) {
        next->length++;
    }
}

/* A pass of the head or the draft model serves all requests at once. */
static int64_t best_count(hx_draft_offer *offers, int64_t count, int64_t budget,
                          const hx_draft_costs *costs) {
    double tokens = (double)count;
    double best_yield = LEAST_GAIN * tokens / hx_step_cost(costs, count);
    int64_t best = 0;
    int64_t passes = 0;
    int64_t drafting = 0;
    give_out(offers, count, 0);
    hx_draft_offer *next = NULL;
    for (int64_t drafts = 1; drafts <= budget && (next = likeliest(offers, count)); drafts++) {
        tokens += next->chances[next->length++];
        if (next->source == HX_FROM_WEIGHTS) {
            passes = hx_max(passes, next->length);
            drafting += next->length == 1;
        }
        const double drafting_cost = passes ? (double)passes * hx_pass_cost(costs, drafting) : 0;
        const double yield = tokens / (hx_step_cost(costs, count + drafts) + drafting_cost);
        if (yield > best_yield) {
            best_yield = yield;
            best = drafts;
        }
    }
    return best;
}

void hx_choose_draft_lengths(hx_draft_offer *offers, int64_t count, int64_t budget,
                             const hx_draft_costs *costs) {
    give_out(offers, count, costs ? best_count(offers, count, budget, costs) : budget);
}
