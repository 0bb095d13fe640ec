/* The engine's side of `hexpert bench --profile`. */
#ifndef HX_ENGINE_PROFILING_H
#define HX_ENGINE_PROFILING_H

#include "hexpert/engine.h"
#include "model/profile.h"

/* Has every step add its stages to `profile`, until this is called with NULL. The device runs such
 * a step as it does any other, but the host takes longer over it. */
void hx_engine_set_profile(hx_engine *engine, hx_profile *profile);

#endif
