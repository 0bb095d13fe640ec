/* Where experts go, without running any: the planner, the cache's policy and the break-even. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "engine/offload/state.h"
#include "fake_gpu.h"
#include "kernel/backend.h"
#include "kernel/random.h"
#include "placing.h"
#include "toy_model.h"

/* ---- The planner ---------------------------------------------------------------------------- */

enum { ALL = TOY_LAYERS * TOY_EXPERTS, MIB = 1 << 20 };

static hx_engine_args small_engine(void **state) {
    return (hx_engine_args){sizeof(hx_engine_args), *state,     fake_gpu_create(),
                            .context = 64,          .batch = 2, .stream_from = 2};
}

static int64_t total_of(hx_engine_info plan) {
    return plan.weight_bytes + plan.cache_bytes + plan.buffer_bytes + plan.reserve_bytes;
}

static void experts_fill_what_is_left_under_every_limit(void **state) {
    hx_engine_args args = small_engine(state);
    args.queue->driver_memory.taken = 3 * MIB;
    const hx_engine_info whole = plan_of(args);
    const int64_t expert = plan_of(with_gpu_experts(args, 0)).ram_bytes / ALL;
    assert_int_equal(whole.ram_experts, 0);
    for (int64_t limit = total_of(whole) - 1, last = ALL; last > 0; limit -= 100) {
        fake_gpu.capacity = 1 << 30;
        args.gpu_memory = limit;
        const hx_engine_info capped = plan_of(args);
        assert_int_equal(capped.ram_experts, ALL);
        assert_int_equal(total_of(capped) + capped.spare_bytes, limit);
        assert_in_range(capped.spare_bytes, 0, expert + 1024);
        assert_int_equal(capped.gpu_expert_bytes, capped.gpu_experts * expert);

        fake_gpu.capacity = (size_t)(limit - args.queue->driver_memory.taken);
        args.gpu_memory = 0;
        last = plan_of(args).gpu_experts;
        assert_int_equal(last, capped.gpu_experts);
    }
    assert_int_equal(fake_gpu.most_used, 0);
    hx_queue_destroy(args.queue);
}

static void defaults_shrink_to_suit_a_small_card(void **state) {
    hx_engine_args args = {sizeof args, *state, fake_gpu_create(), .experts = HX_EXPERTS_CPU};
    const hx_engine_info roomy = plan_of(args);
    assert_true(roomy.context == 32768 && roomy.batch == 4096);

    args.gpu_memory = total_of(roomy) + roomy.cache_bytes / 2; /* the cache takes over half */
    assert_true(plan_of(args).context == 16384 && plan_of(args).batch == 4096);

    args.gpu_memory = total_of(roomy) - roomy.cache_bytes - roomy.buffer_bytes / 4;
    const hx_engine_info tight = plan_of(args);
    assert_true(tight.context == 2048 && tight.batch < 2048 && tight.spare_bytes >= 0);
    hx_queue_destroy(args.queue);
}

static void the_placement_can_be_forced(void **state) {
    hx_engine_args args = small_engine(state);
    args.experts = HX_EXPERTS_CPU;
    const hx_engine_info in_ram = plan_of(args);
    assert_true(in_ram.ram_experts == ALL && in_ram.gpu_experts == 0 && in_ram.stream_from == 2);

    args.experts = HX_EXPERTS_GPU;
    args.gpu_memory = total_of(plan_of(args)) - 1;
    hx_engine *engine = NULL;
    assert_int_equal(plan_of(args).ram_experts, 0);
    assert_int_equal(hx_engine_create(&args, &engine), HX_ERROR_MEMORY);
    assert_non_null(strstr(hx_last_error(), "`gpu_memory` allows 1 MiB; use `experts` auto"));
    assert_int_equal(fake_gpu.most_used, 0);
    hx_queue_destroy(args.queue);
}

static void a_cap_too_low_for_the_rest_is_refused(void **state) {
    hx_engine_args args = small_engine(state);
    hx_engine *engine = NULL;
    args.gpu_memory = 1000;
    assert_true(plan_of(args).spare_bytes < 0);
    assert_int_equal(hx_engine_create(&args, &engine), HX_ERROR_MEMORY);
    assert_non_null(strstr(hx_last_error(), "use `device` cpu"));
    assert_int_equal(fake_gpu.most_used, 0);
    hx_queue_destroy(args.queue);
}

static void bad_placements_are_refused(void **state) {
    const hx_engine_args good = small_engine(state);
    hx_engine_args bad[] = {good, good, good, good};
    bad[0].experts = (hx_expert_placement)3;
    bad[1].gpu_memory = -1;
    bad[2].cpu_queue = good.queue;
    bad[3].stream_from = -1;
    for (size_t i = 0; i < HX_COUNT_OF(bad); i++) {
        hx_engine_info plan = {.size = sizeof plan};
        assert_int_equal(hx_engine_plan(&bad[i], &plan), HX_ERROR_ARGUMENT);
    }
    hx_queue_destroy(good.queue);
}

/* ---- The cache ------------------------------------------------------------------------------ */

enum { LAYERS = 5, EXPERTS = 64, TOP_K = 4, HOT = 8 };

/* Layer 1 is dense, and layer 3 has a size class to itself. */
typedef struct bookkeeping {
    hx_expert_cache cache;
    int32_t size_classes[LAYERS];
    int32_t slots[LAYERS * EXPERTS];
    float scores[LAYERS * EXPERTS];
    int64_t counts[LAYERS]; /* of each size class's slots */
    int64_t promotions;
    uint64_t draws;
} bookkeeping;

static void fill(bookkeeping *b, int64_t shared_slots, int64_t own_slots) {
    *b = (bookkeeping){
        .cache = {LAYERS, EXPERTS, b->size_classes, b->slots, .scores = b->scores},
        .size_classes = {0, HX_NO_SIZE_CLASS, 0, 3, 0},
        .counts = {shared_slots, 0, 0, own_slots},
    };
    memset(b->slots, HX_ABSENT, sizeof b->slots);
    hx_cache_fill_class(&b->cache, 0, shared_slots);
    hx_cache_fill_class(&b->cache, 3, own_slots);
}

/* Every slot is held by one expert of its size class, or awaits one. */
static void check_slots(const bookkeeping *b) {
    int holders[LAYERS][LAYERS * EXPERTS] = {{0}};
    for (int i = 0; i < LAYERS * EXPERTS; i++) {
        if (b->slots[i] != HX_ABSENT) {
            holders[b->size_classes[i / EXPERTS]][b->slots[i]]++;
        }
    }
    for (const hx_promotion *m = b->cache.promotions;
         m < b->cache.promotions + b->cache.promotion_count; m++) {
        assert_int_equal(b->slots[m->layer * EXPERTS + m->expert], HX_ABSENT);
        holders[b->size_classes[m->layer]][m->slot]++;
    }
    for (int i = 0; i < LAYERS * LAYERS * EXPERTS; i++) {
        const int size_class = i / (LAYERS * EXPERTS);
        const int slot = i % (LAYERS * EXPERTS);
        assert_int_equal(holders[size_class][slot], slot < b->counts[size_class]);
    }
}

/* Each layer picks evenly among `spreads[layer]` experts from `first` on. Gives the hit rate. */
static double decode(bookkeeping *b, int tokens, int first, const int spreads[LAYERS]) {
    int64_t picks = 0;
    int64_t misses = 0;
    for (int token = 0; token < tokens; token++) {
        hx_cache_end_promotions(&b->cache);
        hx_cache_start_promotions(&b->cache, LAYERS);
        b->promotions += b->cache.promotion_count;
        check_slots(b);
        hx_cache_age(&b->cache, 1);
        for (int layer = 0; layer < LAYERS; layer++) {
            int32_t ids[TOP_K];
            for (int k = 0; spreads[layer] > 0 && k < TOP_K; k++) {
                ids[k] = first + (int32_t)(hx_random_uniform(7, b->draws++) * spreads[layer]);
            }
            picks += spreads[layer] > 0 ? TOP_K : 0;
            misses += spreads[layer] > 0 ? hx_cache_note(&b->cache, layer, ids, 1, TOP_K) : 0;
        }
    }
    return 1 - (double)misses / (double)picks;
}

static void the_cache_learns_a_routing_and_then_rests(void **state) {
    (void)state;
    const int spreads[LAYERS] = {HOT, 0, HOT, HOT, HOT};
    bookkeeping b;
    fill(&b, (int64_t)3 * HOT, HOT);
    for (int first = 50; first > 0; first -= 20) {
        assert_true(decode(&b, 5, first, spreads) < 0.2);
        decode(&b, 500, first, spreads);
        b.promotions = 0;
        assert_true(decode(&b, 100, first, spreads) == 1);
        assert_int_equal(b.promotions, 0);
    }
}

static void slots_go_to_the_layers_that_need_them(void **state) {
    (void)state;
    const int spreads[LAYERS] = {2, 0, 2, 2, 20};
    bookkeeping b;
    fill(&b, 24, 2);
    decode(&b, 1000, 30, spreads);
    assert_true(decode(&b, 100, 30, spreads) == 1);
}

static void even_routing_costs_few_promotions(void **state) {
    (void)state;
    const int spreads[LAYERS] = {EXPERTS, 0, EXPERTS, EXPERTS, EXPERTS};
    bookkeeping b;
    fill(&b, 48, 16);
    const double hits = decode(&b, 1000, 0, spreads);
    assert_true(hits > 0.22 && hits < 0.28);
    assert_true((double)b.promotions <= (1 - hits) * 1000 * 4 * TOP_K / 16);
}

static void a_long_prompt_does_not_outweigh_its_reply(void **state) {
    (void)state;
    static int32_t ids[4096 * TOP_K];
    const int spreads[LAYERS] = {0, 0, 0, 2, 0};
    bookkeeping b;
    fill(&b, 0, 2);
    for (size_t i = 0; i < HX_COUNT_OF(ids); i++) {
        ids[i] = (int32_t)(i % 2);
    }
    hx_cache_note(&b.cache, 3, ids, 4096, TOP_K);
    decode(&b, 100, 40, spreads);
    assert_true(decode(&b, 10, 40, spreads) == 1);
}

/* ---- Costs ---------------------------------------------------------------------------------- */

static void streaming_starts_where_pcie_is_quicker(void **state) {
    (void)state;
    const hx_model_info model = {.experts = 128, .experts_used = 8};
    /* With all in use, 128 * (40 + 2 * (tokens / 16 - 1)) us pass 128 * 100 + 150 at 506 tokens. */
    hx_expert_costs costs = {100e-6, 0, {40e-6, 42e-6, 46e-6, 54e-6, 70e-6, 102e-6}, .count = 6};
    assert_int_equal(hx_break_even(&model, &costs, 128, 64, 4096), 506);
    assert_int_equal(hx_break_even(&model, &costs, 128, 64, 505), 0);

    /* Beyond the last group size, 70 us for 16 tokens reach 101.17 just below 370 tokens. */
    costs.count = 5;
    assert_int_equal(hx_break_even(&model, &costs, 128, 64, 4096), 370);

    /* A quick PCIe link still loses in decode, since its first upload is a guess. */
    costs.upload = 20e-6;
    assert_in_range(hx_break_even(&model, &costs, 128, 64, 4096), 5, 10);
}

static void sharing_starts_where_it_gains_on_the_cpu(void **state) {
    (void)state;
    const hx_model_info model = {.experts = 128, .experts_used = 8};
    hx_expert_costs costs = {60e-6, 60e-6, {40e-6, 42e-6, 46e-6, 54e-6, 60e-6}, 5, 24e-6};
    assert_int_equal(hx_break_even(&model, &costs, 128, 64, 4096), 9); /* up to 8, it fetches */
    assert_true(fabs(hx_cpu_share(&model, &costs, 256) - 0.5) < 1e-3);
    assert_true(hx_cpu_share(&model, &costs, 4096) == 0);

    /* Where the CPU alone draws all that RAM gives, sharing waits until arithmetic limits it. */
    costs.together = 40e-6;
    assert_in_range(hx_break_even(&model, &costs, 128, 64, 4096), 25, 64);
}

static void the_cpu_takes_the_experts_with_the_fewest_tokens(void **state) {
    (void)state;
    /* Expert 2 is in VRAM, and 5 is not picked. */
    const int32_t picks[] = {0, 0, 0, 0, 1, 2, 3, 3, 3, 4, 4};
    const hx_expert_costs costs = {.upload = 2, .cpu = {1}, .count = 1};
    const struct {
        int64_t guessed;
        bool is_wanted[6];
        int32_t ids[HX_COUNT_OF(picks)];
    } cases[] = {
        {0, {1, 0, 0, 1, 0, 0}, {-1, -1, -1, -1, 1, -1, -1, -1, -1, 4, 4}}, /* 3 s against 4 */
        {2, {1, 0, 0, 0, 0, 0}, {-1, -1, -1, -1, 1, -1, 3, 3, 3, 4, 4}},    /* 6 against 6 */
    };
    for (size_t i = 0; i < HX_COUNT_OF(cases); i++) {
        int32_t ids[HX_COUNT_OF(picks)];
        memcpy(ids, picks, sizeof ids);
        hx_sharing sharing = {6, (bool[]){1, 1, 0, 1, 1, 0}, (hx_ranked_expert[6]){{0}}, 1};
        assert_true(hx_take_cpu_share(&sharing, &costs, cases[i].guessed, ids, HX_COUNT_OF(ids)));
        assert_memory_equal(sharing.is_wanted, cases[i].is_wanted, sizeof cases[i].is_wanted);
        assert_memory_equal(ids, cases[i].ids, sizeof ids);
    }
}

static void a_guess_holds_the_highest_scores(void **state) {
    (void)state;
    hx_sharing sharing = {5, (bool[]){1, 1, 0, 1, 1}, (hx_ranked_expert[5]){{0}}, 1};
    hx_want_likeliest(&sharing, (float[]){3, 1, 9, 2, 4}, 0.5);
    assert_memory_equal(sharing.is_wanted, ((bool[]){1, 0, 0, 0, 1}), 5);
}

static void shares_settle_where_both_end_together(void **state) {
    (void)state;
    const hx_expert_costs costs = {.upload = 1, .cpu = {1}, .count = 1};
    bool is_wanted[EXPERTS];
    hx_sharing sharing = {EXPERTS, is_wanted, (hx_ranked_expert[EXPERTS]){{0}}, 1};
    int on_cpu = 0;
    for (int layer = 0; layer < 48; layer++) {
        int32_t ids[EXPERTS];
        for (int32_t expert = 0; expert < EXPERTS; expert++) {
            ids[expert] = expert;
            is_wanted[expert] = true;
        }
        hx_take_cpu_share(&sharing, &costs, 0, ids, EXPERTS);
        for (on_cpu = 0; ids[on_cpu] >= 0; on_cpu++) {
        }
        hx_note_outcome(&sharing, 3 * on_cpu > EXPERTS - on_cpu); /* it is three times slower */
    }
    assert_in_range(on_cpu, EXPERTS / 4 - 1, EXPERTS / 4 + 1);
}

static void the_gpu_fetches_what_it_can_finish_first(void **state) {
    (void)state;
    hx_expert_costs costs = {.fetch = 60e-6, .cpu = {40e-6}, .count = 1};
    /* Of 8, two take the GPU 25 + 120 us and leave the CPU 240. Three would take 205 and leave 200.
     */
    assert_int_equal(hx_count_to_fetch(&costs, 8), 2);
    assert_int_equal(hx_count_to_fetch(&costs, 3), 0);
    costs.fetch = 1e-9;
    assert_int_equal(hx_count_to_fetch(&costs, 8), 7);
    costs.fetch = 0;
    assert_int_equal(hx_count_to_fetch(&costs, 8), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(experts_fill_what_is_left_under_every_limit),
        cmocka_unit_test(defaults_shrink_to_suit_a_small_card),
        cmocka_unit_test(the_placement_can_be_forced),
        cmocka_unit_test(a_cap_too_low_for_the_rest_is_refused),
        cmocka_unit_test(bad_placements_are_refused),
        cmocka_unit_test(the_cache_learns_a_routing_and_then_rests),
        cmocka_unit_test(slots_go_to_the_layers_that_need_them),
        cmocka_unit_test(even_routing_costs_few_promotions),
        cmocka_unit_test(a_long_prompt_does_not_outweigh_its_reply),
        cmocka_unit_test(streaming_starts_where_pcie_is_quicker),
        cmocka_unit_test(sharing_starts_where_it_gains_on_the_cpu),
        cmocka_unit_test(the_cpu_takes_the_experts_with_the_fewest_tokens),
        cmocka_unit_test(a_guess_holds_the_highest_scores),
        cmocka_unit_test(shares_settle_where_both_end_together),
        cmocka_unit_test(the_gpu_fetches_what_it_can_finish_first),
    };
    return cmocka_run_group_tests(tests, toy_model_set_up, toy_model_tear_down);
}
