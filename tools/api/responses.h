/* OpenAI's /v1/responses. */
#ifndef HX_API_RESPONSES_H
#define HX_API_RESPONSES_H

#include "api/reading.h"

/* Clients that store nothing on the server send reasoning back as `encrypted_content`. Ours is the
 * plain text after this. */
#define HX_REASONING_MARK "hexpert.v1:"

/* It leaves in the request's `tools`, for each custom tool and each tool of a namespace, an object
 * with the client's `name`, any `namespace`, and whether it is `custom`. Its `history` is the start
 * of an object for the store, which lacks only the value of "output" and the last brace. */
void hx_read_response_request(hx_reading *r);

#endif
