#include "scheduler/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

hx_status hx_scheduler_init(hx_scheduler *s, const hx_runner *runner, int64_t parallel,
                            int64_t chunk) {
    parallel = hx_min(parallel, hx_min(runner->sequences, runner->batch));
    *s = (hx_scheduler){
        .parallel = parallel,
        .chunk = chunk,
        .running = calloc((size_t)parallel, sizeof(hx_job *)),
        .feeds = calloc((size_t)parallel, sizeof(hx_feed)),
        .fed = calloc((size_t)parallel, sizeof(hx_job *)),
    };
    HX_TRY(hx_prefix_cache_init(&s->cache, runner));
    return s->running && s->feeds && s->fed ? HX_OK
                                            : HX_FAIL(HX_ERROR_MEMORY, "no memory for a scheduler");
}

void hx_scheduler_free(hx_scheduler *s) {
    hx_prefix_cache_free(&s->cache);
    free(s->running);
    free(s->feeds);
    free(s->fed);
}

static int64_t position_of(const hx_scheduler *s, const hx_job *job) {
    return s->cache.slots[job->slot].length;
}

static int64_t unread(const hx_scheduler *s, const hx_job *job) {
    return job->length - position_of(s, job);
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
    job->length = job->cached = job->prompt_length;
    enqueue(s, end, job);
}

static void stop_running(hx_scheduler *s, const hx_job *job, bool keeps_tokens) {
    int64_t kept = 0;
    for (int64_t i = 0; i < s->counts.running; i++) {
        s->running[kept] = s->running[i];
        kept += s->running[i] != job;
    }
    s->counts.running = kept;
    s->queue_may_move = true;
    hx_prefix_release(&s->cache, job->slot, keeps_tokens);
}

static void finish(hx_scheduler *s, hx_job *job, hx_outcome outcome) {
    stop_running(s, job, outcome != HX_JOB_FAILED);
    job->on_done(job, outcome);
}

static void drop_cancelled(hx_scheduler *s) {
    for (int64_t i = s->counts.running - 1; i >= 0; i--) {
        if (s->running[i]->cancelled) {
            finish(s, s->running[i], HX_JOB_CANCELLED);
        }
    }
    for (hx_job **place = &s->queue; *place;) {
        if ((*place)->cancelled) {
            hx_job *job = dequeue(s, place);
            job->on_done(job, HX_JOB_CANCELLED);
        } else {
            place = &(*place)->next;
        }
    }
}

/* ---- Admission ------------------------------------------------------------------------------ */

/* Whether a running job is about to read a page or more that this one could then share. That job
 * is told where they part, so that it leaves a snapshot there. */
static bool awaits_twin(hx_scheduler *s, const hx_job *job, hx_match match) {
    for (int64_t i = 0; i < s->counts.running; i++) {
        hx_job *other = s->running[i];
        const int64_t position = position_of(s, other);
        if (position + 1 < other->prompt_length) {
            const int64_t common = hx_common_length(job->tokens, other->tokens,
                                                    hx_min(job->length, other->prompt_length) - 1);
            if (common > position && common >= match.length + HX_CACHE_PAGE) {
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
    int64_t needed = hx_round_up(job->length - match.length, HX_CACHE_PAGE) + HX_CACHE_PAGE;
    for (int64_t i = 0; i < s->counts.running; i++) {
        const hx_job *other = s->running[i];
        const int64_t growth = hx_min(HX_CACHE_PAGE, other->limit - other->length - 1);
        needed += runner->cost(runner->engine, other->slot, unread(s, other) + growth);
    }
    return s->counts.running == 0 || hx_prefix_make_room(&s->cache, needed, match.slot);
}

static void admit(hx_scheduler *s) {
    for (hx_job **place = &s->queue; *place && s->counts.running < s->parallel;) {
        hx_job *job = *place;
        /* The last token is always read again, for its logits. */
        const hx_match match = hx_prefix_find(&s->cache, job->tokens, job->length - 1);
        if (awaits_twin(s, job, match)) {
            place = &job->next;
            continue;
        }
        if (!has_room(s, job, match)) {
            break;
        }
        s->running[s->counts.running++] = dequeue(s, place);
        job->cached =
            hx_min(job->cached, job->length == job->prompt_length ? match.length : INT64_MAX);
        job->slot = hx_prefix_claim(&s->cache, match);
        job->start = match.length;
        job->fork = match.common >= match.length + HX_CACHE_PAGE ? match.common : 0;
    }
    s->queue_may_move = false;
}

/* ---- Planning ------------------------------------------------------------------------------- */

/* The next length, after `position`, at which the job's state is worth keeping. The last boundary
 * always is, since the next turn resumes there. The others have to save a page. */
static int64_t next_snapshot(const hx_scheduler *s, const hx_job *job, int64_t position) {
    int64_t next = INT64_MAX;
    for (int64_t i = 0; !s->cache.runner.rewinds && i <= job->boundary_count; i++) {
        const int64_t place = hx_min(i < job->boundary_count ? job->boundaries[i] : job->fork,
                                     job->prompt_length - 1);
        const bool pays = i >= job->boundary_count - 1 || place >= job->start + HX_CACHE_PAGE;
        next = place > position && pays ? hx_min(next, place) : next;
    }
    return next;
}

static hx_feed feed_of(const hx_scheduler *s, hx_job *job, int64_t count) {
    const bool samples = count == unread(s, job);
    hx_feed feed = samples ? job->sampling : (hx_feed){0};
    feed.size = sizeof feed;
    feed.sequence = job->slot;
    feed.tokens = job->tokens + position_of(s, job);
    feed.count = count;
    feed.sampled = samples ? &job->sampled : NULL;
    feed.logit_rows = feed.receive_logits != NULL;
    if (feed.presence_penalty != 0 || feed.frequency_penalty != 0 || feed.repetition_penalty != 0) {
        feed.history = job->tokens + job->prompt_length;
        feed.history_length = job->length - job->prompt_length;
    }
    return feed;
}

/* A prompt leaves up to half of what remains to those behind it, so that a long one holds up no
 * short one. Gives the number of feeds. */
static int64_t plan(hx_scheduler *s) {
    int64_t generating = 0;
    int64_t behind = 0;
    for (int64_t i = 0; i < s->counts.running; i++) {
        const int64_t count = unread(s, s->running[i]);
        generating += count == 1;
        behind += count == 1 ? 0 : count;
    }
    const int64_t batch = s->cache.runner.batch;
    int64_t budget = generating > 0 ? hx_min(s->chunk, batch - generating) : batch;
    int64_t feeds = 0;
    for (int64_t i = 0; i < s->counts.running; i++) {
        hx_job *job = s->running[i];
        int64_t count = unread(s, job);
        if (count > 1) {
            const int64_t position = position_of(s, job);
            behind -= count;
            count = hx_min(hx_min(count, budget - hx_min(behind, budget / 2)),
                           next_snapshot(s, job, position) - position);
            budget -= count;
        }
        if (count > 0) {
            s->fed[feeds] = job;
            s->feeds[feeds++] = feed_of(s, job, count);
        }
    }
    return feeds;
}

/* Evicting can lower the cost, by leaving a shared page to one holder, so it goes page by page. */
static bool fits(hx_scheduler *s, int64_t feeds) {
    const hx_runner *runner = &s->cache.runner;
    for (;;) {
        int64_t cost = 0;
        for (int64_t i = 0; i < feeds; i++) {
            cost += runner->cost(runner->engine, s->feeds[i].sequence, s->feeds[i].count);
        }
        const int64_t room = runner->room(runner->engine);
        if (cost <= room || !hx_prefix_make_room(&s->cache, room + 1, -1)) {
            return cost <= room;
        }
    }
}

static void preempt_newest(hx_scheduler *s) {
    hx_job *job = s->running[s->counts.running - 1];
    stop_running(s, job, true);
    enqueue(s, &s->queue, job);
    s->counts.preemptions++;
}

/* ---- Stepping ------------------------------------------------------------------------------- */

static void advance(hx_scheduler *s, hx_job *job, const hx_feed *feed) {
    const hx_runner *runner = &s->cache.runner;
    const int64_t before = position_of(s, job);
    hx_prefix_append(&s->cache, job->slot, feed->tokens, feed->count);
    s->counts.fed_tokens += feed->count;
    s->queue_may_move |= before < job->prompt_length;
    if (next_snapshot(s, job, before) == before + feed->count) {
        hx_prefix_snapshot(&s->cache, job->slot);
    }
    if (!feed->sampled) {
        return;
    }
    if (job->sampled < 0) {
        hx_set_error("the model's logits are not numbers; its weights may be damaged");
        finish(s, job, HX_JOB_FAILED);
        return;
    }
    job->tokens[job->length++] = job->sampled;
    job->on_token(job, job->sampled);
    const bool ended = !job->ignores_end && runner->is_end(runner->model, job->sampled);
    if (ended || job->length == job->limit) {
        finish(s, job, ended ? HX_JOB_ENDED : HX_JOB_AT_LIMIT);
    }
}

bool hx_scheduler_step(hx_scheduler *s) {
    drop_cancelled(s);
    if (s->queue_may_move) {
        admit(s);
    }
    int64_t feeds = plan(s);
    while (!fits(s, feeds) && s->counts.running > 1) {
        preempt_newest(s);
        feeds = plan(s);
    }
    const hx_status status = s->cache.runner.step(s->cache.runner.engine, s->feeds, feeds);
    s->counts.steps += feeds > 0;
    for (int64_t i = 0; i < feeds; i++) {
        if (status == HX_OK) {
            advance(s, s->fed[i], &s->feeds[i]);
        } else if (status == HX_ERROR_CANCELLED) { /* a recurrent model has lost the text */
            stop_running(s, s->fed[i], s->cache.runner.rewinds);
            s->fed[i]->on_done(s->fed[i], HX_JOB_CANCELLED);
        } else {
            finish(s, s->fed[i], HX_JOB_FAILED);
        }
    }
    return s->counts.running + s->counts.waiting > 0;
}
