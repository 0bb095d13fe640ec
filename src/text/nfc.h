/* Unicode normalization form C. */
#ifndef HX_TEXT_NFC_H
#define HX_TEXT_NFC_H

#include "gguf/gguf.h"
#include "text/buffer.h"

/* Replaces valid UTF-8 `text` by its normal form, which may lie in `buffer`. */
hx_status hx_normalize(hx_gguf_text *text, hx_text_buffer *buffer);

#endif
