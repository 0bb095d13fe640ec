/* Estimates the workspace that a stage's steps will need. */
#ifndef HX_ENGINE_WORKSPACE_H
#define HX_ENGINE_WORKSPACE_H

#include "engine/stage_plan.h"

/* The most that a sample of the possible steps needs. It allocates nothing on the device. */
hx_status hx_estimate_workspace(const hx_stage_plan *plan, const hx_model *part, int64_t *bytes);

#endif
