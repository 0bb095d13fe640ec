/* What the commands that generate text share: the sampling options, the chat template, and
 * printing a reply. */
#ifndef HX_CLI_GENERATION_H
#define HX_CLI_GENERATION_H

#include <stdio.h>

#include "cli/session.h"

/* Start from HX_MODELS_SAMPLING: what stays negative comes from the model's file. */
typedef struct hx_sampling {
    double temperature;
    int64_t top_k;
    double top_p;
    double min_p;
    double repetition_penalty;
    double presence_penalty;
    double frequency_penalty;
} hx_sampling;

#define HX_MODELS_SAMPLING                                                                         \
    { -1, -1, -1, -1, -1, 0, 0 }

/* Rows for a command's table of options. */
// clang-format off
#define HX_SAMPLING_OPTIONS(s) \
    {"--temp", .value = "T", .real = &(s).temperature, .max = 1000, \
     .help = "temperature; 0 always takes the best token (default: the model's, or 0.8)"}, \
    {"--top-k", .value = "K", .integer = &(s).top_k, .max = INT32_MAX, \
     .help = "keep the K most likely tokens (default: the model's, or 0 for all)"}, \
    {"--top-p", .value = "P", .real = &(s).top_p, .max = 1, \
     .help = "keep the most likely tokens, up to a total of P (default: the model's, or 0.95)"}, \
    {"--min-p", .value = "P", .real = &(s).min_p, .max = 1, \
     .help = "drop tokens under P times the best one's chance (default: the model's, or 0)"}, \
    {"--presence-penalty", .value = "X", .real = &(s).presence_penalty, .min = -2, .max = 2, \
     .help = "subtract X from the logit of a token that the reply has (default 0)"}, \
    {"--frequency-penalty", .value = "X", .real = &(s).frequency_penalty, .min = -2, .max = 2, \
     .help = "subtract X for each time that the reply has it (default 0)"}
#define HX_PENALTY_OPTION(s) \
    {"--repeat-penalty", .value = "R", .real = &(s).repetition_penalty, .min = 0.01, .max = 10, \
     .help = "penalize the tokens of the reply so far (default: the model's, or 1 for none)"}
// clang-format on

/* A request with the settings that were given, which it points at. */
hx_request_args hx_sampling_request(const hx_sampling *sampling);

hx_option hx_template_option(const char **path);
hx_option hx_schema_option(const char **path);

/* Takes the template from the file at `path`, or without one from the model. */
hx_status hx_open_chat(const hx_session *session, const char *path, hx_chat **chat);

typedef struct hx_phase {
    int64_t tokens;
    double seconds;
} hx_phase;

typedef struct hx_reply_speed {
    hx_phase prefill;
    hx_phase decode;
    int64_t length; /* of the prompt and the reply together */
    int64_t drafted_tokens;
    int64_t accepted_tokens;
} hx_reply_speed;

/* Runs a request to its end, or through the `room` that its prompt leaves in the context. It prints
 * the content to stdout and to `record`, if that is given, and reasoning to stderr. */
hx_status hx_print_reply(const hx_session *session, hx_request_args args, int64_t prompt_tokens,
                         int64_t room, FILE *record, hx_reply_speed *speed);

/* To stderr: a line for each phase, or for a chat one dim line in all. */
void hx_report_speed(const hx_reply_speed *speed);
void hx_report_speed_briefly(const hx_reply_speed *speed, int64_t context);

/* Cancels the reply that is being printed, if any. It is a signal handler. */
void hx_interrupt_reply(int signal_number);

#endif
