#include "cli/drafts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/flag_names.h"
#include "hub/resolve.h"
#include "model/head.h"

hx_draft_kind hx_draft_kind_of(const hx_draft_options *options) {
    static const char *const NAMES[HX_DRAFT_MODEL] = {"auto", "none", "lookup", "mtp"};
    int kind = HX_DRAFT_AUTO;
    while (options->name && kind < HX_DRAFT_MODEL && strcmp(options->name, NAMES[kind]) != 0) {
        kind++;
    }
    return (hx_draft_kind)kind;
}

typedef hx_status resolver(const char *name, char **path);

/* `resolve` may find nothing. */
static hx_status open_file(resolver *resolve, const char *name, hx_model **model) {
    char *path = NULL;
    HX_TRY(resolve(name, &path));
    const hx_status status = path ? hx_model_open(path, model) : HX_OK;
    free(path);
    return status;
}

static hx_status open_side_file(resolver *resolve, const char *model_name, const hx_model *model,
                                hx_model **side) {
    HX_TRY(open_file(resolve, model_name, side));
    return *side && (*side)->head ? hx_check_head(model, (*side)->head) : HX_OK;
}

/* A file that was found by its name alone may be another model's, or no head at all. */
static void try_side_file(const char *model_name, const hx_model *model, hx_model **side) {
    const hx_status status = open_side_file(hx_resolve_draft_head, model_name, model, side);
    if (status != HX_OK) {
        fprintf(stderr, "warning: the MTP file beside the model is left out: %s\n",
                hx_error_with_flags());
    }
    if (*side && (status != HX_OK || !hx_holds_only_head(*side))) {
        hx_model_close(*side);
        *side = NULL;
    }
}

hx_status hx_open_drafts(hx_draft_options *options, const char *model_name, const hx_model *model,
                         hx_generator_args *args) {
    const hx_draft_kind kind = hx_draft_kind_of(options);
    const bool lacks_head = !model->head && hx_may_have_head(model);
    if (kind == HX_DRAFT_MODEL) {
        const hx_status status = open_file(hx_resolve_model, options->name, &options->model);
        HX_TRY(status == HX_OK
                   ? HX_OK
                   : HX_FAIL(status, "--draft takes auto, none, lookup, mtp or a model: %s",
                             hx_last_error()));
    } else if (kind == HX_DRAFT_MTP && lacks_head) {
        HX_TRY(open_side_file(hx_download_draft_head, model_name, model, &options->model));
    } else if (kind == HX_DRAFT_AUTO && lacks_head) {
        try_side_file(model_name, model, &options->model);
    }
    args->draft = kind;
    args->draft_model = options->model;
    args->draft_tokens = options->tokens;
    return HX_OK;
}
