#include "cli/writing.h"

#include "convert/mix.h"

enum { MAX_THREADS = 1024 };

void hx_parse_writing_options(const hx_call *call, const hx_option *own, hx_writing *writing) {
    hx_convert_options *options = &writing->options;
    int64_t threads = 0;
    const hx_option shared[] = {
        {"OUT", .help = "The GGUF file to write", .required = true, .text = &writing->out_path},
        {"--quant", .value = writing->mixes, .help = writing->mix_help, .text = &options->mix},
        {"--threads", 't', "N", "Threads (default: all that this process may use)",
         .integer = &threads, .min = 1, .max = MAX_THREADS},
        {0},
    };
    hx_parse_options(call, own, shared);
    const hx_mix *mix = NULL;
    if (options->mix && hx_mix_find(options->mix, writing->mixes, &mix) != HX_OK) {
        hx_usage_error(call, "%s", hx_last_error());
    }
    options->threads = (int32_t)threads;
    writing->progress = (hx_progress){.action = "Writing", .subject = writing->out_path};
    options->progress = hx_progress_show;
    options->progress_context = &writing->progress;
}
