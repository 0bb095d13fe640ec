#include "cli/writing.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert/mix.h"

enum { MAX_THREADS = 1024 };

static void show_progress(void *context, int64_t done, int64_t total) {
    hx_writing *writing = context;
    const int percent = (int)(100 * (double)done / (double)total);
    if (percent != writing->shown_percent) {
        fprintf(stderr, "\rWriting %.2f GiB: %3d%%", (double)total * 0x1p-30, percent);
        writing->shown_percent = percent;
    }
}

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
    options->progress = isatty(STDERR_FILENO) ? show_progress : NULL;
    options->progress_context = writing;
    writing->shown_percent = -1;
}

hx_status hx_end_writing(const hx_writing *writing, hx_status status) {
    struct stat written;
    if (writing->shown_percent >= 0) {
        fputc('\n', stderr);
    }
    if (status == HX_OK && stat(writing->out_path, &written) == 0) {
        fprintf(stderr, "Wrote %s (%.2f GiB)\n", writing->out_path,
                (double)written.st_size * 0x1p-30);
    }
    return status;
}
