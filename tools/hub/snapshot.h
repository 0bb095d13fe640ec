/* One commit of a repository, and those of its files that are in our cache or in Hugging Face's. */
#ifndef HX_HUB_SNAPSHOT_H
#define HX_HUB_SNAPSHOT_H

#include "hub/cache.h"
#include "hub/listing.h"

/* Start it zeroed, and free its listing even after a failure. */
typedef struct hx_snapshot {
    const char *repository; /* NULL for a user's folder, which has only `files` and `listing` */
    hx_commit commit;
    hx_path home;  /* the commit's folder in our cache, which need not exist */
    hx_path files; /* within `home`, or in Hugging Face's cache */
    hx_listing listing;
} hx_snapshot;

/* In our cache. */
hx_status hx_repository_folder(const char *repository, hx_path *folder);

/* The commits in our cache, the latest listed first, as strings in a list that the caller releases.
 */
hx_status hx_cached_commits(const char *repository, json_t **commits);

/* Points it at a commit in our cache, with an empty listing. */
hx_status hx_snapshot_start(hx_snapshot *snapshot, const char *repository, const char *commit);

/* Points it at the main branch in Hugging Face's cache, and lists the files that are there. */
bool hx_snapshot_start_foreign(hx_snapshot *snapshot, const char *repository);

/* Takes the commit's whole listing from either cache. If neither has it, the listing is empty. */
bool hx_snapshot_recall_listing(hx_snapshot *snapshot);

/* Takes it from a cache, or else from the server. */
hx_status hx_snapshot_get_listing(hx_snapshot *snapshot);

hx_status hx_snapshot_path(const hx_snapshot *snapshot, const hx_remote_file *file, hx_path *path);
hx_status hx_snapshot_partial_path(const hx_snapshot *snapshot, const hx_remote_file *file,
                                   hx_path *path);

/* The folders that may hold its conversions: today's, and then release 0.1.0's. */
enum { HX_CONVERSION_FOLDERS = 2 };
hx_status hx_snapshot_conversions(const hx_snapshot *snapshot,
                                  hx_path folders[HX_CONVERSION_FOLDERS]);

bool hx_snapshot_has(const hx_snapshot *snapshot, const hx_remote_file *file);
bool hx_snapshot_has_wanted(const hx_snapshot *snapshot);

/* The model's best MTP head, among the files that are there if `cached`; or NULL. */
const hx_remote_file *hx_snapshot_find_head(const hx_snapshot *snapshot,
                                            const hx_remote_file *model, bool cached);

/* Stores the listing, and gets the wanted files that are missing. One that Hugging Face's cache or
 * another commit has is linked, and not downloaded. */
hx_status hx_snapshot_download(const hx_snapshot *snapshot);

#endif
