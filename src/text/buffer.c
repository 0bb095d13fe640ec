#include "text/buffer.h"

#include <stdlib.h>

hx_status hx_text_reserve(hx_text_buffer *buffer, size_t bytes) {
    if (buffer->data && bytes <= buffer->capacity) {
        return HX_OK;
    }
    const size_t capacity = bytes + bytes / 2 + 256;
    void *data = realloc(buffer->data, capacity);
    if (!data) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while tokenizing; pass less text at once");
    }
    *buffer = (hx_text_buffer){data, capacity};
    return HX_OK;
}
