#include "session.h"

#include <string.h>

#include "data.h"

static hx_queue *open_queue(hx_device device, const char *tier, int32_t threads) {
    const hx_queue_args args = {
        .size = sizeof args, .device = device, .tier = tier, .threads = threads};
    hx_queue *queue = NULL;
    hx_must(hx_queue_create(&args, &queue));
    return queue;
}

static hx_tier open_tier(const hx_session *session, const char *name) {
    static const int32_t THREADS[HX_MAX_QUEUES] = {1, 3, 7, 61};
    hx_tier tier = {.name = name, .is_reference = strcmp(name, "reference") == 0, .queue_count = 1};
    if (session->device == HX_DEVICE_CPU && !tier.is_reference) {
        tier.queue_count = session->options->quick ? 2 : HX_MAX_QUEUES;
    }
    for (int i = 0; i < tier.queue_count; i++) {
        tier.queues[i] = open_queue(session->device, name, THREADS[i]);
    }
    return tier;
}

void hx_session_open(hx_session *session, const hx_options *options, hx_device device) {
    *session = (hx_session){.options = options, .device = device};
    session->reference = open_queue(HX_DEVICE_CPU, "reference", 1);
    for (int32_t index = 0; index < HX_MAX_TIERS && hx_tier_name(device, index); index++) {
        const char *name = hx_tier_name(device, index);
        if (!options->tier || strcmp(options->tier, name) == 0) {
            session->tiers[session->tier_count++] = open_tier(session, name);
        }
    }
}

void hx_session_close(hx_session *session) {
    for (int tier = 0; tier < session->tier_count; tier++) {
        for (int i = 0; i < session->tiers[tier].queue_count; i++) {
            hx_queue_destroy(session->tiers[tier].queues[i]);
        }
    }
    hx_queue_destroy(session->reference);
}

bool hx_options_match(const hx_options *options, const char *name) {
    return !options->filter || strstr(name, options->filter);
}
