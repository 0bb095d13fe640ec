#include "format/format.h"

#define DESCRIBE(NAME, name, values) {HX_##NAME, #NAME, values, sizeof(hx_block_##name)},
const hx_format hx_formats[] = {HX_FORMATS(DESCRIBE)};
const size_t hx_format_count = HX_COUNT_OF(hx_formats);

const hx_format *hx_format_of(hx_type type) {
    for (size_t i = 0; i < hx_format_count; i++) {
        if (hx_formats[i].type == type) {
            return &hx_formats[i];
        }
    }
    return NULL;
}

const char *hx_type_name(hx_type type) {
    const hx_format *format = hx_format_of(type);
    return format ? format->name : NULL;
}

int64_t hx_type_bytes(hx_type type, int64_t count) {
    const hx_format *format = hx_format_of(type);
    int64_t bytes = 0;
    if (!format || count < 0 || count % format->block_values != 0 ||
        __builtin_mul_overflow(count / format->block_values, format->block_bytes, &bytes)) {
        return -1;
    }
    return bytes;
}
