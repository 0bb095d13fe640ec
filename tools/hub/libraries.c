#include "hub/libraries.h"

#include <dlfcn.h>
#include <string.h>

struct hx_curl_functions hx_curl;
struct hx_crypto_functions hx_crypto;

typedef struct function {
    const char *name;
    void *pointer; /* where its address goes */
} function;

static hx_status load(const char *const names[2], const char *package, const function *functions) {
    void *library = dlopen(names[0], RTLD_NOW);
    library = library ? library : dlopen(names[1], RTLD_NOW);
    for (; functions->name; functions++) {
        void *address = library ? dlsym(library, functions->name) : NULL;
        if (!address) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED,
                           "downloading needs %s; install the package %s (%s)", names[0], package,
                           dlerror());
        }
        memcpy(functions->pointer, &address, sizeof address);
    }
    return HX_OK;
}

#define CURL_ENTRY(field, name) {#name, &hx_curl.field},
#define CRYPTO_ENTRY(field, name) {#name, &hx_crypto.field},

hx_status hx_load_download_libraries(void) {
    static const char *const curl_names[] = {"libcurl.so.4", "libcurl-gnutls.so.4"};
    static const char *const crypto_names[] = {"libcrypto.so.3", "libcrypto.so.1.1"};
    static const function curl[] = {HX_CURL_FUNCTIONS(CURL_ENTRY){0}};
    static const function crypto[] = {HX_CRYPTO_FUNCTIONS(CRYPTO_ENTRY){0}};
    HX_TRY(load(curl_names, "libcurl4", curl));
    return load(crypto_names, "libssl3", crypto);
}
