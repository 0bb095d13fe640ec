/* The program as one rank of a job that mpirun has started. */
#ifndef HX_CLI_JOB_H
#define HX_CLI_JOB_H

#include "engine/ranks.h"

typedef struct hx_mpi_job {
    hx_ranks ranks;
    int32_t local_rank; /* among those on this machine */
    int32_t threads;    /* its share of the machine's, or 0 if it has been bound to some */
    bool has_met;       /* the other ranks, which then wait to be dismissed */
} hx_mpi_job;

/* Gives NULL unless there are several ranks. */
hx_status hx_join_job(int64_t timeout_seconds, hx_mpi_job **job);

/* After a success, and only then: a rank that exits without it has mpirun end all. Outside a job
 * it does nothing. */
hx_status hx_leave_job(void);

/* Adds the rank to the message of a failure, unless it is rank 0, which speaks for the job. */
void hx_name_rank_in_error(void);

#endif
