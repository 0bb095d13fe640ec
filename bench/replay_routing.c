/* Plays recorded picks to the GPU's cache of experts, a token a step as in decode.
 *
 *   replay_routing LAYERS EXPERTS TOP_K PLACES < picks
 *
 * The picks are int32 [tokens, layers, top_k]. It prints the counts of picks, misses and
 * promotions. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/offload/cache.h"

/* A promotion is sent during one step, and has arrived by the next. */
static void replay(hx_expert_cache *cache, int64_t top_k, int32_t *ids) {
    const size_t count = (size_t)(cache->layers * top_k);
    int64_t picks = 0;
    int64_t misses = 0;
    int64_t promotions = 0;
    while (fread(ids, sizeof *ids, count, stdin) == count) {
        hx_cache_end_promotions(cache);
        hx_cache_start_promotions(cache, cache->layers);
        hx_cache_age(cache, 1);
        for (int64_t layer = 0; layer < cache->layers; layer++) {
            misses += hx_cache_note(cache, layer, ids + layer * top_k, 1, top_k);
        }
        picks += (int64_t)count;
        promotions += cache->promotion_count;
    }
    printf("%" PRId64 " %" PRId64 " %" PRId64 "\n", picks, misses, promotions);
}

int main(int count, char **words) {
    if (count != 5) {
        fputs("usage: replay_routing LAYERS EXPERTS TOP_K PLACES < picks\n", stderr);
        return EXIT_FAILURE;
    }
    hx_expert_cache cache = {.layers = strtoll(words[1], NULL, 10),
                             .experts = strtoll(words[2], NULL, 10)};
    const int64_t top_k = strtoll(words[3], NULL, 10);
    int32_t *ids = calloc((size_t)(cache.layers * top_k), sizeof *ids);
    cache.size_classes = calloc((size_t)cache.layers, sizeof *cache.size_classes);
    cache.slots = calloc((size_t)(cache.layers * cache.experts), sizeof *cache.slots);
    cache.scores = calloc((size_t)(cache.layers * cache.experts), sizeof *cache.scores);
    const bool has_memory = ids && cache.size_classes && cache.slots && cache.scores;
    if (has_memory) {
        hx_cache_fill_class(&cache, 0, strtoll(words[4], NULL, 10));
        replay(&cache, top_k, ids);
    }
    free(ids);
    free(cache.size_classes);
    free(cache.slots);
    free(cache.scores);
    return has_memory ? EXIT_SUCCESS : EXIT_FAILURE;
}
