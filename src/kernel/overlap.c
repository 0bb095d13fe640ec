/* Decides whether a matmul may start before the operation ahead of it has ended. */
#include "kernel/check.h"
#include "kernel/region.h"
#include "kernel/shapes.h"

enum { MOST_READS = 3, MOST_WRITES = 2 };

/* The activations that an operation touches. */
typedef struct footprint {
    hx_region reads[MOST_READS];
    hx_region writes[MOST_WRITES];
} footprint;

static hx_region region_of_words(const void *data, int64_t count) {
    return (hx_region){(uintptr_t)data, 1, count * 4, count * 4};
}

static hx_region region_of_matrix(hx_matrix matrix, int64_t rows, int64_t columns) {
    const int64_t bytes = hx_type_bytes(matrix.type, columns);
    return (hx_region){(uintptr_t)matrix.data, rows, bytes,
                       matrix.row_stride ? matrix.row_stride : bytes};
}

/* Heads that are not evenly spaced count with all that lies between them. */
static hx_region region_of_heads(const hx_rope_args *args, hx_tensor tensor, int64_t heads,
                                 int64_t size) {
    const int64_t bytes = hx_type_bytes(tensor.type, size);
    const uintptr_t start = heads > 0 && size > 0 ? (uintptr_t)tensor.data : 0;
    if (args->batch == 1 &&
        (args->tokens == 1 || tensor.token_stride == heads * tensor.head_stride)) {
        return (hx_region){start, args->tokens * heads, bytes, tensor.head_stride};
    }
    const int64_t span = (args->batch - 1) * tensor.batch_stride +
                         (args->tokens - 1) * tensor.token_stride +
                         (heads - 1) * tensor.head_stride + bytes;
    return (hx_region){start, 1, span, span};
}

static footprint footprint_of_matmul(const hx_matmul_args *args) {
    const int64_t slots = args->tokens * hx_max(args->top_k, 1);
    return (footprint){
        .reads = {region_of_matrix(args->input, args->input_per_slot ? slots : args->tokens,
                                   args->columns),
                  region_of_words(args->expert_ids, slots),
                  region_of_words(args->slot_weights, slots)},
        .writes = {region_of_matrix(args->output, args->slot_weights ? args->tokens : slots,
                                    hx_matmul_width(args))},
    };
}

static footprint footprint_of_route(const hx_route_args *args) {
    const int64_t slots = args->tokens * args->top_k;
    return (footprint){
        .reads = {region_of_words(args->logits, args->tokens * args->experts)},
        .writes = {region_of_words(args->expert_ids, slots),
                   region_of_words(args->slot_weights, slots)},
    };
}

static footprint footprint_of_rope(const hx_rope_args *args) {
    const hx_tensor q_output = args->q_output.data ? args->q_output : args->q;
    return (footprint){
        .reads = {region_of_heads(args, args->q, args->q_heads, args->head_size),
                  region_of_heads(args, args->v, args->k_heads, args->value_size)},
        .writes = {region_of_heads(args, q_output, args->q_heads, args->head_size),
                   region_of_heads(args, args->k, args->k_heads, args->head_size)},
    };
}

static bool avoids(hx_region own, const hx_region *others, int count) {
    bool all = true;
    for (int i = 0; i < count; i++) {
        all &= hx_are_disjoint(own, others[i]);
    }
    return all;
}

/* An overlapping matmul that accumulates waits for the operation ahead before it writes. */
static bool is_independent(const hx_matmul_args *args, const footprint *ahead) {
    const footprint own = footprint_of_matmul(args);
    bool all = args->accumulate || (avoids(own.writes[0], ahead->reads, MOST_READS) &&
                                    avoids(own.writes[0], ahead->writes, MOST_WRITES));
    for (int i = 0; i < MOST_READS; i++) {
        all &= avoids(own.reads[i], ahead->writes, MOST_WRITES);
    }
    return all;
}

hx_status hx_run_overlapped(hx_queue *queue, hx_leading_operation first,
                            const hx_matmul_args *second) {
    footprint ahead;
    int64_t tokens = 0;
    if (first.matmul) {
        HX_TRY(hx_matmul(queue, first.matmul));
        ahead = footprint_of_matmul(first.matmul);
        tokens = first.matmul->tokens;
    } else if (first.route) {
        HX_TRY(hx_route(queue, first.route));
        ahead = footprint_of_route(first.route);
        tokens = first.route->tokens;
    } else {
        HX_TRY(hx_rope(queue, first.rope));
        ahead = footprint_of_rope(first.rope);
        tokens = first.rope->batch * first.rope->tokens;
    }
    /* An empty operation launches nothing, which would leave an unknown one ahead. */
    return hx_run_matmul(queue, second, tokens > 0 && is_independent(second, &ahead), false);
}
