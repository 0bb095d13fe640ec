#include "gguf/fingerprint.h"

#include "gguf/shard.h"

enum { SAMPLE_BYTES = 1024 };

/* FNV-1a. */
static uint64_t add_bytes(uint64_t hash, const char *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        hash = (hash ^ (unsigned char)bytes[i]) * 0x100000001b3U;
    }
    return hash;
}

uint64_t hx_gguf_fingerprint(const hx_gguf *file) {
    const hx_gguf_shard *first = &file->shards[0];
    uint64_t header_bytes = first->size;
    uint64_t hash = 0xcbf29ce484222325U;
    for (const hx_gguf_tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
        const uint64_t offset = (uintptr_t)t->data - (uintptr_t)first->bytes;
        const int64_t count = hx_min(t->bytes, SAMPLE_BYTES);
        const char *sample = (const char *)t->data + (t->bytes - count) / 2;
        header_bytes = offset < header_bytes ? offset : header_bytes;
        hash = add_bytes(hash, sample, count);
        hx_gguf_release_pages(file, t);
    }
    return add_bytes(hash, first->bytes, (int64_t)header_bytes);
}
