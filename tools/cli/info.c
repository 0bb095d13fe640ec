/* `hexpert info`: the devices, and what a model is and needs. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/plan_report.h"
#include "cli/session.h"
#include "format/format.h"
#include "kernel/device.h"
#include "kernel/self_check/self_check.h"
#include "model/model.h"

static void print_tiers(hx_device device) {
    printf(" (of");
    for (int32_t i = 0; hx_tier_name(device, i); i++) {
        printf("%s %s", i ? "," : "", hx_tier_name(device, i));
    }
    putchar(')');
}

static hx_status print_device(const hx_queue *queue, bool in_use) {
    hx_queue_info device = {.size = sizeof device};
    HX_TRY(hx_queue_describe(queue, &device));
    const bool cpu = device.device == HX_DEVICE_CPU;
    printf("%-14s%s%s\n", cpu ? "CPU" : "CUDA", device.name, in_use ? " (in use)" : "");
    if (cpu) {
        printf("  threads     %d\n", device.threads);
    }
    printf("  tier        %s", device.tier);
    if (cpu || hx_gpu_traits_of(queue).index == 0) { /* hx_tier_name knows no other card */
        print_tiers(device.device);
    }
    printf("\n  memory      %s free", hx_in_units((int64_t)device.free_memory).text);
    printf(" of %s\n", hx_in_units((int64_t)device.total_memory).text);
    return HX_OK;
}

static void print_other_device(const hx_session *session) {
    const bool cpu = session->processor.device != HX_DEVICE_CPU;
    const hx_queue_args args = {.size = sizeof args,
                                .device = cpu ? HX_DEVICE_CPU : HX_DEVICE_CUDA};
    hx_queue *queue = NULL;
    if (hx_queue_create(&args, &queue) != HX_OK || print_device(queue, false) != HX_OK) {
        printf("%-14snot available: %s\n", cpu ? "CPU" : "CUDA", hx_last_error());
    }
    hx_queue_destroy(queue);
}

static void print_shape(const hx_model_info *shape) {
    printf("Model         %s\n", shape->architecture);
    printf("  parameters  %.1f million\n", (double)shape->parameters / 1e6);
    printf("  layers      %" PRId64 " of width %" PRId64 "\n", shape->layers, shape->width);
    printf("  heads       %" PRId64 " query and %" PRId64 " key-value, of size %" PRId64 "\n",
           shape->heads, shape->kv_heads, shape->head_size);
    if (shape->experts > 0) {
        printf("  experts     %" PRId64 " of %" PRId64 " per token, of width %" PRId64 "\n",
               shape->experts_used, shape->experts, shape->hidden_width);
    } else {
        printf("  hidden      %" PRId64 "\n", shape->hidden_width);
    }
    printf("  vocabulary  %" PRId64 "\n", shape->vocabulary);
    printf("  context     %" PRId64 "\n", shape->context);
}

static void print_formats(const hx_model *model) {
    puts("Formats");
    for (const hx_format *format = hx_formats; format < hx_formats + hx_format_count; format++) {
        int64_t tensors = 0;
        int64_t bytes = 0;
        for (int64_t i = 0; i < model->piece_count; i++) {
            tensors += model->pieces[i]->type == format->type;
            bytes += model->pieces[i]->type == format->type ? model->pieces[i]->bytes : 0;
        }
        if (tensors > 0) {
            printf("  %-12s%s in %" PRId64 " tensor%s\n", format->name, hx_in_units(bytes).text,
                   tensors, tensors == 1 ? "" : "s");
        }
    }
}

static hx_status describe(hx_session *session) {
    HX_TRY(hx_session_open(session));
    hx_memory_plan plan;
    HX_TRY(session->model ? hx_session_plan(session, hx_session_engine_args(session, 0), &plan)
                          : HX_OK);
    printf("hexpert %s\n", hx_version());
    HX_TRY(print_device(session->queue, true));
    print_other_device(session);
    if (session->model) {
        print_shape(&session->shape);
        print_formats(session->model);
        hx_print_plan(stdout, &plan);
    }
    return HX_OK;
}

static void print_case(const char *name, double error) {
    printf("  %-26s%-9.1e%s\n", name, error, error <= HX_SELF_CHECK_TOLERANCE ? "ok" : "WRONG");
    fflush(stdout); /* in case the next one hangs or crashes */
}

static hx_status check_device(hx_queue *queue) {
    HX_TRY(print_device(queue, true));
    if (hx_queue_is_gpu(queue)) {
        printf("  details     %s\n", hx_queue_details(queue));
    }
    puts("Errors against the reference, as shares of the largest value");
    return hx_self_check(queue, print_case);
}

static hx_status check(hx_session *session) {
    session->skips_self_check = true;
    HX_TRY(hx_session_open(session));
    if (session->processor.gpu_failure) {
        return HX_FAIL(HX_ERROR_DEVICE, "the GPU can't be checked; --device cpu checks the CPU");
    }
    printf("hexpert %s\n", hx_version());
    for (int64_t i = 0; i < session->earlier_gpu_count; i++) {
        HX_TRY(check_device(session->earlier_gpus[i]));
    }
    HX_TRY(check_device(session->queue));
    puts("Every operation agrees with the reference.");
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    hx_session session = {0};
    bool checks = false;
    const hx_option options[] = {
        hx_model_option(&session, false),
        {"--check", .flag = &checks,
         .help = "check each operation on the devices in use, and print a report"},
        {0},
    };
    hx_session_parse(&session, call, options);
    if (checks && session.model_name) {
        hx_usage_error(call, "--check takes no model");
    }
    const hx_status status = checks ? check(&session) : describe(&session);
    hx_session_close(&session);
    return status;
}

const hx_command hx_info_command = {
    .name = "info",
    .summary = "Show the devices, and a model's shape, formats and placement",
    .example = "hexpert info model.gguf --ctx 8192 --kv q8_0",
    .run = run,
};
