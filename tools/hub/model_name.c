#include "hub/model_name.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "hub/file_names.h"

enum { MAX_NAME_PART = 96 };

/* The length of an owner or a name at the start of `text`, or 0. */
static size_t name_part(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_' ||
           (length > 0 && (text[length] == '-' || text[length] == '.'))) {
        length++;
    }
    return length <= MAX_NAME_PART ? length : 0;
}

bool hx_is_repository_name(const char *name) {
    const size_t owner = name_part(name);
    const size_t rest = owner > 0 && name[owner] == '/' ? name_part(name + owner + 1) : 0;
    return rest > 0 && name[owner + 1 + rest] == '\0';
}

static bool skip(const char **text, const char *start) {
    const bool found = strncasecmp(*text, start, strlen(start)) == 0;
    *text += found ? strlen(start) : 0;
    return found;
}

/* What follows the host, or NULL if it is not Hugging Face's. */
static const char *after_host(const char *text) {
    if (skip(&text, "hf://")) {
        return text;
    }
    if (!skip(&text, "https://")) {
        skip(&text, "http://");
    }
    skip(&text, "www.");
    return skip(&text, "huggingface.co/") || skip(&text, "hf.co/") ? text : NULL;
}

/* Decodes %20 and its kind, up to the first of `ends`. */
static hx_status unescape(const char *text, const char *ends, hx_path *plain) {
    HX_TRY(hx_path_set(plain, "%.*s", (int)strcspn(text, ends), text));
    char *out = plain->text;
    for (const char *in = plain->text; *in; in++, out++) {
        *out = *in;
        if (*in == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2])) {
            *out = (char)strtol((char[]){in[1], in[2], '\0'}, NULL, 16);
            in += 2;
        }
    }
    *out = '\0';
    return HX_OK;
}

/* A GGUF file stands for its model, and a folder for the model in it. A checkpoint's file stands
 * for the repository. */
static hx_status read_file(const char *text, const char *ends, hx_model_name *name) {
    hx_path *tag = &name->tag;
    HX_TRY(unescape(text, ends, tag));
    const size_t length = strlen(tag->text);
    if (hx_ends_with(tag->text, ".gguf")) {
        return hx_to_first_shard(tag);
    }
    if (hx_is_weights_file(tag->text) || hx_is_settings_file(tag->text) ||
        hx_ends_with(tag->text, ".md")) {
        tag->text[0] = '\0';
        name->has_vague_tag = true;
    } else if (hx_ends_with(tag->text, "/")) {
        tag->text[length - 1] = '\0';
    }
    return HX_OK;
}

static hx_status read_address(const char *argument, const char *rest, hx_model_name *name) {
    size_t length = name_part(rest);
    length += rest[length] == '/' ? 1 + name_part(rest + length + 1) : 0;
    HX_TRY(hx_path_set(&name->place, "%.*s", (int)length, rest));
    rest += length;
    name->may_be_repository = hx_is_repository_name(name->place.text) && strchr("/:?#", *rest);
    if (name->may_be_repository && skip(&rest, ":")) {
        /* The second is how Ollama names a model without a type. */
        name->has_vague_tag = !*rest || strcmp(rest, "latest") == 0;
        return hx_path_set(&name->tag, "%s", name->has_vague_tag ? "" : rest);
    }
    const char *shown = strstr(rest, "show_file_info=");
    skip(&rest, "/");
    if (skip(&rest, "blob/") || skip(&rest, "resolve/") || skip(&rest, "tree/")) {
        HX_REQUIRE(skip(&rest, "main") && strchr("/?#", *rest),
                   "%s is not on the main branch, which is the only one that hexpert reads; put "
                   "main in the address, or download the file and give its path",
                   argument);
        skip(&rest, "/");
    } else if (!hx_starts_with(argument, "hf://")) {
        name->may_be_repository &= strchr("?#", *rest) != NULL;
    }
    HX_REQUIRE(name->may_be_repository,
               "%s is not the address of a model or of one of its files; give "
               "hf.co/owner/name[:quant]",
               argument);
    return shown ? read_file(strchr(shown, '=') + 1, "&#", name) : read_file(rest, "?#", name);
}

hx_status hx_read_model_name(const char *argument, hx_model_name *name) {
    const bool exists = access(argument, F_OK) == 0;
    const char *address = exists ? NULL : after_host(argument);
    *name = (hx_model_name){.may_be_path = !address};
    if (address) {
        return read_address(argument, address, name);
    }
    HX_TRY(hx_path_set(&name->place, "%s", argument));
    char *colon = exists ? NULL : strrchr(name->place.text, ':');
    if (colon && colon[1]) {
        *colon = '\0';
        HX_TRY(hx_path_set(&name->tag, "%s", colon + 1));
    }
    /* A mistyped file name should not be sent to a server. */
    name->may_be_repository = hx_is_repository_name(name->place.text) &&
                              (hx_quant_of(name) || !hx_ends_with(name->place.text, ".gguf"));
    return HX_OK;
}
