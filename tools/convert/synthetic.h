/* The parts of a made-up model. */
#ifndef HX_CONVERT_SYNTHETIC_H
#define HX_CONVERT_SYNTHETIC_H

#include "convert/blueprint.h"
#include "convert/convert.h"

/* NULL if no shape has that name. */
const hx_blueprint *hx_shape_find(const char *name);

/* hx_synthesize, for any dimensions. */
hx_status hx_synthesize_blueprint(const hx_blueprint *model, const char *name, const char *out_path,
                                  const hx_convert_options *options);

/* Fills `blocks` with `count` random values of mean 0 and the given standard deviation. `scratch`
 * has room for `count` floats, and `blocks` for as many bytes as that. */
void hx_random_blocks(hx_type type, uint64_t seed, float deviation, int64_t count, float *scratch,
                      void *blocks);

/* Adds the keys of a byte-level BPE tokenizer with `size` tokens. */
hx_status hx_put_synthetic_vocabulary(int64_t size, hx_gguf_writer *writer);

#endif
