#include "cli/mpi_transport.h"

#ifndef HX_MPI_LIBRARY

hx_status hx_mpi_start(hx_ranks *ranks, int64_t timeout_seconds) {
    (void)ranks;
    (void)timeout_seconds;
    return HX_FAIL(HX_ERROR_UNSUPPORTED,
                   "this build has no MPI support; install libopenmpi-dev and build it again");
}

void hx_mpi_finish(void) {}

#else

#include <dlfcn.h>
#include <limits.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/spin.h"
#include "hub/libraries.h"

enum { TAG_MESSAGE, TAG_HEARTBEAT };
enum { LEAST_SECONDS_TO_START = 60 };
enum { BEATS_A_SECOND = 4, SPIN_NANOSECONDS = 2000000, LONGEST_NAP_NANOSECONDS = 2000000 };

// clang-format off
#define MPI_FUNCTIONS(X) \
    X(init, MPI_Init_thread) X(finalize, MPI_Finalize) X(send, MPI_Isend) X(receive, MPI_Irecv) \
    X(test, MPI_Test) X(probe, MPI_Iprobe) X(free_request, MPI_Request_free)
// clang-format on

/* MPI's own failures end the job, which is its default. */
static struct {
    MPI_FUNCTIONS(HX_FUNCTION_POINTER)
    MPI_Comm world;
    MPI_Datatype byte;
} mpi;

typedef struct peer {
    MPI_Request beat; /* that is on its way there, or NULL */
    int64_t silence;  /* in beats, not by the clock, so that a whole job may be suspended */
} peer;

static const hx_ranks *job;

/* It covers every call of MPI between its start and its end, and the rest of these. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_running;
static int64_t timeout;
static peer peers[HX_MAX_QUEUES];

static hx_status load(void) {
#define ENTRY(field, name) {#name, &mpi.field},
    static const char *const NAMES[] = {"libmpi.so.40", HX_MPI_LIBRARY};
    static const hx_symbol SYMBOLS[] = {
        MPI_FUNCTIONS(ENTRY){"ompi_mpi_comm_world", &mpi.world}, {"ompi_mpi_byte", &mpi.byte}, {0}};
    return hx_load_library(NAMES, RTLD_NOW | RTLD_GLOBAL, "mpirun", "openmpi-bin", SYMBOLS);
}

/* ---- Messages ------------------------------------------------------------------------------- */

static void nap(int64_t nanoseconds) {
    nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

static bool has_ended(MPI_Request *request) {
    int ended = 0;
    pthread_mutex_lock(&lock);
    mpi.test(request, &ended, MPI_STATUS_IGNORE);
    pthread_mutex_unlock(&lock);
    return ended;
}

/* MPI_Wait would keep a core busy for as long as a server idles. Naps lengthen a wait by about 1%.
 */
static void await(MPI_Request *request) {
    const int64_t start = hx_nanoseconds();
    while (!has_ended(request)) {
        const int64_t waited = hx_nanoseconds() - start;
        if (waited < SPIN_NANOSECONDS) {
            sched_yield();
        } else {
            nap(hx_min(waited / 64, LONGEST_NAP_NANOSECONDS));
        }
    }
}

static hx_status send_message(int32_t to, const void *message, size_t bytes) {
    HX_REQUIRE(bytes <= INT_MAX,
               "a step's activations pass MPI's limit of 2 GiB; use a smaller `batch`");
    MPI_Request request = NULL;
    pthread_mutex_lock(&lock);
    mpi.send(message, (int)bytes, mpi.byte, to, TAG_MESSAGE, mpi.world, &request);
    pthread_mutex_unlock(&lock);
    await(&request);
    return HX_OK;
}

static hx_status receive_message(int32_t from, void *message, size_t capacity) {
    MPI_Request request = NULL;
    pthread_mutex_lock(&lock);
    mpi.receive(message, (int)hx_min((int64_t)capacity, INT_MAX), mpi.byte, from, TAG_MESSAGE,
                mpi.world, &request);
    pthread_mutex_unlock(&lock);
    await(&request);
    return HX_OK;
}

/* ---- Heartbeats ----------------------------------------------------------------------------- */

static void exchange_beats(int32_t rank) {
    peer *other = &peers[rank];
    int is_sent = !other->beat;
    if (other->beat) {
        mpi.test(&other->beat, &is_sent, MPI_STATUS_IGNORE);
    }
    if (is_sent) {
        mpi.send(NULL, 0, mpi.byte, rank, TAG_HEARTBEAT, mpi.world, &other->beat);
    }
    int has_come = 0;
    while (mpi.probe(rank, TAG_HEARTBEAT, mpi.world, &has_come, MPI_STATUS_IGNORE), has_come) {
        MPI_Request request = NULL;
        mpi.receive(NULL, 0, mpi.byte, rank, TAG_HEARTBEAT, mpi.world, &request);
        mpi.free_request(&request);
        other->silence = 0;
    }
}

/* While MPI starts or ends there are no heartbeats, so that gets longer. */
static int64_t patience(void) {
    return is_running ? timeout : hx_max(timeout, LEAST_SECONDS_TO_START);
}

static _Noreturn void give_up_on(int32_t rank) {
    char who[32] = "another rank";
    if (is_running) {
        snprintf(who, sizeof who, "rank %d", rank);
    }
    fprintf(stderr,
            "hexpert: %s has not answered rank %d on %s for %d s; if it is only slow, raise "
            "--rank-timeout\n",
            who, job->rank, job->host, (int)patience());
    _exit(EXIT_FAILURE);
}

/* Rank 0 watches all others, and they watch it. */
static void *watch(void *unused) {
    (void)unused;
    for (;;) {
        nap(1000000000 / BEATS_A_SECOND);
        pthread_mutex_lock(&lock);
        for (int32_t rank = job->rank == 0; rank < (job->rank == 0 ? job->count : 1); rank++) {
            if (is_running) {
                exchange_beats(rank);
            }
            if (peers[rank].silence++ > patience() * BEATS_A_SECOND) {
                give_up_on(rank);
            }
        }
        pthread_mutex_unlock(&lock);
    }
}

static hx_status start_watching(void) {
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error != 0) {
        return HX_FAIL(HX_ERROR_MEMORY, "could not start a thread: %s", strerror(error));
    }
    pthread_detach(thread);
    return HX_OK;
}

/* ---- Life ----------------------------------------------------------------------------------- */

static void set_running(bool running) {
    pthread_mutex_lock(&lock);
    is_running = running;
    for (peer *other = peers; other < peers + job->count; other++) {
        if (other->beat) {
            mpi.free_request(&other->beat);
        }
        *other = (peer){0};
    }
    pthread_mutex_unlock(&lock);
}

hx_status hx_mpi_start(hx_ranks *ranks, int64_t timeout_seconds) {
    int threads = 0;
    ranks->send = send_message;
    ranks->receive = receive_message;
    job = ranks;
    timeout = timeout_seconds;
    HX_TRY(load());
    HX_TRY(start_watching());
    mpi.init(NULL, NULL, MPI_THREAD_SERIALIZED, &threads);
    HX_REQUIRE(threads >= MPI_THREAD_SERIALIZED, "this Open MPI was built without threads");
    set_running(true);
    return HX_OK;
}

void hx_mpi_finish(void) {
    set_running(false);
    mpi.finalize();
}

#endif
