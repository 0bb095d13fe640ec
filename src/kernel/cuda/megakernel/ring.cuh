/* The ring in shared memory, which the loader warp fills with weights and keys ahead of the
 * consumers, across instructions. A task takes the next bytes. One that passes the ring's end runs
 * on into a margin, so that it is always in one piece. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_RING_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_RING_CUH

#include "kernel/cuda/megakernel/block.cuh"

namespace hx {
namespace mega {

/* The loader's end. Lane i looks after every task whose number is i modulo 32. */
class RingLoader {
    const uint32_t ring = shared_address(shared_memory + this_launch().layout.ring_at);
    const uint32_t entry_address = address_now(control().tasks + lane_id());
    const int ring_bytes = this_launch().layout.ring_bytes;
    const int most_in_flight = this_launch().most_in_flight;
    unsigned issued = 0; /* tasks */
    unsigned head = 0;   /* bytes */
    int head_at = 0;     /* the same, within the ring */

    /* Of this lane's latest task. */
    unsigned number = UINT32_MAX;
    unsigned start = 0;
    int in_flight = 0;

    /* How many of the next tasks may start. A poll waits behind whatever is in flight, so that is
     * limited to what it takes to keep the memory busy. */
    HX_DEVICE int count_admitted(int waiting, int task_bytes, int more_in_flight) {
        const volatile unsigned &released = entry().released;
        const bool is_held = released != number + 1;
        if (in_flight > 0) {
            in_flight = entry().full.is_over((int)(number / Control::TASKS)) ? 0 : in_flight;
        }
        const int all_held = (int)__reduce_max_sync(ALL_LANES, is_held ? head - start : 0);
        const int all_in_flight = __reduce_add_sync(ALL_LANES, in_flight);
        const int ahead = place_in_line() * task_bytes;
        const int room = min(ring_bytes - all_held - task_bytes,
                             most_in_flight + more_in_flight - all_in_flight - 1);
        const bool must_wait = is_held | (ahead > room);
        return min(__reduce_min_sync(ALL_LANES, must_wait ? place_in_line() : WARP), waiting);
    }

    HX_DEVICE TaskEntry &entry() const {
        return *at_address<TaskEntry>(entry_address);
    }

    HX_DEVICE int wrapped(int at) const {
        return at >= ring_bytes ? at - ring_bytes : at;
    }

  public:
    HX_DEVICE unsigned next_task() const {
        return issued;
    }

    /* How many tasks are issued before this lane's next. */
    HX_DEVICE int place_in_line() const {
        return (int)((lane_id() - issued) % WARP);
    }

    /* Issues up to 32 tasks, each from its own lane, with `task.piece` counted from the piece's
     * start. The whole warp calls copy(whether this lane's task starts, its piece, its barrier). */
    template <typename Copy>
    HX_DEVICE void issue(int count, int task_bytes, Task task, Copy copy, int more_in_flight = 0) {
        while (count > 0) {
            const int admitted = count_admitted(count, task_bytes, more_in_flight);
            if (admitted == 0) {
                continue;
            }
            const int ahead = place_in_line() * task_bytes;
            const uint32_t piece = ring + wrapped(head_at + ahead);
            const bool starts = place_in_line() < admitted;
            if (starts) {
                task.piece += piece;
                entry().task = task;
                number = issued + place_in_line(), start = head + ahead, in_flight = task_bytes;
            }
            copy(starts, piece, entry().full);
            count -= admitted, issued += admitted, head += admitted * task_bytes;
            head_at = wrapped(head_at + admitted * task_bytes);
        }
    }
};

/* Has the whole warp call visit(lane) for each lane whose task starts. */
template <typename Visit>
HX_DEVICE void visit_lanes(bool starts, Visit visit) {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(ALL_LANES, starts); lanes; lanes &= lanes - 1) {
        visit(__ffs((int)lanes) - 1);
    }
}

/* The same with start(lane), which uses cp.async. */
template <typename Start>
HX_DEVICE void copy_in_turns(bool starts, Start start) {
    visit_lanes(starts, [&](int lane) {
        start(lane);
        control().tasks[lane].full.hold_for_copies();
    });
    __syncwarp();
    if (starts) {
        control().tasks[lane_id()].full.arrive();
    }
}

/* A consumer's end. Tasks are counted from the instruction's first. A barrier tells only two phases
 * apart, so a warp that takes a task must have taken the one 32 before it, if there is one. */
class RingConsumer {
    const uint32_t entries = address_now(control().tasks);
    const unsigned first;

    HX_DEVICE TaskEntry &entry(int index) const {
        return at_address<TaskEntry>(entries)[(first + index) % Control::TASKS];
    }

  public:
    HX_DEVICE explicit RingConsumer(const Share &share) : first(share.first_task) {}

    HX_DEVICE const Task &task(int index) const {
        return entry(index).task;
    }

    HX_DEVICE const Task &await(int index) const {
        await_as_warp(entry(index).full, (int)((first + index) / Control::TASKS));
        return task(index);
    }

    /* A plain word is far quicker for the loader to test than 32 barriers. */
    HX_DEVICE void release(int index) const {
        __syncwarp();
        static_cast<volatile unsigned &>(entry(index).released) = first + index + 1;
    }
};

} // namespace mega
} // namespace hx

#endif
