/* libcurl and libcrypto bring some thirty libraries with them, so they are loaded only when a
 * download starts. */
#ifndef HX_HUB_LIBRARIES_H
#define HX_HUB_LIBRARIES_H

#include <curl/curl.h>
#include <openssl/evp.h>

#include "base/status.h"

#define HX_CURL_FUNCTIONS(X)                                                                       \
    X(init, curl_easy_init)                                                                        \
    X(set, curl_easy_setopt)                                                                       \
    X(perform, curl_easy_perform)                                                                  \
    X(get, curl_easy_getinfo)                                                                      \
    X(cleanup, curl_easy_cleanup)                                                                  \
    X(read_date, curl_getdate)                                                                     \
    X(describe, curl_easy_strerror)

#define HX_CRYPTO_FUNCTIONS(X)                                                                     \
    X(create, EVP_MD_CTX_new)                                                                      \
    X(destroy, EVP_MD_CTX_free)                                                                    \
    X(sha1, EVP_sha1)                                                                              \
    X(sha256, EVP_sha256)                                                                          \
    X(begin, EVP_DigestInit_ex)                                                                    \
    X(update, EVP_DigestUpdate)                                                                    \
    X(finish, EVP_DigestFinal_ex)

#define HX_FUNCTION_POINTER(field, function) __typeof__(function) *(field);

extern struct hx_curl_functions { HX_CURL_FUNCTIONS(HX_FUNCTION_POINTER) } hx_curl;

extern struct hx_crypto_functions { HX_CRYPTO_FUNCTIONS(HX_FUNCTION_POINTER) } hx_crypto;

typedef struct hx_symbol {
    const char *name; /* NULL ends a list */
    void *pointer;    /* where its address goes */
} hx_symbol;

/* Opens a library by either of its names, with dlopen's flags, and looks the symbols up. */
hx_status hx_load_library(const char *const names[2], int flags, const char *purpose,
                          const char *package, const hx_symbol *symbols);

/* Fills the two tables. The libraries stay loaded. */
hx_status hx_load_download_libraries(void);

#endif
