#include "hub/resolve.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "hub/converted.h"
#include "hub/file_names.h"
#include "hub/http.h"
#include "hub/model_name.h"
#include "hub/repository.h"
#include "hub/snapshot.h"

/* ---- Folders -------------------------------------------------------------------------------- */

static bool find_earlier_conversion(const hx_conversion *c, hx_path *gguf) {
    hx_path folder;
    return *c->source && hx_conversions_folder(c->source, &folder) == HX_OK &&
           hx_find_conversion(c, folder.text, gguf);
}

/* An index may give its shards any names. */
static bool has_safetensors(const hx_listing *listing) {
    const bool has_index = hx_listing_find(listing, "model.safetensors.index.json");
    for (size_t i = 0; i < listing->count; i++) {
        const char *path = listing->files[i].path;
        if (hx_ends_with(path, ".safetensors") && (has_index || hx_is_weights_file(path))) {
            return true;
        }
    }
    return false;
}

/* Safetensors come first, then a GGUF file, then the conversion of safetensors that are gone. */
static hx_status choose_in_folder(const hx_conversion *c, hx_listing *listing, hx_path *gguf) {
    HX_TRY(hx_listing_scan(listing, c->source, false));
    const bool names_file = c->quant && hx_ends_with(c->quant, ".gguf");
    if (has_safetensors(listing) && !names_file) {
        return hx_convert_folder(c, gguf);
    }
    const hx_remote_file *file = NULL;
    const hx_status status = hx_choose_local_gguf(listing, c->quant, &file);
    if (file) {
        return hx_path_set(gguf, "%s%s%s", c->source, hx_ends_with(c->source, "/") ? "" : "/",
                           file->path);
    }
    hx_failure failure;
    hx_keep_failure(&failure, status);
    /* A tokenizer needs no safetensors, and may have been edited. */
    const bool has_source =
        c->want == HX_WANT_VOCABULARY && hx_listing_find(listing, "tokenizer.json");
    if (!has_source && find_earlier_conversion(c, gguf)) {
        return HX_OK;
    }
    if (!has_source && status != HX_OK) {
        return HX_FAIL(status, "%s: %s", c->source, failure.message);
    }
    return hx_convert_folder(c, gguf);
}

static hx_status resolve_folder(const hx_conversion *c, hx_path *gguf) {
    hx_listing listing = {0};
    const hx_status status = choose_in_folder(c, &listing, gguf);
    hx_listing_free(&listing);
    return status;
}

/* Publishers put a model of many shards into a folder named after its type, beside MTP/. */
static hx_status find_head_beside(const char *model_path, hx_snapshot *folder, hx_path *path) {
    hx_path model;
    HX_TRY(hx_path_set(&folder->files, "%s", model_path));
    hx_path_to_parent(&folder->files);
    HX_TRY(hx_absolute_path(folder->files.text, &folder->files));
    HX_TRY(hx_path_set(&model, "%s", hx_base_name(model_path)));
    if (hx_find_quant_word(hx_base_name(folder->files.text)).start) {
        HX_TRY(hx_path_set(&model, "%s/%s", hx_base_name(folder->files.text), model.text));
        hx_path_to_parent(&folder->files);
    }
    HX_TRY(hx_to_first_shard(&model));
    HX_TRY(hx_listing_scan(&folder->listing, folder->files.text, false));
    const hx_remote_file *file = hx_listing_find(&folder->listing, model.text);
    const hx_remote_file *head = file ? hx_snapshot_find_head(folder, file, true) : NULL;
    path->text[0] = '\0';
    return head ? hx_snapshot_path(folder, head, path) : HX_OK;
}

/* ---- Names ---------------------------------------------------------------------------------- */

/* A local path wins over a repository of the same name, even a folder that lives on only in its
 * conversions. Leaves `local` empty for a repository. */
static hx_status find_local(const char *argument, const hx_model_name *name, hx_want want,
                            bool update, hx_path *local) {
    const hx_conversion conversion = {name->place.text, want, hx_quant_of(name), update};
    const bool is_folder = name->may_be_path && hx_is_folder(name->place.text);
    const int reason = access(argument, F_OK) == 0 ? 0 : errno;
    local->text[0] = '\0';
    if (want == HX_WANT_CHECKPOINT) {
        HX_REQUIRE(reason || is_folder, "%s is a file; give the folder that holds config.json",
                   argument);
    } else if (is_folder) {
        return resolve_folder(&conversion, local);
    } else if (reason && name->may_be_path && find_earlier_conversion(&conversion, local)) {
        return HX_OK;
    }
    if (!reason) {
        return hx_path_set(local, "%s", argument);
    }
    if (name->may_be_repository &&
        (want != HX_WANT_CHECKPOINT || !name->may_be_path || !hx_quant_of(name))) {
        return HX_OK;
    }
    return HX_FAIL(HX_ERROR_IO, "cannot open %s: %s; give %s", argument, strerror(reason),
                   want == HX_WANT_CHECKPOINT
                       ? "a folder of safetensors, or owner/name"
                       : "a GGUF file, a model's folder, or owner/name[:quant]");
}

static hx_status hand_over(const hx_path *path, char **result) {
    *result = path->text[0] ? strdup(path->text) : NULL;
    return *result || !path->text[0] ? HX_OK : hx_no_memory();
}

static hx_status resolve(const char *argument, hx_want want, bool update, char **result) {
    hx_model_name name;
    hx_path path;
    HX_TRY(hx_read_model_name(argument, &name));
    HX_TRY(find_local(argument, &name, want, update, &path));
    if (!path.text[0]) {
        HX_TRY(update ? hx_update_repository(name.place.text, hx_quant_of(&name), &path)
                      : hx_get_repository(name.place.text, want, hx_quant_of(&name), &path));
    }
    return hand_over(&path, result);
}

hx_status hx_resolve_model(const char *model, char **gguf_path) {
    return resolve(model, HX_WANT_MODEL, false, gguf_path);
}

hx_status hx_resolve_updated_model(const char *model, char **gguf_path) {
    return resolve(model, HX_WANT_MODEL, true, gguf_path);
}

hx_status hx_resolve_vocabulary(const char *model, char **gguf_path) {
    return resolve(model, HX_WANT_VOCABULARY, false, gguf_path);
}

hx_status hx_resolve_source(const char *source, char **folder) {
    return resolve(source, HX_WANT_CHECKPOINT, false, folder);
}

static hx_status resolve_head(const char *model, bool may_download, char **gguf_path) {
    hx_model_name name;
    hx_path local;
    hx_path head;
    *gguf_path = NULL;
    HX_TRY(hx_read_model_name(model, &name));
    HX_TRY(find_local(model, &name, HX_WANT_MODEL, false, &local));
    hx_snapshot folder = {0};
    const hx_status status =
        local.text[0]
            ? find_head_beside(local.text, &folder, &head)
            : hx_get_repository_head(name.place.text, hx_quant_of(&name), may_download, &head);
    hx_listing_free(&folder.listing);
    return status == HX_OK ? hand_over(&head, gguf_path) : status;
}

hx_status hx_download_draft_head(const char *model, char **gguf_path) {
    return resolve_head(model, true, gguf_path);
}

hx_status hx_resolve_draft_head(const char *model, char **gguf_path) {
    const hx_status status = resolve_head(model, hx_has_gone_online(), gguf_path);
    if (status == HX_OK || status == HX_ERROR_MEMORY) {
        return status;
    }
    fprintf(stderr, "warning: %s\n", hx_last_error());
    return HX_OK;
}
