#include "workload.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "engine/engine.h"
#include "generate/generator.h"
#include "kernel/random.h"

enum { SEQUENCES = 5, CONTEXT = 256, BATCH = 40, DRAFTS = 3, STEPS = 40, REQUESTS = 4, REPLY = 12 };

hx_engine_args workload_args(const hx_model *model) {
    return (hx_engine_args){
        .size = sizeof(hx_engine_args),
        .model = model,
        .sequences = SEQUENCES,
        .context = CONTEXT,
        .cache_tokens = 3 * CONTEXT,
        .batch = BATCH,
        .draft_tokens = SEQUENCES * DRAFTS,
        .stream_from = 20,
    };
}

static void must(hx_status status) {
    if (status != HX_OK) {
        fail_msg("%s", hx_last_error());
    }
}

typedef struct script {
    const hx_model_info *model;
    hx_engine *engine;
    uint64_t draws;
    uint64_t digest;
} script;

static void add_floats(script *s, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        assert_true(isfinite(values[i]));
        memcpy(&bits, &values[i], sizeof bits);
        s->digest = hx_random_mix(s->digest, bits);
    }
}

static int64_t below(script *s, int64_t limit) {
    return (int64_t)(hx_random_mix(1, s->draws++) % (uint64_t)limit);
}

/* ---- Steps ---------------------------------------------------------------------------------- */

static hx_status add_logits(void *receiver, const float *logits) {
    add_floats(receiver, logits, ((script *)receiver)->model->vocabulary);
    return HX_OK;
}

static void copy_or_cut(script *s) {
    const int64_t source = below(s, SEQUENCES);
    const int64_t target = below(s, SEQUENCES);
    const int64_t wanted = hx_max(hx_sequence_length(s->engine, source) - below(s, DRAFTS), 0);
    must(hx_sequence_copy(s->engine, target, source,
                          hx_sequence_reusable(s->engine, source, wanted)));
}

/* Runs of steps without outputs are left in flight. */
static void run_step(script *s, bool has_outputs) {
    hx_feed feeds[SEQUENCES];
    int32_t tokens[BATCH];
    int64_t count = 0;
    for (int64_t i = 0; i < BATCH; i++) {
        tokens[i] = (int32_t)below(s, s->model->vocabulary);
    }
    for (int64_t i = 0, sequence = below(s, SEQUENCES), used = 0; i < SEQUENCES && used < BATCH;
         i++) {
        sequence = (sequence + 1) % SEQUENCES;
        const int64_t length = hx_min(1 + below(s, below(s, 3) ? 3 : BATCH), BATCH - used);
        if (hx_sequence_length(s->engine, sequence) + length > CONTEXT / 2 + 20) {
            must(hx_sequence_truncate(s->engine, sequence, 0));
        }
        feeds[count] = (hx_feed){sizeof(hx_feed),
                                 sequence,
                                 tokens + used,
                                 length,
                                 .logit_rows = has_outputs ? 1 + below(s, length) : 0,
                                 .receive_logits = add_logits,
                                 .receiver = s,
                                 .draft_count = below(s, hx_min(length, DRAFTS + 1))};
        used += length;
        count += i == 0 || below(s, 2);
    }
    const hx_status status = hx_engine_step(s->engine, feeds, count);
    must(status == HX_ERROR_FULL ? hx_sequence_truncate(s->engine, feeds[0].sequence, 0) : status);
}

uint64_t digest_of_steps(const layout *l) {
    script s = {.model = &l->args.model->info};
    hx_memory_plan plan;
    must(hx_plan_memory(&l->args, (hx_engine_extras){.ranks = l->ranks}, &plan));
    must(hx_engine_build(&plan, &s.engine));
    for (int step = 0; step < STEPS; step++) {
        run_step(&s, step % 8 > 3 && step + 2 < STEPS);
        if (below(&s, 2)) {
            copy_or_cut(&s);
        }
    }
    hx_engine_destroy(s.engine);
    return s.digest;
}

/* ---- Requests ------------------------------------------------------------------------------- */

/* A few favoured tokens make look-up right at times. */
static hx_request *submit(script *s, hx_generator *generator, int index) {
    static const hx_token_bias FAVOURED[] = {{10, 30}, {11, 30}};
    int32_t prompt[CONTEXT];
    for (uint32_t i = 0; i < CONTEXT; i++) {
        prompt[i] = (int32_t)(hx_random_mix(index % 2, i) % (uint64_t)s->model->vocabulary);
    }
    const hx_request_args args = {
        sizeof args,
        .tokens = prompt,
        .count = 90 + 3 * index,
        .max_tokens = REPLY,
        .ignore_end = true,
        .temperature = &(double){index % 2 ? 1e4 : 0},
        .seed = &(uint64_t){(uint64_t)index},
        .biases = FAVOURED,
        .bias_count = index % 2 ? 0 : HX_COUNT_OF(FAVOURED),
        .logprobs = true,
    };
    hx_request *request = NULL;
    must(hx_request_submit(generator, &args, &request));
    return request;
}

static hx_event read_reply(script *s, hx_request *request) {
    hx_event event = {.size = sizeof event};
    while (must(hx_request_next(request, &event)), event.kind != HX_EVENT_DONE) {
        if (event.kind == HX_EVENT_TOKEN) {
            add_floats(s, (float[]){(float)event.token, event.logprobs->value}, 2);
        }
    }
    hx_request_destroy(request);
    s->digest = hx_random_mix(s->digest, (uint64_t)event.accepted_tokens);
    return event;
}

uint64_t digest_of_requests(const layout *l, const hx_model *head_file) {
    script s = {.model = &l->args.model->info};
    const hx_generator_args args = {sizeof args,
                                    &l->args,
                                    .parallel = 2,
                                    .chunk = 24,
                                    .draft = head_file || s.model->has_head ? HX_DRAFT_MTP
                                                                            : HX_DRAFT_LOOKUP,
                                    .draft_model = head_file,
                                    .draft_tokens = DRAFTS};
    hx_generator_plan plan;
    hx_generator *generator = NULL;
    must(hx_plan_generator(&args, l->ranks, &plan));
    must(hx_generator_build(&plan, &generator));
    int64_t cached = 0;
    int64_t accepted = 0;
    for (int i = 0; i < REQUESTS; i += 2) {
        hx_request *pair[] = {submit(&s, generator, i), submit(&s, generator, i + 1)};
        while (hx_generator_step(generator)) {
        }
        for (int j = 0; j < 2; j++) {
            const hx_event done = read_reply(&s, pair[j]);
            cached += done.cached_tokens;
            accepted += done.accepted_tokens;
        }
    }
    assert_int_not_equal(cached, 0);
    assert_int_not_equal(accepted, 0);
    hx_generator_destroy(generator);
    return s.digest;
}
