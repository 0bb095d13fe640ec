/* What is known of each element type, and its scalar decoder. */
#ifndef HX_FORMAT_FORMAT_H
#define HX_FORMAT_FORMAT_H

#include "base/common.h"
#include "format/blocks.h"
#include "hexpert/kernels.h"

HX_BEGIN_C

enum { HX_MAX_BLOCK_VALUES = 256 };

typedef struct hx_format {
    hx_type type;
    const char *name;
    int32_t block_values;
    int32_t block_bytes;
} hx_format;

extern const hx_format hx_formats[];
extern const size_t hx_format_count;

/* NULL for a number that is no supported type. */
HX_INTERNAL const hx_format *hx_format_of(hx_type type);

HX_SHARED bool hx_type_is_float(hx_type type) {
    return type == HX_F32 || type == HX_F16 || type == HX_BF16;
}

/* These span too few powers of two for a model's weights, so their tensors come with a scale. */
static inline bool hx_type_needs_scale(hx_type type) {
    return type == HX_NVFP4 || type == HX_F8_E4M3;
}

static inline bool hx_type_is_cacheable(hx_type type) {
    return type == HX_F16 || type == HX_BF16 || type == HX_Q8_0 || type == HX_Q4_0;
}

/* Decodes `count` values, a whole number of blocks. */
HX_INTERNAL void hx_decode(hx_type type, const void *blocks, float *values, int64_t count);

/* Encodes `count` values by plain rounding, in F8_E4M3 or a float or cacheable type. */
HX_INTERNAL void hx_encode(hx_type type, const float *values, void *blocks, int64_t count);

/* hx_encode, but Q4_0 tries several scales for each block, which takes 11% off the squared error of
 * normal values. Trial i maps the value of largest magnitude to this code, before clamping. */
void hx_encode_fitted(hx_type type, const float *values, void *blocks, int64_t count);
enum { HX_FIT_TRIALS = 8 };
HX_SHARED float hx_extreme_code(int trial) {
    return -7 - 0.25F * (float)trial;
}

/* Any bytes are a valid block of a quantized format, so made-up weights are random bytes with their
 * scale set by this. A `second` other than 0 goes to the offset or the scale of minimums, which the
 * format must have. */
void hx_set_block_scales(hx_type type, void *block, float scale, float second);

HX_END_C

#endif
