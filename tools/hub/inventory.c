#include "hub/inventory.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "hub/converted.h"
#include "hub/file_names.h"
#include "hub/huggingface.h"
#include "hub/model_name.h"
#include "hub/snapshot.h"

/* ---- Making entries ------------------------------------------------------------------------- */

/* The entry stays where it is until the next is added. */
static hx_status add(hx_inventory *inventory, hx_cached_kind kind, const char *source,
                     hx_cached_model **model) {
    hx_cached_model *models = realloc(inventory->models, (inventory->count + 1) * sizeof *models);
    if (!models) {
        return hx_no_memory();
    }
    inventory->models = models;
    *model = &models[inventory->count++];
    **model = (hx_cached_model){.kind = kind, .files = json_array(), .folders = json_array()};
    return hx_path_set(&(*model)->source, "%s", source);
}

static hx_status append(json_t *paths, const char *path) {
    return json_array_append_new(paths, json_string_nocheck(path)) == 0 ? HX_OK : hx_no_memory();
}

static void set_format(hx_cached_model *model, const char *word, int length) {
    snprintf(model->format, sizeof model->format, "%.*s", length, word);
    for (char *c = model->format; *c; c++) {
        *c = (char)(isalnum((unsigned char)*c) ? toupper((unsigned char)*c) : '_');
    }
}

static bool has_path(const hx_inventory *inventory, const char *path) {
    for (size_t i = 0; i < inventory->count; i++) {
        if (strcmp(inventory->models[i].path.text, path) == 0 ||
            strcmp(inventory->models[i].head.text, path) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_own(const hx_snapshot *s) {
    return hx_starts_with(s->files.text, s->home.text);
}

static hx_status add_folders(const hx_snapshot *s, hx_cached_model *model) {
    hx_path folder;
    hx_path conversions[HX_CONVERSION_FOLDERS];
    HX_TRY(hx_repository_folder(s->repository, &folder));
    HX_TRY(hx_snapshot_conversions(s, conversions));
    HX_TRY(append(model->folders, folder.text));
    HX_TRY(append(model->folders, s->home.text));
    return append(model->folders, conversions[1].text);
}

/* ---- Files that were downloaded ------------------------------------------------------------- */

/* Where the file is, whole or in part, and how many bytes; -1 if it is not there. */
static int64_t locate(const hx_snapshot *s, const hx_remote_file *file, hx_path *path) {
    const bool has_place = hx_snapshot_path(s, file, path) == HX_OK;
    if (has_place && hx_file_size(path->text) >= 0) {
        return hx_file_size(path->text);
    }
    const bool may_be_partial =
        has_place && is_own(s) && hx_snapshot_partial_path(s, file, path) == HX_OK;
    return may_be_partial ? hx_file_size(path->text) : -1;
}

static bool has_some_wanted(const hx_snapshot *s, const char *ending) {
    for (size_t i = 0; i < s->listing.count; i++) {
        const hx_remote_file *file = &s->listing.files[i];
        hx_path path;
        if (file->wanted && hx_ends_with(file->path, ending) && locate(s, file, &path) > 0) {
            return true;
        }
    }
    return false;
}

static hx_status add_wanted(const hx_snapshot *s, hx_cached_model *model) {
    int64_t linked = 0;
    for (size_t i = 0; i < s->listing.count; i++) {
        hx_path path;
        struct stat facts;
        const int64_t size =
            s->listing.files[i].wanted ? locate(s, &s->listing.files[i], &path) : -1;
        if (size >= 0) {
            model->bytes += size;
            linked += lstat(path.text, &facts) == 0 && S_ISLNK(facts.st_mode) ? size : 0;
            HX_TRY(is_own(s) ? append(model->files, path.text) : HX_OK);
        }
    }
    model->is_foreign = !is_own(s) || linked > model->bytes / 2;
    if (!hx_snapshot_has_wanted(s)) {
        snprintf(model->format, sizeof model->format, "unfinished");
    }
    return is_own(s) ? add_folders(s, model) : HX_OK;
}

static hx_status add_gguf(hx_inventory *inventory, hx_snapshot *s, const hx_remote_file *file) {
    hx_path path;
    const bool has_all_shards = hx_want_shards(&s->listing, file) == HX_OK;
    if (!has_all_shards || !has_some_wanted(s, ".gguf") ||
        hx_snapshot_path(s, file, &path) != HX_OK || has_path(inventory, path.text)) {
        return HX_OK;
    }
    hx_cached_model *model = NULL;
    HX_TRY(add(inventory, HX_CACHED_GGUF, s->repository, &model));
    model->path = path;
    const hx_quant_word word = hx_find_quant_word(file->path);
    set_format(model, word.start ? word.start : "GGUF", word.start ? word.length : 4);
    const bool named_by_type = word.start && hx_find_quant(&s->listing, model->format) == file;
    HX_TRY(hx_path_set(&model->tag, "%s", named_by_type ? model->format : file->path));
    HX_TRY(add_wanted(s, model));
    const hx_remote_file *head =
        file->role == HX_FILE_MODEL ? hx_snapshot_find_head(s, file, true) : NULL;
    model->bytes += head ? head->size : 0;
    return head ? hx_snapshot_path(s, head, &model->head) : HX_OK;
}

/* Hugging Face's cache holds models of every kind, and only those that we can run are of interest.
 */
static hx_status add_checkpoint(hx_inventory *inventory, hx_snapshot *s) {
    hx_want_checkpoint(&s->listing, true);
    const bool has_weights = has_some_wanted(s, ".safetensors");
    if (is_own(s) ? !has_some_wanted(s, "")
                  : !has_weights || hx_check_config(s->files.text) != HX_OK) {
        return HX_OK;
    }
    hx_cached_model *model = NULL;
    HX_TRY(add(inventory, HX_CACHED_CHECKPOINT, s->repository, &model));
    model->path = s->files;
    hx_want_checkpoint(&s->listing, has_weights);
    snprintf(model->format, sizeof model->format, has_weights ? "safetensors" : "tokenizer");
    return add_wanted(s, model);
}

/* A side file gets an entry of its own if it is ours, and no model that is there claims it. */
static hx_status add_files(hx_inventory *inventory, hx_snapshot *s) {
    const hx_file_role last = is_own(s) ? HX_FILE_SIDE : HX_FILE_MODEL;
    for (hx_file_role role = HX_FILE_MODEL; role <= last; role++) {
        for (size_t i = 0; i < s->listing.count; i++) {
            const hx_remote_file *file = &s->listing.files[i];
            HX_TRY(file->role == role ? add_gguf(inventory, s, file) : HX_OK);
        }
    }
    return add_checkpoint(inventory, s);
}

/* ---- Conversions ---------------------------------------------------------------------------- */

/* `s` is NULL unless they are a repository's. */
static hx_status add_conversion(hx_inventory *inventory, const hx_snapshot *s, const char *folder,
                                const char *name) {
    hx_path path;
    hx_path source;
    HX_TRY(hx_path_set(&path, "%s/%s", folder, name));
    const char *quant = has_path(inventory, path.text) ? NULL : hx_conversion_quant(path.text);
    if (!quant) {
        return HX_OK;
    }
    const bool is_known = s || hx_conversions_source(folder, &source);
    hx_cached_model *model = NULL;
    HX_TRY(add(inventory, HX_CACHED_CONVERSION,
               s          ? s->repository
               : is_known ? source.text
                          : path.text,
               &model));
    set_format(model, quant, (int)strlen(quant));
    model->path = path;
    model->bytes = hx_file_size(path.text);
    HX_TRY(hx_path_set(&model->tag, "%s", is_known ? quant : ""));
    HX_TRY(append(model->files, path.text));
    return s ? add_folders(s, model) : append(model->folders, folder);
}

static hx_status add_conversions(hx_inventory *inventory, const hx_snapshot *s,
                                 const char *folder) {
    json_t *names = NULL;
    hx_status status = hx_folder_names(folder, &names);
    for (size_t i = 0; status == HX_OK && i < json_array_size(names); i++) {
        status = add_conversion(inventory, s, folder, hx_name_at(names, i));
    }
    json_decref(names);
    return status;
}

/* ---- Walking the caches --------------------------------------------------------------------- */

typedef hx_status visitor(hx_inventory *inventory, const char *path);

static hx_status visit_each(hx_inventory *inventory, const char *folder, visitor *visit) {
    json_t *names = NULL;
    hx_status status = hx_folder_names(folder, &names);
    for (size_t i = 0; status == HX_OK && i < json_array_size(names); i++) {
        hx_path path;
        status = hx_path_set(&path, "%s/%s", folder, hx_name_at(names, i));
        status = status == HX_OK ? visit(inventory, path.text) : status;
    }
    json_decref(names);
    return status;
}

static hx_status add_commit(hx_inventory *inventory, hx_snapshot *s) {
    hx_path conversions[HX_CONVERSION_FOLDERS];
    HX_TRY(hx_snapshot_recall_listing(s) ? HX_OK
                                         : hx_listing_scan(&s->listing, s->files.text, true));
    HX_TRY(add_files(inventory, s));
    HX_TRY(hx_snapshot_conversions(s, conversions));
    HX_TRY(add_conversions(inventory, s, conversions[0].text));
    return add_conversions(inventory, s, conversions[1].text);
}

/* `path` ends in OWNER/NAME/COMMIT. */
static hx_status visit_commit(hx_inventory *inventory, const char *path) {
    hx_path root;
    hx_path name;
    HX_TRY(hx_cache_folder("hub/", &root));
    HX_TRY(hx_path_set(&name, "%s", path + strlen(root.text)));
    hx_path_to_parent(&name);
    if (!hx_is_repository_name(name.text) || !hx_is_hex(hx_base_name(path), HX_SHA1_DIGITS)) {
        return HX_OK;
    }
    hx_snapshot s = {0};
    hx_status status = hx_snapshot_start(&s, name.text, hx_base_name(path));
    status = status == HX_OK ? add_commit(inventory, &s) : status;
    hx_listing_free(&s.listing);
    return status;
}

static hx_status visit_repository(hx_inventory *inventory, const char *path) {
    return visit_each(inventory, path, visit_commit);
}

static hx_status visit_owner(hx_inventory *inventory, const char *path) {
    return visit_each(inventory, path, visit_repository);
}

static hx_status visit_conversions(hx_inventory *inventory, const char *path) {
    return add_conversions(inventory, NULL, path);
}

static hx_status visit_foreign(hx_inventory *inventory, const char *path) {
    hx_path name;
    hx_snapshot s = {0};
    const bool found = hx_huggingface_repository(hx_base_name(path), &name) &&
                       hx_is_repository_name(name.text) && hx_snapshot_start_foreign(&s, name.text);
    const hx_status status = found ? add_files(inventory, &s) : HX_OK;
    hx_listing_free(&s.listing);
    return status;
}

static int compare_names(const hx_cached_model *a, const hx_cached_model *b) {
    const int by_source = strcmp(a->source.text, b->source.text);
    return by_source ? by_source : strcasecmp(a->tag.text, b->tag.text);
}

/* Of entries with one name, ours come first, and the last of those is one that links. */
static int compare(const void *first, const void *second) {
    const hx_cached_model *a = first;
    const hx_cached_model *b = second;
    const int by_name = compare_names(a, b);
    const int by_place = (a->is_foreign + (json_array_size(a->files) == 0)) -
                         (b->is_foreign + (json_array_size(b->files) == 0));
    return by_name ? by_name : by_place ? by_place : strcmp(a->path.text, b->path.text);
}

static void free_model(const hx_cached_model *model) {
    json_decref(model->files);
    json_decref(model->folders);
}

/* Our links to a model in Hugging Face's cache stand for it. */
static void sort_without_doubles(hx_inventory *inventory) {
    if (inventory->count == 0) {
        return;
    }
    qsort(inventory->models, inventory->count, sizeof *inventory->models, compare);
    hx_cached_model *last = inventory->models;
    for (const hx_cached_model *m = last + 1; m < inventory->models + inventory->count; m++) {
        if (last->is_foreign && json_array_size(m->files) == 0 && compare_names(last, m) == 0) {
            free_model(m);
        } else if (++last != m) {
            *last = *m;
        }
    }
    inventory->count = (size_t)(last - inventory->models) + 1;
}

hx_status hx_inventory_take(hx_inventory *inventory) {
    hx_path folder;
    HX_TRY(hx_cache_folder("hub", &folder));
    HX_TRY(visit_each(inventory, folder.text, visit_owner));
    HX_TRY(hx_cache_folder("converted", &folder));
    HX_TRY(visit_each(inventory, folder.text, visit_conversions));
    HX_TRY(hx_huggingface_cache(&folder));
    HX_TRY(visit_each(inventory, folder.text, visit_foreign));
    sort_without_doubles(inventory);
    return HX_OK;
}

hx_status hx_cached_name(const hx_cached_model *model, hx_path *name) {
    return hx_path_set(name, "%s%s%s", model->source.text, model->tag.text[0] ? ":" : "",
                       model->tag.text);
}

void hx_inventory_free(hx_inventory *inventory) {
    for (size_t i = 0; i < inventory->count; i++) {
        free_model(&inventory->models[i]);
    }
    free(inventory->models);
    *inventory = (hx_inventory){0};
}
