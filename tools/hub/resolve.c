#include "hub/resolve.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/converted.h"
#include "hub/repository.h"

static bool is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

/* A local path wins over a repository of the same name. `quant` points into `argument`. */
static hx_status find(const char *argument, hx_want want, hx_path *local, const char **quant) {
    HX_TRY(hx_path_set(local, "%s", argument));
    if (access(argument, F_OK) == 0) {
        return HX_OK;
    }
    const int reason = errno;
    hx_path name = *local;
    char *colon = want == HX_WANT_CHECKPOINT ? NULL : strrchr(name.text, ':');
    if (colon && colon[1]) {
        *colon = '\0';
        *quant = argument + (colon - name.text) + 1;
    }
    if (is_folder(name.text)) {
        *local = name;
        return HX_OK;
    }
    /* A mistyped file name should not be sent to a server. */
    if (!hx_is_repository_name(name.text) || (!*quant && hx_ends_with(name.text, ".gguf"))) {
        return HX_FAIL(HX_ERROR_IO, "cannot open %s: %s; give %s", argument, strerror(reason),
                       want == HX_WANT_CHECKPOINT
                           ? "a folder of safetensors, or owner/name"
                           : "a GGUF file, a folder of safetensors, or owner/name[:quant]");
    }
    return hx_get_repository(name.text, want, *quant, local);
}

static hx_status resolve(const char *argument, hx_want want, char **result) {
    hx_path found;
    const char *quant = NULL;
    HX_TRY(find(argument, want, &found, &quant));
    hx_path path = found;
    if (want == HX_WANT_CHECKPOINT) {
        HX_REQUIRE(is_folder(found.text), "%s is a file; give the folder that holds config.json",
                   argument);
    } else if (is_folder(found.text)) {
        HX_TRY(want == HX_WANT_MODEL ? hx_get_converted_model(found.text, quant, &path)
                                     : hx_get_converted_vocabulary(found.text, &path));
    }
    *result = strdup(path.text);
    return *result ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "out of memory");
}

hx_status hx_resolve_model(const char *model, char **gguf_path) {
    return resolve(model, HX_WANT_MODEL, gguf_path);
}

hx_status hx_resolve_vocabulary(const char *model, char **gguf_path) {
    return resolve(model, HX_WANT_VOCABULARY, gguf_path);
}

hx_status hx_resolve_source(const char *source, char **folder) {
    return resolve(source, HX_WANT_CHECKPOINT, folder);
}
