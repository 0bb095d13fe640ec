#include "hub/converted.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert/config.h"
#include "convert/convert.h"
#include "convert/mix.h"
#include "convert/vocabulary.h"
#include "gguf/gguf.h"
#include "gguf/writer.h"
#include "hub/progress.h"

/* A conversion is called STAMP-LABEL.gguf. The stamp tells the state of its source, and the label
 * is its type or one of these two. */
#define OWN_TYPE_LABEL "original"
#define VOCABULARY_LABEL "vocabulary"

/* Changing it would have every user's folders converted again. */
#define STAMP_SEED "0.1.0/1"
#define COMMIT_STAMP "model"

enum { STAMP_CAPACITY = 17, MAX_CONFIG_BYTES = 1 << 20 };

/* ---- Telling when a folder has changed ------------------------------------------------------ */

/* FNV-1a. */
static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
    }
    return hash;
}

static uint64_t hash_text(const char *text) {
    return hash_bytes(0xCBF29CE484222325, text, strlen(text));
}

/* The time of the last change also moves when a tool puts the modification time back. */
static uint64_t hash_file(DIR *folder, const char *name) {
    struct stat facts;
    const bool is_input = hx_ends_with(name, ".safetensors") || hx_ends_with(name, ".json") ||
                          hx_ends_with(name, ".jinja");
    if (!is_input || fstatat(dirfd(folder), name, &facts, 0) != 0) {
        return 0;
    }
    const int64_t state[] = {facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec,
                             facts.st_ctim.tv_sec, facts.st_ctim.tv_nsec};
    return hash_bytes(hash_text(name), state, sizeof state);
}

static hx_status stamp_folder(const char *path, char stamp[STAMP_CAPACITY]) {
    DIR *source = opendir(path);
    if (!source) {
        return HX_FAIL(HX_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
    }
    uint64_t sum = hash_text(STAMP_SEED);
    for (const struct dirent *entry; (entry = readdir(source));) {
        sum += hash_file(source, entry->d_name);
    }
    closedir(source);
    snprintf(stamp, STAMP_CAPACITY, "%016" PRIx64, sum);
    return HX_OK;
}

/* ---- Finding conversions -------------------------------------------------------------------- */

hx_status hx_conversions_folder(const char *source, hx_path *folder) {
    hx_path absolute;
    HX_TRY(hx_absolute_path(source, &absolute));
    HX_TRY(hx_cache_folder("converted", folder));
    return hx_path_set(folder, "%s/%016" PRIx64, folder->text, hash_text(absolute.text));
}

bool hx_conversions_source(const char *folder, hx_path *source) {
    hx_path path;
    return hx_path_set(&path, "%s/source", folder) == HX_OK &&
           hx_read_small_file(path.text, source);
}

static const hx_mix *find_mix(const char *name) {
    const hx_mix *mix = NULL;
    return hx_mix_find(name, HX_CONVERT_MIXES, &mix) == HX_OK ? mix : NULL;
}

static bool has_label(const char *path, const char *label) {
    const char *dash = strchr(hx_base_name(path), '-');
    return dash && hx_starts_with(dash + 1, label) &&
           strcmp(dash + 1 + strlen(label), ".gguf") == 0;
}

static int64_t read_file_type(const char *path) {
    hx_gguf *file = NULL;
    int64_t type = -1;
    if (hx_gguf_open_metadata(path, &file) == HX_OK) {
        hx_gguf_get_int(file, "general.file_type", HX_GGUF_OPTIONAL, 0, INT32_MAX, &type);
        hx_gguf_close(file);
    }
    return type;
}

const char *hx_conversion_quant(const char *path) {
    const int64_t file_type = has_label(path, OWN_TYPE_LABEL) ? read_file_type(path) : -1;
    char names[] = HX_CONVERT_MIXES;
    for (char *rest = names; rest;) {
        const hx_mix *mix = find_mix(strsep(&rest, "|"));
        if (mix && (has_label(path, mix->name) || mix->file_type == file_type)) {
            return mix->name;
        }
    }
    return NULL;
}

static bool will_do(const hx_conversion *c, const char *path) {
    if (!hx_ends_with(path, ".gguf") || hx_file_size(path) <= 0) {
        return false;
    }
    if (c->want == HX_WANT_VOCABULARY || !c->quant) {
        return c->want == HX_WANT_VOCABULARY || has_label(path, OWN_TYPE_LABEL);
    }
    const char *quant = hx_conversion_quant(path);
    return quant && strcasecmp(quant, c->quant) == 0;
}

/* Every name starts with the empty stamp. */
static bool find(const hx_conversion *c, const char *folder, const char *stamp, hx_path *gguf) {
    json_t *names = NULL;
    bool found = false;
    hx_folder_names(folder, &names);
    for (size_t i = 0; i < json_array_size(names); i++) {
        hx_path path;
        if (hx_starts_with(hx_name_at(names, i), stamp) &&
            hx_path_set(&path, "%s/%s", folder, hx_name_at(names, i)) == HX_OK &&
            will_do(c, path.text) && (!found || hx_is_newer(path.text, gguf->text))) {
            *gguf = path;
            found = true;
        }
    }
    json_decref(names);
    return found;
}

bool hx_find_conversion(const hx_conversion *conversion, const char *folder, hx_path *gguf) {
    return find(conversion, folder, "", gguf);
}

/* ---- Converting ----------------------------------------------------------------------------- */

static hx_status convert_model(const hx_conversion *c, const char *out_path) {
    hx_progress progress = {.action = "Converting to", .subject = c->quant ? c->quant : "GGUF"};
    const hx_convert_options options = {
        .mix = c->quant,
        .progress = hx_progress_show,
        .progress_context = &progress,
    };
    const hx_status status = hx_convert(c->source, out_path, &options);
    hx_progress_end(&progress);
    return status;
}

static hx_status convert_vocabulary(const hx_conversion *c, const char *out_path) {
    hx_gguf_writer *writer = NULL;
    HX_TRY(hx_gguf_writer_create(out_path, &writer));
    hx_status status = hx_convert_vocabulary(c->source, 0, writer);
    status = status == HX_OK ? hx_gguf_writer_finish(writer) : status;
    hx_gguf_writer_destroy(writer);
    return status;
}

/* A vocabulary replaces no model, whose safetensors may be gone. A part is what a process that was
 * killed has left. */
static void remove_outdated(const hx_conversion *c, const char *folder, const char *stamp) {
    DIR *entries = opendir(folder);
    if (!entries) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(entries));) {
        const char *name = entry->d_name;
        const bool is_old = hx_ends_with(name, ".gguf") && !hx_starts_with(name, stamp);
        const bool is_vocabulary = has_label(name, VOCABULARY_LABEL);
        if (hx_ends_with(name, ".part") ||
            (c->want == HX_WANT_MODEL ? is_old || is_vocabulary : is_old && is_vocabulary)) {
            unlinkat(dirfd(entries), name, 0);
        }
    }
    closedir(entries);
}

static hx_status convert_locked(const hx_conversion *c, const char *folder, const char *stamp,
                                hx_path *gguf) {
    const bool found = find(c, folder, stamp, gguf);
    if (found && !c->again) {
        return HX_OK;
    }
    const hx_mix *mix = c->quant ? find_mix(c->quant) : NULL;
    const bool is_model = c->want == HX_WANT_MODEL;
    const char *label = !is_model ? VOCABULARY_LABEL : mix ? mix->name : OWN_TYPE_LABEL;
    HX_TRY(found ? HX_OK : hx_path_set(gguf, "%s/%s-%s.gguf", folder, stamp, label));
    HX_TRY(is_model ? convert_model(c, gguf->text) : convert_vocabulary(c, gguf->text));
    remove_outdated(c, folder, stamp);
    return HX_OK;
}

static hx_status convert_once(const hx_conversion *c, const char *folder, const char *stamp,
                              hx_path *gguf) {
    const hx_mix *mix = NULL;
    if (c->quant && c->want == HX_WANT_MODEL) {
        HX_TRY(hx_mix_find(c->quant, HX_CONVERT_MIXES, &mix));
    }
    if (!c->again && find(c, folder, stamp, gguf)) {
        return HX_OK;
    }
    int lock = -1;
    HX_TRY(hx_lock_folder(folder, &lock));
    const hx_status status = convert_locked(c, folder, stamp, gguf);
    close(lock);
    return status;
}

hx_status hx_convert_commit(const hx_conversion *conversion, const char *folder, hx_path *gguf) {
    return convert_once(conversion, folder, COMMIT_STAMP, gguf);
}

/* Only `hexpert list` needs it, so a cache that cannot be written does without. */
static void note_source(const char *folder, const char *source) {
    hx_path absolute;
    hx_path path;
    if (!hx_conversions_source(folder, &path) && hx_absolute_path(source, &absolute) == HX_OK &&
        hx_path_set(&path, "%s/source", folder) == HX_OK) {
        hx_write_small_file(path.text, absolute.text);
    }
}

hx_status hx_convert_folder(const hx_conversion *conversion, hx_path *gguf) {
    hx_path folder;
    char stamp[STAMP_CAPACITY];
    HX_TRY(hx_conversions_folder(conversion->source, &folder));
    HX_TRY(stamp_folder(conversion->source, stamp));
    /* Copying a folder along with the cache, as into a container's image, changes its stamp. */
    if (!conversion->again && access(folder.text, W_OK) != 0 &&
        !find(conversion, folder.text, stamp, gguf) && find(conversion, folder.text, "", gguf)) {
        fputs("warning: the model's folder may have changed since it was converted, but the cache "
              "is read-only, so that conversion is used\n",
              stderr);
        return HX_OK;
    }
    HX_TRY(convert_once(conversion, folder.text, stamp, gguf));
    note_source(folder.text, conversion->source);
    return HX_OK;
}

hx_status hx_check_config(const char *source) {
    json_t *config = NULL;
    hx_blueprint model;
    hx_status status = hx_json_load(source, "config.json", MAX_CONFIG_BYTES, &config);
    status = status == HX_OK ? hx_config_read(config, &model) : status;
    json_decref(config);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "config.json: %s", hx_last_error());
}
