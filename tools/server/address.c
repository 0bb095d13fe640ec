#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"
#include "server/server.h"

enum { BACKLOG = 1024, LOOPBACK_NETWORK = 127 };

static bool is_loopback(const hx_address *address) {
    return address->socket.any.sa_family == AF_INET6
               ? IN6_IS_ADDR_LOOPBACK(&address->socket.v6.sin6_addr)
               : ntohl(address->socket.v4.sin_addr.s_addr) >> 24 == LOOPBACK_NETWORK;
}

/* A name with addresses of both kinds, such as localhost, gets the IPv4 one: more clients try it.
 */
hx_status hx_address_resolve(const char *host, int64_t port, hx_address *address) {
    char service[8];
    snprintf(service, sizeof service, "%d", (uint16_t)port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    const int error = getaddrinfo(host, service, &hints, &found);
    HX_REQUIRE(error == 0, "--host %s is no address of this machine: %s", host,
               gai_strerror(error));
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next) {
        chosen = chosen->ai_next;
    }
    memcpy(&address->socket, chosen->ai_addr, chosen->ai_addrlen);
    address->length = chosen->ai_addrlen;
    address->is_loopback = is_loopback(address);
    freeaddrinfo(found);
    return HX_OK;
}

static void write_url(const hx_address *address, char url[128]) {
    char host[64] = "";
    char port[8] = "";
    getnameinfo(&address->socket.any, address->length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(url, 128, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

hx_status hx_address_listen(const hx_address *address, int *descriptor, char url[128]) {
    hx_address bound = *address;
    struct sockaddr *name = &bound.socket.any;
    const int fd = socket(name->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, name, bound.length) != 0 || listen(fd, BACKLOG) != 0 ||
        getsockname(fd, name, &bound.length) != 0) {
        const int error = errno;
        close(fd);
        write_url(address, url);
        return HX_FAIL(HX_ERROR_IO, "could not listen at %s: %s; choose another --port or --host",
                       url, strerror(error));
    }
    write_url(&bound, url);
    *descriptor = fd;
    return HX_OK;
}
