/* `hexpert download`: gets a model into the cache, and says where its file is. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/session.h"
#include "hub/resolve.h"

static hx_status run(const hx_call *call) {
    hx_session session = {0};
    const hx_option options[] = {hx_model_option(&session, true), {0}};
    hx_parse_options(call, options, NULL);
    char *path = NULL;
    HX_TRY(hx_resolve_model(session.model_name, &path));
    puts(path);
    free(path);
    return HX_OK;
}

const hx_command hx_download_command = {
    .name = "download",
    .summary = "Download or convert a model into the cache, and print its GGUF file's path",
    .example = "hexpert download HuggingFaceTB/SmolLM2-135M-Instruct:q8_0",
    .run = run,
};
