#include "cli/timing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "kernel/device.h"
#include "kernel/random.h"
#include "model/indexer.h"
#include "model/pass.h"

/* ---- Bandwidth ------------------------------------------------------------------------------ */

static hx_status fastest_read(hx_queue *queue, const void *memory, size_t bytes, double *rate) {
    enum { TRIALS = 6 };
    const int passes = !hx_queue_is_gpu(queue) ? 1 : 16; /* to outweigh a GPU's latency */
    *rate = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        const double start = hx_seconds();
        for (int pass = 0; pass < passes; pass++) {
            HX_TRY(hx_read_through(queue, memory, bytes));
        }
        HX_TRY(hx_queue_wait(queue));
        *rate = fmax(*rate, (double)bytes * passes / (hx_seconds() - start));
    }
    return HX_OK;
}

hx_status hx_measure_bandwidth(const hx_session *session, double *bandwidth) {
    const bool cpu = session->processor.device == HX_DEVICE_CPU;
    const int64_t cap = !cpu && session->gpu_memory ? session->gpu_memory / 2 : INT64_MAX;
    const int64_t free_mib = hx_min((int64_t)session->processor.free_memory, cap) >> 20;
    const size_t bytes = (size_t)hx_max(hx_min(cpu ? 384 : 2048, free_mib / 2), 1) << 20;
    void *memory = NULL;
    HX_TRY(hx_alloc(session->queue, bytes, &memory));
    if (cpu) {
        memset(memory, 1, bytes); /* untouched pages are all one page of zeros, which is cached */
    }
    const hx_status status = fastest_read(session->queue, memory, bytes, bandwidth);
    hx_free(session->queue, memory);
    return status;
}

/* ---- Traffic -------------------------------------------------------------------------------- */

/* What a step must read: the dense weights, the experts that its tokens are expected to name
 * between them if routing is even, and the cache. */
static double step_bytes(const hx_session *session, int64_t tokens, double cached_tokens) {
    const hx_model_info shape = hx_info_as_read(session->model);
    const double expert_share = hx_expert_share(&shape, tokens);
    const double cache_share = cached_tokens / (double)session->plan.cache_tokens;
    return (double)shape.dense_bytes + expert_share * (double)shape.expert_bytes +
           cache_share * (double)session->plan.cache_bytes;
}

static double bytes_per_token(const hx_session *session, const hx_timing *timing) {
    const int64_t stride = timing->decode ? 1 : session->plan.batch;
    double bytes = 0;
    for (int64_t done = 0; done < timing->tokens; done += stride) {
        const int64_t count = hx_min(stride, timing->tokens - done);
        const double keys = hx_keys_read(session->model, (double)(timing->depth + done + count));
        bytes += step_bytes(session, count * timing->sequences, keys * (double)timing->sequences);
    }
    return bytes / (double)(timing->tokens * timing->sequences);
}

/* ---- Runs ----------------------------------------------------------------------------------- */

typedef struct trial {
    const hx_session *session;
    const hx_timing *timing;
    int32_t *tokens; /* room for the depth, the prompt, or one token of each sequence */
    hx_feed *feeds;
    uint64_t text; /* seeds the tokens */
} trial;

/* Varied, so that the router spreads them, yet the same in each run, so that the warm-up brings in
 * every page that the timed runs touch. */
static void fill_tokens(const trial *t, int64_t sequence, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const uint64_t random = hx_random_mix(hx_random_mix(t->text, sequence), first + i);
        t->tokens[i] = (int32_t)(random % (uint64_t)t->session->shape.vocabulary);
    }
}

static hx_feed sampling_feed(const trial *t, int64_t sequence, int32_t *token) {
    return (hx_feed){
        .size = sizeof(hx_feed),
        .sequence = sequence,
        .tokens = token,
        .count = 1,
        .sampled = token,
        .temperature = 1,
        .top_p = 0.9F,
        .seed = t->text + (uint64_t)sequence,
    };
}

/* Keeps what an earlier run left in the cache, as far as it can. A recurrent state or a sliding
 * window that has moved on is computed again. */
static hx_status go_to_depth(const trial *t) {
    hx_engine *engine = t->session->engine;
    for (int64_t i = 0; i < t->session->plan.sequences; i++) {
        const int64_t wanted = hx_min(hx_sequence_length(engine, i), t->timing->depth);
        HX_TRY(hx_sequence_truncate(engine, i, hx_sequence_reusable(engine, i, wanted)));
    }
    for (int64_t i = 0; i < t->timing->sequences; i++) {
        const int64_t length = hx_sequence_length(engine, i);
        const hx_feed feed = {
            .sequence = i, .tokens = t->tokens, .count = t->timing->depth - length};
        fill_tokens(t, i, length, feed.count);
        HX_TRY(hx_session_feed(t->session, feed));
    }
    return hx_engine_drain(engine);
}

static hx_status prefill(const trial *t) {
    hx_feed feed = sampling_feed(t, 0, t->tokens);
    feed.count = t->timing->tokens;
    HX_TRY(hx_session_feed(t->session, feed));
    return hx_check_sampled(*feed.sampled);
}

static hx_status decode(const trial *t) {
    for (int64_t i = 0; i < t->timing->sequences; i++) {
        t->feeds[i] = sampling_feed(t, i, &t->tokens[i]);
    }
    for (int64_t step = 0; step < t->timing->tokens; step++) {
        HX_TRY(hx_engine_step(t->session->engine, t->feeds, t->timing->sequences));
        for (int64_t i = 0; i < t->timing->sequences; i++) {
            HX_TRY(hx_check_sampled(t->tokens[i]));
        }
    }
    return HX_OK;
}

static hx_status prepare_run(const trial *t) {
    const hx_timing *timing = t->timing;
    HX_TRY(go_to_depth(t));
    fill_tokens(t, 0, timing->depth, timing->decode ? timing->sequences : timing->tokens);
    return HX_OK;
}

static hx_status profile_run(const trial *t, hx_profile_table *stages) {
    hx_profile *profile = NULL;
    HX_TRY(prepare_run(t));
    HX_TRY(hx_profile_create(t->session->queue, &profile));
    hx_engine_set_profile(t->session->engine, profile);
    const hx_status status = t->timing->decode ? decode(t) : prefill(t);
    hx_engine_set_profile(t->session->engine, NULL);
    *stages = *hx_profile_stages(profile);
    hx_profile_destroy(profile);
    return status;
}

static hx_status time_steps(const trial *t, hx_timing *timing, double *rate) {
    hx_engine_info before = {.size = sizeof before};
    hx_engine_info after = before;
    HX_TRY(prepare_run(t));
    HX_TRY(hx_engine_describe(t->session->engine, &before));
    const double start = hx_seconds();
    HX_TRY(timing->decode ? decode(t) : prefill(t));
    *rate = (double)(timing->tokens * timing->sequences) / (hx_seconds() - start);
    HX_TRY(hx_engine_describe(t->session->engine, &after));
    timing->picks = after.picks - before.picks;
    timing->hits = after.hits - before.hits;
    return HX_OK;
}

/* Experts on the disk get a new text in each run, or RAM would hold just those that it picks. */
static hx_status time_runs(trial *t, int64_t runs, hx_timing *timing) {
    double sum = 0;
    double squares = 0;
    timing->tokens_per_step = 1;
    for (int64_t run = -1; run < runs; run++) {
        double rate = 0;
        t->text += t->session->plan.disk_bytes > 0;
        HX_TRY(t->session->generator ? hx_time_requests(t->session, run, timing, &rate)
                                     : time_steps(t, timing, &rate));
        if (run >= 0) {
            sum += rate;
            squares += rate * rate;
        }
    }
    timing->rate = sum / (double)runs;
    timing->deviation = sqrt(fmax(squares - sum * timing->rate, 0) / (double)hx_max(runs - 1, 1));
    timing->bytes_per_token = bytes_per_token(t->session, timing) / timing->tokens_per_step;
    t->text += t->session->plan.disk_bytes > 0;
    return timing->profiled ? profile_run(t, &timing->stages) : HX_OK;
}

hx_status hx_time_model(const hx_session *session, int64_t runs, hx_timing *timing) {
    trial t = {
        .session = session,
        .timing = timing,
        .tokens =
            calloc((size_t)(timing->depth + timing->tokens + timing->sequences), sizeof(int32_t)),
        .feeds = calloc((size_t)timing->sequences, sizeof(hx_feed)),
    };
    const hx_status status = t.tokens && t.feeds
                                 ? time_runs(&t, runs, timing)
                                 : HX_FAIL(HX_ERROR_MEMORY, "no memory for the benchmark's tokens");
    free(t.tokens);
    free(t.feeds);
    return status;
}
