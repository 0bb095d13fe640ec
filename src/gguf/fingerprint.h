/* Tells two model files apart without reading them through. */
#ifndef HX_GGUF_FINGERPRINT_H
#define HX_GGUF_FINGERPRINT_H

#include "gguf/gguf.h"

/* A hash of the first shard's header and of a sample of every tensor, in which fine-tunes of one
 * model differ. It guards against mistakes, and not against forgery or damage. */
uint64_t hx_gguf_fingerprint(const hx_gguf *file);

#endif
