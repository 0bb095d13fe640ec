/* What the commands that run a model share: their options, and opening the device and the model. */
#ifndef HX_CLI_SESSION_H
#define HX_CLI_SESSION_H

#include "cli/drafts.h"
#include "cli/job.h"
#include "engine/plan.h"

/* Start it zeroed, and close it whatever happens. */
typedef struct hx_session {
    const char *model_name;
    int device;
    int cache;
    int64_t threads;
    int64_t context;
    int64_t batch;
    const char *cpu_tier;
    const char *cuda_tier;
    bool no_graphs;
    bool exact;
    int experts;
    int64_t gpu_memory;
    int64_t ram;
    int64_t stream_from;
    hx_integers gpus;
    int64_t rank_timeout;
    bool skips_self_check;   /* for `info`, which runs it itself */
    hx_draft_options drafts; /* of the commands that generate */

    hx_mpi_job *job; /* under mpirun */
    hx_queue *queue;
    hx_queue *earlier_gpus[HX_MAX_QUEUES - 1];
    int64_t earlier_gpu_count;
    hx_queue *cpu_queue; /* beside a GPU's */
    hx_queue_info processor;
    hx_model *model;
    hx_model_info shape;
    hx_engine *engine; /* this or the next */
    hx_generator *generator;
    hx_engine_info plan;
} hx_session;

/* The MODEL argument, for a command's own table. */
hx_option hx_model_option(hx_session *session, bool required);

/* Parses a command's own options along with the common ones. Under mpirun, only rank 0 returns:
 * the others run their stages, and exit. */
void hx_session_parse(hx_session *session, const hx_call *call, const hx_option *own);

/* Opens the device, and the model if one was named. */
hx_status hx_session_open(hx_session *session);

/* What the options ask of an engine. `context` holds unless --ctx was given. */
hx_engine_args hx_session_engine_args(const hx_session *session, int64_t context);

/* Plans an engine, on more GPUs if it needs them. */
hx_status hx_session_plan(hx_session *session, hx_engine_args args, hx_memory_plan *plan);

/* Each prints the plan, and then loads the model. */
hx_status hx_session_start(hx_session *session, hx_engine_args args);
hx_status hx_session_start_generator(hx_session *session, hx_engine_args engine,
                                     hx_generator_args args);

/* Runs a feed of any length, in as many steps as it takes. */
hx_status hx_session_feed(const hx_session *session, hx_feed feed);

void hx_session_close(hx_session *session);

/* Tokenizes `text`, or without it the file at `path`. The caller frees `tokens`. */
hx_status hx_session_tokenize(const hx_session *session, const char *text, const char *path,
                              bool parse_control, int32_t **tokens, int64_t *count);

/* Fails if sampling found no token. */
hx_status hx_check_sampled(int32_t token);

/* From a monotonic clock. */
double hx_seconds(void);

#endif
