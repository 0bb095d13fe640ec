/* The measurements of `hexpert bench`. */
#ifndef HX_CLI_TIMING_H
#define HX_CLI_TIMING_H

#include "cli/session.h"
#include "model/profile.h"

/* Prefill feeds `tokens` to one sequence. Decode samples `tokens` for each of `sequences`. */
typedef struct hx_timing {
    bool decode;
    int64_t tokens;
    int64_t depth; /* how many tokens each sequence holds beforehand */
    int64_t sequences;
    bool profiled;        /* adds a run that times each stage */
    double accept_length; /* if not 0, the simulated mean of the tokens that a round yields */

    double rate;      /* tokens a second over all sequences: the mean of the runs */
    double deviation; /* their standard deviation */
    double bytes_per_token;
    int64_t picks; /* these two as in hx_engine_info, in the last run */
    int64_t hits;
    double tokens_per_step; /* of a sequence, in the last run of a generator */
    hx_profile_table stages;
} hx_timing;

/* Fills in the second half of `timing`, from `runs` runs after one to warm up. */
hx_status hx_time_model(const hx_session *session, int64_t runs, hx_timing *timing);

/* One run through the session's generator, with its drafts. Gives the tokens a second. */
hx_status hx_time_requests(const hx_session *session, int64_t run, hx_timing *timing, double *rate);

/* How many bytes a second the device can read from its memory. */
hx_status hx_measure_bandwidth(const hx_session *session, double *bandwidth);

#endif
