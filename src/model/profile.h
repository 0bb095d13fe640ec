/* Times the stages of passes by the device's own clock, without coming between its kernels. */
#ifndef HX_MODEL_PROFILE_H
#define HX_MODEL_PROFILE_H

#include "hexpert/kernels.h"

enum { HX_MAX_PROFILE_ROWS = 32, HX_MAX_MARKS = 16384 };

/* Totals over all layers and passes. */
typedef struct hx_profile_row {
    const char *name;
    int64_t calls;
    double seconds;
    double bytes; /* of weights and cache */
} hx_profile_row;

typedef struct hx_profile_table {
    int count;
    hx_profile_row each[HX_MAX_PROFILE_ROWS];
} hx_profile_table;

typedef struct hx_profile hx_profile;

hx_status hx_profile_create(hx_queue *queue, hx_profile **profile);
void hx_profile_destroy(hx_profile *profile);

/* These three enqueue a pass's marks. A stage lasts from its first operation until the next
 * stage's. They do nothing with a NULL profile. */
hx_status hx_profile_begin(hx_profile *profile);
void hx_profile_mark(hx_profile *profile, const char *stage, double bytes);
hx_status hx_profile_end(hx_profile *profile);

/* Adds a finished pass to the totals. */
void hx_profile_collect(hx_profile *profile);

const hx_profile_table *hx_profile_stages(const hx_profile *profile);

#endif
