#include "engine/offload/sharing.h"

#include <math.h>
#include <stdlib.h>

static const double SHIFT = 1.04;
static const double MOST_SLOWDOWN = 4;

/* Equals stay in order, since neighbours go in one copy. */
static int by_key(const void *first, const void *second) {
    const hx_ranked_expert *a = first;
    const hx_ranked_expert *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->expert - b->expert;
}

/* Given every expert's key at its own index, lists the wanted ones, lowest first. */
static int64_t rank_wanted(hx_sharing *sharing) {
    int64_t count = 0;
    for (int32_t expert = 0; expert < sharing->experts; expert++) {
        if (sharing->is_wanted[expert]) {
            sharing->ranked[count++] = (hx_ranked_expert){sharing->ranked[expert].key, expert};
        }
    }
    qsort(sharing->ranked, (size_t)count, sizeof *sharing->ranked, by_key);
    return count;
}

void hx_want_likeliest(hx_sharing *sharing, const float *scores, double share) {
    for (int64_t expert = 0; expert < sharing->experts; expert++) {
        sharing->ranked[expert].key = scores[expert];
    }
    const int64_t count = rank_wanted(sharing);
    for (int64_t i = 0; i < count - llround(share * (double)count); i++) {
        sharing->is_wanted[sharing->ranked[i].expert] = false;
    }
}

/* An expert goes to the CPU if that brings the later of the two ends forward. */
static int64_t count_for_cpu(const hx_sharing *sharing, const hx_expert_costs *costs,
                             int64_t wanted, int64_t guessed) {
    int64_t count = 0;
    for (double seconds = 0; count < wanted; count++) {
        seconds += hx_cpu_cost(costs, sharing->ranked[count].key) * sharing->cpu_slowdown;
        if (seconds >= (double)(guessed + wanted - count) * costs->upload) {
            break;
        }
    }
    return count;
}

bool hx_take_cpu_share(hx_sharing *sharing, const hx_expert_costs *costs, int64_t guessed,
                       int32_t *ids, int64_t pairs) {
    for (int64_t expert = 0; expert < sharing->experts; expert++) {
        sharing->ranked[expert].key = 0;
    }
    for (int32_t *id = ids; id < ids + pairs; id++) {
        sharing->ranked[*id].key++;
        *id = sharing->is_wanted[*id] ? *id : -1;
    }
    const int64_t count = count_for_cpu(sharing, costs, rank_wanted(sharing), guessed);
    for (int64_t i = 0; i < count; i++) {
        sharing->is_wanted[sharing->ranked[i].expert] = false;
    }
    for (int32_t *id = ids; id < ids + pairs; id++) {
        *id = *id >= 0 && !sharing->is_wanted[*id] ? *id : -1;
    }
    return count > 0;
}

void hx_note_outcome(hx_sharing *sharing, bool cpu_was_last) {
    const double shifted = sharing->cpu_slowdown * (cpu_was_last ? SHIFT : 1 / SHIFT);
    sharing->cpu_slowdown = fmin(fmax(shifted, 1 / MOST_SLOWDOWN), MOST_SLOWDOWN);
}
