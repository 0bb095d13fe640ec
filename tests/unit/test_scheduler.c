/* The scheduler and the prefix cache, on a fake engine of each kind. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/status.h"
#include "fake_runner.h"
#include "generate/scheduler.h"

enum { CHUNK = 32, ROOMY = 16384, PAGE = HX_PAGE_TOKENS };

typedef struct text {
    hx_job job;
    int32_t tokens[FAKE_CONTEXT];
    int64_t boundaries[1];
    bool stops_at_end;
    hx_logprob logprobs[FAKE_BATCH + 1];
    int64_t scored;
    bool done;
    hx_outcome outcome;
} text;

static uint64_t random_state = 1;

static int64_t random_below(int64_t bound) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (int64_t)(random_state >> 33) % bound;
}

/* Every token of every test is checked against a cold start. */
static void check_logprob(text *t, const hx_logprob *logprob, int64_t position) {
    assert_int_equal(logprob->token, t->tokens[position]);
    assert_true(logprob->value == (float)fake_next_token(t->tokens, position, 0));
    t->scored++;
}

static void on_scored(hx_job *job, const hx_logprob *logprobs) {
    check_logprob(job->owner, logprobs, job->prompt_length - job->unscored);
}

static bool on_token(hx_job *job, int32_t token, const hx_logprob *logprobs) {
    text *t = job->owner;
    assert_int_equal(token, fake_next_token(job->tokens, job->length - 1, job->sampling.seed));
    if (logprobs) {
        check_logprob(t, logprobs, job->length - 1);
    }
    return !t->stops_at_end || token != FAKE_END_TOKEN;
}

static void on_done(hx_job *job, hx_outcome outcome, hx_status status) {
    assert_int_equal(status != HX_OK, outcome == HX_JOB_FAILED);
    text *t = job->owner;
    assert_false(t->done);
    t->done = true;
    t->outcome = outcome;
}

/* Adds a job whose prompt is `shared` tokens of `source` and then `fresh` random ones. */
static void add(hx_scheduler *s, text *t, const text *source, int64_t shared, int64_t fresh,
                int64_t reply) {
    if (source) {
        memmove(t->tokens, source->tokens, (size_t)shared * sizeof *t->tokens);
    }
    for (int64_t i = shared; i < shared + fresh; i++) {
        t->tokens[i] = 400 + (int32_t)random_below(1 << 20);
    }
    t->done = t->stops_at_end = false;
    t->scored = 0;
    t->boundaries[0] = shared + fresh - 3;
    t->job = (hx_job){t->tokens,
                      shared + fresh,
                      hx_min(shared + fresh + reply, FAKE_CONTEXT),
                      t->boundaries,
                      shared + fresh > 3,
                      .pause_length = INT64_MAX,
                      .sampling.logprobs = t->logprobs,
                      .sampling.seed = (uint64_t)random_below(1000),
                      .on_scored = on_scored,
                      .on_token = on_token,
                      .on_done = on_done,
                      .owner = t};
    hx_scheduler_add(s, &t->job);
}

static hx_scheduler start(fake_kind kind, int64_t sequences, int64_t parallel, int64_t cache) {
    hx_scheduler s;
    const hx_runner runner = fake_runner(kind, sequences, cache);
    assert_int_equal(hx_scheduler_init(&s, &runner, parallel, (hx_chunk_size){.tokens = CHUNK}),
                     HX_OK);
    return s;
}

/* Gives the number of tokens that the engine was fed. */
static int64_t run(hx_scheduler *s) {
    const int64_t before = s->counts.fed_tokens;
    for (int64_t steps = 0; fake_step(s); steps++) {
        assert_true(steps < 1000000);
    }
    return s->counts.fed_tokens - before;
}

static text texts[24];

static void a_job_stops_at_an_end_token_or_its_limit(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_PLAIN, 2, 2, ROOMY);
    add(&s, &texts[0], NULL, 0, 10, FAKE_CONTEXT);
    add(&s, &texts[1], NULL, 0, 10, FAKE_CONTEXT);
    texts[1].stops_at_end = true;
    run(&s);
    assert_int_equal(texts[0].outcome, HX_JOB_AT_LIMIT);
    assert_int_equal(texts[0].job.length, FAKE_CONTEXT);
    assert_int_equal(texts[1].outcome, HX_JOB_ENDED);
    assert_int_equal(texts[1].tokens[texts[1].job.length - 1], FAKE_END_TOKEN);
    hx_scheduler_free(&s);
}

static void those_that_generate_come_first_and_may_widen_the_chunk(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_PLAIN, 4, 4, ROOMY);
    s.chunk.per_job = CHUNK / 2 - 1;
    add(&s, &texts[0], NULL, 0, 2000, 1);
    for (int64_t generating = 1; generating <= 3; generating++) {
        add(&s, &texts[generating], NULL, 0, 5, 100);
        fake_step(&s);
        fake_step(&s);
        assert_int_equal(s.feed_count, generating + 1);
        assert_ptr_equal(s.fed[generating], &texts[0].job);
        assert_int_equal(s.feeds[generating].count,
                         generating == 1 ? CHUNK : s.chunk.per_job * (generating + 1));
    }
    run(&s);
    hx_scheduler_free(&s);
}

static void a_long_prompt_holds_up_nobody(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_PLAIN, 4, 4, ROOMY);
    add(&s, &texts[0], NULL, 0, 5, 100);
    fake_step(&s);
    add(&s, &texts[1], NULL, 0, 2000, 1);
    add(&s, &texts[2], NULL, 0, CHUNK, 1);
    for (int64_t step = 1; step <= 20; step++) {
        const int64_t before = s.counts.fed_tokens;
        fake_step(&s);
        assert_int_equal(s.counts.fed_tokens - before, 1 + CHUNK);
        assert_int_equal(texts[0].job.length, 6 + step);
        assert_int_equal(texts[2].done, step >= 2);
    }
    run(&s);
    hx_scheduler_free(&s);
}

static void cancelling_takes_one_step_and_touches_no_other_job(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_RECURRENT, 6, 3, ROOMY);
    const int64_t prompts[] = {5, 5, 1500, 5}; /* two generate, one prefills, one is queued */
    for (int i = 0; i < 4; i++) {
        add(&s, &texts[i], NULL, 0, prompts[i], 50);
    }
    for (int i = 3; i > 0; i--) {
        fake_step(&s);
        texts[i].job.cancelled = true;
        fake_step(&s);
        assert_true(texts[i].done && texts[i].outcome == HX_JOB_CANCELLED && !texts[i - 1].done);
    }
    add(&s, &texts[4], &texts[2], 1500, 0, 5);
    run(&s);
    assert_true(texts[4].job.cached > 0 && texts[0].outcome == HX_JOB_AT_LIMIT);
    hx_scheduler_free(&s);
}

static void a_failed_step_fails_only_its_own_jobs(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_PLAIN, 2, 1, ROOMY);
    add(&s, &texts[0], NULL, 0, 5, 9);
    add(&s, &texts[1], &texts[0], 5, 0, 9);
    fake_step(&s);
    fake_fail_next_step(HX_ERROR_DEVICE);
    run(&s);
    assert_true(texts[0].outcome == HX_JOB_FAILED && texts[1].outcome == HX_JOB_AT_LIMIT);
    hx_scheduler_free(&s);
}

static void a_cancelled_step_keeps_what_the_engine_keeps(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 2, 1, ROOMY);
        add(&s, &texts[0], NULL, 0, (int64_t)3 * FAKE_BATCH, 9);
        fake_step(&s);
        fake_fail_next_step(HX_ERROR_CANCELLED);
        fake_step(&s);
        texts[0].job.cancelled = true;
        run(&s);
        assert_int_equal(texts[0].outcome, HX_JOB_CANCELLED);
        add(&s, &texts[1], &texts[0], (int64_t)3 * FAKE_BATCH, 0, 1);
        assert_int_equal(run(&s), (kind == FAKE_RECURRENT ? 3 : 2) * FAKE_BATCH);
        hx_scheduler_free(&s);
    }
}

static void a_step_that_was_cancelled_for_another_job_runs_again(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 2, 1, ROOMY);
        add(&s, &texts[0], NULL, 0, 20, 9);
        fake_step(&s);
        fake_step(&s);
        fake_fail_next_step(HX_ERROR_CANCELLED);
        run(&s);
        assert_int_equal(texts[0].outcome, HX_JOB_AT_LIMIT);
        hx_scheduler_free(&s);
    }
}

static void a_refused_step_is_tried_smaller(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 12, 6, ROOMY);
        fake_refuse_steps_over(3); /* fewer than the jobs */
        for (int i = 0; i < 6; i++) {
            add(&s, &texts[i], NULL, 0, 100, 10);
        }
        assert_int_equal(run(&s), 6 * 109);
        for (int i = 0; i < 6; i++) {
            assert_int_equal(texts[i].outcome, HX_JOB_AT_LIMIT);
        }

        fake_refuse_steps_over(FAKE_BATCH);
        add(&s, &texts[0], NULL, 0, 1000, 1);
        const int64_t before = s.counts.fed_tokens;
        fake_step(&s);
        assert_int_equal(s.counts.fed_tokens - before, FAKE_BATCH);
        fake_refuse_steps_over(0);
        run(&s);
        assert_int_equal(texts[0].outcome, HX_JOB_FAILED);
        hx_scheduler_free(&s);
    }
}

static void a_paused_job_makes_way_and_resumes_from_the_cache(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 6, 1, ROOMY);
        add(&s, &texts[0], NULL, 0, 200, 50);
        texts[0].job.pause_length = 210;
        add(&s, &texts[1], NULL, 0, 10, 10);
        run(&s);
        assert_true(texts[0].job.length == 210 && !texts[0].done && texts[1].done);
        hx_scheduler_allow(&s, &texts[0].job, INT64_MAX);
        assert_int_equal(run(&s), 40);
        assert_int_equal(texts[0].outcome, HX_JOB_AT_LIMIT);
        hx_scheduler_free(&s);
    }
}

/* They share one prompt, so the prefix cache would give what must be read again for its scores. */
static void each_token_that_is_asked_for_is_scored_once(void **state) {
    (void)state;
    enum { PROMPT = 700, JOBS = 16 };
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 12, 8, FAKE_CONTEXT);
        int64_t expected[JOBS];
        for (int i = 0; i < JOBS; i++) {
            const int64_t reply = i & 1 ? 300 : 0;
            add(&s, &texts[i], texts, i ? PROMPT : 0, i ? 0 : PROMPT, reply);
            texts[i].job.unscored = i & 4 ? PROMPT - 1 : i & 8 ? 1 : random_below(PROMPT);
            texts[i].job.sampling.logprob_rows = (i & 2) != 0;
            expected[i] = texts[i].job.unscored + (i & 2 ? reply : 0);
        }
        run(&s);
        for (int i = 0; i < JOBS; i++) {
            assert_int_equal(texts[i].outcome, HX_JOB_AT_LIMIT);
            assert_int_equal(texts[i].scored, expected[i]);
        }
        hx_scheduler_free(&s);
    }
}

/* Odd turns replay the reply as it was generated. Even ones part from it just before its start, as
 * when a template drops the reasoning. Three conversations take turns. */
static void each_turn_reads_only_what_is_new(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 12, 4, ROOMY);
        for (int turn = 0; turn < 3 * 20; turn++) {
            text *t = &texts[turn % 3];
            const int64_t kept = turn < 3       ? 0
                                 : turn / 3 % 2 ? t->job.length
                                                : t->job.prompt_length - 2;
            add(&s, t, t, kept, 30, 100);
            assert_in_range(run(&s) - 99, 30, 32);
        }
        hx_scheduler_free(&s);
    }
}

static void twins_read_their_prompt_once(void **state) {
    (void)state;
    for (fake_kind kind = 0; kind < FAKE_KINDS; kind++) {
        hx_scheduler s = start(kind, 12, 8, ROOMY);
        add(&s, &texts[0], NULL, 0, 1000, 1);
        for (int i = 1; i < 8; i++) {
            add(&s, &texts[i], &texts[0], 700, 10, 1);
        }
        assert_in_range(run(&s), 1000 + 7 * 10, 1000 + 7 * (10 + PAGE));
        hx_scheduler_free(&s);
    }
}

static void a_long_conversation_keeps_its_system_prompt_and_spares_others(void **state) {
    (void)state;
    hx_scheduler s = start(FAKE_RECURRENT, 10, 1, ROOMY);
    add(&s, &texts[0], NULL, 0, 200, 1);
    add(&s, &texts[1], NULL, 0, 303, 1);
    run(&s);
    for (int turn = 0; turn < 20; turn++) {
        add(&s, &texts[1], &texts[1], texts[1].job.length, 70, 5);
        run(&s);
    }
    add(&s, &texts[0], &texts[0], 201, 9, 1);
    add(&s, &texts[1], &texts[1], 300, 10, 1);
    assert_int_equal(run(&s), 20);
    hx_scheduler_free(&s);
}

static void a_full_cache_delays_jobs_and_fails_none(void **state) {
    (void)state;
    for (int round = 0; round < 2 * FAKE_KINDS; round++) {
        hx_scheduler s = start(round % FAKE_KINDS, round < FAKE_KINDS ? 8 : 20, 8, FAKE_CONTEXT);
        memset(texts, 0, sizeof texts);
        for (int added = 0; added < 200; fake_step(&s)) {
            text *t = &texts[random_below(HX_COUNT_OF(texts))];
            const text *source = &texts[random_below(HX_COUNT_OF(texts))];
            if (t->done || !t->job.tokens) {
                assert_true(!t->done || t->outcome == HX_JOB_AT_LIMIT || t->job.cancelled);
                const int64_t shared = random_below(hx_min(source->job.length, 1500) + 1);
                add(&s, t, source, shared, 1 + random_below(200),
                    1 + random_below(added % 9 ? 300 : 2048));
                added++;
            } else if (random_below(400) == 0) {
                t->job.cancelled = true;
            }
            assert_true(s.counts.steps < 1000000);
        }
        run(&s);
        assert_true(s.counts.preemptions > 0);
        assert_true(hx_prefix_make_room(&s.cache, FAKE_CONTEXT, -1));
        hx_scheduler_free(&s);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_stops_at_an_end_token_or_its_limit),
        cmocka_unit_test(those_that_generate_come_first_and_may_widen_the_chunk),
        cmocka_unit_test(a_long_prompt_holds_up_nobody),
        cmocka_unit_test(cancelling_takes_one_step_and_touches_no_other_job),
        cmocka_unit_test(a_failed_step_fails_only_its_own_jobs),
        cmocka_unit_test(a_cancelled_step_keeps_what_the_engine_keeps),
        cmocka_unit_test(a_step_that_was_cancelled_for_another_job_runs_again),
        cmocka_unit_test(a_refused_step_is_tried_smaller),
        cmocka_unit_test(a_paused_job_makes_way_and_resumes_from_the_cache),
        cmocka_unit_test(each_token_that_is_asked_for_is_scored_once),
        cmocka_unit_test(each_turn_reads_only_what_is_new),
        cmocka_unit_test(twins_read_their_prompt_once),
        cmocka_unit_test(a_long_conversation_keeps_its_system_prompt_and_spares_others),
        cmocka_unit_test(a_full_cache_delays_jobs_and_fails_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
