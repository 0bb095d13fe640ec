#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A new layout gets a new name, so that versions of the program can share a cache. */
#define LAYOUT "v1"

hx_status hx_path_set(hx_path *path, const char *format, ...) {
    hx_path made;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    HX_REQUIRE(length >= 0 && length < (int)sizeof made.text, "the path %.200s... is too long",
               made.text);
    memcpy(path->text, made.text, (size_t)length + 1);
    return HX_OK;
}

const char *hx_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

hx_status hx_cache_folder(const char *name, hx_path *folder) {
    const char *own = hx_environment("HEXPERT_CACHE");
    const char *shared = hx_environment("XDG_CACHE_HOME");
    const char *home = hx_environment("HOME");
    if (own) {
        return hx_path_set(folder, "%s/" LAYOUT "/%s", own, name);
    }
    if (shared) {
        return hx_path_set(folder, "%s/hexpert/" LAYOUT "/%s", shared, name);
    }
    HX_REQUIRE(home, "there is no folder for the cache; set HEXPERT_CACHE or HOME");
    return hx_path_set(folder, "%s/.cache/hexpert/" LAYOUT "/%s", home, name);
}

hx_status hx_cache_failure(const char *path) {
    return HX_FAIL(HX_ERROR_IO, "cannot write %s: %s; HEXPERT_CACHE moves the cache", path,
                   strerror(errno));
}

hx_status hx_make_parents(const char *path) {
    hx_path parent;
    HX_TRY(hx_path_set(&parent, "%s", path));
    for (char *slash = strchr(parent.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(parent.text, 0777) != 0 && errno != EEXIST) {
            return hx_cache_failure(parent.text);
        }
        *slash = '/';
    }
    return HX_OK;
}

int64_t hx_file_size(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) ? facts.st_size : -1;
}

hx_status hx_lock_folder(const char *folder, int *lock) {
    hx_path path;
    HX_TRY(hx_path_set(&path, "%s/lock", folder));
    HX_TRY(hx_make_parents(path.text));
    *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*lock < 0) {
        return hx_cache_failure(path.text);
    }
    if (flock(*lock, LOCK_EX | LOCK_NB) == 0) {
        return HX_OK;
    }
    if (errno == EWOULDBLOCK) {
        fputs("Waiting for another process that is getting the same model\n", stderr);
        if (flock(*lock, LOCK_EX) == 0) {
            return HX_OK;
        }
    }
    const hx_status status = hx_cache_failure(path.text);
    close(*lock);
    return status;
}
