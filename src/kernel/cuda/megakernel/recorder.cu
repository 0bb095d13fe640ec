/* Collects the operations of a queue into runs, and launches each as one megakernel. */
#include <cstdlib>

#include "kernel/cuda/megakernel/run.cuh"

namespace hx {

using mega::Instruction;
using mega::Operation;
using mega::Run;

namespace {

constexpr int PROGRAM_INSTRUCTIONS = 1280; /* for all the runs of a step */

hx_status launch_alone(hx_queue *queue, const Operation &operation) {
    gpu_of(queue).clock = operation.clock;
    return operation.run_alone(queue, operation.args);
}

} // namespace

struct Recorder {
    mega::Mailroom *mailroom;
    Instruction *own_programs;   /* on the device, for launches outside a graph */
    Instruction *graph_programs; /* likewise, of the graph that is being captured, if it has any */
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
        run.fits = true;
    }
    run.clock = operation.clock;
    if (recorder.used + run.instructions + Run::SPARE_INSTRUCTIONS > PROGRAM_INSTRUCTIONS ||
        !operation.lower(run, operation.args)) {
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

/* Only a graph that turns out to have a megakernel gets room for programs. A capture allows that
 * allocation only in its relaxed mode. */
hx_status prepare_graph_programs(const Gpu &gpu, Recorder &recorder) {
    const DeviceScope scope(gpu.index);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    HX_TRY(check(cudaStreamIsCapturing(gpu.stream, &capture), "asking about a stream"));
    if (capture == cudaStreamCaptureStatusNone || recorder.graph_programs) {
        return HX_OK;
    }
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t error = cudaMalloc(&recorder.graph_programs, PROGRAM_BYTES);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return check(error, "allocating a program");
}

hx_status launch_run(hx_queue *queue, Recorder &recorder) {
    Gpu &gpu = gpu_of(queue);
    Run &run = recorder.run;
    HX_TRY(prepare_graph_programs(gpu, recorder));
    Instruction *on_device =
        (recorder.graph_programs ? recorder.graph_programs : recorder.own_programs) + recorder.used;
    mega::Launch launch = run.close(on_device);
    recorder.used += run.instructions;
    HX_TRY(recorder.graph_programs ? HX_OK : upload(gpu, on_device, run.program, run.instructions));
    HX_TRY(mega::launch_megakernel(queue, run.edition, launch, (int)shared_limit(gpu)));
    gpu.follows_megakernel = true;
    return HX_OK;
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
    return mega::launch_megakernel(queue, mega::Edition::EITHER, empty, (int)shared_limit(gpu));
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

hx_status attend_alone(hx_queue *queue, const mega::RopeAndAttention *own) {
    return rope_and_attention(queue, &own->rope, &own->attention,
                              own->bias.weights ? &own->bias : nullptr);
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
        status = launch_alone(queue, recorder.first[i]);
    }
    gpu.clock = next_clock;
    return status;
}

hx_status end_graph_programs(Gpu &gpu, void **programs) {
    Instruction *target = gpu.recorder ? gpu.recorder->graph_programs : nullptr;
    *programs = target;
    if (!target) {
        return HX_OK;
    }
    gpu.recorder->graph_programs = nullptr;
    return upload(gpu, target, gpu.recorder->programs, gpu.recorder->used);
}

hx_status mega::offer_operation(hx_queue *queue, Operation &operation) {
    Gpu &gpu = gpu_of(queue);
    operation.clock = gpu.clock;
    if (gpu.recorder && gpu.recorder->is_fusing && !queue->measured) {
        gpu.clock = nullptr;
        const bool would_start_run = gpu.recorder->operations == 0;
        if (join(gpu, *gpu.recorder, operation)) {
            return HX_OK;
        }
        HX_TRY(flush_run(queue));
        if (!would_start_run && join(gpu, *gpu.recorder, operation)) {
            return HX_OK;
        }
    }
    return launch_alone(queue, operation);
}

/* It would skip its wait for all the operations of a megakernel, and not just the last. */
hx_status mega::run_matmul_alone(hx_queue *queue, const hx_matmul_plan *plan) {
    gpu_of(queue).forgoes_pdl = plan->overlaps && gpu_of(queue).follows_megakernel;
    return run_matmul(queue, plan);
}

hx_status offer_rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                                   const hx_attention_args *args, const hx_distance_bias *bias) {
    const mega::RopeAndAttention both = {*rope, *args, bias ? *bias : hx_distance_bias{}};
    return offer<attend_alone>(queue, &both);
}

} // namespace hx
