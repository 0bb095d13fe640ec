/* Opening the CPU back end: its tiers, its table and its threads. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu_features.h"
#include "kernel/cpu/cpu.h"
#include "kernel/ref/reference.h"

/* ---- Rows as tasks -------------------------------------------------------------------------- */

enum { TASK_COST = 16384 };

typedef struct row_job {
    const hx_cpu_table *table;
    hx_row_function *function;
    const void *context;
    int64_t rows;
    int64_t rows_per_task;
} row_job;

static void run_rows(void *context, int64_t index, int32_t thread) {
    const row_job *job = context;
    const int64_t end = hx_min((index + 1) * job->rows_per_task, job->rows);
    for (int64_t row = index * job->rows_per_task; row < end; row++) {
        job->function(job->table, job->context, row, thread);
    }
}

void hx_cpu_for_rows(const hx_queue *queue, int64_t rows, int64_t row_cost,
                     hx_row_function *function, const void *context) {
    const hx_cpu *cpu = queue->state;
    row_job job = {&cpu->table, function, context, rows, hx_ceil_div(TASK_COST, row_cost)};
    hx_pool_for(cpu->pool, hx_ceil_div(rows, job.rows_per_task), run_rows, &job);
}

/* ---- Reading and copying -------------------------------------------------------------------- */

enum { READ_PIECE = 1 << 21 };

typedef struct span {
    const char *memory;
    int64_t bytes;
    char *target; /* of a copy */
} span;

static void read_piece(const hx_cpu_table *table, const void *context, int64_t piece,
                       int32_t thread) {
    (void)thread;
    const span *whole = context;
    const int64_t start = piece * READ_PIECE;
    table->read_through(whole->memory + start, hx_min(whole->bytes - start, READ_PIECE));
}

static hx_status read_through(hx_queue *queue, const void *memory, size_t bytes) {
    const span whole = {memory, (int64_t)bytes, NULL};
    hx_cpu_for_rows(queue, hx_ceil_div(whole.bytes, READ_PIECE), READ_PIECE, read_piece, &whole);
    return HX_OK;
}

static void copy_piece(void *context, int64_t piece, int32_t thread) {
    (void)thread;
    const span *whole = context;
    const int64_t start = piece * READ_PIECE;
    memcpy(whole->target + start, whole->memory + start,
           (size_t)hx_min(whole->bytes - start, READ_PIECE));
}

static void copy_in_pieces(hx_queue *queue, void *target, const void *source, size_t bytes) {
    const hx_cpu *cpu = queue->state;
    span whole = {source, (int64_t)bytes, target};
    hx_pool_for(cpu->pool, hx_ceil_div(whole.bytes, READ_PIECE), copy_piece, &whole);
}

/* ---- Tiers ---------------------------------------------------------------------------------- */

/* Slowest first. Each needs the features of those before it, and builds on their entries. */
static const struct {
    const char *name;
    unsigned features;
    void (*fill)(hx_cpu_table *table);
} TIERS[] = {
    {"portable", 0, hx_portable_fill},
#if defined(HX_PORTABLE_ONLY)
#elif defined(__x86_64__)
    {"avx2", HX_CPU_AVX2, hx_avx2_fill},
    {"avx512", HX_CPU_AVX512, hx_avx512_fill},
    /* The same kernels: BF16 dot products are faster only if activations are rounded to BF16. */
    {"avx512-bf16", HX_CPU_AVX512_BF16, hx_avx512_fill},
    {"amx", HX_CPU_AMX, hx_amx_fill},
#elif defined(__aarch64__)
    {"neon", HX_CPU_DOTPROD, hx_neon_fill},
    {"neon-i8mm", HX_CPU_I8MM, hx_neon_i8mm_fill},
#endif
};

static int32_t usable_tiers(void) {
    const unsigned missing = ~hx_cpu_features();
    int32_t count = 1;
    while (count < (int32_t)HX_COUNT_OF(TIERS) && (TIERS[count].features & missing) == 0) {
        count++;
    }
    return count;
}

const char *hx_cpu_tier_name(int32_t index) {
    return index >= 0 && index < usable_tiers() ? TIERS[index].name : NULL;
}

static hx_status find_tier(const char *name, int32_t *tier) {
    char names[128] = "reference";
    for (*tier = usable_tiers() - 1; *tier >= 0; --*tier) {
        if (!name || strcmp(name, TIERS[*tier].name) == 0) {
            return HX_OK;
        }
        const size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, ", %s", TIERS[*tier].name);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "this CPU has no tier \"%.64s\"; use one of: %s", name,
                   names);
}

static void close_cpu(hx_queue *queue) {
    hx_cpu *cpu = queue->state;
    hx_pool_destroy(cpu->pool);
    free(cpu);
}

static const hx_backend CPU = {
    .device = &hx_host_device,
    .close = close_cpu,
    .plan_matmul = hx_cpu_plan_matmul,
    .run_matmul = hx_cpu_run_matmul,
    .attention = hx_cpu_attention,
    .attention_on_team = hx_cpu_attention_on_team,
    .delta_net = hx_cpu_delta_net,
    .index_blocks = hx_cpu_index_blocks,
    .sample_top_p = hx_cpu_sample_top_p,
    .sample_logits = hx_cpu_sample_logits,
    .route = hx_cpu_route,
    .group_slots = hx_ref_group_slots,
    .ungroup_slots = hx_ref_ungroup_slots,
    .attention_merge = hx_cpu_attention_merge,
    .depth_attention = hx_cpu_depth_attention,
    .clip_heads = hx_cpu_clip_heads,
    .blend = hx_cpu_blend,
    .rope = hx_cpu_rope,
    .gather = hx_cpu_gather,
    .add_norm = hx_cpu_add_norm,
    .elementwise = hx_cpu_elementwise,
    .bias_logits = hx_host_bias_logits,
    .mask_logits = hx_host_mask_logits,
    .score_logits = hx_cpu_score_logits,
    .inject_streams = hx_cpu_inject_streams,
    .blend_streams = hx_cpu_blend_streams,
    .add_ngrams = hx_cpu_add_ngrams,
    .read_through = read_through,
    .copy_in_pieces = copy_in_pieces,
};

hx_status hx_cpu_open(hx_queue *queue, const hx_queue_args *args) {
    int32_t tier = 0;
    HX_TRY(find_tier(args->tier, &tier));
    hx_cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a CPU queue");
    }
    const hx_status status = hx_pool_create(args->threads, &cpu->pool);
    if (status != HX_OK) {
        free(cpu);
        return status;
    }
    for (int32_t lower = 0; lower <= tier; lower++) {
        TIERS[lower].fill(&cpu->table);
    }
    queue->backend = &CPU;
    queue->state = cpu;
    queue->device = HX_DEVICE_CPU;
    queue->threads = hx_pool_threads(cpu->pool);
    queue->tier = TIERS[tier].name;
    hx_cpu_name(queue->name, sizeof queue->name);
    return HX_OK;
}
