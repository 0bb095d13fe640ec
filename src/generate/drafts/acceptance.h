/* How often each source of drafts has been right of late. */
#ifndef HX_GENERATE_DRAFTS_ACCEPTANCE_H
#define HX_GENERATE_DRAFTS_ACCEPTANCE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum hx_draft_source {
    HX_FROM_CONSTRAINT,
    HX_FROM_WEIGHTS, /* a head or a draft model */
    HX_FROM_LOOKUP,  /* the first of several, since longer matches are likelier to go on */
    HX_DRAFT_SOURCES = HX_FROM_LOOKUP + 6
} hx_draft_source;

/* The chance that a draft holds, given that those before it do. */
typedef struct hx_acceptance {
    double rates[HX_DRAFT_SOURCES];
} hx_acceptance;

extern const hx_acceptance hx_usual_acceptance;

hx_draft_source hx_lookup_source(int64_t matched);

/* A request's own rates follow its text quickly. The shared ones, which later requests start from,
 * move slowly. */
void hx_note_draft(hx_acceptance *own, hx_acceptance *shared, hx_draft_source source, bool held);

/* Raises the rate of a source that goes unused, so that it is tried again now and then. */
void hx_note_unused(hx_acceptance *own, hx_acceptance *shared, hx_draft_source source);

#endif
