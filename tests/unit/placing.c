#include "placing.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "engine/offload/state.h"
#include "engine/state.h"

hx_engine_info plan_of(hx_engine_args args) {
    hx_engine_info plan = {.size = sizeof plan};
    args.size = sizeof args;
    assert_int_equal(hx_engine_plan(&args, &plan), HX_OK);
    return plan;
}

hx_engine_info info_of(const hx_engine *engine) {
    hx_engine_info info = {.size = sizeof info};
    assert_int_equal(hx_engine_describe(engine, &info), HX_OK);
    return info;
}

static bool suffices(hx_engine_args args, int64_t experts) {
    const hx_engine_info plan = plan_of(args);
    const bool streams = plan.stream_from == args.stream_from || args.exact;
    return plan.ram_experts == 0 || (plan.gpu_experts >= experts && streams);
}

hx_engine_args with_gpu_experts(hx_engine_args args, int64_t experts) {
    if (experts == 0) {
        args.experts = HX_EXPERTS_CPU;
        return args;
    }
    int64_t enough = (int64_t)1 << 40;
    for (int64_t too_little = 0; enough - too_little > 1;) {
        args.gpu_memory = (too_little + enough) / 2;
        *(suffices(args, experts) ? &enough : &too_little) = args.gpu_memory;
    }
    args.gpu_memory = enough;
    return args;
}

void set_fetching(hx_engine *engine, bool pays) {
    engine->last->offload->costs =
        (hx_expert_costs){.fetch = pays ? 0.1 : 1e6, .cpu = {1}, .count = 1};
}

void set_sharing(hx_engine *engine, double cpu_over_upload) {
    const double cpu = cpu_over_upload;
    engine->last->offload->costs =
        (hx_expert_costs){1, 0, {cpu, cpu, cpu, cpu}, 4, .together = 0.5};
}
