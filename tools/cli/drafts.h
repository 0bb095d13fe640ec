/* The options of speculative decoding. */
#ifndef HX_CLI_DRAFTS_H
#define HX_CLI_DRAFTS_H

#include "cli/cli.h"
#include "hexpert/generate.h"

/* Start it zeroed, which is `--draft auto`. The caller closes `model`. */
typedef struct hx_draft_options {
    const char *name;
    int64_t tokens;
    hx_model *model; /* a draft model, or a head's own file */
} hx_draft_options;

/* Rows for a command's table of options. */
// clang-format off
#define HX_DRAFT_OPTIONS(d, usual) \
    {"--draft", .value = "KIND", .text = &(d).name, \
     .help = "guess tokens ahead: auto, none, lookup, mtp or a MODEL (default " usual ")"}, \
    {"--draft-tokens", .value = "N", .integer = &(d).tokens, .min = 1, .max = HX_MAX_DRAFTS, \
     .help = "guesses in a step; under auto, the most (default: as many as pay)"}
// clang-format on

hx_draft_kind hx_draft_kind_of(const hx_draft_options *options);

/* Opens any file that the drafts for `model` come from, and fills in the drafts of `args`. */
hx_status hx_open_drafts(hx_draft_options *options, const char *model_name, const hx_model *model,
                         hx_generator_args *args);

#endif
