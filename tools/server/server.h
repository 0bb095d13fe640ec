/* Serves the protocols of tools/api over HTTP. Nothing here knows the shape of their JSON.
 *
 * The caller's thread runs libevent and writes responses, a few parse requests and submit them to
 * the generator, and one runs the generator's steps. So neither a large request nor a slow client
 * holds up the model, and the model holds up no connection. */
#ifndef HX_SERVER_SERVER_H
#define HX_SERVER_SERVER_H

#include <netinet/in.h>

#include "hexpert/generate.h"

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
    const hx_model *model;
    const char *model_name;
    hx_generator *generator;
    const hx_chat *chat;      /* or NULL, */
    const char *chat_error;   /* and then why */
    hx_request_args defaults; /* of sampling, where a request is silent */

    int listener;        /* stays the caller's */
    const char *api_key; /* or NULL */
    const char *origins; /* separated by commas, or NULL */
    int64_t max_body;    /* bytes */
    int64_t max_connections;
    int64_t max_queue;
    int64_t idle_seconds;
    bool quiet; /* logs no requests */

    void (*on_ready)(const void *context, int64_t parallel);
    const void *context;
} hx_server_settings;

/* Returns after SIGTERM or SIGINT, once the requests under way have been answered. */
hx_status hx_serve(const hx_server_settings *settings);

#endif
