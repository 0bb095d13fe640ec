/* Turns a folder of Hugging Face safetensors into a GGUF file, or makes one up from a shape. */
#ifndef HX_CONVERT_CONVERT_H
#define HX_CONVERT_CONVERT_H

#include "hexpert/kernels.h"

#define HX_CONVERT_MIXES "f32|f16|bf16|q8_0|q4_k_m"
#define HX_SYNTH_MIXES                                                                             \
    HX_CONVERT_MIXES "|q4_0|q4_1|q5_0|q5_1|q2_k|q3_k|q4_k|q5_k|q6_k|q2_0|mxfp4|iq4_nl|iq4_xs|iq3_" \
                     "s|iq3_xxs|iq2_s|iq2_xs|iq2_xxs|iq1_m|iq1_s|nvfp4|f8_e4m3"

typedef struct hx_convert_options {
    /* A name from the lists above, in either case. NULL keeps the checkpoint's own types when
     * converting, and means "q4_k_m" for a made-up model. */
    const char *mix;
    int32_t threads; /* 0 takes all that may be used */
    /* Optional. Called on the caller's thread with the tensor bytes written so far; the last call
     * has done == total. */
    void (*progress)(void *context, int64_t done, int64_t total);
    void *progress_context;
} hx_convert_options;

/* Nothing is left at `out_path` unless it succeeds. */
hx_status hx_convert(const char *folder, const char *out_path, const hx_convert_options *options);

/* Writes random weights in the shape of a real model, with all its layers if `layers` is 0. The
 * same arguments give the same file. */
hx_status hx_synthesize(const char *shape, int64_t layers, bool with_head, const char *out_path,
                        const hx_convert_options *options);

/* The shapes' names; NULL ends the list. */
const char *hx_shape_name(size_t index);

#endif
