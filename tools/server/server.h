/* Serves the protocols of tools/api over HTTP. Nothing here knows the shape of their JSON.
 *
 * The caller's thread runs libevent and writes responses, a few parse requests and submit them to
 * the generator, one compiles costly constraints, and one runs the generator's steps. So neither a
 * large request nor a slow client holds up the model, and the model holds up no connection. */
#ifndef HX_SERVER_SERVER_H
#define HX_SERVER_SERVER_H

#include <netinet/in.h>

#include "api/service.h"

typedef struct hx_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket;
    socklen_t length;
    bool is_loopback;
} hx_address;

hx_status hx_address_resolve(const char *host, int64_t port, hx_address *address);

/* Gives a listening socket, and the URL that reaches it. */
hx_status hx_address_listen(const hx_address *address, int *descriptor, char url[128]);

typedef struct hx_server_settings {
    int listener;        /* stays the caller's */
    const char *host;    /* as the user named it */
    const char *api_key; /* or NULL */
    const char *origins; /* separated by commas, or NULL */
    int64_t max_body;    /* bytes */
    int64_t max_connections;
    int64_t idle_seconds;
    bool quiet; /* logs no requests */

    void (*on_ready)(const void *context);
    const void *context;
} hx_server_settings;

/* Returns after SIGTERM or SIGINT, once the requests under way have been answered. */
hx_status hx_serve(const hx_server_settings *settings, hx_service *service);

#endif
