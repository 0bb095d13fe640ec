#include "cli/job.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/topology.h"
#include "cli/mpi_transport.h"

static hx_mpi_job own;
static char host[64];

static int32_t number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int32_t)hx_min(hx_max(strtol(text, NULL, 10), 0), INT32_MAX) : 0;
}

/* Unless it is told otherwise, mpirun binds each rank to one core, or to one socket. Open MPI 5
 * says neither whether it has nor whether it was told, so there one core is taken for that default.
 */
static int32_t take_share_of_cores(void) {
    const bool is_bound = getenv("OMPI_MCA_orte_bound_at_launch") ||
                          (getenv("PRTE_LAUNCHED") && hx_own_topology().cores == 1);
    const bool was_told =
        getenv("OMPI_MCA_hwloc_base_binding_policy") || getenv("OMPI_MCA_hwloc_base_cpu_set");
    if (is_bound && was_told) {
        return 0;
    }
    if (is_bound) {
        cpu_set_t all;
        memset(&all, 0xff, sizeof all);
        sched_setaffinity(0, sizeof all, &all);
    }
    return (int32_t)hx_max(hx_default_threads() / own.ranks.on_machine, 1);
}

hx_status hx_join_job(int64_t timeout_seconds, hx_mpi_job **job) {
    const int32_t count = number_in("OMPI_COMM_WORLD_SIZE");
    if (count <= 1) {
        return HX_OK;
    }
    gethostname(host, sizeof host - 1);
    own.ranks = (hx_ranks){
        .rank = number_in("OMPI_COMM_WORLD_RANK"),
        .count = count,
        .on_machine = (int32_t)hx_max(number_in("OMPI_COMM_WORLD_LOCAL_SIZE"), 1),
        .host = host,
    };
    HX_REQUIRE(count <= HX_MAX_QUEUES, "the job has %d ranks, and the limit is %d", count,
               HX_MAX_QUEUES);
    own.local_rank = number_in("OMPI_COMM_WORLD_LOCAL_RANK");
    own.threads = take_share_of_cores();
    *job = &own;
    return hx_mpi_start(&own.ranks, timeout_seconds);
}

hx_status hx_leave_job(void) {
    HX_TRY(own.has_met ? hx_dismiss_ranks(&own.ranks) : HX_OK);
    if (own.ranks.count > 1) {
        hx_mpi_finish();
    }
    return HX_OK;
}

void hx_name_rank_in_error(void) {
    if (own.ranks.rank > 0) {
        hx_set_error("rank %d on %s: %s", own.ranks.rank, host, hx_last_error());
    }
}
