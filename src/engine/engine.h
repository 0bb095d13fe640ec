/* What the generator and the program need of an engine beyond hexpert/engine.h. */
#ifndef HX_ENGINE_ENGINE_H
#define HX_ENGINE_ENGINE_H

#include "engine/plan.h"

/* hx_engine_create, from a plan that has been made already. */
hx_status hx_engine_build(const hx_memory_plan *plan, hx_engine **engine);

/* Has every step add its times to `profile`, until this is called with NULL. The device runs such
 * a step as it does any other, but the host takes longer over it. */
void hx_engine_set_profile(hx_engine *engine, hx_profile *profile);

#endif
