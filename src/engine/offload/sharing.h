/* Shares a streamed layer's absent experts out between PCIe and the CPU. An upload costs the same
 * for any number of tokens and the CPU's work does not, so the CPU gets the experts with the
 * fewest. This is bookkeeping alone: it touches no device. */
#ifndef HX_ENGINE_OFFLOAD_SHARING_H
#define HX_ENGINE_OFFLOAD_SHARING_H

#include "engine/offload/costs.h"

typedef struct hx_ranked_expert {
    float key;
    int32_t expert;
} hx_ranked_expert;

/* The arrays are the caller's. */
typedef struct hx_sharing {
    int64_t experts;
    bool *is_wanted;          /* [experts]: to be uploaded */
    hx_ranked_expert *ranked; /* [experts] */
    double cpu_slowdown;      /* how its time beside PCIe's has compared with the measured costs */
} hx_sharing;

/* Leaves only `share` of the wanted experts wanted: those with the highest scores. */
void hx_want_likeliest(hx_sharing *sharing, const float *scores, double share);

/* Takes as many wanted experts for the CPU as it can finish while PCIe carries the rest, and
 * `guessed` more. Makes all other ids negative, and gives whether the CPU has any. */
bool hx_take_cpu_share(hx_sharing *sharing, const hx_expert_costs *costs, int64_t guessed,
                       int32_t *ids, int64_t pairs);

/* The two slow each other down, by as much as the machine has it. So each layer's outcome shifts
 * the next one's shares a little. */
void hx_note_outcome(hx_sharing *sharing, bool cpu_was_last);

#endif
