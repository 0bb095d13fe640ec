/* Puts the library's errors in the client's terms. */
#include <string.h>

#include "api/reading.h"

enum { BYTES_OF_A_NAME = 256 }; /* with its place in the table */

void hx_name_field(hx_api_request *request, const char *library_name, json_t *name) {
    request->field_names = request->field_names ? request->field_names : json_object();
    json_object_set_new(request->field_names, library_name, name);
    request->kept_bytes += BYTES_OF_A_NAME;
}

/* Names stand between backquotes. */
static void write_renamed(struct evbuffer *out, const char *message, const json_t *names) {
    for (bool is_name = false; *message; is_name = !is_name) {
        const size_t length = strcspn(message, "`");
        const json_t *name = is_name ? json_object_getn(names, message, length) : NULL;
        evbuffer_add(out, name ? json_string_value(name) : message,
                     name ? json_string_length(name) : length);
        const size_t quote = message[length] != '\0';
        evbuffer_add(out, "`", quote);
        message += length + quote;
    }
    evbuffer_add(out, "", 1);
}

bool hx_succeeds(hx_api_request *request, hx_status status) {
    struct evbuffer *renamed = status == HX_OK ? NULL : evbuffer_new();
    if (renamed) {
        write_renamed(renamed, hx_last_error(), request->field_names);
        const char *message = (const char *)evbuffer_pullup(renamed, -1);
        hx_fault_set(&request->fault, status == HX_ERROR_MEMORY ? 503 : 400,
                     message && message[0] == '`' ? "invalid_value" : NULL, "%s",
                     message ? message : "");
        evbuffer_free(renamed);
    }
    hx_fault_if_out_of_memory(&request->fault);
    return status == HX_OK;
}
