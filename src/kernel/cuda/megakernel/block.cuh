/* A block of the megakernel: its place in its team, its shared memory and the mailboxes. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_BLOCK_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_BLOCK_CUH

#include "kernel/cuda/megakernel/program.cuh"

namespace hx {
namespace mega {

/* A mailbox holds this NaN until its value comes, so a reader polls the value itself, and no fence
 * or flag lies between two instructions. */
constexpr uint32_t EMPTY = UINT32_MAX;

/* Counts the rounds of a wait for other blocks, and fails the launch after some seconds' worth. */
struct Patience {
    int rounds = 1 << 23;

    HX_DEVICE void spend() {
        if (--rounds == 0) {
            __trap();
        }
    }
};

/* No arithmetic gives EMPTY: a GPU's results have only one NaN, which is positive. */
HX_DEVICE void publish(float *mailbox, float value) {
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(mailbox), "f"(value));
}

HX_DEVICE void publish(float *mailbox, const Quad &values) {
    asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(mailbox),
                 "f"(values.at[0]), "f"(values.at[1]), "f"(values.at[2]), "f"(values.at[3]));
}

HX_DEVICE void peek(float &value, const float *from) {
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(from));
}

HX_DEVICE void peek(Quad &quad, const float *from) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(quad.at[0]), "=f"(quad.at[1]), "=f"(quad.at[2]), "=f"(quad.at[3])
                 : "l"(from));
}

HX_DEVICE bool is_missing(float value) {
    return __float_as_uint(value) == EMPTY;
}

HX_DEVICE bool is_missing(const Quad &quad) {
    const auto bits = bit_cast<uint4>(quad);
    return max(max(bits.x, bits.y), max(bits.z, bits.w)) == EMPTY;
}

/* A float or a Quad on its way. Several are asked for before any is awaited, so that their loads
 * are in flight together. One that was never asked for is 0. */
template <typename T>
struct Mail {
    T value = {};
    const float *from = nullptr;

    HX_DEVICE void ask(const float *place) {
        from = place;
        peek(value, from);
    }
};

/* The whole warp calls these, and leaves the loop together: lanes that left one by one would stay
 * apart, and run all that follows in turns. Memory, unlike a mailbox, may hold any bits, and has
 * nothing to wait for. */
template <typename T, int COUNT>
HX_DEVICE void await(Mail<T> (&mail)[COUNT], bool is_mail = true) {
    for (Patience patience;; patience.spend()) {
        bool is_any_missing = false;
#pragma unroll
        for (const Mail<T> &each : mail) {
            is_any_missing |= is_missing(each.value);
        }
        if (!__any_sync(ALL_LANES, is_any_missing && is_mail)) {
            return;
        }
#pragma unroll
        for (Mail<T> &each : mail) {
            if (is_missing(each.value)) {
                peek(each.value, each.from);
            }
        }
    }
}

template <typename T>
HX_DEVICE T await(const Mail<T> &mail, bool is_mail = true) {
    Mail<T> one[] = {mail};
    await(one, is_mail);
    return one[0].value;
}

template <typename T>
HX_DEVICE T from_lane(const T &own, int lane) {
    Words<sizeof(T) / 4> words;
    memcpy(&words, &own, sizeof own);
#pragma unroll
    for (uint32_t &word : words.at) {
        word = __shfl_sync(ALL_LANES, word, lane);
    }
    T theirs = own;
    memcpy(&theirs, &words, sizeof own);
    return theirs;
}

HX_DEVICE void await_as_warp(Mbarrier &barrier, int phase) {
    barrier.await(phase);
    __syncwarp();
}

HX_DEVICE void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory");
}

extern __shared__ __align__(128) char shared_memory[];

HX_DEVICE Control &control() {
    return *reinterpret_cast<Control *>(shared_memory);
}

template <typename T>
HX_DEVICE T *shared_at(int offset) {
    return reinterpret_cast<T *>(shared_memory + offset);
}

HX_DEVICE char *scratch() {
    return shared_memory + sizeof(Control);
}

/* On Hopper an offset takes a slow read of a special register to become an address, so loops keep
 * addresses. */
template <typename T = char>
HX_DEVICE T *at_address(uint32_t address) {
    return reinterpret_cast<T *>(shared_memory + (int)(address - shared_address(shared_memory)));
}

HX_DEVICE uint32_t address_now(const void *shared) {
    int address = (int)shared_address(shared);
    compute_now(address);
    return address;
}

HX_DEVICE const Launch &this_launch() {
    return control().launch;
}

/* Of four quads, `step` apart. */
HX_DEVICE float sum_sixteen(const float *values, int step) {
    const Quad *quads = reinterpret_cast<const Quad *>(values);
    return dot((quads[0] + quads[step]) + (quads[2 * step] + quads[3 * step]), {1, 1, 1, 1});
}

/* Sums a value of each consumer warp. Other warps may be reading `parts` until the next barrier. */
HX_DEVICE float sum_warps(float *parts, float own) {
    static_assert(CONSUMER_WARPS == 16);
    parts[warp_id()] = own;
    sync_consumers();
    return sum_sixteen(parts, 1);
}

/* A warp brings them to L2, if there are any. */
HX_DEVICE void prefetch_floats(const float *values, int count) {
    if (values) {
        prefetch_by_warp(values, count * (int)sizeof(float));
    }
}

/* Waits for one value. */
HX_DEVICE float fetch(const Operand &operand, int index) {
    Mail<float> mail;
    mail.ask(operand.row + index);
    return await(mail, operand.is_mail);
}

/* Deals a row to the team's warps, a quad to each lane. Calls visit(column, whether it exists). */
template <typename Visit>
HX_DEVICE void deal_quads(int columns, int warp, Visit visit) {
    constexpr int WARP_COLUMNS = 4 * WARP;
    const int team = this_launch().team.value;
#pragma unroll 1
    for (int first = (warp * team + control().rank) * WARP_COLUMNS; first < columns;
         first += CONSUMER_WARPS * team * WARP_COLUMNS) {
        visit(first + 4 * lane_id(), first + 4 * lane_id() < columns);
        __syncwarp();
    }
}

HX_DEVICE float *row_of(const Operand &operand, int token) {
    return operand.row + (token - control().token) * operand.stride;
}

} // namespace mega
} // namespace hx

#endif
