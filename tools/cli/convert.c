#include "cli/writing.h"

static hx_status run(const hx_call *call) {
    const char *folder = NULL;
    const hx_option options[] = {
        {"SOURCE", .help = "A folder with config.json, tokenizer.json and safetensors files",
         .required = true, .text = &folder},
        {0},
    };
    hx_writing writing = {.mixes = HX_CONVERT_MIXES,
                          .mix_help = "The weights' formats (default: the checkpoint's own)"};
    hx_parse_writing_options(call, options, &writing);
    return hx_end_writing(&writing, hx_convert(folder, writing.out_path, &writing.options));
}

const hx_command hx_convert_command = {
    .name = "convert",
    .summary = "Convert a Hugging Face model from safetensors to GGUF",
    .example = "hexpert convert SmolLM2-135M-Instruct smollm2.gguf --quant q4_k_m",
    .run = run,
};
