#include <stdlib.h>

#include "cli/writing.h"
#include "hub/resolve.h"

static hx_status run(const hx_call *call) {
    const char *source = NULL;
    const hx_option options[] = {
        {"SOURCE", .help = "A folder of safetensors, or owner/name on Hugging Face",
         .required = true, .text = &source},
        {0},
    };
    hx_writing writing = {.mixes = HX_CONVERT_MIXES,
                          .mix_help = "The weights' formats (default: the checkpoint's own)"};
    hx_parse_writing_options(call, options, &writing);
    char *folder = NULL;
    HX_TRY(hx_resolve_source(source, &folder));
    hx_status status = hx_check_overwrite(writing.out_path, "GGUF", folder);
    status = status == HX_OK ? hx_convert(folder, writing.out_path, &writing.options) : status;
    hx_progress_end(&writing.progress);
    free(folder);
    return status;
}

const hx_command hx_convert_command = {
    .name = "convert",
    .summary = "Convert a Hugging Face model from safetensors to GGUF",
    .example = "hexpert convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quant q4_k_m",
    .run = run,
};
