/* `hexpert rm`: removes models from our cache. */
#include <stdio.h>

#include "base/units.h"
#include "cli/cli.h"
#include "hub/removal.h"

static hx_status report(const hx_cached_model *model) {
    hx_path name;
    HX_TRY(hx_cached_name(model, &name));
    hx_make_printable(name.text);
    printf(model->is_foreign ? "Left %s (%s, %s) in Hugging Face's cache\n"
                             : "Removed %s (%s, %s)\n",
           name.text, model->format, hx_in_units(model->bytes).text);
    return HX_OK;
}

static hx_status remove_models(hx_inventory *inventory, const char *name, bool safetensors) {
    HX_TRY(hx_inventory_take(inventory));
    HX_TRY(safetensors ? hx_choose_safetensors_to_remove(inventory, name)
                       : hx_choose_to_remove(inventory, name));
    HX_TRY(hx_remove_chosen(inventory));
    for (size_t i = 0; i < inventory->count; i++) {
        HX_TRY(inventory->models[i].chosen ? report(&inventory->models[i]) : HX_OK);
    }
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    const char *name = NULL;
    bool safetensors = false;
    const hx_option options[] = {
        {"NAME", .required = true, .text = &name,
         .help = "as `hexpert list` shows it; without :quant, all from that repository or folder"},
        {"--safetensors", .flag = &safetensors,
         .help = "remove only a repository's safetensors, and keep their conversions"},
        {0},
    };
    hx_parse_options(call, options, NULL);
    hx_inventory inventory = {0};
    const hx_status status = remove_models(&inventory, name, safetensors);
    hx_inventory_free(&inventory);
    return status;
}

const hx_command hx_rm_command = {
    .name = "rm",
    .summary = "Remove a model from hexpert's cache",
    .example = "hexpert rm HuggingFaceTB/SmolLM2-135M-Instruct:q8_0",
    .run = run,
};
