/* Speculative decoding: drafts of every kind change no result, and take the lengths that pay. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "fake_gpu.h"
#include "generate/generator.h"
#include "kernel/random.h"
#include "small_models.h"

enum { CONTEXT = 256, MOST_REPLY = 90, REQUESTS = 6, TOP = 2 };

/* ---- The same results ----------------------------------------------------------------------- */

typedef enum processor { CPU, FAKE_GPU, REAL_GPU } processor;

typedef struct setting {
    int kind;
    processor device;
    int64_t parallel;
    hx_draft_kind draft;
    const hx_model *draft_model;
    int64_t draft_tokens;
    hx_expert_placement experts;
    int64_t context; /* if given, every request has room for one of its own */
} setting;

/* It has no padding, so that it compares as bytes. */
typedef struct reply {
    int32_t count;
    int32_t finish;
    uint64_t text_hash;
    hx_logprob logprobs[MOST_REPLY][1 + TOP];
} reply;

typedef struct outcome {
    reply replies[REQUESTS];
    hx_generator_info info;
} outcome;

static hx_queue *open_queue(processor device) {
    hx_queue *queue = NULL;
    const hx_queue_args args = {sizeof args, device == CPU ? HX_DEVICE_CPU : HX_DEVICE_CUDA,
                                .threads = 1};
    if (device == FAKE_GPU) {
        return fake_gpu_create_on(NULL);
    }
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    return queue;
}

static hx_status create(setting s, hx_queue *queue, hx_generator **generator) {
    /* The cache is small enough that several requests preempt each other. */
    const hx_engine_args engine = {
        sizeof engine,
        small_models[s.kind],
        queue,
        .sequences = s.parallel == 1 ? 1 : 0,
        .context = s.context ? s.context : CONTEXT,
        .cache_tokens = s.context ? s.parallel * s.context : CONTEXT + HX_PAGE_TOKENS,
        .batch = 48,
        .exact = s.device != CPU,
        .experts = s.experts,
    };
    const hx_generator_args args = {sizeof args,
                                    &engine,
                                    s.parallel,
                                    .draft = s.draft,
                                    .draft_model = s.draft_model,
                                    .draft_tokens = s.draft_tokens};
    return hx_generator_create(&args, generator);
}

/* Random weights agree with nothing, but look-up is right where a few tokens are favoured, and any
 * model where the temperature is so high that the shared random numbers decide. */
static hx_request *submit(hx_generator *generator, int index) {
    static const double TEMPERATURES[REQUESTS] = {0, 400, 1, 1e4, 0.7, 2000};
    static const hx_token_bias FAVOURED[] = {{'a', 30}, {'b', 30}, {'c', 30}};
    static const int32_t STOP_TOKENS[] = {100, 101, 102, 103};
    int32_t prompt[CONTEXT];
    for (uint32_t i = 0; i < CONTEXT; i++) {
        prompt[i] = (int32_t)(hx_random_mix(i < 20 ? 0 : index, i) % VOCABULARY);
    }
    const hx_request_args args = {
        sizeof args,
        .tokens = prompt,
        .count = index == REQUESTS - 1 ? CONTEXT - 30 : 64 - index,
        .max_tokens = MOST_REPLY,
        .ignore_end = true,
        .stops = (const char *[]){"abcab", "ccba"},
        .stop_count = index == 4 ? 2 : 0,
        .stop_tokens = STOP_TOKENS,
        .stop_token_count = index == 3 ? HX_COUNT_OF(STOP_TOKENS) : 0,
        .min_tokens = index == 3 ? 21 : 0,
        .temperature = &TEMPERATURES[index],
        .top_p = &(double){1},
        .frequency_penalty = index == 2 ? 0.3 : 0,
        .seed = &(uint64_t){(uint64_t)index},
        .biases = FAVOURED,
        .bias_count = index == 2 || index == 4 ? HX_COUNT_OF(FAVOURED) : 0,
        .logprobs = true,
        .top_logprobs = TOP,
        .read_ahead = index == 1 ? 3 : 0,
        .regex = index == 5 ? "([^x]{3}~fixed text~)+" : NULL,
    };
    hx_request *request = NULL;
    assert_int_equal(hx_request_submit(generator, &args, &request), HX_OK);
    return request;
}

static void read_events(hx_request *request, reply *r) {
    hx_event event = {.size = sizeof event};
    do {
        assert_int_equal(hx_request_next(request, &event), HX_OK);
        if (event.kind == HX_EVENT_TOKEN) {
            assert_true(isfinite(event.logprobs->value) && event.logprobs->token == event.token);
            memcpy(r->logprobs[r->count++], event.logprobs, sizeof r->logprobs[0]);
        }
        for (size_t i = 0; event.kind == HX_EVENT_TEXT && i < event.length; i++) {
            r->text_hash = hx_random_mix(r->text_hash, (uint8_t)event.text[i]);
        }
        r->finish = (int32_t)event.finish;
    } while (event.kind != HX_EVENT_NONE && event.kind != HX_EVENT_DONE);
}

static void run(setting s, outcome *out) {
    hx_queue *queue = open_queue(s.device);
    hx_generator *generator = NULL;
    hx_request *requests[REQUESTS];
    assert_int_equal(create(s, queue, &generator), HX_OK);
    *out = (outcome){.info.size = sizeof out->info};
    for (int i = 0; i < REQUESTS; i++) {
        requests[i] = submit(generator, i);
    }
    for (int done = 0; done < REQUESTS; hx_generator_step(generator)) {
        done = 0;
        for (int i = 0; i < REQUESTS; i++) {
            read_events(requests[i], &out->replies[i]);
            done += out->replies[i].finish != 0;
        }
    }
    assert_int_equal(hx_generator_describe(generator, &out->info), HX_OK);
    for (int i = 0; i < REQUESTS; i++) {
        hx_request_destroy(requests[i]);
    }
    hx_generator_destroy(generator);
    hx_queue_destroy(queue);
}

static int64_t preemptions; /* in all runs with drafts */

static void assert_same_as(const outcome *plain, setting s, hx_draft_kind draft,
                           const hx_model *draft_model, int64_t draft_tokens) {
    outcome drafted;
    s.draft = draft;
    s.draft_model = draft_model;
    s.draft_tokens = draft_tokens;
    run(s, &drafted);
    assert_memory_equal(drafted.replies, plain->replies, sizeof plain->replies);
    if (draft != HX_DRAFT_AUTO) { /* whose lengths follow the clock */
        assert_in_range(drafted.info.accepted_tokens, 20, drafted.info.drafted_tokens - 5);
        preemptions += drafted.info.preemptions;
    }
}

static void check_every_draft(setting s) {
    outcome plain;
    s.draft = HX_DRAFT_NONE;
    run(s, &plain);
    assert_int_equal(plain.info.drafted_tokens, 0);
    const hx_model *assistant = s.kind == SHARED_KV ? small_models[ASSISTANT] : NULL;
    assert_same_as(&plain, s, HX_DRAFT_AUTO, assistant, 0);
    assert_same_as(&plain, s, HX_DRAFT_LOOKUP, NULL, 9);
    assert_same_as(&plain, s, HX_DRAFT_MODEL, small_models[(s.kind + 1) % KINDS], 4);
    if (assistant || small_models[s.kind]->head) {
        assert_same_as(&plain, s, HX_DRAFT_MTP, assistant, 3);
    }
}

static void check_every_cache(processor device) {
    for (int kind = 0; kind < KINDS; kind++) {
        check_every_draft((setting){kind, device, .parallel = 1});
        check_every_draft((setting){kind, device, .parallel = 4});
    }
}

static void drafts_change_no_result(void **state) {
    (void)state;
    check_every_cache(CPU);
    assert_true(preemptions >= KINDS);
}

static void nor_with_graphs_and_experts_in_ram(void **state) {
    (void)state;
    check_every_draft((setting){LATENT, FAKE_GPU, .parallel = 4, .experts = HX_EXPERTS_CPU});
    check_every_draft((setting){RECURRENT, FAKE_GPU, .parallel = 1});
}

static void nor_on_a_gpu_under_exact(void **state) {
    (void)state;
    if (!hx_tier_name(HX_DEVICE_CUDA, 0)) {
        print_message("there is no GPU\n");
        skip();
    }
    check_every_cache(REAL_GPU);
    check_every_draft((setting){LATENT, REAL_GPU, .parallel = 4, .experts = HX_EXPERTS_CPU});
}

/* ---- Drafts that must hold ------------------------------------------------------------------ */

static hx_acceptance learnt; /* by the latest of these runs */

static hx_generator_info run_one(setting s, hx_request_args args, double simulated_length) {
    hx_queue *queue = open_queue(s.device);
    hx_generator *generator = NULL;
    hx_request *request = NULL;
    hx_generator_info info = {.size = sizeof info};
    assert_int_equal(create(s, queue, &generator), HX_OK);
    generator->speculator.plan.follows_clock = false;
    generator->speculator.costs.pass_factor =
        0.3; /* the small heads are as large as their trunks */
    generator->speculator.simulated_length = simulated_length;
    args.size = sizeof args;
    args.tokens = args.tokens ? args.tokens : (int32_t[CONTEXT]){7, 8, 9};
    args.seed = &(uint64_t){1};
    args.ignore_end = !args.regex && !args.schema;
    assert_int_equal(hx_request_submit(generator, &args, &request), HX_OK);
    while (hx_generator_step(generator)) {
    }
    for (hx_event event = {.size = sizeof event}; event.kind != HX_EVENT_DONE;) {
        assert_int_equal(hx_request_next(request, &event), HX_OK);
    }
    learnt = generator->speculator.acceptance;
    assert_int_equal(hx_generator_describe(generator, &info), HX_OK);
    hx_request_destroy(request);
    hx_generator_destroy(generator);
    hx_queue_destroy(queue);
    return info;
}

static void a_model_accepts_all_its_own_drafts(void **state) {
    (void)state;
    for (int kind = 0; kind < KINDS; kind++) {
        const setting s = {kind, CPU, 1, HX_DRAFT_MODEL, small_models[kind], .draft_tokens = 4};
        const hx_generator_info info =
            run_one(s, (hx_request_args){.count = 3, .max_tokens = 201}, 0);
        assert_int_equal(info.drafted_tokens, 160);
        assert_int_equal(info.accepted_tokens, 160);
        assert_int_equal(info.steps, 41);
    }
}

static void forced_text_is_drafted(void **state) {
    (void)state;
    const hx_request_args args = {.count = 3, .regex = "[XY]0123456789ABCDEFGHIJKLMNOPQRS"};
    const hx_generator_info info = run_one((setting){PLAIN, CPU, .parallel = 1}, args, 0);
    assert_in_range(info.accepted_tokens, 20, 30);
    assert_int_equal(info.accepted_tokens, info.drafted_tokens);
}

static void drafts_carry_no_ban_past_min_tokens(void **state) {
    (void)state;
    const hx_request_args args = {.count = 3,
                                  .max_tokens = 40,
                                  .min_tokens = 8,
                                  .stop_tokens = (int32_t[]){'b'},
                                  .stop_token_count = 1,
                                  .biases = (hx_token_bias[]){{'a', 50}, {'b', 100}},
                                  .bias_count = 2};
    const hx_generator_info info =
        run_one((setting){PLAIN, CPU, 1, HX_DRAFT_LOOKUP, .draft_tokens = 15}, args, 0);
    assert_true(info.accepted_tokens > 0);
    assert_int_equal(info.fed_tokens, args.count + args.min_tokens);
}

/* The reply has 7 and 8. Look-up drafts the string for 8, whose masks pass the limit of steps. */
static void a_draft_with_costly_masks_fails_no_reply(void **state) {
    (void)state;
    enum { PATTERNS = 900 };
    static const char PROMPT[] = "[7,\"abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyz";
    static const hx_token_bias BANS[] = {
        {'"', -100}, {' ', -100}, {'\n', -100}, {'\t', -100}, {'\r', -100}};
    static char schema[64 * PATTERNS];
    char *end = stpcpy(schema, "{\"type\":\"array\",\"minItems\":2,\"maxItems\":2,"
                               "\"prefixItems\":[{\"const\":7},{\"anyOf\":[");
    for (int i = 0; i < PATTERNS; i++) {
        end += sprintf(end, "{\"type\":\"string\",\"pattern\":\"%d\",\"maxLength\":99},", i);
    }
    stpcpy(end, "{\"const\":8}]}]}");
    int32_t prompt[sizeof PROMPT - 1];
    for (size_t i = 0; i < HX_COUNT_OF(prompt); i++) {
        prompt[i] = (uint8_t)PROMPT[i];
    }
    const hx_request_args args = {.tokens = prompt,
                                  .count = HX_COUNT_OF(prompt),
                                  .schema = schema,
                                  .biases = BANS,
                                  .bias_count = HX_COUNT_OF(BANS)};
    const setting s = {PLAIN, CPU, 1, HX_DRAFT_LOOKUP, .draft_tokens = 40};
    const hx_generator_info info = run_one(s, args, 0);
    assert_true(info.drafted_tokens >= 40);
    assert_int_equal(info.fed_tokens,
                     run_one((setting){PLAIN, CPU, 1, .draft = HX_DRAFT_NONE}, args, 0).fed_tokens);
}

static void a_draft_model_reads_past_markers_that_it_lacks(void **state) {
    (void)state;
    const setting s = {
        PLAIN, CPU, 1, HX_DRAFT_MODEL, small_models[FEWER_TOKENS], .draft_tokens = 4};
    const hx_request_args args = {
        .tokens = (int32_t[]){7, VOCABULARY - 1, 9}, .count = 3, .max_tokens = 20};
    assert_true(run_one(s, args, 0).drafted_tokens >= 12);
}

static void a_draft_model_serves_as_many_texts_as_its_cache_holds(void **state) {
    (void)state;
    enum { TEXTS = 4, LONG_CONTEXT = 1024 };
    const setting s = {PLAIN,
                       CPU,
                       TEXTS,
                       HX_DRAFT_MODEL,
                       small_models[PLAIN],
                       .draft_tokens = 4,
                       .context = LONG_CONTEXT};
    hx_queue *queue = open_queue(CPU);
    hx_generator *generator = NULL;
    hx_request *requests[TEXTS];
    assert_int_equal(create(s, queue, &generator), HX_OK);
    for (int i = 0; i < TEXTS; i++) {
        const hx_request_args args = {sizeof args,        .tokens = (int32_t[LONG_CONTEXT]){i},
                                      .count = 800,       .max_tokens = 150,
                                      .ignore_end = true, .temperature = &(double){0}};
        assert_int_equal(hx_request_submit(generator, &args, &requests[i]), HX_OK);
    }
    while (hx_generator_step(generator)) {
    }
    assert_true(generator->scheduler.counts.drafts.accepted >= 300);
    for (int i = 0; i < TEXTS; i++) {
        hx_request_destroy(requests[i]);
    }
    hx_generator_destroy(generator);
    hx_queue_destroy(queue);
}

/* ---- Lengths -------------------------------------------------------------------------------- */

static void a_head_that_is_always_wrong_is_soon_left_alone(void **state) {
    (void)state;
    const hx_request_args args = {.count = 3, .max_tokens = 250};
    const setting s = {SHARED_KV, CPU, 1, HX_DRAFT_MTP, .draft_model = small_models[ASSISTANT]};
    const hx_generator_info wrong = run_one(s, args, 1);
    assert_int_equal(wrong.accepted_tokens, 0);
    assert_in_range(wrong.drafted_tokens, 1, 12);
}

static void so_is_one_whose_logits_are_no_numbers(void **state) {
    (void)state;
    const setting s = {SHARED_KV, CPU, 1, HX_DRAFT_MTP, small_models[ASSISTANT], .draft_tokens = 1};
    hx_model *head = small_models[ASSISTANT]->head;
    const float epsilon = head->epsilon;
    head->epsilon = NAN;
    const hx_generator_info info = run_one(s, (hx_request_args){.count = 3, .max_tokens = 50}, 0);
    head->epsilon = epsilon;
    assert_int_equal(info.drafted_tokens, 0);
    assert_true(learnt.rates[HX_FROM_WEIGHTS] < hx_usual_acceptance.rates[HX_FROM_WEIGHTS]);
}

static void simulated_rounds_have_the_mean_length(void **state) {
    (void)state;
    const setting s = {RECURRENT, CPU, 1, HX_DRAFT_MTP, .draft_tokens = 3};
    const hx_request_args args = {.count = 3, .max_tokens = 1 + 4 * 63};
    assert_in_range(run_one(s, args, 3.15).steps, 1 + 80, 1 + 81);
}

static hx_draft_costs costs_of(int64_t experts) {
    const hx_model model = {.info = {.dense_bytes = 1000,
                                     .expert_bytes = 1000 * experts,
                                     .experts = experts,
                                     .experts_used = 8}};
    return hx_estimate_draft_costs(&model, NULL, &(hx_engine_info){0}, false);
}

static int64_t length_for(const hx_draft_costs *costs, double rate) {
    hx_draft_offer offer = {HX_FROM_LOOKUP, .most = 15};
    for (int i = 0; i < offer.most; i++) {
        offer.chances[i] = pow(rate, i + 1);
    }
    hx_choose_draft_lengths(&offer, 1, offer.most, costs);
    return offer.length;
}

static void lengths_follow_acceptance_and_costs(void **state) {
    (void)state;
    hx_draft_costs dense = costs_of(0);
    const hx_draft_costs sparse = costs_of(256);
    assert_int_equal(length_for(&dense, 0.1), 0);
    assert_in_range(length_for(&dense, 0.6), 2, 4);
    assert_int_equal(length_for(&dense, 0.99), 15);
    assert_int_equal(length_for(&sparse, 0.6), 0);
    /* On a device where every token takes as long as the first, nothing pays. */
    for (int step = 0; step < 200; step++) {
        const int64_t tokens = 1 + length_for(&dense, 0.6) * (step % 3 != 0);
        hx_time_step(&dense, 1, tokens, 0.01 * (double)tokens);
    }
    assert_int_equal(length_for(&dense, 0.6), 0);
}

static void look_up_resumes_a_copy_after_an_edit(void **state) {
    (void)state;
    int32_t text[64] = {5,  6,  70, 10, 11, 12, 13, 14, 15,
                        16, 17, 18, 19, 5,  6,  71, 72, 20,
                        21, 22, 23, 24, 25, 5,  6,  73, /* the copy */ 10,
                        11, 12, 13, 14, 15, 16, 17, 18, 99,
                        5,  6};
    hx_prompt_lookup lookup;
    assert_true(hx_lookup_init(&lookup, HX_COUNT_OF(text)));
    for (int64_t length = 26; length <= 38; length++) {
        hx_lookup_follow(&lookup, text, length);
    }
    hx_lookup_draft(&lookup, text, 3);
    assert_memory_equal(text + 38, ((int32_t[]){71, 72, 20}), 3 * sizeof *text);
    hx_lookup_free(&lookup);
}

/* ---- Refusals ------------------------------------------------------------------------------- */

static void assert_refused(setting s, hx_queue *queue, const char *words) {
    hx_generator *generator = NULL;
    assert_int_not_equal(create(s, queue, &generator), HX_OK);
    if (!strstr(hx_last_error(), words)) {
        fail_msg("%s", hx_last_error());
    }
}

static void drafts_that_cannot_serve_are_refused_by_name(void **state) {
    (void)state;
    hx_queue *cpu = open_queue(CPU);
    hx_model *const *models = small_models;
    assert_refused((setting){PLAIN, .draft = HX_DRAFT_MTP}, cpu, "has no multi-token prediction");
    assert_refused((setting){PLAIN, .draft = HX_DRAFT_MODEL}, cpu, "needs `draft_model`");
    assert_refused((setting){PLAIN, .draft_model = models[ASSISTANT]}, cpu, "head of a gemma4");
    assert_refused((setting){LATENT, .draft = HX_DRAFT_MTP, models[RECURRENT]}, cpu, "of a qwen35");
    assert_refused((setting){.kind = ASSISTANT}, cpu, "holds only a head");
    assert_refused((setting){PLAIN, .draft_tokens = HX_MAX_DRAFTS + 1}, cpu,
                   "`draft_tokens` is 65");
    hx_queue_destroy(cpu);
}

static void on_a_full_gpu_auto_does_without(void **state) {
    (void)state;
    hx_queue *gpu = open_queue(FAKE_GPU);
    hx_generator *generator = NULL;
    setting s = {RECURRENT, FAKE_GPU, 1, .draft = HX_DRAFT_NONE};
    assert_int_equal(create(s, gpu, &generator), HX_OK);
    const size_t needed = fake_gpu.capacity - (size_t)generator->plan.spare_bytes;
    hx_generator_destroy(generator);
    fake_gpu.capacity = needed;
    s.draft = HX_DRAFT_AUTO;
    assert_int_equal(create(s, gpu, &generator), HX_OK);
    assert_int_equal(generator->speculator.plan.kind, HX_DRAFT_NONE);
    hx_generator_destroy(generator);
    s.draft_model = small_models[PLAIN];
    assert_refused(s, gpu, "`draft_model` needs");
    hx_queue_destroy(gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_change_no_result),
        cmocka_unit_test(nor_with_graphs_and_experts_in_ram),
        cmocka_unit_test(nor_on_a_gpu_under_exact),
        cmocka_unit_test(a_model_accepts_all_its_own_drafts),
        cmocka_unit_test(forced_text_is_drafted),
        cmocka_unit_test(drafts_carry_no_ban_past_min_tokens),
        cmocka_unit_test(a_draft_with_costly_masks_fails_no_reply),
        cmocka_unit_test(a_draft_model_reads_past_markers_that_it_lacks),
        cmocka_unit_test(a_draft_model_serves_as_many_texts_as_its_cache_holds),
        cmocka_unit_test(a_head_that_is_always_wrong_is_soon_left_alone),
        cmocka_unit_test(so_is_one_whose_logits_are_no_numbers),
        cmocka_unit_test(simulated_rounds_have_the_mean_length),
        cmocka_unit_test(lengths_follow_acceptance_and_costs),
        cmocka_unit_test(look_up_resumes_a_copy_after_an_edit),
        cmocka_unit_test(drafts_that_cannot_serve_are_refused_by_name),
        cmocka_unit_test(on_a_full_gpu_auto_does_without),
    };
    return cmocka_run_group_tests(tests, small_models_set_up, small_models_tear_down);
}
