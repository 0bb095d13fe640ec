#include "hub/libraries.h"

#include <dlfcn.h>
#include <string.h>

struct hx_curl_functions hx_curl;
struct hx_crypto_functions hx_crypto;

hx_status hx_load_library(const char *const names[2], int flags, const char *purpose,
                          const char *package, const hx_symbol *symbols) {
    void *library = dlopen(names[0], flags);
    library = library ? library : dlopen(names[1], flags);
    for (; symbols->name; symbols++) {
        void *address = library ? dlsym(library, symbols->name) : NULL;
        if (!address) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED, "%s needs %s; install the package %s (%s)",
                           purpose, names[0], package, dlerror());
        }
        memcpy(symbols->pointer, &address, sizeof address);
    }
    return HX_OK;
}

#define CURL_ENTRY(field, name) {#name, &hx_curl.field},
#define CRYPTO_ENTRY(field, name) {#name, &hx_crypto.field},

hx_status hx_load_download_libraries(void) {
    static const char *const curl_names[] = {"libcurl.so.4", "libcurl-gnutls.so.4"};
    static const char *const crypto_names[] = {"libcrypto.so.3", "libcrypto.so.1.1"};
    static const hx_symbol curl[] = {HX_CURL_FUNCTIONS(CURL_ENTRY){0}};
    static const hx_symbol crypto[] = {HX_CRYPTO_FUNCTIONS(CRYPTO_ENTRY){0}};
    HX_TRY(hx_load_library(curl_names, RTLD_NOW, "downloading", "libcurl4", curl));
    return hx_load_library(crypto_names, RTLD_NOW, "downloading", "libssl3", crypto);
}
