#include "generate/scheduler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"

hx_status hx_scheduler_init(hx_scheduler *s, const hx_runner *runner, int64_t parallel,
                            hx_chunk_size chunk) {
    parallel = hx_min(parallel, hx_min(runner->sequences, runner->batch));
    *s = (hx_scheduler){
        .parallel = parallel,
        .chunk = chunk,
        .most_tokens = runner->batch,
        .running = calloc((size_t)parallel, sizeof(hx_job *)),
        .feeds = calloc((size_t)parallel, sizeof(hx_feed)),
        .fed = calloc((size_t)parallel, sizeof(hx_job *)),
        .hidden_states = malloc((size_t)(runner->batch * runner->hidden_size) * sizeof(float)),
    };
    HX_TRY(hx_prefix_cache_init(&s->cache, runner));
    return s->running && s->feeds && s->fed && s->hidden_states
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for a scheduler");
}

void hx_scheduler_free(hx_scheduler *s) {
    hx_prefix_cache_free(&s->cache);
    free(s->running);
    free(s->feeds);
    free(s->fed);
    free(s->hidden_states);
}

static int64_t position_of(const hx_scheduler *s, const hx_job *job) {
    return s->cache.sequences[job->sequence].length;
}

static int64_t unread(const hx_scheduler *s, const hx_job *job) {
    return job->length - position_of(s, job);
}

static bool is_paused(const hx_job *job) {
    return job->length >= job->pause_length;
}

/* ---- Coming and going ----------------------------------------------------------------------- */

static void enqueue(hx_scheduler *s, hx_job **place, hx_job *job) {
    job->next = *place;
    *place = job;
    s->counts.waiting++;
    s->queue_may_move = true;
}

static hx_job *dequeue(hx_scheduler *s, hx_job **place) {
    hx_job *job = *place;
    *place = job->next;
    s->counts.waiting--;
    s->queue_may_move = true;
    return job;
}

void hx_scheduler_add(hx_scheduler *s, hx_job *job) {
    hx_job **end = &s->queue;
    while (*end) {
        end = &(*end)->next;
    }
    job->length = job->prompt_length;
    job->sequence = -1;
    enqueue(s, end, job);
}

void hx_scheduler_allow(hx_scheduler *s, hx_job *job, int64_t length) {
    s->queue_may_move |= is_paused(job) && length > job->length;
    job->pause_length = length;
}

bool hx_scheduler_has_work(const hx_scheduler *s) {
    const hx_job *job = s->queue;
    while (job && is_paused(job) && !job->cancelled) {
        job = job->next;
    }
    return s->counts.running > 0 || job;
}

static void stop_running(hx_scheduler *s, const hx_job *job, bool keeps_tokens) {
    int64_t kept = 0;
    for (int64_t i = 0; i < s->counts.running; i++) {
        s->running[kept] = s->running[i];
        kept += s->running[i] != job;
    }
    s->counts.running = kept;
    s->queue_may_move = true;
    hx_prefix_release(&s->cache, job->sequence, keeps_tokens);
}

/* It takes up its text again from what the prefix cache still has of it. */
static void requeue(hx_scheduler *s, hx_job *job, bool keeps_tokens) {
    stop_running(s, job, keeps_tokens);
    enqueue(s, &s->queue, job);
}

static void finish(hx_scheduler *s, hx_job *job, hx_outcome outcome) {
    stop_running(s, job, true);
    job->on_done(job, outcome, HX_OK);
}

static void fail(hx_scheduler *s, hx_job *job, hx_status status) {
    stop_running(s, job, false);
    job->on_done(job, HX_JOB_FAILED, status);
}

/* A paused job leaves the batch too, so that it keeps no other from the cache. */
static void drop_idle(hx_scheduler *s) {
    for (int64_t i = s->counts.running - 1; i >= 0; i--) {
        if (s->running[i]->cancelled) {
            finish(s, s->running[i], HX_JOB_CANCELLED);
        } else if (is_paused(s->running[i])) {
            requeue(s, s->running[i], true);
        }
    }
    for (hx_job **place = &s->queue; *place;) {
        if ((*place)->cancelled) {
            hx_job *job = dequeue(s, place);
            job->on_done(job, HX_JOB_CANCELLED, HX_OK);
        } else {
            place = &(*place)->next;
        }
    }
}

/* ---- Admission ------------------------------------------------------------------------------ */

/* The last token is always read again, for its logits, and so are any that results are due for. */
static int64_t most_reused(const hx_job *job) {
    return job->length - hx_max(1 + job->unscored, job->unpooled);
}

/* Whether a running job is about to read a page or more that this one could then share. That job
 * is told where they part, so that it leaves a snapshot there. */
static bool awaits_twin(hx_scheduler *s, const hx_job *job, hx_match match) {
    for (int64_t i = 0; i < s->counts.running; i++) {
        hx_job *other = s->running[i];
        const int64_t position = position_of(s, other);
        if (position + 1 < other->prompt_length) {
            const int64_t common = hx_common_length(
                job->tokens, other->tokens, hx_min(most_reused(job), other->prompt_length - 1));
            if (common > position && common >= match.length + HX_PAGE_TOKENS) {
                other->fork = other->fork > position ? hx_min(other->fork, common) : common;
                return true;
            }
        }
    }
    return false;
}

/* A job starts only if every job's text so far will fit, with a page each to grow into. */
static bool has_room(hx_scheduler *s, const hx_job *job, hx_match match) {
    const hx_runner *runner = &s->cache.runner;
    int64_t needed = hx_round_up(job->length - match.length, HX_PAGE_TOKENS) + HX_PAGE_TOKENS;
    for (int64_t i = 0; i < s->counts.running; i++) {
        const hx_job *other = s->running[i];
        const int64_t growth = hx_min(HX_PAGE_TOKENS, hx_max(other->limit - other->length - 1, 0));
        needed += runner->cost(runner->engine, other->sequence, unread(s, other) + growth);
    }
    return s->counts.running == 0 || hx_prefix_make_room(&s->cache, needed, match.sequence);
}

static void start(hx_scheduler *s, hx_job *job, hx_match match) {
    s->running[s->counts.running++] = job;
    if (job->length == job->prompt_length) {
        job->cached = job->sequence < 0 ? match.length : hx_min(job->cached, match.length);
    }
    job->sequence = hx_prefix_claim(&s->cache, match);
    job->resumed_at = match.length;
    job->fork = match.common >= match.length + HX_PAGE_TOKENS ? match.common : 0;
}

static void admit(hx_scheduler *s) {
    for (hx_job **place = &s->queue; *place && s->counts.running < s->parallel;) {
        hx_job *job = *place;
        if (is_paused(job)) {
            place = &job->next;
            continue;
        }
        const hx_match match = hx_prefix_find(&s->cache, job->tokens, most_reused(job));
        if (awaits_twin(s, job, match)) {
            place = &job->next;
        } else if (has_room(s, job, match)) {
            start(s, dequeue(s, place), match);
        } else {
            break;
        }
    }
    s->queue_may_move = false;
}

/* ---- Planning ------------------------------------------------------------------------------- */

/* The next length, after `position`, at which the job's state is worth keeping. The last boundary
 * always is, since the next turn resumes there. The others have to save a page. */
static int64_t next_snapshot(const hx_scheduler *s, const hx_job *job, int64_t position) {
    const bool takes_snapshots = !s->cache.runner.rewinds && s->cache.runner.sequences > 1;
    int64_t next = INT64_MAX;
    for (int64_t i = 0; takes_snapshots && i <= job->boundary_count; i++) {
        const int64_t place = hx_min(i < job->boundary_count ? job->boundaries[i] : job->fork,
                                     job->prompt_length - 1);
        const bool pays = i >= job->boundary_count - 1 || place >= job->resumed_at + HX_PAGE_TOKENS;
        next = place > position && pays ? hx_min(next, place) : next;
    }
    return next;
}

/* How many of the next `count` tokens are followed by an unscored one of the prompt. */
static int64_t rows_to_score(const hx_scheduler *s, const hx_job *job, int64_t count) {
    const int64_t first_unscored = job->prompt_length - job->unscored;
    return hx_min(hx_max(position_of(s, job) + count + 1 - first_unscored, 0), job->unscored);
}

/* A feed's scored rows are its last. So if the prompt's tokens are scored and what follows them is
 * not, its last token comes in a step of its own. */
static int64_t most_at_once(const hx_scheduler *s, const hx_job *job) {
    const int64_t position = position_of(s, job);
    const bool draws_and_scores = job->limit > job->length && job->sampling.logprob_rows > 0;
    const int64_t held_back = job->unscored > 0 && !draws_and_scores;
    return hx_min(unread(s, job) - held_back, next_snapshot(s, job, position) - position);
}

/* All draws of a feed have the same biases, so none may pass `min_length`. */
static int64_t room_for_drafts(const hx_job *job) {
    const int64_t end = job->length < job->min_length ? job->min_length : INT64_MAX;
    const int64_t room = hx_min(end, hx_min(job->limit, job->pause_length)) - job->length - 1;
    return job->refuses_drafts ? 0 : room;
}

static hx_feed feed_of(const hx_scheduler *s, hx_job *job, int64_t count) {
    const bool draws = count == unread(s, job) && job->limit > job->length;
    hx_feed feed = job->sampling;
    feed.size = sizeof feed;
    feed.sequence = job->sequence;
    feed.tokens = job->tokens + position_of(s, job);
    feed.count = count;
    feed.sampled = draws ? job->sampled : NULL;
    feed.history = job->tokens + job->prompt_length;
    feed.history_length = job->length - job->prompt_length;
    feed.logprob_rows = rows_to_score(s, job, count) + (draws ? job->sampling.logprob_rows : 0);
    feed.targets = job->tokens + job->prompt_length - job->unscored;
    feed.hidden_rows = hx_max(job->unpooled - (unread(s, job) - count), 0);
    feed.bias_count += job->length < job->min_length ? job->early_bias_count : 0;
    return feed;
}

static void add_feed(hx_scheduler *s, hx_job *job, int64_t count) {
    const hx_feed *before = s->feed_count > 0 ? &s->feeds[s->feed_count - 1] : NULL;
    hx_feed feed = feed_of(s, job, count);
    feed.hidden_states =
        before ? before->hidden_states + before->hidden_rows * s->cache.runner.hidden_size
               : s->hidden_states;
    job->draft_room = room_for_drafts(job);
    s->fed[s->feed_count] = job;
    s->feeds[s->feed_count++] = feed;
}

/* Those that generate come first, where the engine keeps them on its decode kernels. A prompt
 * leaves up to half of what remains to those behind it, so that a long one holds up no short one.
 */
static void fill_feeds(hx_scheduler *s) {
    int64_t behind = 0;
    s->feed_count = 0;
    for (int64_t i = 0; i < s->counts.running; i++) {
        const int64_t count = unread(s, s->running[i]);
        behind += count == 1 ? 0 : count;
        if (count == 1 && s->feed_count < s->most_tokens) {
            add_feed(s, s->running[i], 1);
        }
    }
    const int64_t chunk = hx_max(s->chunk.tokens, s->chunk.per_job * s->counts.running);
    int64_t budget =
        s->feed_count > 0 ? hx_min(chunk, s->most_tokens - s->feed_count) : s->most_tokens;
    for (int64_t i = 0; i < s->counts.running; i++) {
        hx_job *job = s->running[i];
        if (unread(s, job) > 1) {
            behind -= unread(s, job);
            const int64_t count = hx_min(most_at_once(s, job), budget - hx_min(behind, budget / 2));
            budget -= count;
            if (count > 0) {
                add_feed(s, job, count);
            }
        }
    }
}

void hx_scheduler_set_drafts(hx_scheduler *s, int64_t feed, int64_t count) {
    hx_feed *own = &s->feeds[feed];
    own->count = 1 + count;
    own->draft_count = count;
    own->logprob_rows = own->count * s->fed[feed]->sampling.logprob_rows;
}

/* Evicting can lower the cost, by leaving a shared page to one holder, so it goes page by page. */
bool hx_scheduler_fits(hx_scheduler *s) {
    const hx_runner *runner = &s->cache.runner;
    for (;;) {
        int64_t cost = 0;
        for (int64_t i = 0; i < s->feed_count; i++) {
            cost += runner->cost(runner->engine, s->feeds[i].sequence, s->feeds[i].count);
        }
        const int64_t room = runner->room(runner->engine);
        if (cost <= room || !hx_prefix_make_room(&s->cache, room + 1, -1)) {
            return cost <= room;
        }
    }
}

void hx_scheduler_plan(hx_scheduler *s) {
    drop_idle(s);
    if (s->counts.running == 0 || s->counts.running < s->running_when_refused) {
        s->most_tokens = s->cache.runner.batch;
    }
    if (s->queue_may_move) {
        admit(s);
    }
    for (fill_feeds(s); !hx_scheduler_fits(s) && s->counts.running > 1; fill_feeds(s)) {
        requeue(s, s->running[s->counts.running - 1], true);
        s->counts.preemptions++;
    }
}

/* ---- After a step --------------------------------------------------------------------------- */

/* Smaller steps last until a job ends, which may have freed memory. */
void hx_scheduler_refused(hx_scheduler *s, hx_status status) {
    if (status == HX_ERROR_CANCELLED) {
        return; /* nothing has run, and the next plan drops the cancelled job */
    }
    int64_t tokens = 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        tokens += s->feeds[i].count;
    }
    if (status == HX_ERROR_MEMORY && tokens > 1) {
        s->most_tokens = tokens / 2;
        s->running_when_refused = s->counts.running;
        return;
    }
    for (int64_t i = 0; i < s->feed_count; i++) {
        fail(s, s->fed[i], status);
    }
}

static hx_status explain_missing_token(const hx_scheduler *s, const hx_job *job,
                                       const hx_feed *feed) {
    for (int64_t i = 0; i < job->sampling.bias_count; i++) {
        HX_REQUIRE(
            job->sampling.biases[i].bias != -INFINITY,
            "the biases ban every token that could come next, unless the weights are damaged");
    }
    HX_REQUIRE(!feed->token_masks || !s->cache.runner.suppresses_tokens,
               "the constraint allows only tokens that the model's file suppresses, unless the "
               "weights are damaged");
    return HX_FAIL(HX_ERROR_DATA, "the model's logits are not numbers; its weights may be damaged");
}

/* Gives whether the job's owner lets it go on. */
static bool take_token(hx_job *job, int32_t token, const hx_logprob *logprobs) {
    job->tokens[job->length++] = token;
    job->discards_draws = false;
    return job->on_token(job, token, job->sampling.logprob_rows > 0 ? logprobs : NULL);
}

/* Takes the draws up to the first that differs from its draft, which the later ones assumed. */
static bool take_draws(hx_scheduler *s, hx_job *job, const hx_feed *feed,
                       const hx_logprob *logprobs) {
    int64_t accepted = 0;
    bool goes_on = true;
    for (bool holds = true; holds && job->sampled[accepted] >= 0; accepted += holds) {
        const int32_t token = job->sampled[accepted];
        const bool was_drafted = accepted < feed->draft_count && job->tokens[job->length] == token;
        goes_on = take_token(job, token, logprobs + accepted * (1 + feed->top_logprobs));
        holds = was_drafted && goes_on && !job->discards_draws && job->sampled[accepted + 1] >= 0;
    }
    job->drafts.drafted += feed->draft_count;
    job->drafts.accepted += accepted;
    s->counts.drafts.drafted += feed->draft_count;
    s->counts.drafts.accepted += accepted;
    return goes_on;
}

/* Notes the first `count` tokens of a feed, and cuts any others off. */
static void keep_tokens(hx_scheduler *s, const hx_job *job, const hx_feed *feed, int64_t count) {
    const hx_runner *runner = &s->cache.runner;
    const int64_t before = position_of(s, job);
    if (count < feed->count) {
        (void)runner->copy(runner->engine, job->sequence, job->sequence, before + count);
    }
    hx_prefix_append(&s->cache, job->sequence, feed->tokens, count);
    s->counts.fed_tokens += count;
    s->queue_may_move |= before < job->prompt_length;
    if (next_snapshot(s, job, before) == before + count) {
        hx_prefix_snapshot(&s->cache, job->sequence);
    }
}

static void advance(hx_scheduler *s, hx_job *job, const hx_feed *feed) {
    const hx_logprob *logprobs = feed->logprobs;
    for (int64_t rows = rows_to_score(s, job, feed->count); rows > 0; rows--, job->unscored--) {
        job->on_scored(job, logprobs);
        logprobs += 1 + feed->top_logprobs;
    }
    for (int64_t row = 0; row < feed->hidden_rows; row++, job->unpooled--) {
        job->on_hidden_state(job, feed->hidden_states + row * s->cache.runner.hidden_size);
    }
    if (feed->sampled && *feed->sampled < 0) {
        fail(s, job, explain_missing_token(s, job, feed));
        return;
    }
    const bool goes_on = !feed->sampled || take_draws(s, job, feed, logprobs);
    keep_tokens(s, job, feed, feed->sampled ? unread(s, job) - 1 : feed->count);
    if (!goes_on) {
        finish(s, job, HX_JOB_ENDED);
    } else if (feed->sampled ? job->length == job->limit : unread(s, job) == 0) {
        finish(s, job, HX_JOB_AT_LIMIT);
    }
}

/* A step that was cut short has lost a recurrent model's text, and no other's. */
void hx_scheduler_advance(hx_scheduler *s, hx_status status) {
    const hx_runner *runner = &s->cache.runner;
    s->counts.steps += s->feed_count > 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        hx_job *job = s->fed[i];
        if (status == HX_OK) {
            advance(s, job, &s->feeds[i]);
        } else if (status == HX_ERROR_CANCELLED) {
            const int64_t position = position_of(s, job);
            requeue(s, job, runner->reusable(runner->engine, job->sequence, position) == position);
        } else {
            fail(s, job, status);
        }
    }
}
