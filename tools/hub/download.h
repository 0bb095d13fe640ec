/* Downloads one file, resuming and checking it. */
#ifndef HX_HUB_DOWNLOAD_H
#define HX_HUB_DOWNLOAD_H

#include "hub/listing.h"

/* Fetches `address`, a path on the server, into `partial`, after any bytes that are already there.
 * Only when size and hash are right does it become `destination`. The caller holds the lock. */
hx_status hx_download(const char *address, const hx_remote_file *file, const char *partial,
                      const char *destination);

#endif
