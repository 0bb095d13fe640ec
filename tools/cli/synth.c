#include <stdio.h>
#include <string.h>

#include "cli/writing.h"
#include "convert/synthetic.h"

static hx_status run(const hx_call *call) {
    char shapes[1024] = "One of";
    for (size_t i = 0; hx_shape_name(i); i++) {
        const size_t used = strlen(shapes);
        snprintf(shapes + used, sizeof shapes - used, "%s %s", i > 0 ? "," : "", hx_shape_name(i));
    }
    const char *shape = NULL;
    int64_t layers = 0;
    bool with_head = false;
    const hx_option options[] = {
        {"SHAPE", .help = shapes, .required = true, .text = &shape},
        {"--layers", .value = "N", .help = "Layers (default: as many as the real model has)",
         .integer = &layers, .min = 1, .max = HX_MAX_LAYERS},
        {"--mtp", .help = "Add a head for multi-token prediction", .flag = &with_head},
        {0},
    };
    hx_writing writing = {.mixes = HX_SYNTH_MIXES,
                          .mix_help = "The weights' formats (default: q4_k_m)"};
    hx_parse_writing_options(call, options, &writing);
    if (!hx_shape_find(shape)) {
        hx_usage_error(call, "there is no shape `%.40s`. %s will do.", shape, shapes);
    }
    const hx_status status =
        hx_synthesize(shape, layers, with_head, writing.out_path, &writing.options);
    hx_progress_end(&writing.progress);
    return status;
}

const hx_command hx_synth_command = {
    .name = "synth",
    .summary = "Write random weights in a real model's shape, to time it before downloading",
    .example = "hexpert synth qwen3-30b-a3b shape.gguf --layers 8",
    .run = run,
};
