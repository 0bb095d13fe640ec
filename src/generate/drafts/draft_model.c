#include "generate/drafts/draft_model.h"

#include <inttypes.h>
#include <string.h>

#include "text/tokenizer.h"

/* ---- Life ----------------------------------------------------------------------------------- */

static bool is_text(const hx_model *model, int32_t token) {
    return token < model->info.vocabulary && !hx_tokenizer_is_control(model->tokenizer, token);
}

/* Sizes of one family differ in their markers and padding, which come last. */
static bool agree_on(const hx_model *target, const hx_model *draft, int32_t token) {
    size_t lengths[2];
    const char *own = hx_tokenizer_bytes(target->tokenizer, token, &lengths[0]);
    const char *other = hx_tokenizer_bytes(draft->tokenizer, token, &lengths[1]);
    if (token >= hx_min(target->info.vocabulary, draft->info.vocabulary)) {
        return !is_text(target, token) && !is_text(draft, token);
    }
    return !is_text(target, token) || !is_text(draft, token) ||
           (lengths[0] == lengths[1] && memcmp(own, other, lengths[0]) == 0);
}

hx_status hx_check_draft_model(const hx_model *target, const hx_model *draft) {
    const int64_t sizes[] = {target->info.vocabulary, draft->info.vocabulary};
    const bool are_spelt = target->tokenizer && draft->tokenizer;
    const int64_t largest = hx_max(sizes[0], sizes[1]);
    int32_t token = are_spelt ? 0 : (int32_t)hx_min(sizes[0], sizes[1]);
    while (are_spelt && token < largest && agree_on(target, draft, token)) {
        token++;
    }
    HX_REQUIRE(token == largest,
               "`draft_model` has another vocabulary: %" PRId64 " tokens for the model's %" PRId64
               ", which first differ at id %d; use a smaller model of the same family",
               sizes[1], sizes[0], token);
    return HX_OK;
}

hx_status hx_draft_model_init(hx_draft_model *model, const hx_memory_plan *plan,
                              int64_t vocabulary) {
    HX_TRY(hx_engine_build(plan, &model->cache.runner.engine));
    const hx_runner runner = hx_runner_of(model->cache.runner.engine, plan);
    model->vocabulary = hx_min(vocabulary, plan->args.model->info.vocabulary);
    model->cache_tokens = plan->info.cache_tokens;
    return hx_prefix_cache_init(&model->cache, &runner);
}

void hx_draft_model_free(hx_draft_model *model) {
    hx_prefix_cache_free(&model->cache);
    hx_engine_destroy(model->cache.runner.engine);
}

/* ---- Drafting ------------------------------------------------------------------------------- */

/* Texts that pushed each other out of the cache would be read again and again. */
bool hx_draft_model_takes(const hx_draft_model *model, hx_draft_load *load, int64_t length) {
    const hx_runner *runner = &model->cache.runner;
    const hx_draft_load more = {load->texts + 1, load->tokens + length + HX_DRAFT_SPARE_TOKENS};
    const bool takes = length <= runner->context && 2 * more.texts <= runner->sequences &&
                       more.tokens <= model->cache_tokens;
    *load = takes ? more : *load;
    return takes;
}

/* The texts of one round. Each is read into a sequence that is kept for the next round. Its drafts
 * go into a copy, since a recurrent model could not take them back. */
typedef struct round {
    hx_prefix_cache *cache;
    int64_t vocabulary;
    hx_drafting *texts;
    int64_t count;
    int64_t kept[HX_MOST_DRAFTED_TEXTS];
    int64_t copies[HX_MOST_DRAFTED_TEXTS];
    int64_t drafted[HX_MOST_DRAFTED_TEXTS];
    hx_feed feeds[HX_MOST_DRAFTED_TEXTS];
    int64_t feed_count;
    int32_t read[HX_DRAFT_MODEL_BATCH]; /* the tokens of the feeds that catch up */
} round;

static bool run_feeds(round *r) {
    const hx_runner *runner = &r->cache->runner;
    const int64_t count = r->feed_count;
    int64_t cost = 0;
    r->feed_count = 0;
    for (int64_t i = 0; i < count; i++) {
        cost += runner->cost(runner->engine, r->feeds[i].sequence, r->feeds[i].count);
    }
    return count > 0 && hx_prefix_make_room(r->cache, cost, -1) &&
           hx_engine_step(runner->engine, r->feeds, count) == HX_OK;
}

/* Any token can stand for a marker that the draft model lacks, at the cost of a few drafts. */
static void copy_known(int32_t *known, const int32_t *tokens, int64_t count, int64_t vocabulary) {
    for (int64_t i = 0; i < count; i++) {
        known[i] = tokens[i] < vocabulary ? tokens[i] : 0;
    }
}

/* Feeds each text's unread tokens, and draws the first draft of those that are then whole. */
static bool catch_up(round *r) {
    hx_prefix_cache *cache = r->cache;
    const int64_t share = cache->runner.batch / r->count;
    for (int64_t i = 0; i < r->count; i++) {
        hx_drafting *text = &r->texts[i];
        const hx_match match = hx_prefix_find(cache, text->tokens, text->length - 1);
        const int64_t unread = text->length - match.length;
        r->kept[i] = hx_prefix_claim(cache, match);
        hx_feed *feed = &r->feeds[r->feed_count++];
        *feed = hx_drafting_feed(text, r->kept[i], 0);
        feed->tokens = r->read + i * share;
        feed->count = hx_min(unread, share);
        copy_known(r->read + i * share, text->tokens + match.length, feed->count, r->vocabulary);
        text->count = feed->count == unread ? text->count : 0;
    }
    if (!run_feeds(r)) {
        return false;
    }
    for (int64_t i = 0; i < r->count; i++) {
        const int32_t *unread = r->texts[i].tokens + cache->sequences[r->kept[i]].length;
        hx_prefix_append(cache, r->kept[i], unread, r->feeds[i].count);
    }
    return true;
}

/* Counts the drafts that were just drawn, and draws one more for each text that wants it. */
static bool draft_next(round *r, int64_t depth) {
    for (int64_t i = 0; i < r->count; i++) {
        const hx_drafting *text = &r->texts[i];
        if (r->drafted[i] + 1 < depth || depth > text->count) {
            continue;
        }
        const int32_t token = text->tokens[text->length + depth - 1];
        r->drafted[i] += token >= 0 && token < r->vocabulary;
        if (r->drafted[i] == depth && depth < text->count) {
            const hx_match whole = {r->kept[i], .length = text->length};
            r->copies[i] = depth == 1 ? hx_prefix_claim(r->cache, whole) : r->copies[i];
            r->feeds[r->feed_count++] = hx_drafting_feed(text, r->copies[i], depth);
        }
    }
    return run_feeds(r);
}

void hx_draft_model_draft(hx_draft_model *model, hx_drafting *texts, int64_t count) {
    round r = {&model->cache, model->vocabulary, texts, .count = count};
    memset(r.copies, -1, sizeof r.copies);
    const bool has_read = catch_up(&r);
    for (int64_t depth = 1; has_read && draft_next(&r, depth); depth++) {
    }
    for (int64_t i = 0; i < count; i++) {
        texts[i].count = r.drafted[i];
        hx_prefix_release(r.cache, r.kept[i], has_read);
        if (r.copies[i] >= 0) {
            hx_prefix_release(r.cache, r.copies[i], false);
        }
    }
}
