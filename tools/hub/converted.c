#include "hub/converted.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert/config.h"
#include "convert/convert.h"
#include "convert/mix.h"
#include "convert/vocabulary.h"
#include "gguf/writer.h"
#include "hub/progress.h"

/* Raise it when conversion writes something else within one version of the program. */
#define CONVERTER_VERSION HX_VERSION "/1"

enum { STAMP_CAPACITY = 17, MAX_CONFIG_BYTES = 1 << 20 };

typedef struct conversion {
    const char *source;
    const char *quant;
    const char *label; /* tells the conversions of one folder apart */
    hx_status (*run)(const struct conversion *c, const char *out_path);
    hx_path folder;
    char stamp[STAMP_CAPACITY];
} conversion;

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

static hx_status locate(conversion *c, hx_path *gguf) {
    char real[PATH_MAX];
    DIR *source = realpath(c->source, real) ? opendir(real) : NULL;
    if (!source) {
        return HX_FAIL(HX_ERROR_IO, "cannot read %s: %s", c->source, strerror(errno));
    }
    uint64_t stamp = hash_text(CONVERTER_VERSION);
    for (const struct dirent *entry; (entry = readdir(source));) {
        stamp += hash_file(source, entry->d_name);
    }
    closedir(source);
    snprintf(c->stamp, sizeof c->stamp, "%016" PRIx64, stamp);
    HX_TRY(hx_cache_folder("converted", &c->folder));
    HX_TRY(hx_path_set(&c->folder, "%s/%016" PRIx64, c->folder.text, hash_text(real)));
    return hx_path_set(gguf, "%s/%s-%s.gguf", c->folder.text, c->stamp, c->label);
}

static void remove_outdated(const conversion *c) {
    DIR *folder = opendir(c->folder.text);
    if (!folder) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (hx_ends_with(entry->d_name, ".gguf") && !hx_starts_with(entry->d_name, c->stamp)) {
            unlinkat(dirfd(folder), entry->d_name, 0);
        }
    }
    closedir(folder);
}

/* ---- Converting ----------------------------------------------------------------------------- */

static hx_status get(conversion *c, hx_path *gguf) {
    HX_TRY(locate(c, gguf));
    if (hx_file_size(gguf->text) > 0) {
        return HX_OK;
    }
    int lock = -1;
    HX_TRY(hx_lock_folder(c->folder.text, &lock));
    const hx_status status = hx_file_size(gguf->text) > 0 ? HX_OK : c->run(c, gguf->text);
    if (status == HX_OK) {
        remove_outdated(c);
    }
    close(lock);
    return status;
}

static hx_status convert_model(const conversion *c, const char *out_path) {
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

static hx_status convert_vocabulary(const conversion *c, const char *out_path) {
    hx_gguf_writer *writer = NULL;
    HX_TRY(hx_gguf_writer_create(out_path, &writer));
    hx_status status = hx_convert_vocabulary(c->source, 0, writer);
    status = status == HX_OK ? hx_gguf_writer_finish(writer) : status;
    hx_gguf_writer_destroy(writer);
    return status;
}

hx_status hx_get_converted_model(const char *folder, const char *quant, hx_path *gguf) {
    conversion c = {.source = folder, .label = "original", .run = convert_model};
    if (quant) {
        const hx_mix *mix = NULL;
        HX_TRY(hx_mix_find(quant, HX_CONVERT_MIXES, &mix));
        c.quant = c.label = mix->name;
    }
    return get(&c, gguf);
}

hx_status hx_get_converted_vocabulary(const char *folder, hx_path *gguf) {
    conversion c = {.source = folder, .label = "vocabulary", .run = convert_vocabulary};
    return get(&c, gguf);
}

hx_status hx_check_convertible(const char *folder) {
    json_t *config = NULL;
    hx_blueprint model;
    hx_status status = hx_json_load(folder, "config.json", MAX_CONFIG_BYTES, &config);
    status = status == HX_OK ? hx_config_read(config, &model) : status;
    json_decref(config);
    if (status != HX_OK) {
        return HX_FAIL(status, "config.json: %s", hx_last_error());
    }
    hx_path vocabulary;
    return hx_get_converted_vocabulary(folder, &vocabulary);
}
