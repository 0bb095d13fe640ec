/* hx_request_submit() in two halves, for a caller that has costly constraints compiled on another
 * thread. */
#ifndef HX_GENERATE_REQUEST_H
#define HX_GENERATE_REQUEST_H

#include "hexpert/generate.h"

/* Checks and copies the arguments. The generator knows nothing of the request yet. */
hx_status hx_request_create(hx_generator *generator, const hx_request_args *args,
                            hx_request **request);

/* Compiles its constraint, and queues it. A `brief` call does neither if that would take long.
 * After a failure, the request can only be destroyed. */
hx_status hx_request_start(hx_request *request, bool brief, bool *has_started);

#endif
