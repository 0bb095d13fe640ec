/* The constants of the file format, which the reader and the writer share. */
#ifndef HX_GGUF_LAYOUT_H
#define HX_GGUF_LAYOUT_H

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "GGUF fields are copied as they lie");

#define HX_GGUF_MAGIC "GGUF"

enum { HX_GGUF_MAGIC_BYTES = 4, HX_GGUF_DEFAULT_ALIGNMENT = 32 };

typedef enum hx_gguf_value_type {
    HX_GGUF_U8,
    HX_GGUF_I8,
    HX_GGUF_U16,
    HX_GGUF_I16,
    HX_GGUF_U32,
    HX_GGUF_I32,
    HX_GGUF_F32,
    HX_GGUF_BOOL,
    HX_GGUF_STRING,
    HX_GGUF_ARRAY,
    HX_GGUF_U64,
    HX_GGUF_I64,
    HX_GGUF_F64,
    HX_GGUF_VALUE_TYPE_COUNT,
} hx_gguf_value_type;

/* The bytes of one value; for a string, of its length field. */
static inline unsigned hx_gguf_value_bytes(hx_gguf_value_type type) {
    static const unsigned char bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};
    return bytes[type];
}

#endif
