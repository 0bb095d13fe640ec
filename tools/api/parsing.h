/* Makes a tree of a body, within limits, and of what clients send that Jansson would refuse. */
#ifndef HX_API_PARSING_H
#define HX_API_PARSING_H

#include <jansson.h>

#include "api/fault.h"

/* Gives an object, or NULL after a fault. It may mend the text in place. */
json_t *hx_parse_object(char *text, size_t length, hx_fault *fault);

#endif
