/* Maps a model's shards and joins them into one list of tensors. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gguf/shard.h"

#define SHARD_SUFFIX "-%05" PRId64 "-of-%05" PRId64 ".gguf"

/* A shard's place in its model. */
typedef struct split {
    int64_t index;
    int64_t count;
    int64_t tensors; /* in all shards, or -1 if not stated */
} split;

/* ---- Mapping -------------------------------------------------------------------------------- */

static hx_status map_shard(const char *path, hx_gguf_shard *shard) {
    HX_TRY(hx_mapping_open(path, &shard->mapping, &shard->bytes, &shard->size));
    return shard->size > 0 ? HX_OK : hx_gguf_refuse_foreign_file(*shard);
}

static void release_range(const char *start, size_t bytes) {
    const size_t lead = (uintptr_t)start % (uintptr_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(start - lead), lead + bytes, MADV_DONTNEED);
}

/* ---- Shards --------------------------------------------------------------------------------- */

static hx_status read_split(const hx_gguf *keys, split *place) {
    *place = (split){.tensors = -1};
    HX_TRY(hx_gguf_get_int(keys, "split.count", HX_GGUF_OPTIONAL, 0, HX_GGUF_MAX_SHARDS,
                           &place->count));
    if (place->count <= 1) { /* merging shards leaves a count of 0 behind */
        place->count = 1;
        return HX_OK;
    }
    HX_TRY(hx_gguf_get_int(keys, "split.no", HX_GGUF_REQUIRED, 0, place->count - 1, &place->index));
    return hx_gguf_get_int(keys, "split.tensors.count", HX_GGUF_OPTIONAL, 0, HX_GGUF_MAX_TENSORS,
                           &place->tensors);
}

static hx_status read_alignment(const hx_gguf *keys, int64_t *alignment) {
    *alignment = HX_GGUF_DEFAULT_ALIGNMENT;
    HX_TRY(hx_gguf_get_int(keys, "general.alignment", HX_GGUF_OPTIONAL, INT64_MIN, INT64_MAX,
                           alignment));
    if (*alignment < 8 || *alignment > HX_GGUF_MAX_ALIGNMENT || (*alignment & (*alignment - 1))) {
        return HX_FAIL(HX_ERROR_DATA,
                       "key general.alignment is %" PRId64 "; expected a power of two from 8 to %d",
                       *alignment, HX_GGUF_MAX_ALIGNMENT);
    }
    return HX_OK;
}

/* What opening a model carries from shard to shard. */
typedef struct opening {
    hx_gguf *file;
    bool with_tensors;
    size_t header_limit;
    int64_t stated_tensors;
} opening;

static hx_status parse_shard(opening *state, int64_t index, hx_gguf *keys) {
    hx_gguf *file = state->file;
    hx_gguf_cursor cursor = {.shard = file->shards[index], .header_limit = state->header_limit};
    split place;
    HX_TRY(hx_gguf_parse_keys(&cursor, keys));
    HX_TRY(read_split(keys, &place));
    if (place.index != index || place.count != file->shard_count) {
        return HX_FAIL(HX_ERROR_DATA,
                       "split.no and split.count make it shard %" PRId64 " of %" PRId64
                       "; expected %" PRId64 " of %" PRId64,
                       place.index + 1, place.count, index + 1, file->shard_count);
    }
    if (index == 0) {
        state->stated_tensors = place.tensors;
    }
    if (state->with_tensors) {
        int64_t alignment = 0;
        HX_TRY(read_alignment(keys, &alignment));
        HX_TRY(hx_gguf_parse_tensors(&cursor, alignment, file));
    }
    state->header_limit -= cursor.position;
    return HX_OK;
}

static hx_status add_shard(opening *state, int64_t index, const char *path) {
    hx_gguf_shard *shard = &state->file->shards[index];
    HX_TRY(map_shard(path, shard));
    if (index >= HX_GGUF_MAX_WATCHED_SHARDS) {
        hx_mapping_stop_watching(shard->mapping);
    }
    if (index == 0) {
        return parse_shard(state, index, state->file);
    }
    hx_gguf keys = {0};
    const hx_status status = parse_shard(state, index, &keys);
    free(keys.keys);
    release_range(shard->bytes, shard->size);
    return status;
}

static hx_status peek_split(const char *path, split *place) {
    hx_gguf_cursor cursor = {.header_limit = HX_GGUF_MAX_HEADER_BYTES};
    hx_gguf keys = {0};
    hx_status status = map_shard(path, &cursor.shard);
    status = status == HX_OK ? hx_gguf_parse_keys(&cursor, &keys) : status;
    status = status == HX_OK ? read_split(&keys, place) : status;
    free(keys.keys);
    hx_mapping_close(cursor.shard.mapping);
    return status;
}

/* The path of shard `index`, from that of the shard at `given`. */
static hx_status sibling_path(const char *path, split given, int64_t index, char *sibling) {
    char suffix[64] = "";
    if (given.count > 1) {
        snprintf(suffix, sizeof suffix, SHARD_SUFFIX, given.index + 1, given.count);
    }
    const int stem = (int)strlen(path) - (int)strlen(suffix);
    if (stem < 0 || strcmp(path + stem, suffix) != 0) {
        return HX_FAIL(HX_ERROR_DATA,
                       "%s: split.no and split.count make it a shard, whose name must end in %s "
                       "for the others to be found",
                       path, suffix);
    }
    if (given.count > 1) {
        snprintf(suffix, sizeof suffix, SHARD_SUFFIX, index + 1, given.count);
    }
    snprintf(sibling, PATH_MAX, "%.*s%s", stem, path, suffix);
    return HX_OK;
}

/* ---- Opening -------------------------------------------------------------------------------- */

/* Also compares a name with a tensor, which starts with its own. */
static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

static void sort_tensors(hx_gguf *file) {
    qsort(file->tensors, (size_t)file->tensor_count, sizeof *file->tensors, compare_names);
}

static hx_status index_tensors(const opening *state) {
    hx_gguf *file = state->file;
    if (state->stated_tensors >= 0 && state->stated_tensors != file->tensor_count) {
        return HX_FAIL(HX_ERROR_DATA,
                       "key split.tensors.count is %" PRId64 ", but the shards hold %" PRId64
                       "; download them all from one place",
                       state->stated_tensors, file->tensor_count);
    }
    sort_tensors(file);
    for (int64_t i = 1; i < file->tensor_count; i++) {
        if (compare_names(&file->tensors[i - 1], &file->tensors[i]) == 0) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s appears twice", file->tensors[i].name);
        }
    }
    return HX_OK;
}

static hx_status in_file(const char *path, hx_status status) {
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s: %s", path, hx_last_error());
}

static hx_status add_shards(opening *state, const char *path, split given) {
    for (int64_t i = 0; i < (state->with_tensors ? given.count : 1); i++) {
        char sibling[PATH_MAX];
        HX_TRY(sibling_path(path, given, i, sibling));
        if (access(sibling, F_OK) != 0) {
            return HX_FAIL(HX_ERROR_IO,
                           "%s is missing; put all %" PRId64 " shards of the model in one folder",
                           sibling, given.count);
        }
        HX_TRY(in_file(sibling, add_shard(state, i, sibling)));
    }
    return state->with_tensors ? in_file(path, index_tensors(state)) : HX_OK;
}

static hx_status begin_opening(int64_t shard_count, bool with_tensors, opening *state) {
    hx_gguf *file = calloc(1, sizeof *file);
    hx_gguf_shard *shards = calloc((size_t)shard_count, sizeof *shards);
    if (!file || !shards) {
        free(file);
        free(shards);
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while opening a GGUF file");
    }
    *file = (hx_gguf){.shards = shards, .shard_count = shard_count};
    *state = (opening){file, with_tensors, HX_GGUF_MAX_HEADER_BYTES, -1};
    return HX_OK;
}

static hx_status end_opening(const opening *state, hx_status status, hx_gguf **file) {
    if (status == HX_OK) {
        *file = state->file;
    } else {
        hx_gguf_close(state->file);
    }
    return status;
}

static hx_status open_path(const char *path, bool with_tensors, hx_gguf **file) {
    split given;
    opening state;
    *file = NULL;
    HX_TRY(in_file(path, peek_split(path, &given)));
    HX_TRY(begin_opening(given.count, with_tensors, &state));
    return end_opening(&state, add_shards(&state, path, given), file);
}

hx_status hx_gguf_open(const char *path, hx_gguf **file) {
    return open_path(path, true, file);
}

hx_status hx_gguf_open_metadata(const char *path, hx_gguf **file) {
    return open_path(path, false, file);
}

hx_status hx_gguf_open_memory(const void *bytes, size_t size, hx_gguf **file) {
    opening state;
    *file = NULL;
    HX_TRY(begin_opening(1, true, &state));
    state.file->shards[0] = (hx_gguf_shard){bytes, size, NULL};
    const hx_status status = parse_shard(&state, 0, state.file);
    return end_opening(&state, status == HX_OK ? index_tensors(&state) : status, file);
}

void hx_gguf_close(hx_gguf *file) {
    if (!file) {
        return;
    }
    for (int64_t i = 0; i < file->shard_count; i++) {
        hx_mapping_close(file->shards[i].mapping);
    }
    free(file->shards);
    free(file->tensors);
    free(file->keys);
    free(file);
}

hx_status hx_gguf_check_unchanged(const hx_gguf *file) {
    for (int64_t i = 0; i < file->shard_count; i++) {
        HX_TRY(hx_mapping_check(file->shards[i].mapping));
    }
    return HX_OK;
}

/* ---- Tensors -------------------------------------------------------------------------------- */

uint64_t hx_gguf_file_bytes(const hx_gguf *file) {
    uint64_t bytes = 0;
    for (int64_t i = 0; i < file->shard_count; i++) {
        bytes += file->shards[i].size;
    }
    return bytes;
}

int64_t hx_gguf_tensor_count(const hx_gguf *file) {
    return file->tensor_count;
}

const hx_gguf_tensor *hx_gguf_tensor_at(const hx_gguf *file, int64_t index) {
    return &file->tensors[index];
}

const hx_gguf_tensor *hx_gguf_find_tensor(const hx_gguf *file, const char *name) {
    if (file->tensor_count == 0) {
        return NULL;
    }
    return bsearch(name, file->tensors, (size_t)file->tensor_count, sizeof *file->tensors,
                   compare_names);
}

/* The length of "blk.N." if the name is that and then `rest`, or else 0. */
static int block_prefix(const char *name, const char *rest) {
    int length = 0;
    sscanf(name, "blk.%*[0-9].%n", &length);
    return strcmp(name + length, rest) == 0 ? length : 0;
}

void hx_gguf_rename_tensors(hx_gguf *file, const char *old_name, const char *new_name) {
    for (int64_t i = 0; i < file->tensor_count; i++) {
        if (block_prefix(file->tensors[i].name, new_name) > 0) {
            return;
        }
    }
    for (int64_t i = 0; i < file->tensor_count; i++) {
        char *name = file->tensors[i].name;
        const size_t prefix = (size_t)block_prefix(name, old_name);
        if (prefix > 0 && prefix + strlen(new_name) < HX_GGUF_NAME_CAPACITY) {
            memcpy(name + prefix, new_name, strlen(new_name) + 1);
        }
    }
    sort_tensors(file);
}

void hx_gguf_advise(const hx_gguf *file, const char *start, int64_t bytes, hx_page_advice advice) {
    for (int64_t i = 0; i < file->shard_count; i++) {
        hx_mapping_advise(file->shards[i].mapping, start, bytes, advice);
    }
}

bool hx_gguf_find_direct(const hx_gguf *file, const char *byte, hx_file_place *place) {
    bool is_found = false;
    for (int64_t i = 0; i < file->shard_count && !is_found; i++) {
        is_found = hx_mapping_find_direct(file->shards[i].mapping, byte, place);
    }
    return is_found;
}

void hx_gguf_want_huge_pages(const hx_gguf *file) {
    for (int64_t i = 0; i < file->shard_count && file->shards[i].mapping; i++) {
        madvise((void *)file->shards[i].bytes, file->shards[i].size, MADV_HUGEPAGE);
    }
}

void hx_gguf_release_pages(const hx_gguf *file, const hx_gguf_tensor *tensor) {
    if (file->shards[0].mapping) { /* a caller's own memory would be zeroed */
        release_range(tensor->data, (size_t)tensor->bytes);
    }
}
