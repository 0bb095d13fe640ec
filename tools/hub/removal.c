#include "hub/removal.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "hub/converted.h"
#include "hub/file_names.h"
#include "hub/model_name.h"

enum { MAX_OPEN_FOLDERS = 16 };

/* ---- Choosing ------------------------------------------------------------------------------- */

typedef struct target {
    const char *argument;
    hx_model_name name;
    hx_path conversions; /* where those of a folder of that name would be */
} target;

static hx_status read_target(const char *argument, target *t) {
    t->argument = argument;
    HX_REQUIRE(*argument, "the model's name is empty; `hexpert list` shows the names");
    HX_TRY(hx_read_model_name(argument, &t->name));
    return hx_conversions_folder(t->name.place.text, &t->conversions);
}

static bool comes_from_path(const hx_cached_model *model, const target *t) {
    return t->name.may_be_path && (strcmp(model->path.text, t->name.place.text) == 0 ||
                                   strcmp(hx_name_at(model->folders, 0), t->conversions.text) == 0);
}

static bool comes_from_repository(const hx_cached_model *model, const target *t) {
    return t->name.may_be_repository && strcmp(model->source.text, t->name.place.text) == 0;
}

static bool has_tag(const hx_cached_model *model, const target *t) {
    const char *tag = hx_quant_of(&t->name);
    return !tag || strcasecmp(tag, model->tag.text[0] ? model->tag.text : model->format) == 0;
}

/* As in other commands, any word of the file's name will do. */
static bool has_word(const hx_cached_model *model, const target *t) {
    const char *commit = hx_name_at(model->folders, 1);
    const char *within = *commit ? model->path.text + strlen(commit) + strlen("/files/")
                                 : hx_base_name(model->path.text);
    return model->kind == HX_CACHED_GGUF && hx_has_word(within, t->name.tag.text);
}

static bool is_conversion(const hx_cached_model *model, const target *t) {
    (void)t;
    return model->kind == HX_CACHED_CONVERSION;
}

static bool is_checkpoint(const hx_cached_model *model, const target *t) {
    (void)t;
    return model->kind == HX_CACHED_CHECKPOINT;
}

typedef bool test(const hx_cached_model *model, const target *t);

static size_t choose(const hx_inventory *inventory, const target *t, test *origin, test *kind) {
    size_t count = 0;
    for (hx_cached_model *m = inventory->models; m < inventory->models + inventory->count; m++) {
        m->chosen = origin(m, t) && kind(m, t);
        count += m->chosen;
    }
    return count;
}

static hx_status require_own(const hx_inventory *inventory, const target *t) {
    const hx_cached_model *foreign = NULL;
    for (hx_cached_model *m = inventory->models; m < inventory->models + inventory->count; m++) {
        if (m->chosen && json_array_size(m->files) > 0) {
            return HX_OK;
        }
        foreign = m->chosen ? m : foreign;
    }
    HX_REQUIRE(foreign, "%s is not in the cache; `hexpert list` shows what is", t->argument);
    return HX_FAIL(HX_ERROR_ARGUMENT,
                   "%s lies in Hugging Face's cache, which hexpert never changes; use `hf cache rm "
                   "model/%s`",
                   t->argument, foreign->source.text);
}

hx_status hx_choose_to_remove(const hx_inventory *inventory, const char *argument) {
    target t;
    HX_TRY(read_target(argument, &t));
    size_t count = choose(inventory, &t, comes_from_path, has_tag);
    count = count > 0 ? count : choose(inventory, &t, comes_from_repository, has_tag);
    const bool means_one = count == 0 || t.name.has_vague_tag;
    count = count > 0 ? count : choose(inventory, &t, comes_from_repository, has_word);
    HX_REQUIRE(count <= 1 || !means_one,
               "%s could mean %zu models; give a name as `hexpert list` shows it", argument, count);
    return require_own(inventory, &t);
}

hx_status hx_choose_safetensors_to_remove(const hx_inventory *inventory, const char *argument) {
    target t;
    HX_TRY(read_target(argument, &t));
    HX_REQUIRE(choose(inventory, &t, comes_from_path, is_conversion) == 0,
               "hexpert removes no file of yours; delete the safetensors in %s yourself, and its "
               "conversions will keep working",
               t.name.place.text);
    const bool is_converted = choose(inventory, &t, comes_from_repository, is_conversion) > 0;
    HX_REQUIRE(choose(inventory, &t, comes_from_repository, is_checkpoint) > 0,
               "the cache has no safetensors of %s", t.name.place.text);
    HX_REQUIRE(is_converted, "%s has not been converted; run `hexpert download %s` first",
               t.name.place.text, argument);
    return require_own(inventory, &t);
}

/* ---- Removing ------------------------------------------------------------------------------- */

static hx_status removal_failure(const char *path) {
    return HX_FAIL(HX_ERROR_IO, "cannot remove %s: %s", path, strerror(errno));
}

static hx_status remove_file(const char *path) {
    return unlink(path) == 0 || errno == ENOENT ? HX_OK : removal_failure(path);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

/* It follows no link, so nothing outside is touched. */
static hx_status remove_tree(const char *path) {
    return nftw(path, remove_entry, MAX_OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT
               ? HX_OK
               : removal_failure(path);
}

static bool is_needed(const hx_inventory *inventory, const char *path) {
    for (hx_cached_model *m = inventory->models; m < inventory->models + inventory->count; m++) {
        bool has_it = strcmp(m->head.text, path) == 0;
        for (size_t i = 0; i < json_array_size(m->folders); i++) {
            has_it |= strcmp(hx_name_at(m->folders, i), path) == 0;
        }
        if (has_it && !m->chosen) {
            return true;
        }
    }
    return false;
}

/* The folder with the lock goes last. */
static hx_status remove_locked(const hx_inventory *inventory, const hx_cached_model *model) {
    for (size_t i = 0; i < json_array_size(model->files); i++) {
        HX_TRY(remove_file(hx_name_at(model->files, i)));
    }
    if (model->head.text[0] && !is_needed(inventory, model->head.text)) {
        HX_TRY(remove_file(model->head.text));
    }
    for (size_t i = json_array_size(model->folders); i-- > 0;) {
        const char *folder = hx_name_at(model->folders, i);
        HX_TRY(is_needed(inventory, folder) ? HX_OK : remove_tree(folder));
    }
    return HX_OK;
}

/* Another process may have added a model while this one waited for the lock. */
static hx_status take_again(const hx_inventory *before, hx_inventory *now) {
    HX_TRY(hx_inventory_take(now));
    for (hx_cached_model *m = now->models; m < now->models + now->count; m++) {
        for (size_t i = 0; i < before->count; i++) {
            const hx_cached_model *earlier = &before->models[i];
            m->chosen |= earlier->chosen && strcmp(earlier->path.text, m->path.text) == 0;
        }
    }
    return HX_OK;
}

static hx_status remove_model(const hx_inventory *inventory, const hx_cached_model *model) {
    hx_path folder;
    int lock = -1;
    HX_TRY(hx_path_set(&folder, "%s", hx_name_at(model->folders, 0)));
    HX_TRY(hx_lock_folder(folder.text, &lock));
    hx_inventory now = {0};
    hx_status status = take_again(inventory, &now);
    status = status == HX_OK ? remove_locked(&now, model) : status;
    hx_inventory_free(&now);
    close(lock);
    hx_path_to_parent(&folder);
    rmdir(folder.text); /* an owner's, if this was the last of their repositories */
    return status;
}

hx_status hx_remove_chosen(const hx_inventory *inventory) {
    for (hx_cached_model *m = inventory->models; m < inventory->models + inventory->count; m++) {
        HX_TRY(m->chosen && json_array_size(m->files) > 0 ? remove_model(inventory, m) : HX_OK);
    }
    return HX_OK;
}
