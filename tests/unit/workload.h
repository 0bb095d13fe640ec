/* A fixed workload that reaches all of an engine, and a digest of every bit that it gives back. */
#ifndef HX_TESTS_WORKLOAD_H
#define HX_TESTS_WORKLOAD_H

#include "layouts.h"

/* The sizes that both need of an engine. */
hx_engine_args workload_args(const hx_model *model);

/* Ragged steps, with and without outputs and drafts, between copies and cuts of sequences. */
uint64_t digest_of_steps(const layout *l);

/* Requests that share prompts and run together, with drafts from a head if there is one, else from
 * look-up. `head_file` may be NULL. */
uint64_t digest_of_requests(const layout *l, const hx_model *head_file);

#endif
