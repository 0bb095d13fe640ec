#include "hub/choose.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "convert/convert.h"
#include "convert/mix.h"
#include "hub/cache.h"

static const char *const usual_quants[] = {"Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K",
                                           "Q8_0",   "BF16",   "F16",    "FP16", "F32"};

static const char *const settings_files[] = {
    "config.json",           "generation_config.json",  "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
};

/* ---- GGUF ----------------------------------------------------------------------------------- */

typedef struct shard_name {
    size_t stem; /* the length of what all shards' names start with */
    long number;
    long count;
} shard_name;

/* An unsplit file is shard 1 of 1. */
static shard_name read_shard_name(const char *path) {
    const size_t length = strlen(path);
    const size_t suffix = strlen("-00001-of-00002.gguf");
    const char *at = length > suffix ? path + length - suffix : "";
    if (at[0] == '-' && strspn(at + 1, "0123456789") == 5 && hx_starts_with(at + 6, "-of-") &&
        strspn(at + 10, "0123456789") == 5) {
        return (shard_name){length - suffix, strtol(at + 1, NULL, 10), strtol(at + 10, NULL, 10)};
    }
    return (shard_name){length - strlen(".gguf"), 1, 1};
}

/* Projectors for images and importance matrices are stored as GGUF too. */
static bool starts_model(const char *path) {
    return hx_ends_with(path, ".gguf") && !strcasestr(path, "mmproj") &&
           !hx_ends_with(path, "imatrix.gguf") && read_shard_name(path).number == 1;
}

/* Whether `quant` is a whole word of the path: F16 is none of BF16, nor Q4_K of Q4_K_M. */
static bool has_quant(const char *path, const char *quant) {
    for (const char *at = strcasestr(path, quant); at; at = strcasestr(at + 1, quant)) {
        if ((at == path || strchr("-._/ ", at[-1])) && strchr("-./ ", at[strlen(quant)])) {
            return true;
        }
    }
    return false;
}

/* Of several, the shortest name is the plain model, and not a variant or a split copy. */
static hx_remote_file *find_quant(const hx_listing *listing, const char *quant) {
    hx_remote_file *best = NULL;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        if (starts_model(file->path) && has_quant(file->path, quant) &&
            (!best || strlen(file->path) < strlen(best->path))) {
            best = file;
        }
    }
    return best;
}

static hx_remote_file *find_usual(const hx_listing *listing) {
    for (size_t i = 0; i < HX_COUNT_OF(usual_quants); i++) {
        hx_remote_file *file = find_quant(listing, usual_quants[i]);
        if (file) {
            return file;
        }
    }
    hx_remote_file *only = NULL;
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        if (starts_model(listing->files[i].path)) {
            only = &listing->files[i];
            count++;
        }
    }
    return count == 1 ? only : NULL;
}

static hx_status want_shards(hx_listing *listing, const hx_remote_file *first) {
    const shard_name name = read_shard_name(first->path);
    long found = 0;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        file->wanted = hx_ends_with(file->path, ".gguf") &&
                       strlen(file->path) == strlen(first->path) &&
                       strncmp(file->path, first->path, name.stem) == 0 &&
                       read_shard_name(file->path).count == name.count;
        found += file->wanted;
    }
    if (found != name.count) {
        return HX_FAIL(HX_ERROR_DATA, "the repository has %ld of the %ld shards of %s", found,
                       name.count, first->path);
    }
    return HX_OK;
}

static hx_status refuse_with_choices(const hx_listing *listing, const char *quant) {
    hx_set_error("the repository has no safetensors, and no GGUF file %s%s",
                 quant ? "for " : "of a usual type", quant ? quant : "");
    const char *separator = "; after a colon, name the type or file among ";
    for (size_t i = 0; i < listing->count; i++) {
        if (starts_model(listing->files[i].path)) {
            hx_set_error("%s%s%s", hx_last_error(), separator, listing->files[i].path);
            separator = ", ";
        }
    }
    return HX_ERROR_DATA;
}

/* ---- Safetensors ---------------------------------------------------------------------------- */

static bool is_settings_file(const char *path) {
    for (size_t i = 0; i < HX_COUNT_OF(settings_files); i++) {
        if (strcmp(path, settings_files[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* Some repositories hold the weights a second time, as consolidated.safetensors. */
static bool is_weights_file(const char *path) {
    return hx_starts_with(path, "model") && !strchr(path, '/') &&
           (hx_ends_with(path, ".safetensors") || hx_ends_with(path, ".safetensors.index.json"));
}

static bool want_checkpoint(hx_listing *listing, bool with_weights) {
    bool found = false;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        const bool weights = with_weights && is_weights_file(file->path);
        file->wanted = weights || is_settings_file(file->path);
        found = found || (with_weights ? weights : strcmp(file->path, "tokenizer.json") == 0);
    }
    return found;
}

hx_status hx_choose_files(hx_listing *listing, hx_want want, const char *quant,
                          const hx_remote_file **gguf) {
    *gguf = NULL;
    if (want == HX_WANT_CHECKPOINT) {
        return want_checkpoint(listing, true)
                   ? HX_OK
                   : HX_FAIL(HX_ERROR_DATA, "the repository has no model*.safetensors");
    }
    *gguf = quant ? find_quant(listing, quant) : find_usual(listing);
    if (*gguf) {
        return want_shards(listing, *gguf);
    }
    if (!want_checkpoint(listing, want == HX_WANT_MODEL)) {
        return refuse_with_choices(listing, quant);
    }
    const hx_mix *mix = NULL;
    return quant ? hx_mix_find(quant, HX_CONVERT_MIXES, &mix) : HX_OK;
}
