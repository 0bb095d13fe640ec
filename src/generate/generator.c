/* The one generation loop: the scheduler plans a step, the engine runs it, and the scheduler hands
 * its tokens to the requests. */
#include "generate/generator.h"

#include <stdlib.h>

#include "engine/engine.h"
#include "kernel/logits.h"

static hx_status start(hx_generator *g, const hx_generator_plan *plan) {
    HX_TRY(hx_engine_build(&plan->engine, &g->engine));
    HX_TRY(hx_engine_describe(g->engine, &g->plan));
    g->cache_room = hx_cache_room(g->engine);
    const hx_runner runner = hx_runner_of(g->engine, &plan->engine);
    HX_TRY(hx_scheduler_init(&g->scheduler, &runner, plan->parallel, hx_chunk_for(plan, &g->plan)));
    const int64_t draws = g->scheduler.parallel + plan->drafts.budget;
    g->masks = calloc((size_t)(draws * hx_mask_words(g->model->info.vocabulary)), sizeof *g->masks);
    HX_TRY(g->masks ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for a generator"));
    return hx_speculator_init(&g->speculator, plan, &g->scheduler);
}

hx_status hx_generator_build(const hx_generator_plan *plan, hx_generator **generator) {
    hx_generator *created = malloc(sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a generator");
    }
    *created = (hx_generator){
        .model = plan->engine.args.model,
        .plan.size = sizeof created->plan,
        .grammars = {plan->engine.args.model, .lock = PTHREAD_MUTEX_INITIALIZER},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .step_ended = PTHREAD_COND_INITIALIZER,
    };
    const hx_status status = start(created, plan);
    if (status != HX_OK) {
        hx_generator_destroy(created);
        return status;
    }
    *generator = created;
    return HX_OK;
}

hx_status hx_generator_create(const hx_generator_args *args, hx_generator **generator) {
    hx_generator_plan plan;
    HX_REQUIRE(generator, "hx_generator_create needs somewhere to put the generator");
    *generator = NULL;
    HX_TRY(hx_plan_generator(args, NULL, &plan));
    return hx_generator_build(&plan, generator);
}

void hx_generator_destroy(hx_generator *generator) {
    if (!generator) {
        return;
    }
    if (hx_scheduler_has_work(&generator->scheduler)) {
        hx_scheduler_plan(&generator->scheduler); /* which frees the destroyed requests */
    }
    hx_speculator_free(&generator->speculator);
    hx_scheduler_free(&generator->scheduler);
    free(generator->masks);
    hx_grammar_cache_free(&generator->grammars);
    hx_engine_destroy(generator->engine);
    free(generator);
}

hx_status hx_generator_describe(hx_generator *generator, hx_generator_info *info) {
    HX_REQUIRE(generator, "the generator is NULL");
    const hx_scheduler *s = &generator->scheduler;
    pthread_mutex_lock(&generator->lock);
    const hx_generator_info own = {
        .engine = &generator->plan,
        .parallel = s->parallel,
        .chunk = s->chunk.tokens,
        .running = s->counts.running,
        .waiting = s->counts.waiting,
        .cache_room = generator->cache_room,
        .steps = s->counts.steps,
        .fed_tokens = s->counts.fed_tokens,
        .preemptions = s->counts.preemptions,
        .drafted_tokens = s->counts.drafts.drafted,
        .accepted_tokens = s->counts.drafts.accepted,
    };
    pthread_mutex_unlock(&generator->lock);
    return hx_write_result(info, &own, sizeof own, "hx_generator_info");
}

/* The masks are filled while the device runs the layers. */
static hx_status submit(hx_generator *g) {
    hx_scheduler *s = &g->scheduler;
    uint32_t *masks = g->masks;
    for (int64_t i = 0; i < s->feed_count; i++) {
        if (s->fed[i]->is_masked && s->feeds[i].sampled) {
            s->feeds[i].token_masks = masks;
            masks += (1 + s->feeds[i].draft_count) * hx_mask_words(g->model->info.vocabulary);
        }
    }
    HX_TRY(hx_engine_submit(g->engine, s->feeds, s->feed_count));
    for (int64_t i = 0; i < s->feed_count; i++) {
        const hx_feed *feed = &s->feeds[i];
        if (feed->token_masks) {
            s->fed[i]->fill_masks(s->fed[i], feed->draft_count, (uint32_t *)feed->token_masks);
        }
    }
    return HX_OK;
}

static void run_step(hx_generator *g) {
    hx_scheduler *s = &g->scheduler;
    hx_scheduler_plan(s);
    g->prefilling = s->feed_count == 1 && s->feeds[0].count > 1 ? s->fed[0] : NULL;
    pthread_mutex_unlock(&g->lock);
    hx_add_drafts(&g->speculator);
    const hx_status submitted = submit(g);
    const hx_status status = submitted == HX_OK ? hx_engine_collect(g->engine) : submitted;
    if (status == HX_OK) {
        hx_review_drafts(&g->speculator);
    }
    pthread_mutex_lock(&g->lock);
    g->prefilling = NULL;
    (submitted == HX_OK ? hx_scheduler_advance : hx_scheduler_refused)(s, status);
    g->cache_room = hx_cache_room(g->engine);
}

bool hx_generator_step(hx_generator *generator) {
    if (!generator) {
        return false;
    }
    pthread_mutex_lock(&generator->lock);
    const uint64_t ended = generator->steps_ended;
    if (!generator->is_stepping) {
        generator->is_stepping = true;
        run_step(generator);
        generator->is_stepping = false;
        generator->steps_ended++;
        pthread_cond_broadcast(&generator->step_ended);
    }
    while (generator->steps_ended == ended) {
        pthread_cond_wait(&generator->step_ended, &generator->lock);
    }
    const bool has_work = hx_scheduler_has_work(&generator->scheduler);
    pthread_mutex_unlock(&generator->lock);
    return has_work;
}
