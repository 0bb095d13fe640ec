#include "hub/listing.h"

#include <stdio.h>
#include <stdlib.h>

#include "hub/cache.h"
#include "hub/http.h"

/* A page has up to 1,000 files, in about 300 kB. */
enum { MAX_PAGE_BYTES = 8 << 20, MAX_PAGES = 100, MAX_FILES = 100000, MAX_NAME_BYTES = 1024 };

typedef struct page {
    char *bytes;
    size_t length;
} page;

static hx_status add_to_page(const hx_request *request, const char *bytes, size_t count) {
    page *p = request->context;
    if (count > MAX_PAGE_BYTES - p->length) {
        return HX_FAIL(HX_ERROR_DATA, "the server's answer passes %d bytes; check HF_ENDPOINT",
                       MAX_PAGE_BYTES);
    }
    memcpy(p->bytes + p->length, bytes, count);
    p->length += count;
    return HX_OK;
}

static hx_status get_json(hx_request *request, json_t **json) {
    page p = {.bytes = malloc(MAX_PAGE_BYTES)};
    if (!p.bytes) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while listing a repository");
    }
    request->receive = add_to_page;
    request->context = &p;
    hx_status status = hx_http_get(request);
    for (int failures = 1; status != HX_OK && hx_wait_to_retry(request, failures); failures++) {
        p.length = 0;
        status = hx_http_get(request);
    }
    if (status == HX_OK && !(*json = json_loadb(p.bytes, p.length, 0, NULL))) {
        status = HX_FAIL(HX_ERROR_DATA, "the server's answer is not JSON; check HF_ENDPOINT, and "
                                        "whether the network wants you to sign in");
    }
    request->context = NULL;
    free(p.bytes);
    return status;
}

bool hx_is_hex(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static hx_status fetch_commit(hx_listing *listing, const char *repository, hx_request *request) {
    hx_path path;
    json_t *facts = NULL;
    HX_TRY(hx_path_set(&path, "/api/models/%s/revision/main", repository));
    HX_TRY(hx_request_address(request, path.text, ""));
    HX_TRY(get_json(request, &facts));
    const char *commit = json_string_value(json_object_get(facts, "sha"));
    const bool valid = hx_is_hex(commit, HX_SHA1_DIGITS);
    snprintf(listing->commit, sizeof listing->commit, "%s", valid ? commit : "");
    json_decref(facts);
    return valid ? HX_OK : HX_FAIL(HX_ERROR_DATA, "the server names no commit; check HF_ENDPOINT");
}

static hx_status index_files(hx_listing *listing) {
    const size_t count = json_array_size(listing->entries);
    if (!(listing->files = calloc(count + 1, sizeof *listing->files))) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while listing a repository");
    }
    for (size_t i = 0; i < count; i++) {
        const json_t *entry = json_array_get(listing->entries, i);
        const json_t *large = json_object_get(entry, "lfs");
        const json_t *size = json_object_get(entry, "size");
        const char *type = json_string_value(json_object_get(entry, "type"));
        const char *path = json_string_value(json_object_get(entry, "path"));
        if (path && type && strcmp(type, "file") == 0) {
            listing->files[listing->count++] = (hx_remote_file){
                .path = path,
                .size = json_is_integer(size) ? json_integer_value(size) : -1,
                .hash = json_string_value(
                    json_object_get(json_is_object(large) ? large : entry, "oid")),
            };
        }
    }
    return HX_OK;
}

hx_status hx_listing_fetch(hx_listing *listing, const char *repository) {
    hx_request request = {0};
    hx_path path;
    HX_TRY(fetch_commit(listing, repository, &request));
    HX_TRY(hx_path_set(&path, "/api/models/%s/tree/%s", repository, listing->commit));
    HX_TRY(hx_request_address(&request, path.text, "?recursive=true"));
    listing->entries = json_array();
    for (int pages = 1; request.url[0]; pages++) {
        json_t *entries = NULL;
        HX_TRY(get_json(&request, &entries));
        const bool added = json_array_extend(listing->entries, entries) == 0;
        json_decref(entries);
        if (!added || pages > MAX_PAGES || json_array_size(listing->entries) > MAX_FILES) {
            return HX_FAIL(HX_ERROR_DATA, "the server's answer is not a list of at most %d files",
                           MAX_FILES);
        }
        memcpy(request.url, request.next_page, sizeof request.url);
    }
    return index_files(listing);
}

hx_status hx_listing_read(hx_listing *listing, const char *path) {
    if (!(listing->entries = json_load_file(path, 0, NULL))) {
        return HX_FAIL(HX_ERROR_IO, "cannot read %s", path);
    }
    return index_files(listing);
}

hx_status hx_listing_write(const hx_listing *listing, const char *path) {
    hx_path temporary;
    HX_TRY(hx_path_set(&temporary, "%s.new", path));
    HX_TRY(hx_make_parents(path));
    const bool written = json_dump_file(listing->entries, temporary.text, JSON_COMPACT) == 0;
    return written && rename(temporary.text, path) == 0 ? HX_OK : hx_cache_failure(path);
}

void hx_listing_free(hx_listing *listing) {
    json_decref(listing->entries);
    free(listing->files);
    *listing = (hx_listing){0};
}

static bool is_safe_name(const char *path) {
    for (const char *c = path; *c; c++) {
        const bool starts_part = c == path || c[-1] == '/';
        if ((unsigned char)*c < ' ' || *c == '\x7f' || *c == '\\' ||
            (starts_part && (*c == '.' || *c == '/'))) {
            return false;
        }
    }
    return strlen(path) <= MAX_NAME_BYTES;
}

hx_status hx_check_remote_file(const hx_remote_file *file) {
    if (!is_safe_name(file->path)) {
        return HX_FAIL(HX_ERROR_DATA, "the repository has a file with the unsafe name '%.200s'",
                       file->path);
    }
    /* Gated repositories show their files to all, but hide the hashes. */
    if (file->size < 0 ||
        !(hx_is_hex(file->hash, HX_SHA1_DIGITS) || hx_is_hex(file->hash, HX_SHA256_DIGITS))) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the server gives no size and hash for %s; if the model is gated, accept "
                       "its terms and set HF_TOKEN",
                       file->path);
    }
    return HX_OK;
}
