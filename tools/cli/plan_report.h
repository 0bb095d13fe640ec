/* Tells where an engine's memory goes. */
#ifndef HX_CLI_PLAN_REPORT_H
#define HX_CLI_PLAN_REPORT_H

#include <stdio.h>

#include "base/units.h"
#include "engine/plan.h"

/* Every part, a line each. */
void hx_print_plan(FILE *stream, const hx_memory_plan *plan);

/* What a user should know before the wait for the weights: nothing, on a CPU with enough RAM. */
void hx_announce_plan(FILE *stream, const hx_memory_plan *plan);

#endif
