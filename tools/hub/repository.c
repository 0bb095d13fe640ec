#include "hub/repository.h"

#include <stdio.h>

#include "hub/converted.h"
#include "hub/file_names.h"
#include "hub/huggingface.h"
#include "hub/removal.h"
#include "hub/snapshot.h"

typedef struct search {
    const char *name;
    hx_want want;
    const char *quant;

    hx_snapshot at;
    const hx_remote_file *gguf; /* in its listing; NULL for a checkpoint */
    hx_path converted;          /* empty unless the checkpoint's conversion was found */
    bool may_lack_files;
} search;

static hx_status choose(search *s) {
    return hx_choose_files(&s->at.listing, s->want, s->quant, &s->gguf);
}

static hx_conversion conversion_for(const search *s) {
    return (hx_conversion){.source = s->at.files.text, .want = s->want, .quant = s->quant};
}

static hx_status blame(const char *name, hx_status status) {
    return status == HX_OK
               ? HX_OK
               : HX_FAIL(status, "%s is no local path, and cannot be had from Hugging Face: %s",
                         name, hx_last_error());
}

/* ---- What is cached ------------------------------------------------------------------------- */

static bool has_files(search *s) {
    return choose(s) == HX_OK && hx_snapshot_has_wanted(&s->at);
}

static bool has_gguf(search *s) {
    return has_files(s) && s->gguf;
}

/* A bare name goes on meaning the file that release 0.1.0 got for it. */
static bool has_released_choice(search *s) {
    if (s->quant || s->want == HX_WANT_CHECKPOINT) {
        return false;
    }
    s->quant = hx_released_usual_quant(&s->at.listing);
    const bool found = s->quant && has_gguf(s);
    s->quant = found ? s->quant : NULL;
    return found;
}

static bool has_conversion(search *s) {
    const hx_conversion conversion = conversion_for(s);
    hx_path folders[HX_CONVERSION_FOLDERS];
    s->gguf = NULL;
    return hx_snapshot_conversions(&s->at, folders) == HX_OK &&
           (hx_find_conversion(&conversion, folders[0].text, &s->converted) ||
            hx_find_conversion(&conversion, folders[1].text, &s->converted));
}

static bool is_ready_to_run(search *s) {
    return s->want != HX_WANT_CHECKPOINT && (has_gguf(s) || has_conversion(s));
}

static bool find_commit(search *s, bool (*will_do)(search *s)) {
    json_t *commits = NULL;
    bool found = false;
    hx_cached_commits(s->name, &commits);
    for (size_t i = 0; !found && i < json_array_size(commits); i++) {
        if (hx_snapshot_start(&s->at, s->name, hx_name_at(commits, i)) == HX_OK) {
            hx_snapshot_recall_listing(&s->at);
            found = will_do(s);
        }
    }
    json_decref(commits);
    return found;
}

/* That cache holds just the files that someone asked for. */
static bool find_foreign_files(search *s) {
    return hx_snapshot_start_foreign(&s->at, s->name) && has_files(s);
}

/* Only the whole listing tells whether a checkpoint has all its files, and whether a lone file with
 * MTP in its name is a model. */
static bool is_certain(search *s) {
    if (s->gguf && hx_side_file_hint(s->gguf->path) != HX_SIDE_MAYBE) {
        return true;
    }
    hx_path path = {""};
    if (s->gguf && hx_path_set(&path, "%s", s->gguf->path) != HX_OK) {
        return false;
    }
    s->gguf = NULL;
    if (!hx_snapshot_recall_listing(&s->at)) {
        return false;
    }
    const hx_remote_file *file = hx_listing_find(&s->at.listing, path.text);
    if (file && file->role == HX_FILE_MODEL) {
        s->gguf = file;
        return hx_want_shards(&s->at.listing, file) == HX_OK;
    }
    return has_files(s);
}

/* A conversion of an older commit comes before newer safetensors: no model changes by itself. */
static bool find_own(search *s) {
    return find_commit(s, is_ready_to_run) || find_commit(s, has_released_choice) ||
           find_commit(s, has_files);
}

static bool find_cached(search *s) {
    return find_own(s) || (find_foreign_files(s) && is_certain(s));
}

/* ---- Getting a model ------------------------------------------------------------------------ */

static hx_status choose_at(search *s, hx_commit commit) {
    s->gguf = NULL;
    HX_TRY(hx_snapshot_start(&s->at, s->name, commit.text));
    HX_TRY(hx_snapshot_get_listing(&s->at));
    return choose(s);
}

static hx_status choose_at_main(search *s) {
    hx_commit commit;
    HX_TRY(hx_fetch_main_commit(s->name, &commit));
    return choose_at(s, commit);
}

/* Gets what Hugging Face's cache lacks, from the commit that it has. Failing that, it makes do. */
static hx_status complete_foreign(search *s) {
    hx_status status = choose_at(s, s->at.commit);
    status = status == HX_OK ? hx_snapshot_download(&s->at) : status;
    hx_failure failure;
    hx_keep_failure(&failure, status);
    if (status != HX_ERROR_IO || !find_foreign_files(s)) {
        return hx_raise_failure(&failure);
    }
    s->may_lack_files = true;
    if (!hx_offline_variable()) {
        fprintf(stderr,
                "warning: using the files in Hugging Face's cache, which may not be all: %s\n",
                failure.message);
    }
    return HX_OK;
}

static hx_status find(search *s) {
    if (find_own(s)) {
        return HX_OK;
    }
    if (find_foreign_files(s)) {
        return is_certain(s) ? HX_OK : blame(s->name, complete_foreign(s));
    }
    HX_TRY(blame(s->name, choose_at_main(s)));
    return blame(s->name, hx_snapshot_download(&s->at));
}

static hx_status give_path(const search *s, hx_path *local) {
    if (s->gguf) {
        return hx_snapshot_path(&s->at, s->gguf, local);
    }
    if (s->want == HX_WANT_CHECKPOINT || s->converted.text[0]) {
        *local = s->converted.text[0] ? s->converted : s->at.files;
        return HX_OK;
    }
    const hx_conversion conversion = conversion_for(s);
    hx_path folders[HX_CONVERSION_FOLDERS];
    HX_TRY(hx_snapshot_conversions(&s->at, folders));
    return s->may_lack_files ? hx_convert_folder(&conversion, local)
                             : hx_convert_commit(&conversion, folders[0].text, local);
}

hx_status hx_get_repository(const char *name, hx_want want, const char *quant, hx_path *local) {
    search s = {.name = name, .want = want, .quant = quant};
    hx_status status = find(&s);
    status = status == HX_OK ? give_path(&s, local) : status;
    hx_listing_free(&s.at.listing);
    return status;
}

/* ---- Getting its head ----------------------------------------------------------------------- */

/* The head comes from the model's commit. Storing the listing also records that there is none. */
static hx_status get_own_head(const search *s, bool may_download, hx_snapshot *own, hx_path *path) {
    HX_TRY(hx_snapshot_start(own, s->name, s->at.commit.text));
    const bool recalled = hx_snapshot_recall_listing(own);
    if (!recalled && (!may_download || hx_offline_variable())) {
        return HX_OK;
    }
    HX_TRY(recalled ? HX_OK : hx_snapshot_get_listing(own));
    const hx_remote_file *head = hx_snapshot_find_head(own, s->gguf, true);
    if (head || !may_download) {
        return head ? hx_snapshot_path(own, head, path) : HX_OK;
    }
    if (!(head = hx_snapshot_find_head(own, s->gguf, false))) {
        return recalled ? HX_OK : hx_snapshot_download(own);
    }
    HX_TRY(hx_want_shards(&own->listing, head));
    HX_TRY(hx_snapshot_download(own));
    return hx_snapshot_path(own, head, path);
}

static hx_status get_head(const search *s, bool may_download, hx_path *path) {
    if (!s->gguf) {
        return HX_OK;
    }
    const hx_remote_file *head = hx_snapshot_find_head(&s->at, s->gguf, true);
    if (head) {
        return hx_snapshot_path(&s->at, head, path);
    }
    hx_snapshot own = {0};
    const hx_status status = get_own_head(s, may_download, &own, path);
    hx_listing_free(&own.listing);
    return status;
}

hx_status hx_get_repository_head(const char *name, const char *quant, bool may_download,
                                 hx_path *head) {
    search s = {.name = name, .want = HX_WANT_MODEL, .quant = quant};
    head->text[0] = '\0';
    const hx_status status = find_cached(&s) ? get_head(&s, may_download, head) : HX_OK;
    if (status != HX_OK) {
        hx_set_error("cannot get the MTP head of %s: %s", name, hx_last_error());
    }
    hx_listing_free(&s.at.listing);
    return status;
}

/* ---- Updating ------------------------------------------------------------------------------- */

static bool has_same(const hx_listing *listing, const hx_remote_file *file) {
    const hx_remote_file *same = hx_listing_find(listing, file->path);
    return same && same->hash && file->hash && strcmp(same->hash, file->hash) == 0;
}

static bool has_all_wanted(const hx_listing *listing, const hx_listing *other) {
    for (size_t i = 0; i < other->count; i++) {
        if (other->files[i].wanted && !has_same(listing, &other->files[i])) {
            return false;
        }
    }
    return true;
}

static const hx_remote_file *cached_head(const search *s) {
    return s->gguf ? hx_snapshot_find_head(&s->at, s->gguf, true) : NULL;
}

/* Most commits change only the README. */
static bool is_up_to_date(const search *old, const search *new) {
    const hx_remote_file *head = cached_head(old);
    return strcmp(old->at.commit.text, new->at.commit.text) == 0 ||
           (has_all_wanted(&old->at.listing, &new->at.listing) &&
            has_all_wanted(&new->at.listing, &old->at.listing) &&
            (!head || has_same(&new->at.listing, head)));
}

/* The safetensors go with a conversion, since the newer ones have taken their place. */
static hx_status remove_replaced(const search *old) {
    hx_path path = old->converted;
    HX_TRY(old->gguf ? hx_snapshot_path(&old->at, old->gguf, &path) : HX_OK);
    hx_inventory inventory = {0};
    hx_status status = hx_inventory_take(&inventory);
    for (hx_cached_model *m = inventory.models; m < inventory.models + inventory.count; m++) {
        m->chosen = strcmp(m->path.text, path.text) == 0 ||
                    (!old->gguf && strcmp(m->path.text, old->at.files.text) == 0);
    }
    status = status == HX_OK ? hx_remove_chosen(&inventory) : status;
    hx_inventory_free(&inventory);
    return status;
}

static hx_status update(search *old, search *new, hx_path *gguf) {
    if (hx_offline_variable()) {
        return HX_FAIL(HX_ERROR_IO, "%s forbids asking the server for an update",
                       hx_offline_variable());
    }
    const bool cached = find_cached(old);
    new->quant = old->quant;
    HX_TRY(blame(new->name, choose_at_main(new)));
    if (cached && is_up_to_date(old, new)) {
        fprintf(stderr, "%s is up to date\n", old->name);
        return give_path(old, gguf);
    }
    HX_TRY(blame(new->name, hx_snapshot_download(&new->at)));
    HX_TRY(give_path(new, gguf));
    hx_path head;
    HX_TRY(cached && cached_head(old) ? get_head(new, true, &head) : HX_OK);
    return cached ? remove_replaced(old) : HX_OK;
}

hx_status hx_update_repository(const char *name, const char *quant, hx_path *gguf) {
    search old = {.name = name, .want = HX_WANT_MODEL, .quant = quant};
    search new = old;
    const hx_status status = update(&old, &new, gguf);
    hx_listing_free(&old.at.listing);
    hx_listing_free(&new.at.listing);
    return status;
}
