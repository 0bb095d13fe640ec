/* GET requests to Hugging Face, or to the server that HF_ENDPOINT names. */
#ifndef HX_HUB_HTTP_H
#define HX_HUB_HTTP_H

#include "base/status.h"

/* Signed addresses of large files are about 2,000 bytes long. */
enum { HX_URL_CAPACITY = 16384, HX_HTTP_PARTIAL = 206, HX_HTTP_BAD_RANGE = 416 };

typedef struct hx_request {
    char url[HX_URL_CAPACITY];
    /* The bytes wanted, unless `length` is 0. A server may send the whole anyway. */
    int64_t offset;
    int64_t length;
    /* Gets the body of a successful reply, piece by piece. A failure stops the transfer. */
    hx_status (*receive)(const struct hx_request *request, const char *bytes, size_t count);
    void *context;

    long code;            /* the reply's status, or 0 if there was none */
    bool may_retry;       /* the failure is of a kind that passes */
    int64_t wait_seconds; /* as the server asks before another try, or 0 */
    char next_page[HX_URL_CAPACITY];
} hx_request;

/* Sets the address to the endpoint, then `path` with escapes, then `query`. */
hx_status hx_request_address(hx_request *request, const char *path, const char *query);

/* Fails if the network is forbidden, and loads what requests and hashes need. */
hx_status hx_go_online(void);

/* Whether that has succeeded in this process. */
bool hx_has_gone_online(void);

/* Follows redirects. The token goes to the endpoint's scheme, host and port alone. */
hx_status hx_http_get(hx_request *request);

/* Call it after each failure in a row. It pauses and gives true, or false when it is time to give
 * up. */
bool hx_wait_to_retry(const hx_request *request, int failures);

#endif
