#include "generate/drafts/acceptance.h"

/* The weights of one observation in exponential moving averages. */
static const double OWN_WEIGHT = 0.125;
static const double SHARED_WEIGHT = 0.04;
static const double UNUSED_WEIGHT = 0.002;

const hx_acceptance hx_usual_acceptance = {{
    [HX_FROM_CONSTRAINT] = 0.9,
    [HX_FROM_WEIGHTS] = 0.75,
    [HX_FROM_LOOKUP] = 0.25,
    0.4,
    0.55,
    0.7,
    0.8,
    0.92,
}};

hx_draft_source hx_lookup_source(int64_t matched) {
    static const int64_t LONGEST[HX_DRAFT_SOURCES - HX_FROM_LOOKUP] = {2, 3, 5, 8, 16, INT64_MAX};
    int step = 0;
    while (matched > LONGEST[step]) {
        step++;
    }
    return (hx_draft_source)(HX_FROM_LOOKUP + step);
}

static void move(double *rate, double target, double weight) {
    *rate += (target - *rate) * weight;
}

void hx_note_draft(hx_acceptance *own, hx_acceptance *shared, hx_draft_source source, bool held) {
    move(&own->rates[source], held, OWN_WEIGHT);
    move(&shared->rates[source], held, SHARED_WEIGHT);
}

void hx_note_unused(hx_acceptance *own, hx_acceptance *shared, hx_draft_source source) {
    move(&own->rates[source], 1, UNUSED_WEIGHT);
    move(&shared->rates[source], own->rates[source], UNUSED_WEIGHT);
}
