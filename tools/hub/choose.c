#include "hub/choose.h"

#include <math.h>

#include "convert/convert.h"
#include "convert/mix.h"
#include "hub/cache.h"
#include "hub/file_names.h"

static const struct {
    const char *word;
    bool is_new; /* since release 0.1.0 */
} usual_quants[] = {
    {"Q4_K_M", false}, {"Q4_K_S", false}, {"Q4_K_XL", true}, {"MXFP4", true}, {"MXFP4_MOE", true},
    {"Q5_K_M", false}, {"Q4_0", false},   {"Q6_K", false},   {"Q8_0", false}, {"BF16", false},
    {"F16", false},    {"FP16", false},   {"F32", false},
};

/* ---- GGUF ----------------------------------------------------------------------------------- */

/* Of several, the shortest name is the plain model, and not a variant or a split copy. */
const hx_remote_file *hx_find_quant(const hx_listing *listing, const char *quant) {
    const bool names_file = hx_ends_with(quant, ".gguf");
    const hx_remote_file *best = NULL;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        const bool may_be_named =
            file->role == HX_FILE_MODEL || (file->role == HX_FILE_SIDE && names_file);
        if (may_be_named && hx_has_word(file->path, quant) &&
            (!best || strlen(file->path) < strlen(best->path))) {
            best = file;
        }
    }
    return best;
}

static const char *first_usual_quant(const hx_listing *listing, bool with_new) {
    for (size_t i = 0; i < HX_COUNT_OF(usual_quants); i++) {
        if ((with_new || !usual_quants[i].is_new) && hx_find_quant(listing, usual_quants[i].word)) {
            return usual_quants[i].word;
        }
    }
    return NULL;
}

const char *hx_released_usual_quant(const hx_listing *listing) {
    return first_usual_quant(listing, false);
}

static size_t count_models(const hx_listing *listing, const hx_remote_file **last) {
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].role == HX_FILE_MODEL) {
            *last = &listing->files[i];
            count++;
        }
    }
    return count;
}

static const hx_remote_file *find_quant_or_only(const hx_listing *listing, const char *quant) {
    const hx_remote_file *last = NULL;
    return quant ? hx_find_quant(listing, quant) : count_models(listing, &last) == 1 ? last : NULL;
}

hx_status hx_want_shards(hx_listing *listing, const hx_remote_file *shard) {
    const hx_shard_name name = hx_read_shard_name(shard->path);
    long found = 0;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        file->wanted = hx_ends_with(file->path, ".gguf") &&
                       strlen(file->path) == strlen(shard->path) &&
                       strncmp(file->path, shard->path, name.stem) == 0 &&
                       hx_read_shard_name(file->path).count == name.count;
        found += file->wanted;
    }
    if (found != name.count) {
        return HX_FAIL(HX_ERROR_DATA, "it has %ld of the %ld shards of %s", found, name.count,
                       shard->path);
    }
    return HX_OK;
}

/* Side files are offered only where there is nothing else. */
static hx_status refuse_with_choices(const hx_listing *listing, const char *quant,
                                     const char *otherwise) {
    const hx_remote_file *last = NULL;
    const bool has_models = count_models(listing, &last) > 0;
    hx_set_error("it has no safetensors, and %s%s", quant ? "no GGUF model for " : otherwise,
                 quant ? quant : "");
    const char *separator = has_models ? "; after a colon, name the type or file among "
                                       : "; these are side files of a model from elsewhere: ";
    for (size_t i = 0; i < listing->count; i++) {
        if (listing->files[i].role == (has_models ? HX_FILE_MODEL : HX_FILE_SIDE)) {
            hx_set_error("%s%s%s", hx_last_error(), separator, listing->files[i].path);
            separator = ", ";
        }
    }
    return HX_ERROR_DATA;
}

hx_status hx_choose_local_gguf(hx_listing *listing, const char *quant,
                               const hx_remote_file **gguf) {
    const hx_remote_file *last = NULL;
    *gguf = find_quant_or_only(listing, quant);
    return *gguf || count_models(listing, &last) == 0
               ? HX_OK
               : refuse_with_choices(listing, quant, "several GGUF models");
}

/* The name counts most, then having embeddings of its own, then a format near the model's. */
int hx_rank_head(const hx_remote_file *file, const hx_remote_file *model, bool in_repository) {
    if (file->role != HX_FILE_SIDE || !hx_is_head_name(file->path) ||
        hx_side_file_hint(model->path) == HX_SIDE_YES ||
        (hx_side_file_hint(file->path) != HX_SIDE_YES &&
         file->parameters >= model->parameters / 2)) {
        return 0;
    }
    const int shared = hx_shared_name_length(file->path, model->path);
    if (shared < 0 && !in_repository) {
        return 0;
    }
    const double gap = hx_find_quant_word(file->path).bits - hx_find_quant_word(model->path).bits;
    return (shared + 2) * 128 - hx_has_word(file->path, "shared") * 64 - (int)fabs(2 * gap);
}

/* ---- Safetensors ---------------------------------------------------------------------------- */

bool hx_want_checkpoint(hx_listing *listing, bool with_weights) {
    bool found = false;
    for (hx_remote_file *file = listing->files; file < listing->files + listing->count; file++) {
        const bool weights = with_weights && hx_is_weights_file(file->path);
        file->wanted = weights || hx_is_settings_file(file->path);
        found = found || (with_weights ? weights : strcmp(file->path, "tokenizer.json") == 0);
    }
    return found;
}

hx_status hx_choose_files(hx_listing *listing, hx_want want, const char *quant,
                          const hx_remote_file **gguf) {
    *gguf = NULL;
    if (want == HX_WANT_CHECKPOINT) {
        return hx_want_checkpoint(listing, true)
                   ? HX_OK
                   : HX_FAIL(HX_ERROR_DATA, "it has no model*.safetensors");
    }
    *gguf = find_quant_or_only(listing, quant ? quant : first_usual_quant(listing, true));
    if (*gguf) {
        return hx_want_shards(listing, *gguf);
    }
    if (!hx_want_checkpoint(listing, want == HX_WANT_MODEL)) {
        return refuse_with_choices(listing, quant, "no GGUF model of a usual type");
    }
    const hx_mix *mix = NULL;
    return quant ? hx_mix_find(quant, HX_CONVERT_MIXES, &mix) : HX_OK;
}
