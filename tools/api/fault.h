/* Why a request is refused, in terms that every protocol can write. */
#ifndef HX_API_FAULT_H
#define HX_API_FAULT_H

#include "base/status.h"

typedef struct hx_fault {
    int status;                     /* of HTTP; 0 if there is no fault */
    const char *code;               /* as OpenAI's, or NULL */
    char message[HX_MESSAGE_BYTES]; /* if it starts with a name in backquotes, that is the field */

    /* If the prompt is too long: its tokens, or as many as were counted, and how many would fit. */
    int64_t prompt_tokens;
    int64_t most_tokens;
} hx_fault;

/* Only the first fault counts. */
void hx_fault_set(hx_fault *fault, int status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* A 400 about a field's value. */
#define HX_INVALID(fault, ...) hx_fault_set(fault, 400, "invalid_value", __VA_ARGS__)

#endif
