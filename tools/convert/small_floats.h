/* Matrices that a checkpoint holds in FP8 or NVFP4, with their scales in tensors beside them. */
#ifndef HX_CONVERT_SMALL_FLOATS_H
#define HX_CONVERT_SMALL_FLOATS_H

#include "convert/safetensors.h"

enum { HX_NVFP4_RUN = 16 }; /* values that share a scale */

/* A value is its code, times the scale of its block, times the factor of its matrix. */
typedef struct hx_small_floats {
    hx_type type; /* F8_E4M3 or NVFP4; 0 for any other tensor */
    const hx_stored_tensor *codes;
    int64_t shape[3]; /* matrices, rows, columns */

    const hx_stored_tensor *block_scales; /* optional in FP8 */
    int64_t blocks[3];                    /* along each dimension */
    int64_t block_shape[3];

    const hx_stored_tensor *factors; /* optional with FP8's blocks: one, or one for each matrix */
    bool divides;                    /* they are reciprocals */
    const hx_stored_tensor *denominator; /* of all of them, or NULL */
} hx_small_floats;

/* Refuses a quantization_config whose weights would be read wrongly. */
hx_status hx_check_quantization(const json_t *config);

bool hx_holds_small_floats(const hx_stored_tensor *stored);

/* Finds the scales of such a tensor, whose values must have the given shape, the row length last.
 */
hx_status hx_find_small_floats(const hx_checkpoint *checkpoint, const hx_stored_tensor *codes,
                               int32_t dims, const int64_t *shape, hx_small_floats *found);

/* Reads `count` values from number `first` on, without the factor. `as_codes` gives whole numbers
 * instead: the byte of FP8, or NVFP4's code plus 16 times the byte of its scale. */
hx_status hx_read_small_floats(const hx_small_floats *from, bool as_codes, int64_t first,
                               int64_t count, float *values);

/* Of the matrix that holds value number `place`. */
hx_status hx_read_factor(const hx_small_floats *from, int64_t place, float *factor);

/* Turns those whole numbers into a file's blocks. */
void hx_pack_codes(hx_type type, const float *codes, int64_t count, void *blocks);

#endif
