#include "gguf/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/units.h"

/* The signal handler walks the list without a lock, so entries are reused and never freed. */
struct hx_mapping {
    hx_mapping *next;
    bool is_open;
    int descriptor;
    struct timespec modified;
    char *_Atomic bytes; /* NULL unless it is mapped */
    atomic_size_t size;
    atomic_bool is_lost;
};

static hx_mapping *_Atomic mappings;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t open_count;
static bool is_catching;
static struct sigaction earlier_action;

/* ---- SIGBUS --------------------------------------------------------------------------------- */

static bool replace_by_zeros(uintptr_t address) {
    for (hx_mapping *mapping = mappings; mapping; mapping = mapping->next) {
        char *bytes = mapping->bytes;
        if (bytes && address - (uintptr_t)bytes < mapping->size) {
            const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            mapping->is_lost = true;
            return mmap(bytes, mapping->size, PROT_READ, flags, -1, 0) != MAP_FAILED;
        }
    }
    return false;
}

static void pass_on(int number, siginfo_t *about, void *context) {
    if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        sigaction(number, &earlier_action, NULL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, about, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

static void on_bus_error(int number, siginfo_t *about, void *context) {
    const int error = errno;
    const bool is_fault = about->si_code > 0; /* and not sent by a program */
    if (!is_fault || !replace_by_zeros((uintptr_t)about->si_addr)) {
        pass_on(number, about, context);
    }
    errno = error;
}

static void start_catching(void) {
    const struct sigaction action = {.sa_sigaction = on_bus_error,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK};
    struct sigaction now;
    if (!is_catching || (sigaction(SIGBUS, NULL, &now) == 0 && now.sa_handler == SIG_DFL)) {
        is_catching = sigaction(SIGBUS, &action, &earlier_action) == 0;
    }
}

/* A handler that came later stays. It may pass signals on to this one, which then stays too. */
static void stop_catching(void) {
    struct sigaction action;
    if (sigaction(SIGBUS, NULL, &action) == 0 && action.sa_sigaction == on_bus_error) {
        is_catching = sigaction(SIGBUS, &earlier_action, NULL) != 0;
    }
}

/* ---- Mappings ------------------------------------------------------------------------------- */

static hx_mapping *take_entry(void) {
    pthread_mutex_lock(&lock);
    hx_mapping *entry = mappings;
    while (entry && entry->is_open) {
        entry = entry->next;
    }
    if (!entry && (entry = calloc(1, sizeof *entry))) {
        entry->next = mappings;
        mappings = entry;
    }
    if (entry) {
        entry->is_open = true;
        entry->is_lost = false;
        open_count++;
        start_catching();
    }
    pthread_mutex_unlock(&lock);
    return entry;
}

static hx_status map_file(hx_mapping *mapping, const char *path) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    mapping->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (mapping->descriptor < 0) {
        return HX_FAIL(HX_ERROR_IO, "can't open it: %s", strerror(errno));
    }
    struct stat about;
    if (fstat(mapping->descriptor, &about) != 0 || !S_ISREG(about.st_mode)) {
        return HX_FAIL(HX_ERROR_IO, "not a regular file");
    }
    const size_t size = (size_t)about.st_size;
    char *bytes = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, mapping->descriptor, 0) : NULL;
    if (bytes == MAP_FAILED) {
        const int error = errno;
        return HX_FAIL(error == ENOMEM ? HX_ERROR_MEMORY : HX_ERROR_IO, "can't map its %s: %s",
                       hx_in_units((int64_t)size).text, strerror(error));
    }
    mapping->modified = about.st_mtim;
    mapping->size = size;
    mapping->bytes = bytes;
    return HX_OK;
}

hx_status hx_mapping_open(const char *path, hx_mapping **mapping, const char **bytes,
                          size_t *size) {
    *mapping = take_entry();
    if (!*mapping) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while opening a file");
    }
    HX_TRY(map_file(*mapping, path));
    *bytes = (*mapping)->bytes;
    *size = (*mapping)->size;
    return HX_OK;
}

/* Linux cuts one request down to the disk's read-ahead, which is seldom set lower than this. */
static void start_reading(const hx_mapping *mapping, int64_t first, int64_t end) {
    enum { REQUEST_BYTES = 128 << 10 };
    for (int64_t at = first; at < end; at += REQUEST_BYTES) {
        posix_fadvise(mapping->descriptor, at, hx_min(end - at, REQUEST_BYTES),
                      POSIX_FADV_WILLNEED);
    }
}

/* The page cache lets go only of pages that no process has mapped. */
static void evict(const hx_mapping *mapping, int64_t first, int64_t end) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    first = hx_round_up(first, page);
    end = end / page * page;
    if (end > first) {
        madvise(mapping->bytes + first, (size_t)(end - first), MADV_DONTNEED);
        posix_fadvise(mapping->descriptor, first, end - first, POSIX_FADV_DONTNEED);
    }
}

static bool holds(const hx_mapping *mapping, const char *byte) {
    return mapping && (uintptr_t)byte - (uintptr_t)mapping->bytes < mapping->size;
}

void hx_mapping_advise(const hx_mapping *mapping, const char *start, int64_t bytes,
                       hx_page_advice advice) {
    if (holds(mapping, start)) {
        const int64_t first = start - mapping->bytes;
        (advice == HX_PAGES_READ ? start_reading : evict)(mapping, first, first + bytes);
    }
}

/* The flag has no effect on the mapping. */
bool hx_mapping_find_direct(const hx_mapping *mapping, const char *byte, hx_file_place *place) {
    if (!holds(mapping, byte) || fcntl(mapping->descriptor, F_SETFL, O_DIRECT) != 0) {
        return false;
    }
    *place = (hx_file_place){mapping->descriptor, byte - mapping->bytes};
    return true;
}

void hx_mapping_stop_watching(hx_mapping *mapping) {
    if (mapping->descriptor >= 0) {
        close(mapping->descriptor);
    }
    mapping->descriptor = -1;
}

/* Renaming, deleting or replacing the file changes neither its size nor its time. */
static bool was_modified(const hx_mapping *mapping) {
    struct stat about;
    return mapping->descriptor >= 0 && fstat(mapping->descriptor, &about) == 0 &&
           ((size_t)about.st_size != mapping->size ||
            about.st_mtim.tv_sec != mapping->modified.tv_sec ||
            about.st_mtim.tv_nsec != mapping->modified.tv_nsec);
}

hx_status hx_mapping_check(hx_mapping *mapping) {
    if (!mapping || !(mapping->is_lost || was_modified(mapping))) {
        return HX_OK;
    }
    mapping->is_lost = true;
    return HX_FAIL(HX_ERROR_IO,
                   "the model's file was modified or became unreadable while in use; load it "
                   "again. To replace a model that is in use, rename the new file over it");
}

void hx_mapping_close(hx_mapping *mapping) {
    if (!mapping) {
        return;
    }
    char *bytes = atomic_exchange(&mapping->bytes, NULL);
    if (bytes) {
        munmap(bytes, mapping->size);
    }
    hx_mapping_stop_watching(mapping);
    pthread_mutex_lock(&lock);
    mapping->is_open = false;
    if (--open_count == 0) {
        stop_catching();
    }
    pthread_mutex_unlock(&lock);
}
