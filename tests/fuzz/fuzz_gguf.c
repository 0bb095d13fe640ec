/* The GGUF reader, and the tokenizer on whatever vocabulary it accepts. */
#include "fuzz.h"
#include "gguf/gguf.h"
#include "text/tokenizer.h"

static void check_tensors(const hx_gguf *file, const uint8_t *data, size_t size) {
    for (int64_t i = 0; i < hx_gguf_tensor_count(file); i++) {
        const hx_gguf_tensor *tensor = hx_gguf_tensor_at(file, i);
        const int64_t *shape = tensor->shape;
        const int64_t offset = (const uint8_t *)tensor->data - data;
        EXPECT(offset > 0 && offset % 8 == 0 && offset + tensor->bytes <= (int64_t)size);
        EXPECT(tensor->bytes > 0);
        EXPECT(tensor->bytes ==
               hx_type_bytes(tensor->type, shape[0]) * shape[1] * shape[2] * shape[3]);
        EXPECT(hx_gguf_find_tensor(file, tensor->name) == tensor);
    }
}

static void check_tokenizer(const hx_gguf *file) {
    static const char text[] = "abc ab<|end|> 12\n\xc3\xa9\xff";
    hx_tokenizer *tokenizer = NULL;
    if (hx_tokenizer_load(file, &tokenizer) != HX_OK) {
        return;
    }
    hx_token_list tokens = {0};
    if (hx_tokenizer_encode(tokenizer, text, sizeof text - 1, HX_ENCODE_BOS | HX_ENCODE_CONTROL,
                            &tokens) == HX_OK) {
        for (size_t i = 0; i < tokens.count; i++) {
            EXPECT(tokens.ids[i] >= 0 && tokens.ids[i] < hx_tokenizer_size(tokenizer));
        }
    }
    free(tokens.ids);
    hx_tokenizer_free(tokenizer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    hx_gguf *file = NULL;
    if (hx_gguf_open_memory(data, size, &file) == HX_OK) {
        check_tensors(file, data, size);
        check_tokenizer(file);
        hx_gguf_close(file);
    }
    return 0;
}
