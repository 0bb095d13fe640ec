/* One run of the harness: which cases and tiers it covers, and its tally. */
#ifndef HX_HARNESS_SESSION_H
#define HX_HARNESS_SESSION_H

#include "hexpert/kernels.h"

enum { HX_MAX_TIERS = 8, HX_MAX_QUEUES = 4 };

/* How far a run has come. A crash or a lost GPU ends the process, and a new one goes on from here.
 */
typedef struct hx_progress {
    long cases;
    long passed;
    long failed;
    long restarts;
} hx_progress;

typedef struct hx_options {
    char **argv;
    hx_device device; /* HX_DEVICE_AUTO means each that is present */
    const char *tier;
    const char *filter;
    uint64_t seed;
    int32_t threads;    /* of the benchmarks */
    uint64_t teraflops; /* the most that the device can do, for their floors; 0 if not known */
    bool quick;
    bool bench;
    bool verbose;
    hx_progress resume;
} hx_options;

typedef struct hx_tier {
    const char *name;
    bool is_reference;
    int queue_count;
    hx_queue *queues[HX_MAX_QUEUES]; /* on the CPU, with different numbers of threads */
} hx_tier;

typedef struct hx_session {
    const hx_options *options;
    hx_device device;
    hx_queue *reference;
    hx_tier tiers[HX_MAX_TIERS];
    int tier_count;
} hx_session;

/* Opens the chosen tiers of a device, which may be none. */
void hx_session_open(hx_session *session, const hx_options *options, hx_device device);
void hx_session_close(hx_session *session);

bool hx_options_match(const hx_options *options, const char *name);

/* Starts the tally, and arranges to go on after a case that crashes or hangs. */
void hx_tally_begin(const hx_options *options);

/* Counts a case, and tells whether it is still to be run. */
bool hx_tally_next_case(const char *name);

/* Names the run that complaints and crashes are about. */
void hx_tally_enter(const hx_queue *queue);

/* Prints why the current run fails, unless the case has said enough. */
void hx_complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Counts the case on one tier, as failed if there was a complaint. */
void hx_tally_verdict(void);

bool hx_tally_has_complaints(void);

/* Counts a failure, and goes on with the next case in a new process. */
_Noreturn void hx_tally_restart(void);

/* Prints the totals and gives the exit status. */
int hx_tally_end(void);

/* The families of cases. */
void hx_check_closed_forms(const hx_session *session);
void hx_check_matmul(const hx_session *session);
void hx_check_moe(const hx_session *session);
void hx_check_attention(const hx_session *session);
void hx_check_chain(const hx_session *session);
void hx_check_fused_layers(const hx_session *session);
void hx_check_delta_net(const hx_session *session);
void hx_check_indexer(const hx_session *session);
void hx_check_streams(const hx_session *session);
void hx_check_message_gates(const hx_session *session);
void hx_check_short_convs(const hx_session *session);
void hx_check_rope(const hx_session *session);
void hx_check_rope_attention(const hx_session *session);
void hx_check_sampling(const hx_session *session);
void hx_check_small_operations(const hx_session *session);

#endif
