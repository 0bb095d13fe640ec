/* The megakernel: a persistent kernel that interprets a run of operations. In each block one warp
 * loads weights as far ahead as it can, and sixteen consume them. */
#include "kernel/cuda/megakernel/add_norm.cuh"
#include "kernel/cuda/megakernel/attention.cuh"
#include "kernel/cuda/megakernel/delta_net.cuh"
#include "kernel/cuda/megakernel/export.cuh"
#include "kernel/cuda/megakernel/matmul.cuh"
#include "kernel/cuda/megakernel/message_gates.cuh"
#include "kernel/cuda/megakernel/short_conv.cuh"
#include "kernel/cuda/megakernel/streams.cuh"

namespace hx {
namespace mega {
namespace {

static_assert(sizeof(Instruction) == WARP * sizeof(uint4));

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

/* Calls `visit` with the operation, if it is one of those that take nothing from the ring. */
template <Edition EDITION, typename Visit>
HX_DEVICE void visit_ringless(const Instruction &instruction, Visit visit) {
    const Opcode opcode = instruction.opcode;
    if (EDITION == Edition::FIRST && opcode == Opcode::DELTA_NET) {
        visit(instruction.delta_net);
    } else if (EDITION == Edition::FIRST && opcode == Opcode::INJECT) {
        visit(instruction.inject);
    } else if (EDITION == Edition::FIRST && opcode == Opcode::BLEND) {
        visit(instruction.blend);
    } else if (EDITION == Edition::SECOND && opcode == Opcode::DEPTH_MIX) {
        visit(instruction.depth_mix);
    } else if (EDITION == Edition::SECOND && opcode == Opcode::CLIP_HEADS) {
        visit(instruction.clip_heads);
    } else if (EDITION == Edition::SECOND && opcode == Opcode::MESSAGE_GATES) {
        visit(instruction.message_gates);
    } else if (opcode == Opcode::ADD_NORM) {
        visit(instruction.add_norm);
    } else if (opcode == Opcode::EXPORT) {
        visit(instruction.exports);
    }
}

template <Edition EDITION>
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
            Matmul &op = instruction.matmul;
            if (EDITION == Edition::SECOND && op.has_blocks_per_pair) {
                narrow_to_own_pair(op);
            }
            load<EDITION>(op, announce(share_of(op)), ring);
        } else if (instruction.opcode == Opcode::ATTEND) {
            const Attend &op = instruction.attend;
            const SeenKeys keys(op);
            load<EDITION>(op, keys, announce(share_of(op, keys)), ring);
        } else {
            announce({});
            visit_ringless<EDITION>(instruction, [](const auto &op) { load(op); });
        }
        __syncwarp();
    }
    await_copies();
}

/* ---- The consumers -------------------------------------------------------------------------- */

template <Edition EDITION>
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
            consume<EDITION>(instruction.attend, share, warp);
        } else {
            visit_ringless<EDITION>(instruction, [=](const auto &op) { consume(op, warp); });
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

template <Edition EDITION>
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
        return token < launch.tokens ? run_loader<EDITION>(launch, turn * Mailroom::ARENA_FLOATS)
                                     : void();
    }
    empty_mailboxes(mailroom.arenas[1 - turn], turn ? used.x : used.y);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        mailroom.used[turn] = launch.mailbox_floats;
    }
    token < launch.tokens ? run_consumer<EDITION>(launch, warp) : report_inputs_read(launch);
}

} // namespace

hx_status launch_megakernel(hx_queue *queue, Edition edition, const Launch &arguments,
                            int shared_bytes) {
    const Grid grid = {.blocks = gpu_of(queue).multiprocessors,
                       .threads = THREADS,
                       .shared_bytes = (size_t)shared_bytes,
                       .cooperative = true};
    const auto kernel =
        edition == Edition::SECOND ? megakernel<Edition::SECOND> : megakernel<Edition::FIRST>;
    return launch(queue, kernel, grid, arguments);
}

} // namespace mega
} // namespace hx
