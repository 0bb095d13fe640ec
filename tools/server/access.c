/* Who may ask. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "server/state.h"

enum { MOST_HOST_BYTES = 256 };

static const char *const SCHEMES[] = {"http://", "https://"};

static bool is_listed(const char *list, const char *origin) {
    while (list && *list) {
        const size_t length = strcspn(list, ", ");
        if ((length == 1 && *list == '*') ||
            (length > 0 && length == strlen(origin) && strncasecmp(list, origin, length) == 0)) {
            return true;
        }
        list += length + (list[length] != '\0');
    }
    return false;
}

/* The time that it takes tells nothing of the key's bytes. */
static bool is_key(const char *given, const char *key) {
    const size_t length = strlen(key);
    size_t difference = length ^ strlen(given);
    for (size_t i = 0; given[i]; i++) {
        difference |= (unsigned char)(given[i] ^ key[i % length]);
    }
    return difference == 0;
}

static bool has_key(const struct evkeyvalq *headers, const char *key) {
    static const char SCHEME[] = "Bearer ";
    const char *bearer = evhttp_find_header(headers, "Authorization");
    const char *plain = evhttp_find_header(headers, "x-api-key");
    return (plain && is_key(plain, key)) ||
           (bearer && strncasecmp(bearer, SCHEME, strlen(SCHEME)) == 0 &&
            is_key(bearer + strlen(SCHEME), key));
}

/* Whether a Host header names this server in a way that no other site can take on. Any site can
 * make its own name resolve to this machine (DNS rebinding), and the browser then takes it for the
 * server's origin. */
static bool is_own_host(const hx_server_settings *settings, const char *host) {
    const bool is_bracketed = host[0] == '[';
    const char *start = host + is_bracketed;
    char name[MOST_HOST_BYTES];
    struct in6_addr address;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, is_bracketed ? "]" : ":"), start);
    return inet_pton(is_bracketed ? AF_INET6 : AF_INET, name, &address) == 1 ||
           strcasecmp(name, "localhost") == 0 || strcasecmp(name, settings->host) == 0;
}

/* A proxy may have added TLS. */
static bool is_own_origin(const hx_server_settings *settings, const char *origin,
                          const char *host) {
    bool is_same = false;
    for (size_t i = 0; host && i < HX_COUNT_OF(SCHEMES); i++) {
        const size_t length = strlen(SCHEMES[i]);
        is_same |=
            strncmp(origin, SCHEMES[i], length) == 0 && strcasecmp(origin + length, host) == 0;
    }
    return is_same && is_own_host(settings, host);
}

static void refuse_origin(const char *scheme, const char *origin, hx_fault *fault) {
    hx_fault_set(fault, 403, "origin_not_allowed",
                 "pages from %s%.200s may not use this server; name them with --cors", scheme,
                 origin);
}

/* A page can send a plain POST without asking first, so other origins are refused outright, and
 * not just denied the headers. */
static void check_origin(const hx_server_settings *settings, const struct evkeyvalq *headers,
                         struct evkeyvalq *reply, hx_fault *fault) {
    const char *origin = evhttp_find_header(headers, "Origin");
    evhttp_add_header(reply, "Vary", "Origin");
    if (origin && is_listed(settings->origins, origin)) {
        evhttp_add_header(reply, "Access-Control-Allow-Origin", origin);
    } else if (origin && !is_own_origin(settings, origin, evhttp_find_header(headers, "Host"))) {
        refuse_origin("", origin, fault);
    }
}

void hx_check_page_host(const hx_server *server, const struct evkeyvalq *headers, hx_fault *fault) {
    const char *host = evhttp_find_header(headers, "Host");
    bool is_allowed = !host || is_own_host(&server->settings, host);
    for (size_t i = 0; !is_allowed && i < HX_COUNT_OF(SCHEMES); i++) {
        char origin[2 * MOST_HOST_BYTES];
        snprintf(origin, sizeof origin, "%s%s", SCHEMES[i], host);
        is_allowed = is_listed(server->settings.origins, origin);
    }
    if (!is_allowed) {
        refuse_origin(SCHEMES[0], host, fault);
    }
}

void hx_check_access(const hx_connection *connection, const struct evkeyvalq *headers,
                     bool is_public, struct evkeyvalq *reply, hx_fault *fault) {
    const hx_server_settings *settings = &connection->server->settings;
    check_origin(settings, headers, reply, fault);
    if (connection->is_surplus) {
        hx_fault_set(fault, 429, "too_many_connections",
                     "the server is at its limit of %" PRId64
                     " connections, which --max-connections sets",
                     settings->max_connections);
    } else if (settings->api_key && !is_public && !has_key(headers, settings->api_key)) {
        evhttp_add_header(reply, "WWW-Authenticate", "Bearer");
        hx_fault_set(fault, 401, "invalid_api_key",
                     "the API key is wrong or missing; send it as `Authorization: Bearer KEY` or "
                     "`x-api-key: KEY`");
    }
}

void hx_check_body_size(const hx_server *server, int64_t bytes, hx_fault *fault) {
    if (bytes > server->settings.max_body) {
        hx_fault_set(fault, 413, "request_too_large",
                     "the body is over the limit of %" PRId64 " MiB, which --max-body sets",
                     server->settings.max_body >> 20);
    }
}
