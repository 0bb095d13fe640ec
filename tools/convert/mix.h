/* A mix says which type each tensor of a model gets. */
#ifndef HX_CONVERT_MIX_H
#define HX_CONVERT_MIX_H

#include "convert/blueprint.h"

typedef struct hx_mix {
    const char *name;
    hx_type type;       /* of most matrices */
    uint32_t file_type; /* llama.cpp's number for it, in general.file_type */
    bool is_graded;     /* the matrices that matter most get a finer type */
} hx_mix;

/* `names` lists the mixes that the caller can make, as HX_CONVERT_MIXES does. */
hx_status hx_mix_find(const char *name, const char *names, const hx_mix **mix);

/* The first whose usual type this is. */
const hx_mix *hx_mix_of(hx_type type);

hx_type hx_mix_type(const hx_mix *mix, const hx_blueprint *model, const hx_file_tensor *tensor);

#endif
