/* What `convert` and `synth` share: their options and their reports. */
#ifndef HX_CLI_WRITING_H
#define HX_CLI_WRITING_H

#include "cli/cli.h"
#include "convert/convert.h"

typedef struct hx_writing {
    const char *mixes;    /* that --quant accepts */
    const char *mix_help; /* states the default */

    const char *out_path;
    hx_convert_options options;
    int shown_percent;
} hx_writing;

/* Parses a command's own options, then OUT, --quant and --threads, and sets up progress. */
void hx_parse_writing_options(const hx_call *call, const hx_option *own, hx_writing *writing);

/* Ends the progress line, reports a success, and passes the status on. */
hx_status hx_end_writing(const hx_writing *writing, hx_status status);

#endif
