/* A quick check of every operation against the reference, for cards that nobody has tested. It is
 * there to catch kernels that are plainly wrong. The harness holds them to their rounding. */
#ifndef HX_KERNEL_SELF_CHECK_SELF_CHECK_H
#define HX_KERNEL_SELF_CHECK_SELF_CHECK_H

#include "base/status.h"

HX_BEGIN_C

/* The most that a value may be off, as a share of the largest in its output. */
#define HX_SELF_CHECK_TOLERANCE 0.05

/* Is told each case's error, in those terms. A wrong integer, or NaN, makes it infinite. */
typedef void hx_case_listener(const char *name, double error);

/* Fails with the name of the first case that differs. With a listener, it goes on past that. The
 * queue must have no workspace. */
hx_status hx_self_check(hx_queue *queue, hx_case_listener *listener);

/* hx_self_check, unless that card and tier have passed before in this process. */
hx_status hx_self_check_once(hx_queue *queue);

/* Lets `work` allocate and wait even while the caller captures a graph on a stream of its own. */
hx_status hx_cuda_outside_capture(hx_status (*work)(hx_queue *), hx_queue *queue);

/* hx_queue_create, without the check that an untried card gets. */
hx_status hx_queue_create_unchecked(const hx_queue_args *args, hx_queue **queue);

/* A GPU's architecture and driver and its tier's features, for a report. Empty on the CPU. */
const char *hx_queue_details(const hx_queue *queue);

HX_END_C

#endif
