/* Gathering rows, and the plain read that measures bandwidth. */
#include "format/format.h"
#include "kernel/cuda/formats/unpack.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {
namespace {

constexpr int THREADS = 256;

struct Gather {
    hx_gather_args args;
    int64_t row_bytes;
    bool quantized;
};

/* Some formats read a little past their block, so they unpack a copy. */
template <typename F>
HX_DEVICE auto group_in_bounds(const char *row, int index) {
    using Block = typename F::Block;
    if constexpr (sizeof(Block) % 2 == 1 || F::HAS_CODEBOOK) {
        constexpr int GROUPS = F::BLOCK_VALUES / GROUP;
        alignas(8) Words<sizeof(Block) / 4 + 2> copy = {};
#pragma unroll 1
        for (int i = 0; i < sizeof(Block); i++) {
            reinterpret_cast<char *>(&copy)[i] = row[index / GROUPS * sizeof(Block) + i];
        }
        return F::group(&copy, index % GROUPS);
    } else {
        return F::group(row, index);
    }
}

__global__ void __launch_bounds__(THREADS)
    gather_kernel(const __grid_constant__ Gather job, uint64_t *clock) {
    const hx_gather_args &args = job.args;
    pdl_wait(job, clock);
    const int id = args.row_ids ? args.row_ids[blockIdx.x] : blockIdx.x;
    const bool present = id >= 0 && id < args.table.rows;
    const char *row = static_cast<const char *>(args.table.data) + id * job.row_bytes;
    char *output = hx_matrix_row(&args.output, blockIdx.x);
    const int columns = (int)args.columns;

    if (!present || !job.quantized) {
        for (int first = 4 * threadIdx.x; first < columns; first += 4 * THREADS) {
            const Quad values =
                present ? load_quad(row, args.table.type, first, columns) * args.scale : Quad{};
            store_quad(output, args.output.type, first, columns, values);
        }
        return;
    }
    for (int index = threadIdx.x; index < columns / GROUP; index += THREADS) {
        Quad quads[GROUP / 4];
        with_quantized_format(args.table.type, [&](auto format) {
            const auto group = group_in_bounds<decltype(format)>(row, index);
#pragma unroll
            for (int i = 0; i < GROUP; i++) {
                quads[i / 4].at[i % 4] = group.value(i);
            }
        });
#pragma unroll
        for (int i = 0; i < GROUP / 4; i++) {
            store_quad(output, args.output.type, index * GROUP + 4 * i, columns,
                       quads[i] * args.scale);
        }
    }
}

struct Span {
    const char *start;
    size_t bytes;
    char *never; /* NULL, which the compiler can't know, so it keeps the reads */
};

constexpr int READ_BLOCK_BYTES = 32 * 1024;

/* Asynchronous copies need no registers. */
__global__ void __launch_bounds__(THREADS)
    read_kernel(const __grid_constant__ Span span, uint64_t *clock) {
    __shared__ __align__(16) char landing[READ_BLOCK_BYTES];
    pdl_wait(span, clock);
    const size_t first = (size_t)blockIdx.x * READ_BLOCK_BYTES;
#pragma unroll
    for (int offset = 16 * threadIdx.x; offset < READ_BLOCK_BYTES; offset += 16 * THREADS) {
        if (first + offset + 16 <= span.bytes) {
            copy_async(landing + offset, span.start + first + offset);
        }
    }
    await_copies();
    if (span.never) {
        *span.never = landing[span.bytes % READ_BLOCK_BYTES];
    }
}

} // namespace

hx_status gather(hx_queue *queue, const hx_gather_args *args) {
    const Gather job = {*args, hx_type_bytes(args->table.type, args->columns),
                        !hx_type_is_float(args->table.type)};
    return launch(queue, gather_kernel, {args->count, THREADS}, job);
}

hx_status read_through(hx_queue *queue, const void *memory, size_t bytes) {
    const Span span = {static_cast<const char *>(memory), bytes};
    return launch(queue, read_kernel, {hx_ceil_div((int64_t)bytes, READ_BLOCK_BYTES), THREADS},
                  span);
}

} // namespace hx
