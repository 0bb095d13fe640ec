/* The third level of expert offload: experts that RAM can't hold stay on the disk.
 *
 * Kernels go on reading them through the file's mapping, so no result depends on what is resident.
 * This only steers the page cache. Left to page faults, a layer's missing experts would come a
 * little at a time, and push out whatever was used longest ago. Here all their reads start at once,
 * as soon as they are picked, and the experts with the lowest scores make room. */
#ifndef HX_ENGINE_OFFLOAD_DISK_H
#define HX_ENGINE_OFFLOAD_DISK_H

#include "engine/offload/cache.h"

typedef struct hx_disk hx_disk;

/* The least RAM that experts from the disk need: those of one layer. */
int64_t hx_least_resident_bytes(const hx_model *model);

/* `disk_bytes` of the experts have no room in RAM. Unless that is for a cap, they stay cached for
 * as long as the system can spare it. */
hx_status hx_disk_create(const hx_model *model, int64_t disk_bytes, bool is_capped, hx_disk **disk);
void hx_disk_destroy(hx_disk *disk);

/* These two take NULL for `disk`, and do not wait for the reads. */

/* Scores a layer's picks, [tokens, top_k], and fetches them. A negative id is no pick. */
void hx_disk_fetch_picks(hx_disk *disk, int64_t layer, const int32_t *ids, int64_t tokens);

/* Fetches experts that are about to be copied to a GPU. */
void hx_disk_fetch_run(hx_disk *disk, int64_t layer, hx_expert_run run);

/* For the hx_pass of a CPU. */
hx_status hx_disk_run(void *disk, const hx_pass *pass, const hx_moe_args *args);

#endif
