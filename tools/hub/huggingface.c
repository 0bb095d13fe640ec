#include "hub/huggingface.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#define SPACE " \t\r\n"
#define MODEL_PREFIX "models--"

static bool is_true(const char *variable) {
    const char *value = hx_environment(variable);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

static const char *first_set(const char *variable, const char *older) {
    return hx_environment(variable) ? variable : older;
}

const char *hx_offline_variable(void) {
    const char *variable = first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    return is_true(variable) ? variable : NULL;
}

/* ---- Folders -------------------------------------------------------------------------------- */

/* Appends the value of the $NAME or ${NAME} that `text` starts with, or else its first byte. */
static hx_status expand_next(const char **text, hx_path *path) {
    const bool braced = hx_starts_with(*text, "${");
    const char *name = *text + 1 + braced;
    int length = 0;
    while (**text == '$' && (isalnum((unsigned char)name[length]) || name[length] == '_')) {
        length++;
    }
    hx_path variable;
    HX_TRY(hx_path_set(&variable, "%.*s", length, name));
    const char *value = !braced || name[length] == '}' ? getenv(variable.text) : NULL;
    if (!value) {
        return hx_path_set(path, "%s%c", path->text, *(*text)++);
    }
    *text = name + length + braced;
    return hx_path_set(path, "%s%s", path->text, value);
}

/* No shell has expanded ~ and variables where a setting comes from a service's file. */
static hx_status expand(const char *text, hx_path *path) {
    const char *home = hx_environment("HOME");
    const bool at_home = home && (strcmp(text, "~") == 0 || hx_starts_with(text, "~/"));
    HX_TRY(hx_path_set(path, "%s", at_home ? home : ""));
    for (text += at_home; *text;) {
        HX_TRY(expand_next(&text, path));
    }
    return HX_OK;
}

static hx_status find_in_home(const char *variable, const char *name, hx_path *path) {
    const char *own = hx_environment(variable);
    const char *home = hx_environment("HF_HOME");
    const char *shared = hx_environment("XDG_CACHE_HOME");
    if (own) {
        return expand(own, path);
    }
    HX_TRY(expand(home ? home : shared ? shared : "~/.cache", path));
    return hx_path_set(path, "%s%s/%s", path->text, home ? "" : "/huggingface", name);
}

hx_status hx_huggingface_cache(hx_path *folder) {
    return find_in_home(first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", folder);
}

hx_status hx_huggingface_folder(const char *repository, hx_path *folder) {
    HX_TRY(hx_huggingface_cache(folder));
    return hx_path_set(folder, "%s/" MODEL_PREFIX "%.*s--%s", folder->text,
                       (int)strcspn(repository, "/"), repository, hx_base_name(repository));
}

bool hx_huggingface_repository(const char *folder_name, hx_path *repository) {
    if (!hx_starts_with(folder_name, MODEL_PREFIX)) {
        return false;
    }
    const char *owner = folder_name + strlen(MODEL_PREFIX);
    const char *end = strstr(owner, "--");
    return end && hx_path_set(repository, "%.*s/%s", (int)(end - owner), owner, end + 2) == HX_OK;
}

bool hx_huggingface_main_commit(const char *repository, hx_commit *commit) {
    hx_path path;
    hx_path content;
    if (hx_huggingface_folder(repository, &path) != HX_OK ||
        hx_path_set(&path, "%s/refs/main", path.text) != HX_OK ||
        !hx_read_small_file(path.text, &content)) {
        return false;
    }
    content.text[strcspn(content.text, SPACE)] = '\0';
    if (!hx_is_hex(content.text, HX_SHA1_DIGITS)) {
        return false;
    }
    memcpy(commit->text, content.text, sizeof commit->text);
    return true;
}

/* ---- The token ------------------------------------------------------------------------------ */

static hx_status take_token(const char *text, const char *origin, hx_token *token) {
    text += strspn(text, SPACE);
    size_t length = 0;
    while (isgraph((unsigned char)text[length])) {
        length++;
    }
    HX_REQUIRE(length < sizeof token->value.text && !text[length + strspn(text + length, SPACE)],
               "%s is not one word of printable ASCII; copy the token again", origin);
    return hx_path_set(&token->value, "%.*s", (int)length, text);
}

hx_status hx_read_token(hx_token *token) {
    const char *variable = first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    const char *given = hx_environment(variable);
    HX_TRY(take_token(given ? given : "", variable, token));
    token->from_login = false;
    if (token->value.text[0] || is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return HX_OK;
    }
    hx_path path;
    hx_path content;
    HX_TRY(find_in_home("HF_TOKEN_PATH", "token", &path));
    token->from_login = hx_read_small_file(path.text, &content);
    return token->from_login ? take_token(content.text, path.text, token) : HX_OK;
}
