/* `hexpert list`: the models in our cache and in Hugging Face's. */
#include <stdio.h>

#include "api/json.h"
#include "base/units.h"
#include "cli/cli.h"
#include "hub/inventory.h"

enum { MAX_NAME_COLUMN = 72 };

static const char *cache_of(const hx_cached_model *model) {
    return model->is_foreign ? "huggingface" : "hexpert";
}

static hx_status print_table(const hx_inventory *inventory) {
    if (inventory->count == 0) {
        fputs("No models are cached; `hexpert download` gets one\n", stderr);
        return HX_OK;
    }
    hx_path name;
    int width = (int)strlen("NAME");
    for (size_t i = 0; i < inventory->count; i++) {
        HX_TRY(hx_cached_name(&inventory->models[i], &name));
        width = (int)hx_max(width, hx_min((int64_t)strlen(name.text), MAX_NAME_COLUMN));
    }
    printf("%-*s  %-11s  %10s  %s\n", width, "NAME", "FORMAT", "SIZE", "CACHE");
    for (size_t i = 0; i < inventory->count; i++) {
        const hx_cached_model *model = &inventory->models[i];
        HX_TRY(hx_cached_name(model, &name));
        hx_make_printable(name.text);
        printf("%-*s  %-11s  %10s  %s%s\n", width, name.text, model->format,
               hx_in_units(model->bytes).text, cache_of(model),
               model->head.text[0] ? ", with its MTP head" : "");
    }
    return HX_OK;
}

static hx_status add_json(json_t *list, const hx_cached_model *model) {
    hx_path name;
    HX_TRY(hx_cached_name(model, &name));
    json_t *head = model->head.text[0] ? hx_json_string(model->head.text) : json_null();
    json_t *entry =
        json_pack("{so so sI ss so so}", "name", hx_json_string(name.text), "format",
                  hx_json_string(model->format), "bytes", (json_int_t)model->bytes, "cache",
                  cache_of(model), "path", hx_json_string(model->path.text), "mtp", head);
    return json_array_append_new(list, entry) == 0 ? HX_OK : hx_no_memory();
}

static hx_status print_json(const hx_inventory *inventory) {
    json_t *list = json_array();
    hx_status status = list ? HX_OK : hx_no_memory();
    for (size_t i = 0; status == HX_OK && i < inventory->count; i++) {
        status = add_json(list, &inventory->models[i]);
    }
    if (status == HX_OK) {
        json_dumpf(list, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
        putchar('\n');
    }
    json_decref(list);
    return status;
}

static hx_status run(const hx_call *call) {
    bool json = false;
    const hx_option options[] = {
        {"--json", .flag = &json, .help = "print a JSON list, with paths and exact sizes"},
        {0},
    };
    hx_parse_options(call, options, NULL);
    hx_inventory inventory = {0};
    hx_status status = hx_inventory_take(&inventory);
    if (status == HX_OK) {
        status = json ? print_json(&inventory) : print_table(&inventory);
    }
    hx_inventory_free(&inventory);
    return status;
}

const hx_command hx_list_command = {
    .name = "list",
    .summary = "List the models in hexpert's cache and in Hugging Face's",
    .example = "hexpert list --json",
    .run = run,
};
