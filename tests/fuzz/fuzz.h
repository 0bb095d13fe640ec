/* What the fuzzers share. */
#ifndef HX_TESTS_FUZZ_H
#define HX_TESTS_FUZZ_H

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define EXPECT(condition) ((condition) ? (void)0 : abort())

/* A descriptor of a file in memory with these bytes. The caller closes it. */
static inline int file_holding(const uint8_t *data, size_t size) {
    const int descriptor = memfd_create("input", 0);
    EXPECT(descriptor >= 0 && write(descriptor, data, size) == (ssize_t)size);
    return descriptor;
}

#endif
