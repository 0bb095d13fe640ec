/* Checks every kernel of every tier against the reference, or times it. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"
#include "session.h"

static const char USAGE[] =
    "Usage: hexpert_harness [OPTIONS]\n"
    "Checks every kernel of every tier against the float64 reference, and prints what fails.\n\n"
    "  --device cpu|cuda  only this device (default: each that is present)\n"
    "  --tier NAME        only this tier\n"
    "  --filter TEXT      only the cases whose name holds TEXT\n"
    "  --seed N           other data and other random shapes (default: 0)\n"
    "  --quick            a subset for sanitizers\n"
    "  --verbose          name each case as it starts\n"
    "  --bench            time the fastest tier, or --tier, instead\n"
    "  --threads N        CPU threads of --bench\n"
    "  --tflops N         the device's arithmetic limit, for the floors of --bench\n\n"
    "Example: hexpert_harness --device cpu --filter matmul/Q4_K\n";

static const struct option OPTIONS[] = {
    {"device", required_argument, NULL, 'd'},  {"tier", required_argument, NULL, 'T'},
    {"filter", required_argument, NULL, 'f'},  {"seed", required_argument, NULL, 's'},
    {"threads", required_argument, NULL, 't'}, {"tflops", required_argument, NULL, 'F'},
    {"resume", required_argument, NULL, 'r'},  {"quick", no_argument, NULL, 'q'},
    {"verbose", no_argument, NULL, 'v'},       {"bench", no_argument, NULL, 'b'},
    {"help", no_argument, NULL, 'h'},          {0},
};

static bool read_number(const char *text, uint64_t *number) {
    char *end = NULL;
    *number = strtoull(text, &end, 10);
    return end != text && *end == '\0';
}

static bool read_option(hx_options *options, int letter, const char *value) {
    hx_progress *resume = &options->resume;
    uint64_t threads = 0;
    switch (letter) {
    case 'd':
        options->device = strcmp(value, "cuda") == 0 ? HX_DEVICE_CUDA : HX_DEVICE_CPU;
        return options->device == HX_DEVICE_CUDA || strcmp(value, "cpu") == 0;
    case 'T':
        options->tier = value;
        return true;
    case 'f':
        options->filter = value;
        return true;
    case 's':
        return read_number(value, &options->seed);
    case 'F':
        return read_number(value, &options->teraflops);
    case 't':
        options->threads = read_number(value, &threads) && threads < 9999 ? (int32_t)threads : -1;
        return options->threads >= 0;
    case 'r':
        return sscanf(value, "%ld,%ld,%ld,%ld", &resume->cases, &resume->passed, &resume->failed,
                      &resume->restarts) == 4;
    case 'h':
        fputs(USAGE, stdout);
        exit(0);
    default:
        options->quick |= letter == 'q';
        options->verbose |= letter == 'v';
        options->bench |= letter == 'b';
        return letter != '?';
    }
}

static void check_device(const hx_options *options, hx_device device) {
    if (options->device != HX_DEVICE_AUTO && options->device != device) {
        return;
    }
    hx_session session;
    hx_session_open(&session, options, device);
    if (session.tier_count > 0) {
        hx_check_closed_forms(&session);
        hx_check_small_operations(&session);
        hx_check_delta_net(&session);
        hx_check_indexer(&session);
        hx_check_streams(&session);
        hx_check_short_convs(&session);
        hx_check_message_gates(&session);
        hx_check_rope(&session);
        hx_check_sampling(&session);
        hx_check_attention(&session);
        hx_check_rope_attention(&session);
        hx_check_chain(&session);
        hx_check_fused_layers(&session);
        hx_check_matmul(&session);
        hx_check_moe(&session);
    }
    hx_session_close(&session);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    hx_options options = {.argv = argv};
    bool valid = true;
    for (int letter; valid && (letter = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        valid = read_option(&options, letter, optarg ? optarg : "");
    }
    if (!valid || optind < argc) {
        fputs(USAGE, stderr);
        return 2;
    }
    if (options.bench) {
        return hx_bench_run(&options);
    }
    hx_tally_begin(&options);
    check_device(&options, HX_DEVICE_CUDA);
    check_device(&options, HX_DEVICE_CPU);
    return hx_tally_end();
}
