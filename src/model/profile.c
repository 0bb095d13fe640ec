#include "model/profile.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "kernel/device.h"

static const size_t CLOCK_BYTES = (HX_MAX_MARKS + 1) * sizeof(uint64_t);

struct hx_profile {
    hx_queue *queue;
    void *device_clocks;
    void *host_clocks;
    hx_profile_table stages;
    int mark_count;
    hx_profile_row marks[HX_MAX_MARKS];
};

hx_status hx_profile_create(hx_queue *queue, hx_profile **profile) {
    hx_profile *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a profile");
    }
    created->queue = queue;
    hx_status status = hx_alloc(queue, CLOCK_BYTES, &created->device_clocks);
    if (status == HX_OK) {
        status = hx_alloc_pinned(queue, CLOCK_BYTES, &created->host_clocks);
    }
    if (status != HX_OK) {
        hx_profile_destroy(created);
        return status;
    }
    *profile = created;
    return HX_OK;
}

void hx_profile_destroy(hx_profile *profile) {
    if (profile) {
        hx_free_pinned(profile->queue, profile->host_clocks);
        hx_free(profile->queue, profile->device_clocks);
    }
    free(profile);
}

static bool is_recording(const hx_profile *profile) {
    return profile && !hx_queue_is_measuring(profile->queue);
}

static void start_clock(const hx_profile *profile) {
    uint64_t *clocks = profile->device_clocks;
    hx_clock_next(profile->queue, clocks + profile->mark_count);
}

/* A stage with nothing to do launches no kernel, so its clock keeps the 0 that it gets here. */
hx_status hx_profile_begin(hx_profile *profile) {
    if (!is_recording(profile)) {
        return HX_OK;
    }
    profile->mark_count = 0;
    memset(profile->host_clocks, 0, CLOCK_BYTES);
    return hx_copy(profile->queue, profile->device_clocks, profile->host_clocks, CLOCK_BYTES);
}

void hx_profile_mark(hx_profile *profile, const char *stage, double bytes) {
    if (is_recording(profile) && profile->mark_count < HX_MAX_MARKS) {
        start_clock(profile);
        profile->marks[profile->mark_count++] = (hx_profile_row){.name = stage, .bytes = bytes};
    }
}

/* The last stage ends when a token operation after it starts. */
hx_status hx_profile_end(hx_profile *profile) {
    if (!is_recording(profile)) {
        return HX_OK;
    }
    hx_queue *queue = profile->queue;
    start_clock(profile);
    HX_TRY(hx_read_through(queue, profile->device_clocks, HX_ALIGNMENT));
    return hx_copy(queue, profile->host_clocks, profile->device_clocks, CLOCK_BYTES);
}

static void add_to_stage(hx_profile_table *stages, const hx_profile_row *mark, double seconds) {
    int i = 0;
    while (i < stages->count && strcmp(stages->each[i].name, mark->name) != 0) {
        i++;
    }
    if (i < HX_MAX_PROFILE_ROWS) {
        stages->count += i == stages->count;
        stages->each[i].name = mark->name;
        stages->each[i].calls++;
        stages->each[i].seconds += seconds;
        stages->each[i].bytes += mark->bytes;
    }
}

void hx_profile_collect(hx_profile *profile) {
    const uint64_t *clocks = profile->host_clocks;
    for (int i = 0; i < profile->mark_count; i++) {
        int next = i + 1;
        while (next < profile->mark_count && clocks[next] == 0) {
            next++;
        }
        if (clocks[i] != 0) {
            add_to_stage(&profile->stages, &profile->marks[i],
                         (double)(clocks[next] - clocks[i]) * 1e-9);
        }
    }
}

const hx_profile_table *hx_profile_stages(const hx_profile *profile) {
    return &profile->stages;
}
