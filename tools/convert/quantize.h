/* Encodes weights, searching for the scales that lose least. */
#ifndef HX_CONVERT_QUANTIZE_H
#define HX_CONVERT_QUANTIZE_H

#include "hexpert/kernels.h"

/* Takes the types of the converter's mixes: F32, F16, BF16, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K.
 * For all but F32 and BF16, the values must be within float16's range. */
void hx_quantize(hx_type type, const float *values, void *blocks, int64_t count);

#endif
