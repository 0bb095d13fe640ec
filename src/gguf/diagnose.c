/* Names what the reader can't read, so that the message can say what to do about it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/format.h"
#include "gguf/shard.h"

enum { SNIFFED_BYTES = 512 };

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

hx_status hx_gguf_refuse_foreign_file(hx_gguf_shard shard) {
    if (shard.size == 0) {
        return HX_FAIL(HX_ERROR_DATA, "the file is empty; download it again");
    }
    char head[SNIFFED_BYTES + 1] = "";
    memcpy(head, shard.bytes, shard.size < SNIFFED_BYTES ? shard.size : SNIFFED_BYTES);
    const char *text = head + strspn(head, " \t\r\n\xef\xbb\xbf");

    const char *size_line = strstr(text, "\nsize ");
    if (starts_with(text, "version https://git-lfs") && size_line) {
        return HX_FAIL(HX_ERROR_DATA,
                       "this is a Git LFS pointer of %zu bytes, not the model of %llu bytes; run "
                       "`git lfs pull`, or download the file itself",
                       shard.size, strtoull(size_line + strlen("\nsize "), NULL, 10));
    }
    if (text[0] == '<' && strcasestr(text, "html")) {
        return HX_FAIL(HX_ERROR_DATA,
                       "this is an HTML page of %zu bytes, not a GGUF model; download the file "
                       "itself (on Hugging Face, from /resolve/ and not /blob/)",
                       shard.size);
    }
    if (starts_with(head + sizeof(uint64_t), "{\"")) {
        return HX_FAIL(HX_ERROR_DATA, "this is a safetensors file, not GGUF; name its folder");
    }
    if (starts_with(head, "lmgg") || starts_with(head, "fmgg") || starts_with(head, "tjgg")) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "this is a GGML file, the format before GGUF; use a GGUF of the model");
    }
    return HX_FAIL(HX_ERROR_DATA, "not a GGUF file: its %zu bytes don't start with the magic GGUF",
                   shard.size);
}

/* The types of other programs that hexpert lacks. */
static const char *const foreign_types[] = {
    [4] = "4 (Ollama's first layout of MXFP4)",
    [9] = "Q8_1",
    [15] = "Q8_K",
    [24] = "I8",
    [25] = "I16",
    [26] = "I32",
    [27] = "I64",
    [28] = "F64",
    [31] = "Q4_0_4_4",
    [32] = "Q4_0_4_8",
    [33] = "Q4_0_8_8",
    [34] = "TQ1_0",
    [35] = "TQ2_0",
    [41] = "Q1_0",
};

#define LISTED(NAME, name, values) " " #NAME

hx_status hx_gguf_refuse_tensor_type(uint32_t type) {
    char unknown[32];
    snprintf(unknown, sizeof unknown, "number %" PRIu32, type);
    const bool is_known = type < HX_COUNT_OF(foreign_types) && foreign_types[type];
    return HX_FAIL(HX_ERROR_UNSUPPORTED,
                   "type %s is not supported; use a file made of" HX_FORMATS(LISTED) ", such as "
                                                                                     "a Q4_K_M",
                   is_known ? foreign_types[type] : unknown);
}
