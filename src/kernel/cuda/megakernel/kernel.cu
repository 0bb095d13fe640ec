/* The megakernel: a persistent kernel that interprets a run of operations. In each block one warp
 * loads weights as far ahead as it can, and sixteen consume them. */
#include "kernel/cuda/megakernel/add_norm.cuh"
#include "kernel/cuda/megakernel/attention.cuh"
#include "kernel/cuda/megakernel/delta_net.cuh"
#include "kernel/cuda/megakernel/matmul.cuh"

namespace hx {
namespace mega {
namespace {

static_assert(sizeof(Instruction) == WARP * sizeof(uint4));

HX_DEVICE unsigned long long read_arrivals(const Launch &launch) {
    return *reinterpret_cast<const volatile unsigned long long *>(&launch.mailroom->arrivals);
}

/* The last block of a team has the least to do. Blocks that are left over belong to no team. */
HX_DEVICE bool routes(const Launch &launch) {
    int token = blockIdx.x;
    const int rank = launch.team.split_off(token);
    return rank == launch.team.value - 1 && token < launch.tokens;
}

/* ---- Starting ------------------------------------------------------------------------------- */

HX_DEVICE void open_queues(const Launch &launch) {
    if (threadIdx.x < Control::TASKS) {
        control().tasks[threadIdx.x].full.expect(1);
        control().tasks[threadIdx.x].released = 0;
    }
    if (threadIdx.x < Control::INSTRUCTIONS) {
        control().ready[threadIdx.x].expect(1);
        control().done[threadIdx.x].expect(CONSUMER_WARPS + routes(launch));
    }
    fence_async_proxy();
}

HX_DEVICE void take_place(const Launch &launch) {
    if (threadIdx.x == WARP) {
        control().launch = launch;
        control().token = blockIdx.x;
        control().rank = launch.team.split_off(control().token);
    }
}

/* For each rotation and token: the columns' cosines, and then their sines. */
HX_DEVICE void find_turns(const Launch &launch) {
    const int column = threadIdx.x % Rotation::COLUMNS;
    float *table = shared_at<float>(launch.layout.turns_at) + column;
#pragma unroll 1
    for (int row = threadIdx.x / Rotation::COLUMNS;
         row < launch.rotation_count * launch.tokens && threadIdx.x < CONSUMERS;
         row += CONSUMERS / Rotation::COLUMNS) {
        static_assert(Rotation::MOST == 2);
        const bool is_second = row >= launch.tokens;
        const Rotation &own = launch.rotations[is_second];
        const float2 of_pair =
            turn_of(own.speeds[pair_of_column(column, own.rotary_dim, own.neox)],
                    own.positions[row - is_second * launch.tokens], own.magnitude);
        const float2 turn = turn_of_column(column, own.rotary_dim, own.neox, of_pair);
        table[2 * row * Rotation::COLUMNS] = turn.x;
        table[(2 * row + 1) * Rotation::COLUMNS] = turn.y;
    }
}

HX_DEVICE void empty_mailboxes(float *arena, int floats) {
    uint4 *quads = reinterpret_cast<uint4 *>(arena);
#pragma unroll 1
    for (int i = blockIdx.x * CONSUMERS + threadIdx.x; 4 * i < floats; i += gridDim.x * CONSUMERS) {
        quads[i] = {EMPTY, EMPTY, EMPTY, EMPTY};
    }
}

/* ---- The loader ----------------------------------------------------------------------------- */

HX_DEVICE uint4 fetch_instruction(const Launch &launch, int index) {
    const Instruction *instruction = launch.program + min(index, launch.instructions - 1);
    return __ldcg(reinterpret_cast<const uint4 *>(instruction) + lane_id());
}

/* Lane 0 has the instruction's header, and the next ones its operands. */
HX_DEVICE uint4 place_operands(uint4 words, int token, int arena_offset) {
    const int operands = __shfl_sync(ALL_LANES, (int)words.y, 0);
    static_assert(offsetof(Instruction, operands) == offsetof(uint4, y));
    if (lane_id() > 0 && lane_id() <= operands) {
        const Operand operand = bit_cast<Operand>(words);
        const auto row = reinterpret_cast<uintptr_t>(operand.row + token * operand.stride +
                                                     (operand.is_mail ? arena_offset : 0));
        words.x = (uint32_t)row, words.y = (uint32_t)(row >> 32);
    }
    return words;
}

HX_DEVICE void run_loader(const Launch &launch, int arena_offset) {
    RingLoader ring;
    uint4 next = fetch_instruction(launch, 0);
#pragma unroll 1
    for (int index = 0; index < launch.instructions; index++) {
        const int entry = index % Control::INSTRUCTIONS;
        Instruction &instruction = control().instructions[entry];
        const auto announce = [&](Share share) {
            share.first_task = ring.next_task();
            if (lane_id() == 0) {
                control().shares[entry] = share;
                control().ready[entry].arrive();
            }
            return share;
        };
        control().done[entry].await(index / Control::INSTRUCTIONS - 1);
        reinterpret_cast<uint4 *>(&instruction)[lane_id()] =
            place_operands(next, control().token, arena_offset);
        next = fetch_instruction(launch, index + 1);
        __syncwarp();
        if (instruction.opcode == Opcode::MATMUL) {
            const Matmul &op = instruction.matmul;
            load(op, announce(share_of(op)), ring);
        } else if (instruction.opcode == Opcode::ATTEND) {
            const Attend &op = instruction.attend;
            const SeenKeys keys(op);
            load(op, keys, announce(share_of(op, keys)), ring);
        } else {
            announce({});
            if (instruction.opcode == Opcode::DELTA_NET) {
                load(instruction.delta_net);
            } else if (instruction.opcode == Opcode::ADD_NORM) {
                load(instruction.add_norm);
            }
        }
        __syncwarp();
    }
    await_copies();
}

/* ---- The consumers -------------------------------------------------------------------------- */

HX_DEVICE bool is_overwritten(const Export &op, int value, const float *place) {
    bool any = false;
#pragma unroll 1
    for (unsigned left = op.covering[value]; left; left &= left - 1) {
        const int later = __ffs((int)left) - 1;
#pragma unroll 1
        for (int token = 0; token < this_launch().tokens; token++) {
            any |=
                (uint64_t)(place - row_of(op.targets[later], token)) < (uint64_t)op.floats[later];
        }
    }
    return any;
}

/* A warp takes each value. It may be bound for memory that other blocks have yet to read. */
HX_DEVICE void export_values(const Export &op, int warp) {
    constexpr int AT_ONCE = 4;
    if (warp >= Export::MOST) {
        return;
    }
    const unsigned long long everyone = (control().epoch + 1) * gridDim.x;
    for (Patience patience; __any_sync(ALL_LANES, read_arrivals(this_launch()) < everyone);) {
        patience.spend();
    }
    const float *source = op.sources[warp].row;
    float *target = op.targets[warp].row;
    const int floats = op.floats[warp], step = this_launch().team.value * WARP;
#pragma unroll 1
    for (int first = control().rank * WARP; first < floats; first += AT_ONCE * step) {
        Mail<float> mail[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            mail[i].ask(source + min(first + i * step + lane_id(), floats - 1));
        }
        await(mail);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int index = first + i * step + lane_id();
            if (!is_overwritten(op, warp, target + index) && index < floats) {
                target[index] = mail[i].value;
            }
        }
    }
}

HX_DEVICE void report_inputs_read(const Launch &launch) {
    sync_consumers();
    if (threadIdx.x == 0) {
        atomicAdd(&launch.mailroom->arrivals, 1);
    }
}

HX_DEVICE void run_consumer(const Launch &launch, int warp) {
#pragma unroll 1
    for (int index = 0; index < launch.instructions; index++) {
        const int entry = index % Control::INSTRUCTIONS;
        await_as_warp(control().ready[entry], index / Control::INSTRUCTIONS);
        const Instruction &instruction = control().instructions[entry];
        const Share &share = control().shares[entry];
        if (warp == 0) {
            record_time(instruction.clock);
        }
        const Opcode opcode = instruction.opcode;
        if (opcode == Opcode::MATMUL) {
            consume(instruction.matmul, share, warp);
        } else if (opcode == Opcode::ATTEND) {
            consume(instruction.attend, share, warp);
        } else if (opcode == Opcode::DELTA_NET) {
            consume(instruction.delta_net);
        } else if (opcode == Opcode::ADD_NORM) {
            consume(instruction.add_norm);
        } else if (opcode == Opcode::EXPORT) {
            export_values(instruction.exports, warp);
        }
        control().done[entry].arrive_as_warp();
        if (index == launch.last_reader) {
            report_inputs_read(launch);
        }
    }
}

/* Routing has a warp of its own. In a consumer's loop it would leave the compiler unsure that lanes
 * stay together, and every branch and shuffle there would be slower. */
HX_DEVICE void run_router(const Launch &launch) {
#pragma unroll 1
    for (int index = 0; index < launch.instructions; index++) {
        const int entry = index % Control::INSTRUCTIONS;
        await_as_warp(control().ready[entry], index / Control::INSTRUCTIONS);
        if (control().instructions[entry].opcode == Opcode::ROUTE) {
            route(control().instructions[entry].route);
        }
        control().done[entry].arrive_as_warp();
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    megakernel(const __grid_constant__ Launch launch, uint64_t *clock) {
    open_queues(launch);
    take_place(launch);
    launch.layout.codebooks.start(shared_memory);
    pdl_wait(launch, clock);

    if (threadIdx.x == 0) {
        prefetch(launch.program);
    }
    Mailroom &mailroom = *launch.mailroom;
    if (threadIdx.x == CONSUMERS) { /* this block has not arrived yet, so the launch isn't over */
        control().epoch = read_arrivals(launch) / gridDim.x;
    }
    const int2 used = __ldcg(reinterpret_cast<const int2 *>(mailroom.used));
    find_turns(launch);
    launch.layout.codebooks.await();
    __syncthreads();

    const int turn = (int)(control().epoch % 2);
    const int token = control().token;
    const int warp = __shfl_sync(ALL_LANES, warp_id(), 0); /* so the compiler knows it is uniform */
    if (warp == ROUTER_WARP) {
        return routes(launch) ? run_router(launch) : void();
    }
    if (warp == LOADER_WARP) {
        return token < launch.tokens ? run_loader(launch, turn * Mailroom::ARENA_FLOATS) : void();
    }
    empty_mailboxes(mailroom.arenas[1 - turn], turn ? used.x : used.y);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        mailroom.used[turn] = launch.mailbox_floats;
    }
    token < launch.tokens ? run_consumer(launch, warp) : report_inputs_read(launch);
}

} // namespace

hx_status launch_megakernel(hx_queue *queue, const Launch &arguments, int shared_bytes) {
    const Grid grid = {.blocks = gpu_of(queue).multiprocessors,
                       .threads = THREADS,
                       .shared_bytes = (size_t)shared_bytes,
                       .cooperative = true};
    return launch(queue, megakernel, grid, arguments);
}

} // namespace mega
} // namespace hx
