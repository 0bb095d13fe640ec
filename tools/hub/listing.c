#include "hub/listing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "hub/cache.h"
#include "hub/file_names.h"
#include "hub/http.h"

/* A page has up to 1,000 files, in about 300 kB. */
enum { MAX_PAGE_BYTES = 8 << 20, MAX_PAGES = 100, MAX_FILES = 100000, MAX_NAME_BYTES = 1024 };
enum { MAX_FOLDER_DEPTH = 8 };

/* ---- Models and side files ------------------------------------------------------------------ */

/* Adds up the shards of each GGUF file, under what their names start with. */
static hx_status add_up_shards(const hx_listing *listing, json_t *totals) {
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        if (hx_ends_with(file->path, ".gguf")) {
            const hx_shard_name name = hx_read_shard_name(file->path);
            const size_t length = name.stem + 1; /* a dot or a dash: a split copy counts apart */
            const double sum = json_real_value(json_object_getn(totals, file->path, length));
            if (json_object_setn_new_nocheck(totals, file->path, length,
                                             json_real(sum + (double)file->size)) != 0) {
                return hx_no_memory();
            }
        }
    }
    return HX_OK;
}

/* Where a name leaves it open, the size decides: a side file has under half of a model's
 * parameters, whatever the formats of the two. */
static void assign_roles(const hx_listing *listing, const json_t *totals) {
    double most = 0;
    double in_safetensors = 0;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        if (hx_ends_with(file->path, ".gguf") && hx_read_shard_name(file->path).number == 1) {
            const size_t length = hx_read_shard_name(file->path).stem + 1;
            const double bytes = json_real_value(json_object_getn(totals, file->path, length));
            file->parameters = bytes * 8 / hx_find_quant_word(file->path).bits;
            file->role =
                hx_side_file_hint(file->path) == HX_SIDE_YES ? HX_FILE_SIDE : HX_FILE_MODEL;
            most = file->role == HX_FILE_MODEL ? fmax(most, file->parameters) : most;
        } else if (hx_is_weights_file(file->path)) {
            in_safetensors += (double)file->size / 2;
        }
    }
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        if (file->role == HX_FILE_MODEL && file->parameters < fmax(most, in_safetensors) / 2 &&
            hx_side_file_hint(file->path) == HX_SIDE_MAYBE) {
            file->role = HX_FILE_SIDE;
        }
    }
}

static hx_status index_files(hx_listing *listing) {
    const size_t count = json_array_size(listing->entries);
    if (!(listing->files = calloc(count + 1, sizeof *listing->files))) {
        return hx_no_memory();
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
    json_t *totals = json_object();
    const hx_status status = add_up_shards(listing, totals);
    assign_roles(listing, totals);
    json_decref(totals);
    return status;
}

/* ---- From the server ------------------------------------------------------------------------ */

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
    HX_TRY(hx_go_online());
    page p = {.bytes = malloc(MAX_PAGE_BYTES)};
    if (!p.bytes) {
        return hx_no_memory();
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

hx_status hx_fetch_main_commit(const char *repository, hx_commit *commit) {
    hx_request request = {0};
    hx_path path;
    json_t *facts = NULL;
    HX_TRY(hx_path_set(&path, "/api/models/%s/revision/main", repository));
    HX_TRY(hx_request_address(&request, path.text, ""));
    HX_TRY(get_json(&request, &facts));
    const char *hash = json_string_value(json_object_get(facts, "sha"));
    const bool valid = hx_is_hex(hash, HX_SHA1_DIGITS);
    snprintf(commit->text, sizeof commit->text, "%s", valid ? hash : "");
    json_decref(facts);
    return valid ? HX_OK : HX_FAIL(HX_ERROR_DATA, "the server names no commit; check HF_ENDPOINT");
}

hx_status hx_listing_fetch(hx_listing *listing, const char *repository, const char *commit) {
    hx_request request = {0};
    hx_path path;
    HX_TRY(hx_path_set(&path, "/api/models/%s/tree/%s", repository, commit));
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

/* ---- From the disk -------------------------------------------------------------------------- */

hx_status hx_listing_read(hx_listing *listing, const char *path) {
    if (!(listing->entries = json_load_file(path, 0, NULL))) {
        return HX_FAIL(HX_ERROR_IO, "cannot read %s", path);
    }
    return index_files(listing);
}

hx_status hx_listing_write(const hx_listing *listing, const char *path) {
    char *text = json_dumps(listing->entries, JSON_COMPACT);
    const hx_status status = text ? hx_write_small_file(path, text) : hx_no_memory();
    free(text);
    return status;
}

static hx_status add_entry(hx_listing *listing, const char *path, int64_t size, json_t *hash) {
    json_t *entry = json_pack("{ss so sI sO*}", "type", "file", "path", json_string_nocheck(path),
                              "size", (json_int_t)size, "oid", hash);
    return json_array_append_new(listing->entries, entry) == 0 ? HX_OK : hx_no_memory();
}

hx_status hx_listing_read_tree(hx_listing *listing, const char *path) {
    json_t *tree = json_load_file(path, 0, NULL);
    const bool known = json_integer_value(json_object_get(tree, "format_version")) == 1;
    hx_status status = known ? HX_OK : HX_FAIL(HX_ERROR_IO, "cannot read %s", path);
    listing->entries = json_array();
    const char *name = NULL;
    json_t *facts = NULL;
    json_object_foreach(json_object_get(tree, "files"), name, facts) {
        json_t *hash = json_object_get(facts, "lfs_sha256");
        const int64_t size = json_integer_value(json_object_get(facts, "size"));
        hash = json_is_string(hash) ? hash : json_object_get(facts, "blob_id");
        status = status == HX_OK ? add_entry(listing, name, size, hash) : status;
    }
    json_decref(tree);
    return status == HX_OK ? index_files(listing) : status;
}

/* Adds a file to the listing, or a folder to `queue`. `name` is its path within `root`. */
static hx_status scan_entry(hx_listing *listing, const char *root, const char *name, bool deep,
                            json_t *queue) {
    hx_path path;
    HX_TRY(hx_path_set(&path, "%s/%s", root, name));
    if (hx_ends_with(name, ".gguf") || hx_ends_with(name, ".safetensors") ||
        hx_is_weights_file(name) || hx_is_settings_file(name)) {
        const int64_t size = hx_file_size(path.text);
        return size < 0 ? HX_OK : add_entry(listing, name, size, NULL);
    }
    int depth = 1;
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++) {
        depth++;
    }
    const bool enters =
        deep ? depth <= MAX_FOLDER_DEPTH
             : depth == 1 && (hx_find_quant_word(name).start || strcasecmp(name, "MTP") == 0);
    if (!enters || !hx_is_folder(path.text)) {
        return HX_OK;
    }
    HX_TRY(hx_path_set(&path, "%s/", name));
    return json_array_append_new(queue, json_string_nocheck(path.text)) == 0 ? HX_OK
                                                                             : hx_no_memory();
}

static hx_status scan_folder(hx_listing *listing, const char *root, const char *within, bool deep,
                             json_t *queue) {
    hx_path path;
    json_t *names = NULL;
    HX_TRY(hx_path_set(&path, "%s/%s", root, within));
    hx_status status = hx_folder_names(path.text, &names);
    for (size_t i = 0; status == HX_OK && i < json_array_size(names); i++) {
        status = hx_path_set(&path, "%s%s", within, hx_name_at(names, i));
        status = status == HX_OK ? scan_entry(listing, root, path.text, deep, queue) : status;
    }
    json_decref(names);
    return status;
}

hx_status hx_listing_scan(hx_listing *listing, const char *folder, bool deep) {
    json_t *queue = json_array();
    listing->entries = json_array();
    hx_status status = scan_folder(listing, folder, "", deep, queue);
    for (size_t i = 0; status == HX_OK && i < json_array_size(queue) && i < MAX_FILES; i++) {
        status = scan_folder(listing, folder, hx_name_at(queue, i), deep, queue);
    }
    json_decref(queue);
    return status == HX_OK ? index_files(listing) : status;
}

/* ---- Using one ------------------------------------------------------------------------------ */

hx_remote_file *hx_listing_find(const hx_listing *listing, const char *path) {
    for (size_t i = 0; i < listing->count; i++) {
        if (strcmp(listing->files[i].path, path) == 0) {
            return &listing->files[i];
        }
    }
    return NULL;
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

hx_status hx_check_file_name(const hx_remote_file *file) {
    return is_safe_name(file->path)
               ? HX_OK
               : HX_FAIL(HX_ERROR_DATA, "it has a file with the unsafe name '%.200s'", file->path);
}

hx_status hx_check_remote_file(const hx_remote_file *file) {
    HX_TRY(hx_check_file_name(file));
    /* Gated repositories show their files to all, but hide the hashes. */
    if (file->size < 0 ||
        !(hx_is_hex(file->hash, HX_SHA1_DIGITS) || hx_is_hex(file->hash, HX_SHA256_DIGITS))) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the server gives no size and hash for %s; if the model is gated, accept "
                       "its terms, and set HF_TOKEN or run `hf auth login`",
                       file->path);
    }
    return HX_OK;
}
