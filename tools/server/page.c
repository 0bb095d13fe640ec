/* Sends the chat page at /, and its other files under /page/. */
#include "server/page.h"

#include <string.h>

#include "server/state.h"

/* The page loads only its own files, talks only to this server, turns no string into markup or
 * code, and can't be framed. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

/* Only a browser gets the page. Other clients get the 404 that lists the routes. */
static const hx_page_file *file_of(struct evhttp_request *http) {
    static const char FOLDER[] = "/page/";
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(http));
    const char *accepted = evhttp_find_header(evhttp_request_get_input_headers(http), "Accept");
    const char *name = "";
    if (path && strcmp(path, "/") == 0 && accepted && strstr(accepted, "text/html")) {
        name = "index.html";
    } else if (path && strncmp(path, FOLDER, strlen(FOLDER)) == 0 && !strstr(path, ".html")) {
        name = path + strlen(FOLDER);
    }
    const hx_page_file *file = hx_page_files;
    while (file->name && strcmp(file->name, name) != 0) {
        file++;
    }
    return file->name ? file : NULL;
}

bool hx_asks_for_page(struct evhttp_request *http) {
    return evhttp_request_get_command(http) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD) && file_of(http);
}

static const char *type_of(const hx_page_file *file) {
    const char *ending = strrchr(file->name, '.');
    return strcmp(ending, ".html") == 0  ? "text/html; charset=utf-8"
           : strcmp(ending, ".css") == 0 ? "text/css; charset=utf-8"
           : strcmp(ending, ".js") == 0  ? "text/javascript; charset=utf-8"
                                         : "image/svg+xml";
}

void hx_send_page(hx_connection *connection, struct evhttp_request *http) {
    const hx_page_file *file = file_of(http);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(http);
    evhttp_add_header(headers, "Content-Security-Policy", POLICY);
    /* Over plain HTTP, a browser may look up the names in a reply's links without a click. */
    evhttp_add_header(headers, "X-DNS-Prefetch-Control", "off");
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evbuffer_add_reference(evhttp_request_get_output_buffer(http), file->bytes, file->size, NULL,
                           NULL);
    hx_send_body(connection, http, 200, type_of(file));
}
