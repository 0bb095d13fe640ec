/* Failing with a message, and passing failures up. */
#ifndef HX_BASE_STATUS_H
#define HX_BASE_STATUS_H

#include "base/common.h"
#include "hexpert/kernels.h"

HX_BEGIN_C

/* Turns control codes into question marks, so that a name from a file cannot steer a terminal. */
void hx_make_printable(char *text);

/* Sets the calling thread's message. The arguments may include hx_last_error(), to add context. */
HX_INTERNAL void hx_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Records a message that names the cause and the mend, and gives `status`. It is a macro so that
 * static analysis sees which status comes back. */
#define HX_FAIL(status, ...) (hx_set_error(__VA_ARGS__), (status))

#define HX_TRY(call)                                                                               \
    do {                                                                                           \
        const hx_status tried_ = (call);                                                           \
        if (tried_ != HX_OK) {                                                                     \
            return tried_;                                                                         \
        }                                                                                          \
    } while (0)

#define HX_REQUIRE(condition, ...)                                                                 \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            return HX_FAIL(HX_ERROR_ARGUMENT, __VA_ARGS__);                                        \
        }                                                                                          \
    } while (0)

enum { HX_MESSAGE_BYTES = 1024 };

/* A status and its message, kept for another call or thread. */
typedef struct hx_failure {
    hx_status status;
    char message[HX_MESSAGE_BYTES];
} hx_failure;

/* Keeps a status, and unless it is HX_OK the calling thread's message. */
HX_INTERNAL void hx_keep_failure(hx_failure *failure, hx_status status);

/* Gives the status back, with its message. */
static inline hx_status hx_raise_failure(const hx_failure *failure) {
    return failure->status == HX_OK ? HX_OK : HX_FAIL(failure->status, "%s", failure->message);
}

/* Copies a caller's size-prefixed struct into this build's version of it. Fields that the caller
 * lacks become zero; fields that this build lacks must be zero. */
HX_INTERNAL hx_status hx_read_args(void *own, size_t own_size, const void *given, const char *name);

/* The reverse, for a struct that the library fills: writes no more than the caller's `size`. */
HX_INTERNAL hx_status hx_write_result(void *given, const void *own, size_t own_size,
                                      const char *name);

HX_END_C

#endif
