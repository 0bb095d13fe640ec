/* What `convert` and `synth` share: their options and their progress line. */
#ifndef HX_CLI_WRITING_H
#define HX_CLI_WRITING_H

#include "cli/cli.h"
#include "convert/convert.h"
#include "hub/progress.h"

typedef struct hx_writing {
    const char *mixes;    /* that --quant accepts */
    const char *mix_help; /* states the default */

    const char *out_path;
    hx_convert_options options;
    hx_progress progress; /* for the caller to end */
} hx_writing;

/* Parses a command's own options, then OUT, --quant and --threads, and sets up progress. */
void hx_parse_writing_options(const hx_call *call, const hx_option *own, hx_writing *writing);

#endif
