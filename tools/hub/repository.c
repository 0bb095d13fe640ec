#include "hub/repository.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "hub/converted.h"
#include "hub/download.h"
#include "hub/libraries.h"

enum { MAX_NAME_PART = 96 };

typedef struct repository {
    const char *name;
    hx_want want;
    const char *quant;
    hx_path folder;
    hx_listing listing;
    const hx_remote_file *gguf;
} repository;

/* The length of an owner or a name at the start of `text`, or 0. */
static size_t name_part(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_' ||
           (length > 0 && (text[length] == '-' || text[length] == '.'))) {
        length++;
    }
    return length <= MAX_NAME_PART ? length : 0;
}

bool hx_is_repository_name(const char *name) {
    const size_t owner = name_part(name);
    const size_t rest = owner > 0 && name[owner] == '/' ? name_part(name + owner + 1) : 0;
    return rest > 0 && name[owner + 1 + rest] == '\0';
}

static hx_status listing_path(const repository *r, hx_path *path) {
    return hx_path_set(path, "%s/%s/listing.json", r->folder.text, r->listing.commit);
}

/* Of the folder that holds the files, if `file` is NULL. */
static hx_status file_path(const repository *r, const hx_remote_file *file, hx_path *path) {
    return hx_path_set(path, "%s/%s/files%s%s", r->folder.text, r->listing.commit, file ? "/" : "",
                       file ? file->path : "");
}

static bool is_missing(const repository *r, const hx_remote_file *file) {
    hx_path path;
    return file->wanted &&
           (file_path(r, file, &path) != HX_OK || hx_file_size(path.text) != file->size);
}

static hx_status choose(repository *r) {
    HX_TRY(hx_choose_files(&r->listing, r->want, r->quant, &r->gguf));
    for (size_t i = 0; i < r->listing.count; i++) {
        HX_TRY(r->listing.files[i].wanted ? hx_check_remote_file(&r->listing.files[i]) : HX_OK);
    }
    return HX_OK;
}

/* ---- What is cached ------------------------------------------------------------------------- */

static bool commit_is_complete(repository *r, const char *commit) {
    hx_path path;
    memcpy(r->listing.commit, commit, HX_SHA1_DIGITS);
    bool complete = listing_path(r, &path) == HX_OK &&
                    hx_listing_read(&r->listing, path.text) == HX_OK && choose(r) == HX_OK;
    for (size_t i = 0; complete && i < r->listing.count; i++) {
        complete = !is_missing(r, &r->listing.files[i]);
    }
    if (!complete) {
        hx_listing_free(&r->listing);
    }
    return complete;
}

static bool find_cached(repository *r) {
    DIR *folder = opendir(r->folder.text);
    if (!folder) {
        return false;
    }
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(folder));) {
        found = hx_is_hex(entry->d_name, HX_SHA1_DIGITS) && commit_is_complete(r, entry->d_name);
    }
    closedir(folder);
    return found;
}

/* ---- Downloading ---------------------------------------------------------------------------- */

/* Unfinished files go by their hashes, so they resume even after a new commit. */
static hx_status download_file(const repository *r, const hx_remote_file *file) {
    hx_path address;
    hx_path partial;
    hx_path destination;
    HX_TRY(hx_path_set(&address, "/%s/resolve/%s/%s", r->name, r->listing.commit, file->path));
    HX_TRY(hx_path_set(&partial, "%s/partial/%s", r->folder.text, file->hash));
    HX_TRY(file_path(r, file, &destination));
    return hx_download(address.text, file, partial.text, destination.text);
}

static hx_status download_some(const repository *r, bool weights) {
    for (size_t i = 0; i < r->listing.count; i++) {
        const hx_remote_file *file = &r->listing.files[i];
        if (hx_ends_with(file->path, ".safetensors") == weights && is_missing(r, file)) {
            HX_TRY(download_file(r, file));
        }
    }
    return HX_OK;
}

static hx_status download_missing(const repository *r) {
    hx_path path;
    HX_TRY(listing_path(r, &path));
    HX_TRY(hx_listing_write(&r->listing, path.text));
    HX_TRY(download_some(r, false));
    if (r->gguf || r->want == HX_WANT_VOCABULARY) {
        return HX_OK;
    }
    HX_TRY(file_path(r, NULL, &path));
    HX_TRY(hx_check_convertible(path.text));
    return download_some(r, true);
}

static hx_status download(repository *r) {
    HX_TRY(hx_load_download_libraries());
    HX_TRY(hx_listing_fetch(&r->listing, r->name));
    HX_TRY(choose(r));
    int lock = -1;
    HX_TRY(hx_lock_folder(r->folder.text, &lock));
    const hx_status status = download_missing(r);
    close(lock);
    return status;
}

hx_status hx_get_repository(const char *name, hx_want want, const char *quant, hx_path *local) {
    repository r = {.name = name, .want = want, .quant = quant};
    HX_TRY(hx_cache_folder("hub", &r.folder));
    HX_TRY(hx_path_set(&r.folder, "%s/%s", r.folder.text, name));
    hx_status status = find_cached(&r) ? HX_OK : download(&r);
    if (status == HX_OK) {
        status = file_path(&r, r.gguf, local);
    } else {
        hx_set_error("%s is no local path, and cannot be had from Hugging Face: %s", name,
                     hx_last_error());
    }
    hx_listing_free(&r.listing);
    return status;
}
