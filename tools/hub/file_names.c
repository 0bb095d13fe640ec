#include "hub/file_names.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#define WORD_STARTS_AFTER "-._/ "
#define WORD_ENDS_AT "-./ "

static const char *const settings_files[] = {
    "config.json",           "generation_config.json",  "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
};

static const char *const head_words[] = {"mtp", "nextn", "assistant", NULL};
static const char *const other_side_words[] = {"eagle", "eagle3",  "dflash",  "dspark",
                                               "draft", "drafter", "imatrix", NULL};
static const char *const side_prefixes[] = {"mtp-", "eagle3-", "dflash-", "dspark-"};

/* What follows the model's name in a head's. A shared head has no embeddings of its own. */
static const char *const ending_words[] = {"shared", "ud", "gguf", NULL};

bool hx_is_settings_file(const char *path) {
    for (size_t i = 0; i < HX_COUNT_OF(settings_files); i++) {
        if (strcmp(path, settings_files[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* Some repositories hold the weights a second time, as consolidated.safetensors. */
bool hx_is_weights_file(const char *path) {
    return hx_starts_with(path, "model") && !strchr(path, '/') &&
           (hx_ends_with(path, ".safetensors") || hx_ends_with(path, ".safetensors.index.json"));
}

hx_shard_name hx_read_shard_name(const char *path) {
    const size_t length = strlen(path);
    const size_t suffix = strlen("-00001-of-00002.gguf");
    const char *at = length > suffix ? path + length - suffix : "";
    if (at[0] == '-' && strspn(at + 1, "0123456789") == 5 && hx_starts_with(at + 6, "-of-") &&
        strspn(at + 10, "0123456789") == 5) {
        return (hx_shard_name){length - suffix, strtol(at + 1, NULL, 10),
                               strtol(at + 10, NULL, 10)};
    }
    return (hx_shard_name){length - strlen(".gguf"), 1, 1};
}

hx_status hx_to_first_shard(hx_path *path) {
    const hx_shard_name name = hx_read_shard_name(path->text);
    return !hx_ends_with(path->text, ".gguf") || name.number == 1
               ? HX_OK
               : hx_path_set(path, "%.*s-00001-of-%05ld.gguf", (int)name.stem, path->text,
                             name.count);
}

static bool starts_word(const char *path, const char *at) {
    return at == path || strchr(WORD_STARTS_AFTER, at[-1]);
}

static bool has_part(const char *path, const char *part, size_t length, const char *ends) {
    for (const char *at = path; *at; at++) {
        if (starts_word(path, at) && strncasecmp(at, part, length) == 0 &&
            strchr(ends, at[length])) {
            return true;
        }
    }
    return false;
}

bool hx_has_word(const char *path, const char *word) {
    return has_part(path, word, strlen(word), WORD_ENDS_AT);
}

/* The length of the one of `words` that the text starts with, or 0. */
static size_t starts_with_any(const char *text, const char *const *words) {
    const size_t length = strcspn(text, WORD_STARTS_AFTER);
    while (*words && (strlen(*words) != length || strncasecmp(text, *words, length) != 0)) {
        words++;
    }
    return *words ? length : 0;
}

static bool has_any(const char *path, const char *const *words) {
    for (const char *at = path; *at; at++) {
        if (starts_word(path, at) && starts_with_any(at, words)) {
            return true;
        }
    }
    return false;
}

/* 0 unless the text starts with the name of a format. Scales add about half a bit. */
static double bits_of(const char *text) {
    if (starts_with_any(text, (const char *[]){"F32", "FP32", NULL})) {
        return 32;
    }
    if (starts_with_any(text, (const char *[]){"F16", "FP16", "BF16", NULL})) {
        return 16;
    }
    if (starts_with_any(text, (const char *[]){"MXFP4", "NVFP4", NULL})) {
        return 4.5;
    }
    const char *q = *text && strchr("IiTt", *text) ? text + 1 : text;
    return toupper((unsigned char)*q) == 'Q' && q[1] >= '1' && q[1] <= '8' ? q[1] - '0' + 0.5 : 0;
}

hx_quant_word hx_find_quant_word(const char *path) {
    hx_quant_word found = {.bits = 8.5};
    for (const char *at = path; *at; at++) {
        const double bits = starts_word(path, at) ? bits_of(at) : 0;
        if (bits > 0 && (!found.start || bits <= found.bits)) {
            found = (hx_quant_word){at, (int)strcspn(at, WORD_ENDS_AT), bits};
        }
    }
    return found;
}

hx_side_hint hx_side_file_hint(const char *path) {
    bool certain = strcasestr(path, "mmproj") ||
                   (strcasestr(path, "imatrix") && !hx_find_quant_word(path).start);
    for (size_t i = 0; i < HX_COUNT_OF(side_prefixes); i++) {
        certain |= hx_starts_with(hx_base_name(path), side_prefixes[i]);
    }
    if (certain) {
        return HX_SIDE_YES;
    }
    return has_any(path, head_words) || has_any(path, other_side_words) ? HX_SIDE_MAYBE
                                                                        : HX_SIDE_NO;
}

/* A model called X-MTP may come with mmproj-X-MTP.gguf and X-MTP.imatrix.gguf. */
bool hx_is_head_name(const char *path) {
    const char *name = hx_base_name(path);
    return hx_starts_with(name, "mtp-") ||
           (has_any(path, head_words) && !has_any(name, other_side_words) &&
            !strcasestr(name, "mmproj"));
}

int hx_shared_name_length(const char *head, const char *model) {
    const char *name = hx_base_name(head);
    name += starts_with_any(name, head_words);
    name += strspn(name, WORD_STARTS_AFTER);
    const char *end = name;
    while (*end &&
           !(starts_word(name, end) && (bits_of(end) > 0 || starts_with_any(end, head_words) ||
                                        starts_with_any(end, ending_words)))) {
        end++;
    }
    const size_t length = end > name ? (size_t)(end - name) - 1 : 0;
    return length == 0 || has_part(hx_base_name(model), name, length, WORD_STARTS_AFTER)
               ? (int)length
               : -1;
}
