/* The events of a request that its reader has yet to see. */
#ifndef HX_GENERATE_EVENTS_H
#define HX_GENERATE_EVENTS_H

#include "hexpert/generate.h"

typedef struct hx_event_buffer {
    char *bytes;
    size_t length;
    size_t capacity;
} hx_event_buffer;

/* Double-buffered, so that adding moves nothing that the last event taken points to. Start it
 * zeroed. */
typedef struct hx_event_queue {
    hx_event_buffer filling;
    hx_event_buffer draining;
    size_t drained;
} hx_event_queue;

/* Takes the event's kind, token and piece, and copies the text, log-probabilities or embedding that
 * its kind has from `payload`. */
hx_status hx_events_add(hx_event_queue *queue, hx_event event, const void *payload, size_t bytes);

/* False if there is none. */
bool hx_events_take(hx_event_queue *queue, hx_event *event);

void hx_events_free(hx_event_queue *queue);

#endif
