#include "hub/http.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "hub/huggingface.h"
#include "hub/libraries.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_FAILURES = 4,
    FIRST_PAUSE_NS = 200 * 1000 * 1000,
    CONNECT_SECONDS = 20,
    STALL_SECONDS = 60,
    MAX_IGNORED_BYTES = 1 << 20,
    BUFFER_BYTES = 1 << 19,
    MAX_WAIT_SECONDS = 900, /* Hugging Face counts requests in windows of 5 minutes */
};

typedef struct transfer {
    CURL *curl;
    hx_request *request;
    hx_status received;
    size_t ignored_bytes;
    hx_token token;
    bool login_refused;
    int64_t retry_after; /* both in seconds, from the last reply's headers */
    int64_t quota_resets;
    char reason[CURL_ERROR_SIZE];
} transfer;

/* ---- Addresses ------------------------------------------------------------------------------ */

static const char *endpoint(void) {
    const char *chosen = hx_environment("HF_ENDPOINT");
    return chosen ? chosen : "https://huggingface.co";
}

static bool is_secure(const char *url) {
    return strncasecmp(url, "https://", strlen("https://")) == 0;
}

static bool is_web_address(const char *url) {
    return is_secure(url) || strncasecmp(url, "http://", strlen("http://")) == 0;
}

/* The length of "scheme://host:port". */
static size_t origin_length(const char *url) {
    const char *host = strstr(url, "://") + strlen("://");
    return (size_t)(host - url) + strcspn(host, "/?#");
}

static bool is_at_endpoint(const char *url) {
    const size_t length = origin_length(url);
    return length == origin_length(endpoint()) && strncasecmp(url, endpoint(), length) == 0;
}

hx_status hx_request_address(hx_request *request, const char *path, const char *query) {
    const char *base = endpoint();
    HX_REQUIRE(is_web_address(base), "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(base);
    while (base[length - 1] == '/') {
        length--;
    }
    HX_REQUIRE(length + 3 * strlen(path) + strlen(query) < sizeof request->url,
               "the address of %s is too long", path);
    char *out = mempcpy(request->url, base, length);
    for (; *path; path++) {
        const unsigned char c = (unsigned char)*path;
        out += snprintf(out, 4, isalnum(c) || strchr("/-._~", c) ? "%c" : "%%%02X", c);
    }
    memcpy(out, query, strlen(query) + 1);
    return HX_OK;
}

/* ---- One exchange --------------------------------------------------------------------------- */

static bool is_success(long code) {
    return code == 200 || code == HX_HTTP_PARTIAL;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    hx_curl.get(t->curl, CURLINFO_RESPONSE_CODE, &t->request->code);
    if (is_success(t->request->code)) {
        t->received = t->request->receive(t->request, bytes, size * count);
    } else {
        t->ignored_bytes += size * count;
    }
    return t->received == HX_OK && t->ignored_bytes <= MAX_IGNORED_BYTES ? size * count : 0;
}

/* Looks for `<address>; rel="next"`. */
static void read_link(hx_request *request, const char *value) {
    const char *end = strstr(value, ">; rel=\"next\"");
    const char *start = end ? memrchr(value, '<', (size_t)(end - value)) : NULL;
    if (start) {
        snprintf(request->next_page, HX_URL_CAPACITY, "%.*s", (int)(end - start - 1), start + 1);
    }
}

/* Seconds, or a date. */
static int64_t read_retry_after(const char *value) {
    return isdigit((unsigned char)*value) ? strtoll(value, NULL, 10)
                                          : hx_curl.read_date(value, NULL) - time(NULL);
}

static int64_t read_parameter(const char *item, const char *name) {
    for (const char *at = item; (at = strchr(at, ';'));) {
        at += strspn(at, "; ");
        if (hx_starts_with(at, name)) {
            return strtoll(at + strlen(name), NULL, 10);
        }
    }
    return 0;
}

/* Of quotas such as `"api";r=0;t=55`, the seconds until those with no requests left are reset. */
static int64_t read_rate_limit(char *value) {
    int64_t seconds = 0;
    for (char *item; (item = strsep(&value, ","));) {
        if (read_parameter(item, "r=") == 0) {
            seconds = hx_max(seconds, read_parameter(item, "t="));
        }
    }
    return seconds;
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    char line[HX_URL_CAPACITY];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), bytes);
    char *value = line;
    const char *name = strsep(&value, ":");
    value = value ? value + strspn(value, " \t") : NULL;
    if (value && strcasecmp(name, "Link") == 0) {
        read_link(t->request, value);
    } else if (value && strcasecmp(name, "Retry-After") == 0) {
        t->retry_after = read_retry_after(value);
    } else if (value && strcasecmp(name, "RateLimit") == 0) {
        t->quota_resets = hx_max(t->quota_resets, read_rate_limit(value));
    }
    return size * count;
}

static void configure(transfer *t) {
    char range[48];
    snprintf(range, sizeof range, "%" PRId64 "-%" PRId64, t->request->offset,
             t->request->offset + t->request->length - 1);
    const char *authorities = hx_environment("CURL_CA_BUNDLE");
    authorities = authorities ? authorities : hx_environment("SSL_CERT_FILE");
    if (authorities) {
        hx_curl.set(t->curl, CURLOPT_CAINFO, authorities);
    }
    hx_curl.set(t->curl, CURLOPT_RANGE, t->request->length > 0 ? range : NULL);
    hx_curl.set(t->curl, CURLOPT_USERAGENT, "hexpert/" HX_VERSION);
    hx_curl.set(t->curl, CURLOPT_NOSIGNAL, 1L);
    hx_curl.set(t->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    hx_curl.set(t->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    hx_curl.set(t->curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    hx_curl.set(t->curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    hx_curl.set(t->curl, CURLOPT_ERRORBUFFER, t->reason);
    hx_curl.set(t->curl, CURLOPT_WRITEFUNCTION, on_body);
    hx_curl.set(t->curl, CURLOPT_WRITEDATA, t);
    hx_curl.set(t->curl, CURLOPT_HEADERFUNCTION, on_header);
    hx_curl.set(t->curl, CURLOPT_HEADERDATA, t);
}

static hx_status exchange(transfer *t, const char *url) {
    if (!is_web_address(url) || (is_secure(endpoint()) && !is_secure(url))) {
        return HX_FAIL(HX_ERROR_IO,
                       "the server points to %.100s, which is not a secure web address", url);
    }
    const bool authorized = t->token.value.text[0] && !t->login_refused && is_at_endpoint(url);
    t->retry_after = t->quota_resets = 0;
    hx_curl.set(t->curl, CURLOPT_URL, url);
    hx_curl.set(t->curl, CURLOPT_HTTPAUTH, authorized ? CURLAUTH_BEARER : CURLAUTH_BASIC);
    hx_curl.set(t->curl, CURLOPT_XOAUTH2_BEARER, authorized ? t->token.value.text : NULL);
    const CURLcode result = hx_curl.perform(t->curl);
    hx_curl.get(t->curl, CURLINFO_RESPONSE_CODE, &t->request->code);
    HX_TRY(t->received);
    if (result != CURLE_OK) {
        t->request->may_retry = result != CURLE_PEER_FAILED_VERIFICATION &&
                                result != CURLE_SSL_CACERT_BADFILE && result != CURLE_URL_MALFORMAT;
        return HX_FAIL(HX_ERROR_IO, "%s; check the network, and HF_ENDPOINT if it is set",
                       t->reason[0] ? t->reason : hx_curl.describe(result));
    }
    return HX_OK;
}

static const char *advice_on_access(const transfer *t) {
    if (!t->token.value.text[0]) {
        return "check the name; if the model is gated or private, set HF_TOKEN or run `hf auth "
               "login`";
    }
    return t->token.from_login
               ? "check the name, and that the token of `hf auth login` is still valid and gives "
                 "access to the model"
               : "check the name, and that HF_TOKEN gives access to the model";
}

static hx_status judge_reply(const transfer *t) {
    hx_request *request = t->request;
    const long code = request->code;
    if (is_success(code)) {
        return HX_OK;
    }
    request->may_retry = code == 408 || code == 429 || code >= 500;
    if (request->may_retry) {
        request->wait_seconds = hx_max(t->retry_after, code == 429 ? t->quota_resets : 0);
    }
    if (request->wait_seconds > MAX_WAIT_SECONDS) {
        request->may_retry = false;
        return HX_FAIL(HX_ERROR_IO,
                       "the server answered HTTP %ld, and asks for a wait of %" PRId64
                       " s; try again then",
                       code, request->wait_seconds);
    }
    const char *advice = request->may_retry ? "try again later" : "check the name";
    return HX_FAIL(HX_ERROR_IO, "the server answered HTTP %ld; %s", code,
                   code == 401 || code == 403 ? advice_on_access(t) : advice);
}

/* libcurl could follow redirects itself, but older versions then pass credentials to other ports.
 */
static hx_status follow(transfer *t) {
    char url[HX_URL_CAPACITY];
    memcpy(url, t->request->url, sizeof url);
    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        const char *next = NULL;
        HX_TRY(exchange(t, url));
        hx_curl.get(t->curl, CURLINFO_REDIRECT_URL, &next);
        if (!next) {
            return judge_reply(t);
        }
        if (snprintf(url, sizeof url, "%s", next) >= (int)sizeof url) {
            return HX_FAIL(HX_ERROR_IO, "the server redirects to an address that is too long");
        }
    }
    return HX_FAIL(HX_ERROR_IO, "the server redirects without end; check HF_ENDPOINT");
}

static bool has_gone_online;

bool hx_has_gone_online(void) {
    return has_gone_online;
}

hx_status hx_go_online(void) {
    const char *variable = hx_offline_variable();
    if (variable) {
        return HX_FAIL(HX_ERROR_IO,
                       "it is not cached, and %s forbids asking the server; `hexpert list` shows "
                       "what is cached",
                       variable);
    }
    HX_TRY(hx_load_download_libraries());
    has_gone_online = true;
    return HX_OK;
}

hx_status hx_http_get(hx_request *request) {
    request->code = 0;
    request->may_retry = false;
    request->wait_seconds = 0;
    request->next_page[0] = '\0';
    transfer t = {.request = request};
    HX_TRY(hx_read_token(&t.token));
    if (!(t.curl = hx_curl.init())) {
        return HX_FAIL(HX_ERROR_MEMORY, "libcurl could not start");
    }
    configure(&t);
    hx_status status = follow(&t);
    /* A login that has expired must not stand in the way of public models. */
    if (request->code == 401 && t.token.from_login) {
        t.login_refused = true;
        status = follow(&t);
    }
    hx_curl.cleanup(t.curl);
    return status;
}

bool hx_wait_to_retry(const hx_request *request, int failures) {
    if (!request->may_retry || failures >= MAX_FAILURES) {
        return false;
    }
    int64_t pause = failures > 0 ? (int64_t)FIRST_PAUSE_NS << 2 * (failures - 1) : 0;
    if (request->wait_seconds > 0) {
        fprintf(stderr, "Waiting %" PRId64 " s, as the server asks (HTTP %ld)\n",
                request->wait_seconds, request->code);
        pause += request->wait_seconds * 1000000000;
    }
    nanosleep(&(struct timespec){pause / 1000000000, pause % 1000000000}, NULL);
    return true;
}
