#include "api/fault.h"

#include <stdarg.h>
#include <stdio.h>

void hx_fault_set(hx_fault *fault, int status, const char *code, const char *format, ...) {
    if (fault->status != 0) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    fault->status = status;
    fault->code = code;
}
