/* Reads a Hugging Face config.json. */
#ifndef HX_CONVERT_CONFIG_H
#define HX_CONVERT_CONFIG_H

#include "convert/blueprint.h"
#include "convert/folder.h"

/* Refuses, by name, a setting that a GGUF file of the architecture can't express, and a model that
 * the loader would refuse. */
hx_status hx_config_read(const json_t *config, hx_blueprint *model);

#endif
