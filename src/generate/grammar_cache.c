#include "generate/grammar_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/model.h"
#include "text/tokenizer.h"

enum { MAX_GRAMMARS = 64, MAX_BYTES = 64 << 20, MAX_LIVE_BYTES = 256 << 20 };

/* Replies under way have more room than new grammars, so that those can't end them. */
enum { MAX_BYTES_UNDER_WAY = 384 << 20, SMALL_MATCHER_BYTES = 256 << 10 };

typedef enum progress { UNTRIED, TRYING, COSTLY, COMPILING, SETTLED } progress;

/* The cache's lock covers all that changes in it. */
struct hx_cached_grammar {
    hx_grammar_cache *cache;
    hx_cached_grammar *older;
    atomic_int references;
    char *key;
    const char *content; /* the end of the key, or NULL */
    int64_t bytes;

    progress progress;
    pthread_cond_t progressed;
    hx_grammar *grammar; /* once it is settled, either this */
    hx_failure refusal;  /* or this */
};

void hx_grammar_release(hx_cached_grammar *entry) {
    if (entry && atomic_fetch_sub(&entry->references, 1) == 1) {
        entry->cache->live_bytes -= entry->bytes;
        hx_grammar_destroy(entry->grammar);
        pthread_cond_destroy(&entry->progressed);
        free(entry->key);
        free(entry);
    }
}

static hx_status make_lexicon(const hx_model *model, hx_lexicon **lexicon) {
    const int32_t size = (int32_t)model->info.vocabulary;
    hx_spelling *tokens = calloc((size_t)size, sizeof *tokens);
    if (!tokens) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a trie of the vocabulary");
    }
    for (int32_t id = 0; id < size; id++) {
        tokens[id].bytes = hx_tokenizer_bytes(model->tokenizer, id, &tokens[id].length);
        tokens[id].role = hx_token_is_end(model, id)                      ? HX_LEXICON_END
                          : hx_tokenizer_is_control(model->tokenizer, id) ? HX_LEXICON_CONTROL
                                                                          : HX_LEXICON_TEXT;
    }
    const hx_status status = hx_lexicon_create(tokens, size, lexicon);
    free(tokens);
    return status;
}

/* Content must not read as a call to any tool, even to one that may not be called. */
static void print_tool_names(FILE *out, const hx_value *toolset) {
    for (int64_t i = 0; toolset && i < toolset->list->count; i += 2) {
        const hx_str name = toolset->list->items[i].string;
        for (int64_t j = 0; j < name.length; j++) {
            fprintf(out, "%x,", (unsigned)hx_str_at(name, j));
        }
        fputc(';', out);
    }
}

/* All that a grammar or its refusal depends on, or NULL if there is no memory. The content follows
 * the first line end, since JSON holds no raw one. */
static char *key_of(const hx_reply_form *form) {
    const hx_demands *d = &form->demands;
    char *key = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&key, &length);
    if (!out) {
        return NULL;
    }
    print_tool_names(out, form->tools);
    const int printed =
        fprintf(out, " %s %d%d%d%d%d%d %s %s\n%s", form->convention ? form->convention->name : "",
                form->starts_in_reasoning, form->one_call, form->continues, d->may_reason,
                d->forces_call, d->form, d->content ? d->field : "", d->tools ? d->tools : "",
                d->content ? d->content : "");
    if (fclose(out) != 0 || printed < 0) {
        free(key);
        return NULL;
    }
    return key;
}

/* Drops the entries that don't fit, oldest first. One that is in use stays, since that would free
 * nothing, and another request may share it. */
static void trim(hx_grammar_cache *cache, int64_t most_bytes) {
    int64_t bytes = 0;
    int count = 0;
    for (hx_cached_grammar **link = &cache->newest, *entry; (entry = *link);) {
        bytes += entry->bytes;
        if ((bytes > most_bytes || ++count > MAX_GRAMMARS) && entry->references == 1) {
            *link = entry->older;
            hx_grammar_release(entry);
        } else {
            link = &entry->older;
        }
    }
}

void hx_grammar_cache_free(hx_grammar_cache *cache) {
    trim(cache, 0);
    hx_lexicon_destroy(cache->lexicon);
}

static hx_status refuse_for_room(void) {
    return HX_FAIL(HX_ERROR_MEMORY, "the constraints of other requests take all the memory that "
                                    "there is for them; try again soon");
}

/* Counts more bytes as an entry's, unless they are too many beside those in use. */
static hx_status admit(hx_cached_grammar *entry, int64_t bytes) {
    hx_grammar_cache *cache = entry->cache;
    if (cache->live_bytes + bytes > MAX_LIVE_BYTES) {
        trim(cache, 0);
    }
    HX_TRY(cache->live_bytes + bytes > MAX_LIVE_BYTES ? refuse_for_room() : HX_OK);
    cache->live_bytes += bytes;
    entry->bytes += bytes;
    return HX_OK;
}

/* ---- Finding -------------------------------------------------------------------------------- */

/* Makes the entry with the key of `fresh` the newest, and takes a reference to it. If there is
 * none, `fresh` becomes it. */
static hx_status find(hx_grammar_cache *cache, hx_cached_grammar *fresh,
                      hx_cached_grammar **entry) {
    HX_TRY(cache->lexicon ? HX_OK : make_lexicon(cache->model, &cache->lexicon));
    hx_cached_grammar **link = &cache->newest;
    while (*link && strcmp((*link)->key, fresh->key) != 0) {
        link = &(*link)->older;
    }
    hx_cached_grammar *found = *link;
    if (found) {
        *link = found->older;
    } else {
        HX_TRY(admit(fresh, (int64_t)(sizeof *fresh + strlen(fresh->key))));
        found = fresh;
        found->references++; /* the cache's */
    }
    found->references++;
    found->older = cache->newest;
    *entry = cache->newest = found;
    trim(cache, MAX_BYTES);
    return HX_OK;
}

hx_status hx_grammar_cache_find(hx_grammar_cache *cache, const hx_reply_form *form,
                                hx_cached_grammar **entry) {
    char *key = key_of(form);
    hx_cached_grammar *fresh = key ? malloc(sizeof *fresh) : NULL;
    if (!fresh) {
        free(key);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a grammar");
    }
    *fresh = (hx_cached_grammar){
        .cache = cache,
        .references = 1,
        .key = key,
        .content = form->demands.content ? strchr(key, '\n') + 1 : NULL,
        .progressed = PTHREAD_COND_INITIALIZER,
    };
    pthread_mutex_lock(&cache->lock);
    const hx_status status = find(cache, fresh, entry);
    pthread_mutex_unlock(&cache->lock);
    hx_grammar_release(fresh);
    return status;
}

/* ---- Compiling ------------------------------------------------------------------------------ */

/* Keeps what came of compiling. A lack of memory may pass, so it settles nothing. */
static hx_status settle(hx_cached_grammar *entry, hx_status status, hx_grammar *grammar) {
    const bool was_brief = entry->progress == TRYING;
    if (was_brief && status == HX_ERROR_FULL) {
        entry->progress = COSTLY;
        return HX_OK;
    }
    status = status == HX_OK ? admit(entry, grammar->heap.bytes) : status;
    if (status == HX_ERROR_MEMORY) {
        hx_grammar_destroy(grammar);
        entry->progress = was_brief ? UNTRIED : COSTLY;
        return status;
    }
    entry->progress = SETTLED;
    entry->grammar = grammar;
    hx_keep_failure(&entry->refusal, status);
    entry->cache->compilations++;
    trim(entry->cache, MAX_BYTES);
    return HX_OK;
}

/* It lets go of the lock meanwhile. */
static hx_status compile(hx_cached_grammar *entry, const hx_reply_form *form, bool brief) {
    hx_grammar_cache *cache = entry->cache;
    hx_grammar *grammar = NULL;
    entry->progress = brief ? TRYING : COMPILING;
    pthread_mutex_unlock(&cache->lock);
    const hx_status status = hx_reply_grammar(cache->lexicon, form, brief, &grammar);
    pthread_mutex_lock(&cache->lock);
    pthread_cond_broadcast(&entry->progressed);
    return settle(entry, status, grammar);
}

hx_status hx_grammar_compile(hx_cached_grammar *entry, hx_reply_form form, bool brief,
                             const hx_grammar **grammar) {
    pthread_mutex_t *lock = &entry->cache->lock;
    form.demands.content = entry->content;
    pthread_mutex_lock(lock);
    while (entry->progress == TRYING || (entry->progress == COMPILING && !brief)) {
        pthread_cond_wait(&entry->progressed, lock);
    }
    const bool is_due = entry->progress == UNTRIED || (entry->progress == COSTLY && !brief);
    hx_status status = is_due ? compile(entry, &form, brief) : HX_OK;
    status = status == HX_OK ? hx_raise_failure(&entry->refusal) : status;
    *grammar = entry->grammar;
    pthread_mutex_unlock(lock);
    return status;
}

hx_status hx_grammar_count_matcher(const hx_cached_grammar *entry, int64_t bytes,
                                   int64_t *counted) {
    const int64_t growth = bytes - *counted;
    const int64_t total = atomic_fetch_add(&entry->cache->live_bytes, growth) + growth;
    *counted = bytes;
    return growth > 0 && bytes > SMALL_MATCHER_BYTES && total > MAX_BYTES_UNDER_WAY
               ? refuse_for_room()
               : HX_OK;
}
