/* Collects the operations of a queue into runs, and launches each as one megakernel. */
#include <cstdlib>

#include "kernel/cuda/megakernel/run.cuh"

namespace hx {

using mega::Instruction;
using mega::Run;

namespace {

constexpr int PROGRAM_INSTRUCTIONS = 1024;

/* What is kept of an operation that may be held back. */
struct Operation {
    int64_t tokens;
    bool (*lower)(const Operation &, Run &);
    hx_status (*run_alone)(const Operation &, hx_queue *);
    uint64_t *clock;
    union {
        hx_matmul_plan matmul;
        hx_route_args route;
        struct {
            hx_rope_args rope;
            hx_attention_args args;
        } attention;
        hx_elementwise_args gating;
        hx_delta_net_args delta_net;
        hx_add_norm_args add_norm;
    };

    hx_status launch_alone(hx_queue *queue) const {
        gpu_of(queue).clock = clock;
        return run_alone(*this, queue);
    }
};

} // namespace

struct Recorder {
    mega::Mailroom *mailroom;
    Instruction *own_programs;   /* on the device, for launches outside a graph */
    Instruction *graph_programs; /* likewise, of the graph that is being captured */
    Instruction programs[PROGRAM_INSTRUCTIONS];
    int used; /* by the runs that have been launched since fusing began */
    bool is_fusing;
    int least_operations;

    Run run;
    int operations;
    Operation first[2 * HX_LEAST_WORTH_FUSING]; /* in case the run stays too short */
};

namespace {

constexpr size_t PROGRAM_BYTES = sizeof Recorder::programs;

/* The ordinary kernels are at their best with one token, so it takes more to beat them. */
int least_operations_of(const Recorder &recorder) {
    return recorder.run.tokens == 1 ? 2 * recorder.least_operations - 1 : recorder.least_operations;
}

/* Adds an operation to the run, if it can join. */
bool join(const Gpu &gpu, Recorder &recorder, const Operation &operation) {
    Run run = recorder.operations > 0 ? recorder.run : Run{};
    if (recorder.operations == 0) {
        run.gpu = &gpu;
        run.mailroom = recorder.mailroom;
        run.program = recorder.programs + recorder.used;
        run.tokens = (int)operation.tokens;
        run.fits = true;
    }
    if (operation.tokens != run.tokens ||
        recorder.used + run.instructions + Run::CLOSING_INSTRUCTIONS >= PROGRAM_INSTRUCTIONS ||
        !operation.lower(operation, run)) {
        return false;
    }
    recorder.run = run;
    if (recorder.operations < least_operations_of(recorder)) {
        recorder.first[recorder.operations] = operation;
    }
    recorder.operations++;
    return true;
}

hx_status upload(const Gpu &gpu, Instruction *target, const Instruction *source, int count) {
    const DeviceScope scope(gpu.index);
    return check(
        cudaMemcpyAsync(target, source, count * sizeof *source, cudaMemcpyHostToDevice, gpu.stream),
        "copying a program");
}

hx_status launch_run(hx_queue *queue, Recorder &recorder) {
    Gpu &gpu = gpu_of(queue);
    Run &run = recorder.run;
    Instruction *on_device =
        (recorder.graph_programs ? recorder.graph_programs : recorder.own_programs) + recorder.used;
    mega::Launch launch = run.close(on_device);
    recorder.used += run.instructions;
    HX_TRY(recorder.graph_programs ? HX_OK : upload(gpu, on_device, run.program, run.instructions));
    HX_TRY(mega::launch_megakernel(queue, launch, (int)shared_limit(gpu)));
    gpu.follows_megakernel = true;
    return HX_OK;
}

hx_status offer(hx_queue *queue, Operation operation) {
    Gpu &gpu = gpu_of(queue);
    operation.clock = gpu.clock;
    if (gpu.recorder && gpu.recorder->is_fusing && !queue->measured) {
        gpu.clock = nullptr;
        const bool is_small = operation.tokens <= hx_min(mega::MOST_TOKENS, gpu.multiprocessors);
        if (is_small && join(gpu, *gpu.recorder, operation)) {
            return HX_OK;
        }
        HX_TRY(flush_run(queue));
        if (is_small && join(gpu, *gpu.recorder, operation)) {
            return HX_OK;
        }
    }
    return operation.launch_alone(queue);
}

cudaError_t allocate(const Gpu &gpu, Recorder &recorder) {
    mega::Mailroom *&mailroom = recorder.mailroom;
    cudaError_t error = cudaMalloc(&recorder.own_programs, PROGRAM_BYTES);
    error = error ? error : cudaMalloc(&mailroom, sizeof *mailroom);
    error = error ? error : cudaMemsetAsync(mailroom, 0xff, sizeof *mailroom, gpu.stream);
    return error ? error
                 : cudaMemsetAsync(mailroom, 0, offsetof(mega::Mailroom, arenas), gpu.stream);
}

/* A launch without tokens shows whether the card has room for all the blocks. */
hx_status try_megakernel(hx_queue *queue, Recorder &recorder) {
    const Gpu &gpu = gpu_of(queue);
    const DeviceScope scope(gpu.index);
    HX_TRY(check(allocate(gpu, recorder), "allocating mailboxes"));
    const mega::Launch empty = {
        .program = recorder.own_programs, .mailroom = recorder.mailroom, .team = Divisor::of(1)};
    return mega::launch_megakernel(queue, empty, (int)shared_limit(gpu));
}

/* Gives NULL if the queue has to do without the megakernel, for good. */
Recorder *recorder_of(hx_queue *queue) {
    Gpu &gpu = gpu_of(queue);
    if (!gpu.recorder && !gpu.lacks_megakernel) {
        gpu.recorder = static_cast<Recorder *>(calloc(1, sizeof(Recorder)));
        gpu.lacks_megakernel = !gpu.recorder || try_megakernel(queue, *gpu.recorder) != HX_OK;
        if (gpu.lacks_megakernel) {
            close_recorder(gpu);
        }
    }
    return gpu.recorder;
}

} // namespace

void close_recorder(Gpu &gpu) {
    if (gpu.recorder) {
        cudaFree(gpu.recorder->mailroom);
        cudaFree(gpu.recorder->own_programs);
    }
    free(gpu.recorder);
    gpu.recorder = nullptr;
}

hx_status begin_fusing(hx_queue *queue, int least_operations) {
    if (Recorder *recorder = recorder_of(queue)) {
        recorder->is_fusing = true;
        recorder->least_operations = (int)hx_min(least_operations, HX_LEAST_WORTH_FUSING);
        recorder->used = recorder->graph_programs ? recorder->used : 0;
    }
    return HX_OK;
}

hx_status end_fusing(hx_queue *queue) {
    if (gpu_of(queue).recorder) {
        gpu_of(queue).recorder->is_fusing = false;
    }
    return flush_run(queue);
}

hx_status flush_run(hx_queue *queue) {
    Gpu &gpu = gpu_of(queue);
    if (!gpu.recorder || gpu.recorder->operations == 0) {
        return HX_OK;
    }
    Recorder &recorder = *gpu.recorder;
    const int operations = recorder.operations;
    uint64_t *next_clock = gpu.clock;
    recorder.operations = 0;
    gpu.clock = nullptr;
    const bool fuses = operations >= least_operations_of(recorder);
    queue->fused_operations += fuses ? operations : 0;
    hx_status status = fuses ? launch_run(queue, recorder) : HX_OK;
    for (int i = 0; !fuses && i < operations && status == HX_OK; i++) {
        status = recorder.first[i].launch_alone(queue);
    }
    gpu.clock = next_clock;
    return status;
}

/* Nothing can be allocated during the capture, when it turns out whether there are programs. */
hx_status begin_graph_programs(hx_queue *queue) {
    Recorder *recorder = recorder_of(queue);
    if (!recorder) {
        return HX_OK;
    }
    recorder->used = 0;
    return check(cudaMalloc(&recorder->graph_programs, PROGRAM_BYTES), "allocating a program");
}

hx_status end_graph_programs(Gpu &gpu, void **programs) {
    *programs = nullptr;
    if (!gpu.recorder) {
        return HX_OK;
    }
    Recorder &recorder = *gpu.recorder;
    Instruction *target = recorder.graph_programs;
    recorder.graph_programs = nullptr;
    if (recorder.used == 0) {
        return check(cudaFree(target), "freeing a program");
    }
    *programs = target;
    return upload(gpu, target, recorder.programs, recorder.used);
}

hx_status offer_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    const auto lower = [](const Operation &own, Run &run) {
        return lower_matmul(run, own.matmul, own.clock);
    };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        /* It would skip its wait for all the operations of a megakernel, and not just the last. */
        gpu_of(queue).forgoes_pdl = own.matmul.overlaps && gpu_of(queue).follows_megakernel;
        return run_matmul(queue, &own.matmul);
    };
    return offer(
        queue,
        {.tokens = plan->args.tokens, .lower = lower, .run_alone = run_alone, .matmul = *plan});
}

hx_status offer_route(hx_queue *queue, const hx_route_args *args) {
    const auto lower = [](const Operation &own, Run &run) {
        return lower_route(run, own.route, own.clock);
    };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        return route(queue, &own.route);
    };
    return offer(queue,
                 {.tokens = args->tokens, .lower = lower, .run_alone = run_alone, .route = *args});
}

hx_status offer_rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                                   const hx_attention_args *args, const hx_distance_bias *bias) {
    if (bias) {
        return rope_and_attention(queue, rope, args, bias);
    }
    const auto lower = [](const Operation &own, Run &run) {
        return lower_attention(run, own.attention.rope, own.attention.args, own.clock);
    };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        return rope_and_attention(queue, &own.attention.rope, &own.attention.args, nullptr);
    };
    return offer(queue, {.tokens = rope->tokens,
                         .lower = lower,
                         .run_alone = run_alone,
                         .attention = {*rope, *args}});
}

hx_status offer_elementwise(hx_queue *queue, const hx_elementwise_args *args) {
    const auto lower = [](const Operation &own, Run &run) { return lower_gating(run, own.gating); };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        return elementwise(queue, &own.gating);
    };
    return offer(queue,
                 {.tokens = args->tokens, .lower = lower, .run_alone = run_alone, .gating = *args});
}

hx_status offer_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    const auto lower = [](const Operation &own, Run &run) {
        return lower_add_norm(run, own.add_norm, own.clock);
    };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        return add_norm(queue, &own.add_norm);
    };
    return offer(queue,
                 {.tokens = args->rows, .lower = lower, .run_alone = run_alone, .add_norm = *args});
}

hx_status offer_delta_net(hx_queue *queue, const hx_delta_net_args *args) {
    const auto lower = [](const Operation &own, Run &run) {
        return lower_delta_net(run, own.delta_net, own.clock);
    };
    const auto run_alone = [](const Operation &own, hx_queue *queue) {
        return delta_net(queue, &own.delta_net);
    };
    return offer(
        queue,
        {.tokens = args->total_tokens, .lower = lower, .run_alone = run_alone, .delta_net = *args});
}

} // namespace hx
