/* Estimates the workspace that an engine's steps will need. */
#ifndef HX_ENGINE_WORKSPACE_H
#define HX_ENGINE_WORKSPACE_H

#include "hexpert/engine.h"

/* The most that a sample of the possible steps needs. It allocates nothing on the device. */
hx_status hx_estimate_workspace(const hx_engine_args *args, const hx_engine_info *plan,
                                int64_t *bytes);

#endif
