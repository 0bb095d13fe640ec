/* From a request's arguments to the scheduler's job. */
#ifndef HX_GENERATE_SETTINGS_H
#define HX_GENERATE_SETTINGS_H

#include "generate/generator.h"

/* Checks the arguments, and fills all that a zeroed job's owner does but the callbacks. The job
 * gets copies of the arrays; free it also after a failure. */
hx_status hx_job_init(hx_job *job, const hx_generator *generator, const hx_request_args *args);
void hx_job_free(hx_job *job);

/* A new array with `room` for more than it copies. NULL only if there is no memory. */
void *hx_copy_of(const void *items, int64_t count, int64_t room, size_t item_bytes);

#endif
