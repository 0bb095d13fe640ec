/* Turns a folder of Hugging Face safetensors into a GGUF file, or makes one up from a shape. */
#ifndef HX_CONVERT_CONVERT_H
#define HX_CONVERT_CONVERT_H

#include "hexpert/kernels.h"

typedef struct hx_convert_options {
    /* "f32", "f16", "bf16", "q8_0" or "q4_k_m", in either case. NULL keeps the checkpoint's own
     * type when converting, and means "q4_k_m" for a made-up model. */
    const char *mix;
    int32_t threads; /* 0 takes all that may be used */
    /* Optional. Called on the caller's thread with the tensor bytes written so far; the last call
     * has done == total. */
    void (*progress)(void *context, int64_t done, int64_t total);
    void *progress_context;
} hx_convert_options;

/* Nothing is left at `out_path` unless it succeeds. */
hx_status hx_convert(const char *folder, const char *out_path, const hx_convert_options *options);

#endif
