/* Weights that are held somewhere else than the arguments say, and may still be on their way. */
#ifndef HX_KERNEL_WEIGHT_SOURCE_H
#define HX_KERNEL_WEIGHT_SOURCE_H

#include "base/status.h"

typedef struct hx_weight_source {
    /* Gives where the rest of an expert's matrix is held, from this address on. Unless it `waits`,
     * it gives NULL for one that has not arrived. Any threads may call it. */
    const char *(*find)(void *context, const char *address, bool waits);
    void *context;
} hx_weight_source;

/* hx_moe, with the same bits, whose routed experts come from `source` unless that is NULL. The
 * arguments' addresses must be valid too, since only the CPU's fast tiers ask it. */
HX_INTERNAL hx_status hx_moe_from(hx_queue *queue, const hx_moe_args *args,
                                  const hx_weight_source *source);

#endif
