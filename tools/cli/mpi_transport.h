/* Messages between the ranks of a job, through Open MPI. A thread exchanges heartbeats meanwhile,
 * and ends the process, and with it the job, if a rank falls silent. */
#ifndef HX_CLI_MPI_TRANSPORT_H
#define HX_CLI_MPI_TRANSPORT_H

#include "engine/ranks.h"

/* Loads MPI, and gives `ranks` its transport. It needs their `rank`, `count` and `host`. */
hx_status hx_mpi_start(hx_ranks *ranks, int64_t timeout_seconds);

/* Returns once all ranks have called it. */
void hx_mpi_finish(void);

#endif
