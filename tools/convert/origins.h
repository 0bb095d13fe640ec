/* Where in a checkpoint each tensor of a blueprint comes from. */
#ifndef HX_CONVERT_ORIGINS_H
#define HX_CONVERT_ORIGINS_H

#include "convert/blueprint.h"
#include "convert/small_floats.h"

/* Looks for a Hugging Face name, also inside a multimodal model. NULL if it is absent. */
const hx_stored_tensor *hx_find_stored(const hx_checkpoint *checkpoint, const char *name);

/* Where a matrix stands in a stored tensor, counted in values. */
typedef struct hx_origin {
    const hx_stored_tensor *stored;
    const hx_stored_tensor *scales;      /* of MXFP4, whose codes are then in `stored` */
    const hx_stored_tensor *middle_rows; /* as in hx_source */
    hx_small_floats small;
    bool as_codes; /* the tensor keeps that type, so it is read as hx_read_small_floats says */
    int64_t first;
    int64_t column_step;
    int64_t row_step;
} hx_origin;

/* Finds one expert's matrix, or a whole plain tensor as expert 0, and checks its shape and type. */
hx_status hx_find_origin(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                         int64_t expert, hx_origin *origin);

/* The type in which a file can hold a matrix that is stored in small floats: theirs if that loses
 * nothing, else Q8_0. It is `otherwise` for any other tensor. */
hx_type hx_faithful_type(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor,
                         hx_type otherwise);

/* Checks that the checkpoint has all that the model needs, and no weights that would be lost. */
hx_status hx_check_origins(const hx_checkpoint *checkpoint, const hx_blueprint *model);

#endif
