#include "hub/cache.h"

#include <dirent.h>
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

void hx_path_to_parent(hx_path *path) {
    char *slash = strrchr(path->text, '/');
    if (slash) {
        slash[slash == path->text] = '\0';
    } else {
        memcpy(path->text, ".", sizeof ".");
    }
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

bool hx_is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

static struct timespec time_written(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_mtim : (struct timespec){.tv_nsec = -1};
}

bool hx_is_newer(const char *path, const char *other) {
    const struct timespec a = time_written(path);
    const struct timespec b = time_written(other);
    return a.tv_sec == b.tv_sec ? a.tv_nsec > b.tv_nsec : a.tv_sec > b.tv_sec;
}

hx_status hx_absolute_path(const char *path, hx_path *absolute) {
    hx_path whole;
    HX_TRY(hx_path_set(&whole, "%s", path));
    size_t length = strlen(whole.text);
    while (length > 1 && whole.text[length - 1] == '/') {
        whole.text[--length] = '\0';
    }
    for (hx_path start;; length--) {
        const char *rest = whole.text + length;
        if (length > 0 && *rest && rest[-1] != '/') {
            continue;
        }
        HX_TRY(hx_path_set(&start, "%.*s%s", (int)length, whole.text, length > 0 ? "" : "."));
        if (realpath(start.text, absolute->text)) {
            const bool joined = *rest && !hx_ends_with(absolute->text, "/");
            return hx_path_set(absolute, "%s%s%s", absolute->text, joined ? "/" : "", rest);
        }
        if (length == 0) {
            return HX_FAIL(HX_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
        }
    }
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

hx_status hx_folder_names(const char *folder, json_t **names) {
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_visible, alphasort);
    bool whole = count >= 0 || errno != ENOMEM;
    *names = json_array();
    for (int i = 0; i < count; i++) {
        whole &= json_array_append_new(*names, json_string_nocheck(entries[i]->d_name)) == 0;
        free(entries[i]);
    }
    free(entries);
    if (!whole) {
        json_decref(*names);
        *names = NULL;
        return hx_no_memory();
    }
    return HX_OK;
}

bool hx_read_small_file(const char *path, hx_path *text) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return false;
    }
    text->text[fread(text->text, 1, sizeof text->text - 1, file)] = '\0';
    const bool whole = feof(file);
    fclose(file);
    return whole;
}

hx_status hx_write_small_file(const char *path, const char *text) {
    hx_path temporary;
    HX_TRY(hx_path_set(&temporary, "%s.new", path));
    HX_TRY(hx_make_parents(path));
    FILE *file = fopen(temporary.text, "we");
    if (!file) {
        return hx_cache_failure(path);
    }
    const bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written && rename(temporary.text, path) == 0
               ? HX_OK
               : hx_cache_failure(path);
}

static bool wait_for(int lock) {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
        return true;
    }
    if (errno != EWOULDBLOCK) {
        return false;
    }
    fputs("Waiting for another process that is getting the same model\n", stderr);
    return flock(lock, LOCK_EX) == 0;
}

hx_status hx_lock_folder(const char *folder, int *lock) {
    hx_path path;
    HX_TRY(hx_path_set(&path, "%s/lock", folder));
    for (struct stat held, named;; close(*lock)) {
        HX_TRY(hx_make_parents(path.text));
        *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (*lock < 0) {
            return hx_cache_failure(path.text);
        }
        if (!wait_for(*lock) || fstat(*lock, &held) != 0) {
            const hx_status status = hx_cache_failure(path.text);
            close(*lock);
            return status;
        }
        /* The process before may have removed the folder, and its lock with it. */
        if (stat(path.text, &named) == 0 && named.st_ino == held.st_ino) {
            return HX_OK;
        }
    }
}
