/* Engines whose GPU holds a chosen number of experts. */
#ifndef HX_TESTS_PLACING_H
#define HX_TESTS_PLACING_H

#include "hexpert/engine.h"

/* Gives the arguments with the smallest cap under which at least `experts` are on the GPU, and it
 * streams if they ask for that. With 0, the placement is HX_EXPERTS_CPU. */
hx_engine_args with_gpu_experts(hx_engine_args args, int64_t experts);

/* Replaces the measured costs by those of a PCIe link that is quicker than the CPU, or far slower.
 */
void set_fetching(hx_engine *engine, bool pays);

/* Replaces them by those of a CPU that takes `cpu_over_upload` times as long as PCIe. */
void set_sharing(hx_engine *engine, double cpu_over_upload);

/* These fail the test if they fail. */
hx_engine_info plan_of(hx_engine_args args);
hx_engine_info info_of(const hx_engine *engine);

#endif
