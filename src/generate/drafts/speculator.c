#include "generate/drafts/speculator.h"

#include <stdlib.h>

#include "base/spin.h"

hx_status hx_speculator_init(hx_speculator *speculator, const hx_generator_plan *plan,
                             hx_scheduler *scheduler) {
    const hx_engine_args *engine = &plan->engine.args;
    const hx_model *draft_model = plan->draft_engine.args.model;
    const bool is_on_gpu = hx_plan_has_gpu(&plan->engine) && plan->engine.info.cpu_layers == 0;
    *speculator = (hx_speculator){
        .plan = plan->drafts,
        .scheduler = scheduler,
        .acceptance = hx_usual_acceptance,
        .costs = hx_estimate_draft_costs(engine->model,
                                         draft_model ? draft_model : plan->engine.extras.head,
                                         &plan->engine.info, is_on_gpu),
        .offers = calloc((size_t)scheduler->parallel, sizeof(hx_draft_offer)),
        .texts = calloc((size_t)scheduler->parallel, sizeof(hx_drafting)),
    };
    if (!speculator->offers || !speculator->texts) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a generator");
    }
    return draft_model ? hx_draft_model_init(&speculator->draft_model, &plan->draft_engine,
                                             engine->model->info.vocabulary)
                       : HX_OK;
}

void hx_speculator_free(hx_speculator *speculator) {
    hx_draft_model_free(&speculator->draft_model);
    free(speculator->offers);
    free(speculator->texts);
}

/* ---- Offers --------------------------------------------------------------------------------- */

/* Look-up's guess is checked against every token, drafted or not, so its rates cost nothing. */
static void follow_text(hx_speculator *speculator, hx_job *job) {
    hx_prompt_lookup *lookup = &job->lookup;
    if (!job->has_drafted) {
        job->has_drafted = true;
        job->acceptance = speculator->acceptance;
        if (speculator->plan.looks_up && hx_lookup_init(lookup, job->limit)) {
            hx_lookup_follow(lookup, job->tokens, job->length);
        }
    }
    while (lookup->length > 0 && lookup->length < job->length) {
        if (lookup->source > 0) {
            hx_note_draft(&job->acceptance, &speculator->acceptance,
                          hx_lookup_source(lookup->matched),
                          job->tokens[lookup->source] == job->tokens[lookup->length]);
        }
        hx_lookup_follow(lookup, job->tokens, lookup->length + 1);
    }
}

static void make_offer(hx_draft_offer *offer, const hx_job *job, hx_draft_source source,
                       int64_t most) {
    double chance = 1;
    offer->source = source;
    offer->most = most;
    for (int64_t i = 0; i < most; i++) {
        const bool is_match = source >= HX_FROM_LOOKUP;
        chance *=
            job->acceptance.rates[is_match ? hx_lookup_source(job->lookup.matched + i) : source];
        offer->chances[i] = chance;
    }
}

static bool claim_weights(const hx_speculator *speculator, hx_draft_load *load, int64_t length) {
    return speculator->plan.kind == HX_DRAFT_MODEL
               ? hx_draft_model_takes(&speculator->draft_model, load, length)
               : speculator->plan.kind == HX_DRAFT_MTP;
}

/* What a constraint forces comes first, and then the source that is likelier to be right. */
static void offer_drafts(hx_speculator *speculator, hx_job *job, hx_draft_load *load,
                         hx_draft_offer *offer) {
    const int64_t most = hx_min(job->draft_room, speculator->plan.most);
    follow_text(speculator, job);
    const int64_t forced = job->is_masked ? job->draft_forced(job, most) : 0;
    const double *rates = job->acceptance.rates;
    const hx_draft_source match = hx_lookup_source(job->lookup.matched);
    const bool has_match =
        job->lookup.source > 0 || (job->lookup.length > 0 && speculator->simulated_length > 0);
    if (forced > 0) {
        make_offer(offer, job, HX_FROM_CONSTRAINT, forced);
    } else if ((!has_match || rates[HX_FROM_WEIGHTS] > rates[match]) &&
               claim_weights(speculator, load, job->length + most)) {
        make_offer(offer, job, HX_FROM_WEIGHTS, most);
    } else {
        make_offer(offer, job, match, has_match ? most : 0);
    }
}

/* ---- Before the step ------------------------------------------------------------------------ */

static void choose_lengths(hx_speculator *speculator) {
    hx_scheduler *s = speculator->scheduler;
    hx_draft_load load = {0};
    for (int64_t i = 0; i < s->feed_count; i++) {
        offer_drafts(speculator, s->fed[i], &load, &speculator->offers[i]);
    }
    hx_choose_draft_lengths(speculator->offers, s->feed_count,
                            hx_min(speculator->plan.budget, s->most_tokens - s->feed_count),
                            speculator->plan.is_fixed ? NULL : &speculator->costs);
    for (int64_t i = 0; i < s->feed_count; i++) {
        hx_scheduler_set_drafts(s, i, speculator->offers[i].length);
    }
    const bool fit = hx_scheduler_fits(s);
    for (int64_t i = 0; i < s->feed_count && !fit; i++) {
        hx_scheduler_set_drafts(s, i, 0);
    }
}

static bool draws_on_weights(const hx_speculator *speculator, int64_t feed) {
    return speculator->offers[feed].source == HX_FROM_WEIGHTS &&
           speculator->scheduler->feeds[feed].draft_count > 0;
}

static void draft_from_weights(hx_speculator *speculator) {
    hx_scheduler *s = speculator->scheduler;
    hx_drafting *texts = speculator->texts;
    const int64_t start = hx_nanoseconds();
    if (speculator->plan.kind == HX_DRAFT_MODEL) {
        hx_draft_model_draft(&speculator->draft_model, texts, speculator->text_count);
    } else {
        hx_engine_draft(s->cache.runner.engine, texts, speculator->text_count);
    }
    int64_t passes = 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        if (draws_on_weights(speculator, i)) {
            if (texts->count == 0 && speculator->plan.kind == HX_DRAFT_MTP) { /* it is broken */
                hx_note_draft(&s->fed[i]->acceptance, &speculator->acceptance, HX_FROM_WEIGHTS,
                              false);
            }
            passes = hx_max(passes, texts->count);
            hx_scheduler_set_drafts(s, i, texts++->count);
        }
    }
    speculator->pass_seconds =
        passes > 0 ? (double)(hx_nanoseconds() - start) * 1e-9 / (double)passes : 0;
}

static void write_drafts(hx_speculator *speculator) {
    hx_scheduler *s = speculator->scheduler;
    speculator->text_count = 0;
    speculator->pass_seconds = 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        hx_job *job = s->fed[i];
        const hx_feed *feed = &s->feeds[i];
        if (draws_on_weights(speculator, i)) {
            speculator->texts[speculator->text_count++] =
                (hx_drafting){feed, job->tokens, job->length, feed->draft_count};
        } else if (speculator->offers[i].source >= HX_FROM_LOOKUP) {
            hx_lookup_draft(&job->lookup, job->tokens, feed->draft_count);
        }
    }
    if (speculator->text_count > 0) {
        draft_from_weights(speculator);
    }
}

/* A step that reads a prompt gets none: a prompt's token is a better use of the same time. */
void hx_add_drafts(hx_speculator *speculator) {
    const hx_scheduler *s = speculator->scheduler;
    speculator->is_generating = speculator->plan.kind != HX_DRAFT_NONE && s->feed_count > 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        speculator->is_generating &=
            s->feeds[i].count == 1 && s->feeds[i].sampled && s->feeds[i].history_length > 0;
    }
    if (speculator->is_generating) {
        choose_lengths(speculator);
        write_drafts(speculator);
        speculator->step_start = hx_nanoseconds();
    }
}

/* ---- After it ------------------------------------------------------------------------------- */

/* How many drafts are to hold in this round. */
static int64_t simulate_round(hx_speculator *speculator) {
    speculator->simulated_debt += speculator->simulated_length - 1;
    const int64_t held = (int64_t)speculator->simulated_debt;
    speculator->simulated_debt -= (double)held;
    return held;
}

static void overrule_draws(const hx_feed *feed, int64_t held) {
    for (int64_t i = 0; i < feed->draft_count; i++) {
        const int32_t draft = feed->tokens[1 + i];
        const int32_t other = feed->sampled[i] != draft ? feed->sampled[i] : !draft;
        feed->sampled[i] = i < held ? draft : other;
    }
}

static void note_drafts(hx_speculator *speculator, hx_job *job, const hx_feed *feed,
                        hx_draft_source source) {
    bool held = true;
    for (int64_t i = 0; i < feed->draft_count && held; i++) {
        held = feed->sampled[i] == feed->tokens[1 + i];
        hx_note_draft(&job->acceptance, &speculator->acceptance, source, held);
    }
    if (feed->draft_count == 0) {
        hx_note_unused(&job->acceptance, &speculator->acceptance, source);
    }
}

void hx_review_drafts(hx_speculator *speculator) {
    if (!speculator->is_generating) {
        return;
    }
    const hx_scheduler *s = speculator->scheduler;
    const double seconds = (double)(hx_nanoseconds() - speculator->step_start) * 1e-9;
    const int64_t held = speculator->simulated_length > 0 ? simulate_round(speculator) : -1;
    int64_t tokens = 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        if (held >= 0) {
            overrule_draws(&s->feeds[i], held);
        }
        if (speculator->offers[i].source < HX_FROM_LOOKUP) {
            note_drafts(speculator, s->fed[i], &s->feeds[i], speculator->offers[i].source);
        }
        tokens += s->feeds[i].count;
    }
    if (speculator->plan.follows_clock) {
        hx_time_step(&speculator->costs, s->feed_count, tokens, seconds);
    }
    if (speculator->plan.follows_clock && speculator->pass_seconds > 0) {
        hx_time_pass(&speculator->costs, speculator->text_count, speculator->pass_seconds);
    }
}
