#include "generate/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

/* Its payload follows, padded to the next record. */
typedef struct record {
    hx_event_kind kind;
    hx_piece piece;
    int32_t token;
    uint32_t payload_bytes;
} record;

static size_t size_of(record header) {
    return sizeof header + (size_t)hx_round_up(header.payload_bytes, _Alignof(hx_logprob));
}

static hx_status reserve(hx_event_buffer *buffer, size_t length) {
    if (length > buffer->capacity) {
        char *grown = realloc(buffer->bytes, 2 * length);
        if (!grown) {
            return HX_FAIL(HX_ERROR_MEMORY, "no memory for a reply");
        }
        buffer->bytes = grown;
        buffer->capacity = 2 * length;
    }
    return HX_OK;
}

hx_status hx_events_add(hx_event_queue *queue, hx_event event, const void *payload, size_t bytes) {
    hx_event_buffer *buffer = &queue->filling;
    const record header = {event.kind, event.piece, event.token, (uint32_t)bytes};
    HX_TRY(reserve(buffer, buffer->length + size_of(header)));
    memcpy(buffer->bytes + buffer->length, &header, sizeof header);
    if (bytes > 0) {
        memcpy(buffer->bytes + buffer->length + sizeof header, payload, bytes);
    }
    buffer->length += size_of(header);
    return HX_OK;
}

bool hx_events_take(hx_event_queue *queue, hx_event *event) {
    if (queue->drained == queue->draining.length) {
        const hx_event_buffer empty = {queue->draining.bytes, 0, queue->draining.capacity};
        *queue = (hx_event_queue){.filling = empty, .draining = queue->filling};
    }
    if (queue->draining.length == 0) {
        return false;
    }
    record header;
    memcpy(&header, queue->draining.bytes + queue->drained, sizeof header);
    const void *payload = queue->draining.bytes + queue->drained + sizeof header;
    queue->drained += size_of(header);
    *event = (hx_event){.kind = header.kind, .token = header.token, .piece = header.piece};
    if (header.kind == HX_EVENT_TEXT) {
        event->text = payload;
        event->length = header.payload_bytes;
    } else if (header.kind == HX_EVENT_EMBEDDING) {
        event->embedding = payload;
    } else if (header.payload_bytes > 0) {
        event->logprobs = payload;
    }
    return true;
}

void hx_events_free(hx_event_queue *queue) {
    free(queue->filling.bytes);
    free(queue->draining.bytes);
}
