#include "hub/download.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/libraries.h"
#include "hub/progress.h"

enum { READ_BYTES = 1 << 16 };

/* Hugging Face's CDN is reported to refuse hundreds of gigabytes in one reply. */
enum { MAX_RANGE_BYTES = 1 << 30 };

typedef struct download {
    const hx_remote_file *file;
    const char *path;
    int descriptor;
    EVP_MD_CTX *digest;
    int64_t done; /* bytes that are written and hashed */
    bool reply_started;
    bool resumed; /* the bytes come from more than one reply */
    hx_progress progress;
    hx_request request;
} download;

/* Git hashes a header before the content. */
static hx_status begin_digest(download *d) {
    const bool is_git = strlen(d->file->hash) == HX_SHA1_DIGITS;
    char header[32];
    const int length = snprintf(header, sizeof header, "blob %" PRId64, d->file->size);
    d->done = 0;
    if (!d->digest ||
        !hx_crypto.begin(d->digest, is_git ? hx_crypto.sha1() : hx_crypto.sha256(), NULL) ||
        !hx_crypto.update(d->digest, header, is_git ? (size_t)length + 1 : 0)) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "libcrypto cannot compute SHA-1 or SHA-256");
    }
    return HX_OK;
}

static bool digest_matches(download *d) {
    unsigned char bytes[EVP_MAX_MD_SIZE];
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned count = 0;
    hx_crypto.finish(d->digest, bytes, &count);
    for (size_t i = 0; i < count; i++) {
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    }
    return strcmp(digits, d->file->hash) == 0;
}

static hx_status start_again(download *d) {
    d->resumed = false;
    return ftruncate(d->descriptor, 0) == 0 ? begin_digest(d) : hx_cache_failure(d->path);
}

static hx_status take_up_earlier_bytes(download *d) {
    HX_TRY(begin_digest(d));
    char bytes[READ_BYTES];
    for (ssize_t count; (count = pread(d->descriptor, bytes, sizeof bytes, d->done)) > 0;) {
        hx_crypto.update(d->digest, bytes, (size_t)count);
        d->done += count;
    }
    d->resumed = d->done > 0;
    return d->done > d->file->size ? start_again(d) : HX_OK;
}

static hx_status check_room(const download *d) {
    struct statvfs disk;
    const int64_t needed = d->file->size - d->done;
    if (fstatvfs(d->descriptor, &disk) == 0 && disk.f_blocks > 0 &&
        (double)disk.f_bavail * (double)disk.f_frsize < (double)needed) {
        return HX_FAIL(HX_ERROR_IO,
                       "the cache's disk has no room for %" PRId64
                       " more bytes; free some, or set HEXPERT_CACHE to another folder",
                       needed);
    }
    return HX_OK;
}

static hx_status receive(const hx_request *request, const char *bytes, size_t count) {
    download *d = request->context;
    if (!d->reply_started && request->offset > 0) {
        d->resumed = true;
        HX_TRY(request->code == HX_HTTP_PARTIAL ? HX_OK : start_again(d));
    }
    d->reply_started = true;
    if ((int64_t)count > d->file->size - d->done) {
        d->request.may_retry = d->resumed;
        HX_TRY(start_again(d));
        return HX_FAIL(HX_ERROR_DATA, "the server sent more than the %" PRId64 " bytes it listed",
                       d->file->size);
    }
    while (count > 0) {
        const ssize_t written = pwrite(d->descriptor, bytes, count, d->done);
        if (written <= 0) {
            return hx_cache_failure(d->path);
        }
        hx_crypto.update(d->digest, bytes, (size_t)written);
        d->done += written;
        bytes += written;
        count -= (size_t)written;
    }
    hx_progress_show(&d->progress, d->done, d->file->size);
    return HX_OK;
}

static hx_status request_range(download *d) {
    d->reply_started = false;
    d->request.offset = d->done;
    d->request.length = hx_min(d->file->size - d->done, MAX_RANGE_BYTES);
    const hx_status status = hx_http_get(&d->request);
    if (d->request.code == HX_HTTP_BAD_RANGE) {
        HX_TRY(start_again(d));
        d->request.may_retry = true;
    }
    if (status == HX_OK && d->done < d->request.offset + d->request.length) {
        d->request.may_retry = true;
        return HX_FAIL(HX_ERROR_IO, "the server sent too little");
    }
    return status;
}

/* A failure counts only if the download got no further than ever before. */
static hx_status fetch_rest(download *d) {
    int64_t furthest = d->done;
    for (int failures = 0; d->done < d->file->size;) {
        const hx_status status = request_range(d);
        failures = d->done > furthest ? 0 : failures + 1;
        furthest = hx_max(furthest, d->done);
        if (d->request.wait_seconds > 0) {
            hx_progress_end(&d->progress);
        }
        if (status != HX_OK && !hx_wait_to_retry(&d->request, failures)) {
            return d->done == 0 ? status
                                : HX_FAIL(status,
                                          "%s (%" PRId64 " of %" PRId64
                                          " bytes are kept; the same command resumes)",
                                          hx_last_error(), d->done, d->file->size);
        }
    }
    return HX_OK;
}

static hx_status fetch_checked(download *d) {
    HX_TRY(take_up_earlier_bytes(d));
    HX_TRY(check_room(d));
    HX_TRY(fetch_rest(d));
    if (digest_matches(d)) {
        return HX_OK;
    }
    /* The bytes kept from before may be what is wrong. */
    if (d->resumed) {
        HX_TRY(start_again(d));
        HX_TRY(fetch_rest(d));
        if (digest_matches(d)) {
            return HX_OK;
        }
    }
    HX_TRY(start_again(d));
    return HX_FAIL(HX_ERROR_DATA, "it does not have the listed hash %s, and was removed; try again",
                   d->file->hash);
}

hx_status hx_download(const char *address, const hx_remote_file *file, const char *partial,
                      const char *destination) {
    download d = {
        .file = file,
        .path = partial,
        .progress = {.action = "Downloading", .subject = file->path},
        .request = {.receive = receive, .context = &d},
    };
    HX_TRY(hx_go_online());
    HX_TRY(hx_request_address(&d.request, address, ""));
    HX_TRY(hx_make_parents(partial));
    HX_TRY(hx_make_parents(destination));
    if ((d.descriptor = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) < 0) {
        return hx_cache_failure(partial);
    }
    d.digest = hx_crypto.create();
    hx_status status = fetch_checked(&d);
    if (status == HX_OK && (fsync(d.descriptor) != 0 || rename(partial, destination) != 0)) {
        status = hx_cache_failure(destination);
    }
    hx_progress_end(&d.progress);
    hx_crypto.destroy(d.digest);
    close(d.descriptor);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s: %s", file->path, hx_last_error());
}
