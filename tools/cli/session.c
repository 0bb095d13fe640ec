#include "cli/session.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/spin.h"
#include "cli/plan_report.h"
#include "engine/engine.h"
#include "generate/generator.h"
#include "hub/resolve.h"
#include "kernel/self_check/self_check.h"

static const hx_device DEVICES[] = {HX_DEVICE_AUTO, HX_DEVICE_CPU, HX_DEVICE_CUDA};

hx_option hx_model_option(hx_session *session, bool required) {
    return (hx_option){
        .name = "MODEL",
        .help = "a GGUF file, a folder of safetensors, or owner/name[:quant] on Hugging Face",
        .required = required,
        .text = &session->model_name,
    };
}

/* Without a model there is nothing to share. */
static hx_status serve_as_rank(hx_session *session) {
    if (!session->model_name) {
        return HX_OK;
    }
    HX_TRY(hx_session_open(session));
    const hx_engine_args args = hx_session_engine_args(session, 0);
    return hx_serve_as_rank(&session->job->ranks, &args);
}

static void join_any_job(hx_session *session) {
    hx_status status = hx_join_job(session->rank_timeout, &session->job);
    if (status == HX_OK && (!session->job || session->job->ranks.rank == 0)) {
        return;
    }
    status = status == HX_OK ? serve_as_rank(session) : status;
    hx_session_close(session);
    exit(hx_exit_status(status));
}

void hx_session_parse(hx_session *session, const hx_call *call, const hx_option *own) {
    const hx_option common[] = {
        {"--device", .value = "auto|cpu|cuda", .choice = &session->device,
         .help = "where to run (default: CUDA if there is a GPU)"},
        {"--gpus", .value = "N,...", .integers = &session->gpus, .max = 1023,
         .help = "the cards to divide the layers over (default: the first, or all if need be)"},
        {"--threads", 't', "N", .integer = &session->threads, .min = 1, .max = 1024,
         .help = "CPU threads (default: one for each core that helps)"},
        {"--ctx", .value = "N", .integer = &session->context, .min = 1, .max = 1 << 24,
         .help = "tokens of context (default: what the command needs)"},
        {"--kv", .value = "f16|q8_0|q4_0", .choice = &session->cache,
         .help = "format of the cached keys and values (default f16)"},
        {"--batch", .value = "N", .integer = &session->batch, .min = 1, .max = 1 << 16,
         .help = "tokens per step (default: 512 on the CPU, 4096 on CUDA)"},
        {"--gpu-memory", .value = "SIZE", .bytes = &session->gpu_memory,
         .help = "the most to take of each card, such as 8G (default: all that is free)"},
        {"--ram", .value = "SIZE", .bytes = &session->ram,
         .help = "the most to take; experts past it stay on the disk (default: all that is free)"},
        {"--experts", .value = "auto|cpu|gpu", .choice = &session->experts,
         .help = "where they live (default: on the GPU as far as they fit)"},
        {"--stream-from", .value = "N", .integer = &session->stream_from, .min = 1, .max = 1 << 30,
         .help = "steps of N tokens copy weights in RAM to the GPU (default: automatic)"},
        {"--cpu-tier", .value = "NAME", .text = &session->cpu_tier,
         .help = "force a tier of CPU kernels; `hexpert info` lists them"},
        {"--cuda-tier", .value = "NAME", .text = &session->cuda_tier,
         .help = "force a tier of CUDA kernels"},
        {"--exact", .flag = &session->exact,
         .help = "give a token the same bits in any batch; slower on CUDA"},
        {"--no-graphs", .flag = &session->no_graphs,
         .help = "launch CUDA kernels one by one, as profilers prefer"},
        {"--rank-timeout", .value = "SECONDS", .integer = &session->rank_timeout, .min = 1,
         .max = 86400, .help = "under mpirun, how long a rank may be silent (default 60)"},
        {0},
    };
    session->rank_timeout = 60;
    hx_parse_options(call, own, common);
    if (session->gpus.count > HX_MAX_QUEUES) {
        hx_usage_error(call, "--gpus takes at most %d cards", HX_MAX_QUEUES);
    }
    if (session->gpus.count > 0 && DEVICES[session->device] == HX_DEVICE_CPU) {
        hx_usage_error(call, "--gpus can't be used with --device cpu");
    }
    join_any_job(session);
}

/* Under `--device auto`, naming a tier for one device alone picks that device, and so does asking
 * for all experts on the GPU, or naming cards. */
static hx_device chosen_device(const hx_session *session) {
    const bool wants_gpu =
        session->cuda_tier || session->gpus.count || session->experts == HX_EXPERTS_GPU;
    if (DEVICES[session->device] != HX_DEVICE_AUTO || (!session->cpu_tier && !wants_gpu)) {
        return DEVICES[session->device];
    }
    if (session->cpu_tier && wants_gpu) {
        return hx_tier_name(HX_DEVICE_CUDA, 0) ? HX_DEVICE_CUDA : HX_DEVICE_CPU;
    }
    return wants_gpu ? HX_DEVICE_CUDA : HX_DEVICE_CPU;
}

static hx_status open_queue(const hx_session *session, hx_device device, int64_t card,
                            hx_queue **queue) {
    const hx_queue_args args = {
        .size = sizeof args,
        .device = device,
        .gpu_index = (int32_t)card,
        .threads =
            session->threads || !session->job ? (int32_t)session->threads : session->job->threads,
        .tier = device == HX_DEVICE_CUDA ? session->cuda_tier : session->cpu_tier,
    };
    return session->skips_self_check ? hx_queue_create_unchecked(&args, queue)
                                     : hx_queue_create(&args, queue);
}

/* The ranks of a machine take its cards, or those of --gpus, in order. */
static int64_t card_of_rank(const hx_session *session, int32_t local_rank) {
    const hx_integers gpus = session->gpus;
    return gpus.count > 0 ? gpus.values[local_rank % gpus.count] : local_rank;
}

static hx_status open_device_of_rank(hx_session *session) {
    hx_ranks *ranks = &session->job->ranks;
    const int64_t card = card_of_rank(session, session->job->local_rank);
    HX_TRY(open_queue(session, chosen_device(session), card, &session->queue));
    for (int32_t other = 0; other < ranks->on_machine; other++) {
        ranks->on_device +=
            !hx_queue_is_gpu(session->queue) || card_of_rank(session, other) == card;
    }
    return HX_OK;
}

static hx_status open_devices(hx_session *session) {
    const hx_integers gpus = session->gpus;
    for (; session->earlier_gpu_count < gpus.count - 1; session->earlier_gpu_count++) {
        const int64_t i = session->earlier_gpu_count;
        HX_TRY(open_queue(session, HX_DEVICE_CUDA, gpus.values[i], &session->earlier_gpus[i]));
    }
    return open_queue(session, chosen_device(session), gpus.count ? gpus.values[gpus.count - 1] : 0,
                      &session->queue);
}

static hx_status meet_ranks(hx_session *session) {
    const hx_engine_args args = hx_session_engine_args(session, 0);
    session->job->has_met = true;
    return hx_meet_ranks(&session->job->ranks, &args);
}

hx_status hx_session_open(hx_session *session) {
    HX_TRY(session->job ? open_device_of_rank(session) : open_devices(session));
    session->processor.size = sizeof session->processor;
    HX_TRY(hx_queue_describe(session->queue, &session->processor));
    if (session->processor.gpu_failure) {
        fprintf(stderr, "warning: running on the CPU: %s\n", session->processor.gpu_failure);
        if (strstr(session->processor.gpu_failure, "self-check")) {
            fputs("note: `hexpert info --check` prints the details, for a bug report\n", stderr);
        }
    }
    if (session->processor.device != HX_DEVICE_CPU) {
        HX_TRY(open_queue(session, HX_DEVICE_CPU, 0, &session->cpu_queue));
    }
    if (!session->model_name) {
        return HX_OK;
    }
    char *path = NULL;
    HX_TRY(hx_resolve_model(session->model_name, &path));
    const hx_status status = hx_model_open(path, &session->model);
    free(path);
    HX_TRY(status);
    HX_TRY(hx_check_trunk(session->model));
    HX_TRY(session->job && session->job->ranks.rank == 0 ? meet_ranks(session) : HX_OK);
    session->shape.size = sizeof session->shape;
    return hx_model_describe(session->model, &session->shape);
}

hx_engine_args hx_session_engine_args(const hx_session *session, int64_t context) {
    static const hx_type CACHES[] = {HX_F16, HX_Q8_0, HX_Q4_0};
    return (hx_engine_args){
        .size = sizeof(hx_engine_args),
        .model = session->model,
        .queue = session->queue,
        .context = session->context ? session->context : context,
        .cache_type = CACHES[session->cache],
        .batch = session->batch,
        .no_graphs = session->no_graphs,
        .exact = session->exact,
        .experts = (hx_expert_placement)session->experts,
        .gpu_memory = session->gpu_memory,
        .ram = session->ram,
        .cpu_queue = session->cpu_queue,
        .stream_from = session->stream_from,
        .earlier_queues = session->earlier_gpus,
        .earlier_queue_count = session->earlier_gpu_count,
    };
}

/* Opening a card takes some of its memory, so the others are left alone until they are needed. */
static hx_status add_gpus_if_needed(hx_session *session, hx_engine_args *args) {
    bool is_enough = session->job || session->gpus.count > 0;
    HX_TRY(is_enough ? HX_OK : hx_one_queue_suffices(args, &is_enough));
    for (int64_t card = 1; !is_enough && card < HX_MAX_QUEUES; card++) {
        hx_queue **queue = &session->earlier_gpus[session->earlier_gpu_count];
        const hx_status status = open_queue(session, HX_DEVICE_CUDA, card, queue);
        if (status == HX_ERROR_ARGUMENT) {
            break; /* there are no more */
        }
        if (status == HX_OK && hx_check_added_gpu(*queue) == HX_OK) {
            args->earlier_queue_count = ++session->earlier_gpu_count;
        } else {
            fprintf(stderr, "note: GPU %d is left out: %s\n", (int)card, hx_last_error());
            hx_queue_destroy(*queue);
        }
    }
    return HX_OK;
}

static const hx_ranks *ranks_of(const hx_session *session) {
    return session->job ? &session->job->ranks : NULL;
}

hx_status hx_session_plan(hx_session *session, hx_engine_args args, hx_memory_plan *plan) {
    HX_TRY(add_gpus_if_needed(session, &args));
    return hx_plan_memory(&args, (hx_engine_extras){.ranks = ranks_of(session)}, plan);
}

static void report_start(const hx_session *session) {
    if (session->plan.stream_from > 0) {
        fprintf(stderr, "  streamed    to the GPU in steps of %" PRId64 " tokens or more\n",
                session->plan.stream_from);
    }
    if (session->plan.cache_type == HX_Q4_0) {
        fputs("note: a q4_0 cache makes some models much worse; `hexpert perplexity --kv q4_0 "
              "--against-kv f16` measures it\n",
              stderr);
    }
    if (session->plan.context > session->shape.context) {
        fprintf(stderr,
                "warning: the context of %" PRId64 " tokens is beyond the %" PRId64
                " that the model was trained for\n",
                session->plan.context, session->shape.context);
    }
}

hx_status hx_session_start(hx_session *session, hx_engine_args args) {
    hx_memory_plan plan;
    HX_TRY(hx_session_plan(session, args, &plan));
    hx_announce_plan(stderr, &plan);
    HX_TRY(hx_engine_build(&plan, &session->engine));
    session->plan.size = sizeof session->plan;
    HX_TRY(hx_engine_describe(session->engine, &session->plan));
    report_start(session);
    return HX_OK;
}

hx_status hx_session_start_generator(hx_session *session, hx_engine_args engine,
                                     hx_generator_args args) {
    hx_generator_plan plan;
    args.size = sizeof args;
    args.engine = &engine;
    HX_TRY(hx_open_drafts(&session->drafts, session->model_name, session->model, &args));
    HX_TRY(add_gpus_if_needed(session, &engine));
    HX_TRY(hx_plan_generator(&args, ranks_of(session), &plan));
    hx_announce_plan(stderr, &plan.engine);
    HX_TRY(hx_generator_build(&plan, &session->generator));
    session->plan = session->generator->plan;
    report_start(session);
    return HX_OK;
}

hx_status hx_session_feed(const hx_session *session, hx_feed feed) {
    const int64_t total = hx_sequence_length(session->engine, feed.sequence) + feed.count;
    if (total > session->plan.context) {
        return HX_FAIL(HX_ERROR_FULL,
                       "%" PRId64 " tokens don't fit the context of %" PRId64
                       "; use a larger --ctx",
                       total, session->plan.context);
    }
    feed.size = sizeof feed;
    for (int64_t done = 0; done < feed.count; done += session->plan.batch) {
        hx_feed part = feed;
        part.tokens += done;
        part.count = hx_min(feed.count - done, session->plan.batch);
        const int64_t later = feed.count - done - part.count;
        part.logit_rows = hx_min(hx_max(feed.logit_rows - later, 0), part.count);
        part.sampled = later == 0 ? feed.sampled : NULL;
        HX_TRY(hx_engine_step(session->engine, &part, 1));
    }
    return HX_OK;
}

void hx_session_close(hx_session *session) {
    hx_generator_destroy(session->generator);
    hx_engine_destroy(session->engine);
    hx_model_close(session->drafts.model);
    hx_model_close(session->model);
    hx_queue_destroy(session->cpu_queue);
    hx_queue_destroy(session->queue);
    for (int64_t i = 0; i < session->earlier_gpu_count; i++) {
        hx_queue_destroy(session->earlier_gpus[i]);
    }
    free(session->gpus.values);
}

hx_status hx_session_tokenize(const hx_session *session, const char *text, const char *path,
                              bool parse_control, int32_t **tokens, int64_t *count) {
    char *contents = NULL;
    size_t length = text ? strlen(text) : 0;
    if (!text) {
        HX_TRY(hx_read_text_file(path, &contents, &length));
    }
    const hx_tokenize_args args = {
        .size = sizeof args,
        .text = text ? text : contents,
        .length = length,
        .parse_control = parse_control,
    };
    const hx_status status = hx_tokenize(session->model, &args, tokens, count);
    free(contents);
    return status;
}

hx_status hx_check_sampled(int32_t token) {
    if (token < 0) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the model's logits are not numbers; its weights may be damaged");
    }
    return HX_OK;
}

double hx_seconds(void) {
    return (double)hx_nanoseconds() * 1e-9;
}
