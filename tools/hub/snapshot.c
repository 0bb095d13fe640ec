#include "hub/snapshot.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "hub/choose.h"
#include "hub/converted.h"
#include "hub/download.h"
#include "hub/huggingface.h"

/* ---- Where things are ----------------------------------------------------------------------- */

hx_status hx_repository_folder(const char *repository, hx_path *folder) {
    HX_TRY(hx_cache_folder("hub", folder));
    return hx_path_set(folder, "%s/%s", folder->text, repository);
}

static hx_status listing_path(const char *repository, const char *commit, hx_path *path) {
    HX_TRY(hx_repository_folder(repository, path));
    return hx_path_set(path, "%s/%s/listing.json", path->text, commit);
}

static hx_status insert_commit(const char *repository, json_t *commit, json_t *commits) {
    hx_path own;
    hx_path other;
    HX_TRY(listing_path(repository, json_string_value(commit), &own));
    size_t place = 0;
    for (; place < json_array_size(commits); place++) {
        HX_TRY(listing_path(repository, hx_name_at(commits, place), &other));
        if (hx_is_newer(own.text, other.text)) {
            break;
        }
    }
    return json_array_insert(commits, place, commit) == 0 ? HX_OK : hx_no_memory();
}

hx_status hx_cached_commits(const char *repository, json_t **commits) {
    hx_path folder;
    json_t *names = NULL;
    *commits = json_array();
    HX_TRY(hx_repository_folder(repository, &folder));
    hx_status status = hx_folder_names(folder.text, &names);
    for (size_t i = 0; status == HX_OK && i < json_array_size(names); i++) {
        if (hx_is_hex(hx_name_at(names, i), HX_SHA1_DIGITS)) {
            status = insert_commit(repository, json_array_get(names, i), *commits);
        }
    }
    json_decref(names);
    return status;
}

hx_status hx_snapshot_path(const hx_snapshot *snapshot, const hx_remote_file *file, hx_path *path) {
    HX_TRY(hx_check_file_name(file));
    return hx_path_set(path, "%s/%s", snapshot->files.text, file->path);
}

/* Unfinished files go by their hashes, so they resume even after a new commit. */
hx_status hx_snapshot_partial_path(const hx_snapshot *snapshot, const hx_remote_file *file,
                                   hx_path *path) {
    HX_TRY(hx_check_remote_file(file));
    HX_TRY(hx_repository_folder(snapshot->repository, path));
    return hx_path_set(path, "%s/partial/%s", path->text, file->hash);
}

hx_status hx_snapshot_conversions(const hx_snapshot *snapshot,
                                  hx_path folders[HX_CONVERSION_FOLDERS]) {
    hx_path files;
    HX_TRY(hx_path_set(&files, "%s/files", snapshot->home.text));
    HX_TRY(hx_path_set(&folders[0], "%s/converted", snapshot->home.text));
    return hx_conversions_folder(files.text, &folders[1]);
}

/* ---- What is there -------------------------------------------------------------------------- */

hx_status hx_snapshot_start(hx_snapshot *snapshot, const char *repository, const char *commit) {
    hx_listing_free(&snapshot->listing);
    snapshot->repository = repository;
    memmove(snapshot->commit.text, commit, sizeof snapshot->commit.text);
    HX_TRY(hx_repository_folder(repository, &snapshot->home));
    HX_TRY(hx_path_set(&snapshot->home, "%s/%s", snapshot->home.text, commit));
    return hx_path_set(&snapshot->files, "%s/files", snapshot->home.text);
}

static hx_status foreign_path(const hx_snapshot *s, const char *folder, const char *name,
                              const char *ending, hx_path *path) {
    HX_TRY(hx_huggingface_folder(s->repository, path));
    return hx_path_set(path, "%s/%s/%s%s", path->text, folder, name, ending);
}

bool hx_snapshot_start_foreign(hx_snapshot *snapshot, const char *repository) {
    hx_commit commit;
    return hx_huggingface_main_commit(repository, &commit) &&
           hx_snapshot_start(snapshot, repository, commit.text) == HX_OK &&
           foreign_path(snapshot, "snapshots", commit.text, "", &snapshot->files) == HX_OK &&
           hx_listing_scan(&snapshot->listing, snapshot->files.text, true) == HX_OK;
}

bool hx_snapshot_recall_listing(hx_snapshot *snapshot) {
    hx_path path;
    hx_listing_free(&snapshot->listing);
    if (listing_path(snapshot->repository, snapshot->commit.text, &path) == HX_OK &&
        hx_listing_read(&snapshot->listing, path.text) == HX_OK) {
        return true;
    }
    hx_listing_free(&snapshot->listing);
    if (foreign_path(snapshot, "trees", snapshot->commit.text, ".json", &path) == HX_OK &&
        hx_listing_read_tree(&snapshot->listing, path.text) == HX_OK) {
        return true;
    }
    hx_listing_free(&snapshot->listing);
    return false;
}

hx_status hx_snapshot_get_listing(hx_snapshot *snapshot) {
    return hx_snapshot_recall_listing(snapshot)
               ? HX_OK
               : hx_listing_fetch(&snapshot->listing, snapshot->repository, snapshot->commit.text);
}

bool hx_snapshot_has(const hx_snapshot *snapshot, const hx_remote_file *file) {
    hx_path path;
    return file->size >= 0 && hx_snapshot_path(snapshot, file, &path) == HX_OK &&
           hx_file_size(path.text) == file->size;
}

bool hx_snapshot_has_wanted(const hx_snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const hx_remote_file *file = &snapshot->listing.files[i];
        if (file->wanted && !hx_snapshot_has(snapshot, file)) {
            return false;
        }
    }
    return true;
}

const hx_remote_file *hx_snapshot_find_head(const hx_snapshot *snapshot,
                                            const hx_remote_file *model, bool cached) {
    const hx_remote_file *best = NULL;
    int best_rank = 0;
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const hx_remote_file *file = &snapshot->listing.files[i];
        const int rank = hx_rank_head(file, model, snapshot->repository != NULL);
        if (rank > best_rank && (!cached || hx_snapshot_has(snapshot, file))) {
            best = file;
            best_rank = rank;
        }
    }
    return best;
}

/* ---- Getting what is missing ---------------------------------------------------------------- */

/* That cache names a file by its hash, unless its disk has no symbolic links. */
static bool link_foreign(const hx_snapshot *s, const hx_remote_file *file, const char *to) {
    hx_path path;
    hx_path target;
    bool found = foreign_path(s, "blobs", file->hash, "", &path) == HX_OK &&
                 hx_file_size(path.text) == file->size;
    found = found || (foreign_path(s, "snapshots", s->commit.text, "", &path) == HX_OK &&
                      hx_path_set(&path, "%s/%s", path.text, file->path) == HX_OK &&
                      hx_file_size(path.text) == file->size);
    return found && realpath(path.text, target.text) && symlink(target.text, to) == 0;
}

static bool link_same(const hx_snapshot *other, const hx_remote_file *file, const char *to) {
    for (size_t i = 0; i < other->listing.count; i++) {
        const hx_remote_file *same = &other->listing.files[i];
        hx_path path;
        if (same->hash && strcmp(same->hash, file->hash) == 0 && hx_snapshot_has(other, same)) {
            return hx_snapshot_path(other, same, &path) == HX_OK && link(path.text, to) == 0;
        }
    }
    return false;
}

static bool link_from_other_commit(const hx_snapshot *s, const hx_remote_file *file,
                                   const char *to) {
    json_t *commits = NULL;
    hx_snapshot other = {0};
    bool linked = false;
    hx_cached_commits(s->repository, &commits);
    for (size_t i = 0; !linked && i < json_array_size(commits); i++) {
        linked = strcmp(hx_name_at(commits, i), s->commit.text) != 0 &&
                 hx_snapshot_start(&other, s->repository, hx_name_at(commits, i)) == HX_OK &&
                 hx_snapshot_recall_listing(&other) && link_same(&other, file, to);
    }
    hx_listing_free(&other.listing);
    json_decref(commits);
    return linked;
}

static hx_status get_file(const hx_snapshot *s, const hx_remote_file *file) {
    hx_path address;
    hx_path partial;
    hx_path destination;
    HX_TRY(hx_snapshot_path(s, file, &destination));
    HX_TRY(hx_make_parents(destination.text));
    unlink(destination.text); /* of the wrong size, or a link to what is gone */
    if (link_foreign(s, file, destination.text) ||
        link_from_other_commit(s, file, destination.text)) {
        return HX_OK;
    }
    HX_TRY(hx_path_set(&address, "/%s/resolve/%s/%s", s->repository, s->commit.text, file->path));
    HX_TRY(hx_snapshot_partial_path(s, file, &partial));
    return hx_download(address.text, file, partial.text, destination.text);
}

/* Tries all that needs no weights, so that they are not downloaded in vain. */
static hx_status check_convertible(const hx_snapshot *s) {
    const hx_conversion conversion = {.source = s->files.text, .want = HX_WANT_VOCABULARY};
    hx_path folders[HX_CONVERSION_FOLDERS];
    hx_path vocabulary;
    HX_TRY(hx_check_config(s->files.text));
    HX_TRY(hx_snapshot_conversions(s, folders));
    return hx_convert_commit(&conversion, folders[0].text, &vocabulary);
}

static hx_status get_missing(const hx_snapshot *s, bool weights) {
    bool checked = !weights;
    for (size_t i = 0; i < s->listing.count; i++) {
        const hx_remote_file *file = &s->listing.files[i];
        if (file->wanted && hx_ends_with(file->path, ".safetensors") == weights &&
            !hx_snapshot_has(s, file)) {
            HX_TRY(checked ? HX_OK : check_convertible(s));
            checked = true;
            HX_TRY(get_file(s, file));
        }
    }
    return HX_OK;
}

static hx_status download_locked(const hx_snapshot *s) {
    hx_path path;
    HX_TRY(listing_path(s->repository, s->commit.text, &path));
    HX_TRY(hx_listing_write(&s->listing, path.text));
    HX_TRY(get_missing(s, false));
    return get_missing(s, true);
}

hx_status hx_snapshot_download(const hx_snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const hx_remote_file *file = &snapshot->listing.files[i];
        HX_TRY(file->wanted ? hx_check_remote_file(file) : HX_OK);
    }
    hx_path folder;
    int lock = -1;
    HX_TRY(hx_repository_folder(snapshot->repository, &folder));
    HX_TRY(hx_lock_folder(folder.text, &lock));
    const hx_status status = download_locked(snapshot);
    close(lock);
    return status;
}
