/* Who may ask. */
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "server/state.h"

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

/* A page can send a plain POST without asking first, so other origins are refused outright, and
 * not just denied the headers. */
static void check_origin(const char *origin, const char *allowed, struct evkeyvalq *reply,
                         hx_fault *fault) {
    evhttp_add_header(reply, "Vary", "Origin");
    if (origin && is_listed(allowed, origin)) {
        evhttp_add_header(reply, "Access-Control-Allow-Origin", origin);
    } else if (origin) {
        hx_fault_set(fault, 403, "origin_not_allowed",
                     "pages from %.200s may not use this server; name them with --cors", origin);
    }
}

void hx_check_access(const hx_connection *connection, const struct evkeyvalq *headers,
                     bool is_public, struct evkeyvalq *reply, hx_fault *fault) {
    const hx_server_settings *settings = &connection->server->settings;
    check_origin(evhttp_find_header(headers, "Origin"), settings->origins, reply, fault);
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
