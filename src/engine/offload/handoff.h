/* The host's side of hand-offs: the CPU computes a layer's absent experts while the GPU computes
 * its own. kernel/handoff.h describes the messages. */
#ifndef HX_ENGINE_OFFLOAD_HANDOFF_H
#define HX_ENGINE_OFFLOAD_HANDOFF_H

#include "engine/offload/state.h"

void hx_reset_handoff(hx_offload *offload);

/* After a step: fails if the GPU gave up waiting in it. */
hx_status hx_check_handoffs(const hx_offload *offload);
hx_status hx_hand_off(hx_offload *offload, int64_t layer, bool for_graph, hx_moe_args args);

/* The parts of a hand-off, for a streamed layer that the CPU has a share in. Between the post and
 * the answer, the ids that are not the CPU's are to be made negative. */
hx_handoff hx_describe_handoff(const hx_offload *offload, int64_t layer, const hx_moe_args *args);
hx_status hx_compute_and_answer(hx_offload *offload, int64_t layer);
hx_status hx_collect_results(const hx_offload *offload, hx_handoff handoff, bool accumulate);

/* Has a queue fetch the experts of `fetched_ids` to a staging buffer. */
hx_status hx_fetch_on_demand(hx_offload *offload, hx_queue *queue, int64_t layer, int64_t pairs);

#endif
