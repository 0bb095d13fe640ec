/* `hexpert download`: gets a model into the cache, and says where its file is. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/session.h"
#include "hub/resolve.h"

static hx_status print_head(const char *model) {
    char *path = NULL;
    HX_TRY(hx_download_draft_head(model, &path));
    if (path) {
        puts(path);
    }
    free(path);
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    hx_session session = {0};
    bool update = false;
    bool with_head = false;
    const hx_option options[] = {
        hx_model_option(&session, true),
        {"--update", .flag = &update,
         .help = "replace it if the repository has changed; convert a folder again"},
        {"--mtp", .flag = &with_head,
         .help = "also get its MTP head, if that is a file of its own, and print the path"},
        {0},
    };
    hx_parse_options(call, options, NULL);
    char *path = NULL;
    HX_TRY((update ? hx_resolve_updated_model : hx_resolve_model)(session.model_name, &path));
    puts(path);
    free(path);
    return with_head ? print_head(session.model_name) : HX_OK;
}

const hx_command hx_download_command = {
    .name = "download",
    .summary = "Download or convert a model into the cache, and print its GGUF file's path",
    .example = "hexpert download HuggingFaceTB/SmolLM2-135M-Instruct:q8_0",
    .run = run,
};
