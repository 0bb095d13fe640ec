/* The third level of expert offload: experts that RAM can't hold stay on the disk.
 *
 * The most used ones are held in cache slots. A layer's missing ones are all read as soon as they
 * are picked, into the slots of those with the lowest scores. An expert goes by its address in the
 * file's mapping, which is translated as it is used, so no result depends on what is resident. */
#ifndef HX_ENGINE_OFFLOAD_DISK_H
#define HX_ENGINE_OFFLOAD_DISK_H

#include "engine/offload/cache.h"

typedef struct hx_disk hx_disk;

/* The least RAM that the experts need: that of one layer's, or of all if they can't be used as the
 * file has them. */
int64_t hx_least_resident_bytes(const hx_model *model);

/* `disk_bytes` of the experts, more than 0, have no room in RAM. Destroying takes NULL too, and
 * follows a failure to create. */
hx_status hx_disk_create(const hx_model *model, int64_t disk_bytes, hx_disk **disk);
void hx_disk_destroy(hx_disk *disk);

/* These two start a fetch, whose experts stay in place until the next. */

/* Scores a layer's picks, [tokens, top_k], and fetches them. A negative id is no pick. */
void hx_disk_fetch_picks(hx_disk *disk, int64_t layer, const int32_t *ids, int64_t tokens);

/* Fetches experts that are about to be copied to a GPU. */
void hx_disk_fetch_run(hx_disk *disk, int64_t layer, hx_expert_run run);

/* Gives where some bytes of a fetched expert are held, once they have arrived. Any other address
 * comes back as it is. */
const char *hx_disk_await(hx_disk *disk, const char *address);

/* hx_moe on fetched experts, which starts with those that have arrived. */
hx_status hx_disk_compute(hx_disk *disk, hx_queue *cpu, const hx_moe_args *args);

/* For the hx_pass of a CPU. */
hx_status hx_disk_run(void *disk, const hx_pass *pass, const hx_moe_args *args);

#endif
