/* Memory that an encoder grows and reuses. */
#ifndef HX_TEXT_BUFFER_H
#define HX_TEXT_BUFFER_H

#include "base/status.h"

typedef struct hx_text_buffer {
    void *data;
    size_t capacity;
} hx_text_buffer;

/* Makes room for `bytes`, keeping what the buffer holds. */
hx_status hx_text_reserve(hx_text_buffer *buffer, size_t bytes);

#endif
