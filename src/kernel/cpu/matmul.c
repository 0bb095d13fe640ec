/* Matmul. Slots are sorted into crowds that share an expert, inputs are put in the form that the
 * weights want, and threads then take runs of steps: one crowd times one band of rows. */
#include <string.h>

#include "kernel/cpu/cpu.h"

enum {
    MOST_IN_CROWD = HX_TILE_TOKENS,
    FEWEST_IN_FULL_CROWD = 24,
    CROWD_BYTES = 256 << 10, /* a crowd's inputs stay in the second-level cache */
    FEWEST_BAND_ROWS = 16,
    TASKS_PER_THREAD = 12,
};

typedef struct crowd {
    int32_t expert; /* the count of experts, for unused slots */
    int32_t first;  /* in the sorted slots */
    int32_t count;
} crowd;

typedef struct part {
    const hx_weights *weights;
    int64_t row_bytes;
    int64_t span; /* how many inputs share a scale; 1 leaves them as floats */
    char *inputs;
    int64_t input_stride;
    bool shares_inputs; /* with an earlier part */
} part;

typedef struct matmul {
    const hx_cpu_table *table;
    const hx_matmul_args *args;
    part parts[HX_MATMUL_MAX_PARTS];
    int part_count;

    int32_t *expert_ends; /* [experts + 1], in the sorted slots */
    int32_t *sorted_slots;
    crowd *crowds;
    int64_t crowd_count;

    int64_t band_rows;
    int64_t band_count;
    int64_t task_count;

    hx_per_thread input_row;
    hx_per_thread results; /* [2 * MOST_IN_CROWD][HX_TILE_ROWS] */
    hx_per_thread totals;  /* [tokens][HX_TILE_ROWS], with slot weights */
} matmul;

typedef struct step {
    const crowd *crowd;
    const part *part; /* the gate, if there is an activation */
    int64_t row;
    int64_t rows;
    int64_t column; /* of the output */
} step;

typedef float band[HX_TILE_ROWS];

/* ---- Inputs --------------------------------------------------------------------------------- */

static int64_t input_rows_of(const hx_matmul_args *args) {
    return args->input_per_slot ? args->tokens * args->top_k : args->tokens;
}

static void lay_out_part(matmul *job, int index, hx_arena *arena) {
    const hx_matmul_args *args = job->args;
    part *own = &job->parts[index];
    own->weights = &args->weights[index];
    own->row_bytes = hx_type_bytes(own->weights->type, args->columns);
    own->span = hx_format_of(own->weights->type)->block_values;
    /* The extra line keeps rows of floats from competing for the same sets of the cache. */
    own->input_stride =
        own->span == 1
            ? hx_round_up(args->columns * (int64_t)sizeof(float), HX_CACHE_LINE) + HX_CACHE_LINE
            : hx_ceil_div(args->columns, HX_MAX_BLOCK_VALUES) * (int64_t)sizeof(hx_input_block);
    for (const part *earlier = job->parts; earlier < own; earlier++) {
        if (earlier->span == own->span) {
            own->inputs = earlier->inputs;
            own->shares_inputs = true;
            return;
        }
    }
    own->inputs = hx_arena_take(arena, (size_t)(input_rows_of(args) * own->input_stride));
}

static void prepare_input(const hx_cpu_table *table, const void *context, int64_t row,
                          int32_t thread) {
    const matmul *job = context;
    const hx_matmul_args *args = job->args;
    const float *values = (const float *)hx_matrix_row(&args->input, row);
    if (args->input.type != HX_F32 || args->input_norm.weight) {
        float *copy = hx_piece_of(job->input_row, thread);
        table->decode(args->input.type, values, copy, args->columns);
        hx_cpu_normalize(table, &args->input_norm, copy, args->columns);
        values = copy;
    }
    for (const part *own = job->parts; own < job->parts + job->part_count; own++) {
        void *target = own->inputs + row * own->input_stride;
        if (!own->shares_inputs && own->span == 1) {
            table->encode(HX_F32, values, target, args->columns);
        } else if (!own->shares_inputs) {
            table->quantize(values, args->columns, own->span, target);
        }
    }
}

/* ---- Planning ------------------------------------------------------------------------------- */

static int64_t expert_of(const hx_matmul_args *args, int64_t slot) {
    const int64_t id = args->expert_ids ? args->expert_ids[slot] : 0;
    return id >= 0 && id < args->experts ? id : args->experts;
}

/* A stable counting sort. */
static void sort_slots(const matmul *job) {
    const hx_matmul_args *args = job->args;
    const int32_t slots = (int32_t)(args->tokens * args->top_k);
    int32_t *places = job->expert_ends;
    memset(places, 0, (size_t)(args->experts + 1) * sizeof *places);
    for (int32_t slot = 0; slot < slots; slot++) {
        places[expert_of(args, slot)]++;
    }
    for (int32_t expert = 0, start = 0; expert <= args->experts; expert++) {
        const int32_t count = places[expert];
        places[expert] = start;
        start += count;
    }
    for (int32_t slot = 0; slot < slots; slot++) {
        job->sorted_slots[places[expert_of(args, slot)]++] = slot;
    }
}

static void form_crowds(matmul *job) {
    const int64_t value_bytes = job->parts[0].span == 1 ? sizeof(float) : 1;
    const int64_t fitting = CROWD_BYTES / (job->args->columns * value_bytes);
    const int64_t limit = hx_min(hx_max(fitting, FEWEST_IN_FULL_CROWD), MOST_IN_CROWD);
    for (int32_t expert = 0, first = 0; expert <= job->args->experts; expert++) {
        while (first < job->expert_ends[expert]) {
            const int64_t left = job->expert_ends[expert] - first;
            const int32_t count = (int32_t)hx_ceil_div(left, hx_ceil_div(left, limit));
            job->crowds[job->crowd_count++] = (crowd){expert, first, count};
            first += count;
        }
    }
}

/* The least that a task can take. With slot weights, one thread sums a whole band, in order of
 * experts: a token's sum then depends neither on the threads nor on the other tokens. */
static int64_t steps_per_unit(const matmul *job) {
    return job->args->slot_weights ? job->crowd_count : 1;
}

static int64_t unit_count(const matmul *job) {
    return job->args->slot_weights ? job->band_count : job->band_count * job->crowd_count;
}

static void cut_bands(matmul *job, int32_t threads) {
    const int output_parts = job->args->activation == HX_ACTIVATION_NONE ? job->part_count : 1;
    for (job->band_rows = HX_TILE_ROWS;; job->band_rows /= 2) {
        job->band_count = 0;
        for (int index = 0; index < output_parts; index++) {
            job->band_count += hx_ceil_div(job->args->weights[index].rows, job->band_rows);
        }
        if (unit_count(job) >= 4 * threads || job->band_rows == FEWEST_BAND_ROWS) {
            break;
        }
    }
    job->task_count = threads == 1 ? 1 : hx_min(unit_count(job), TASKS_PER_THREAD * threads);
}

/* Tasks shrink steadily, down to one unit: long ones stream well, and short ones at the end let the
 * threads finish together. */
static int64_t first_step_of(const matmul *job, int64_t task) {
    const int64_t tasks_left = job->task_count - task;
    const double share = (double)tasks_left / (double)job->task_count;
    const double spare_units = (double)(unit_count(job) - job->task_count);
    const int64_t units_left = tasks_left + (int64_t)(spare_units * share * share);
    return (unit_count(job) - units_left) * steps_per_unit(job);
}

static step step_at(const matmul *job, int64_t index) {
    const bool by_band = job->args->slot_weights;
    step found = {
        .crowd = job->crowds + (by_band ? index % job->crowd_count : index / job->band_count),
        .part = job->parts,
        .row = (by_band ? index / job->crowd_count : index % job->band_count) * job->band_rows,
    };
    for (; found.row >= found.part->weights->rows; found.part++) {
        found.row -= hx_round_up(found.part->weights->rows, job->band_rows);
        found.column += found.part->weights->rows;
    }
    found.rows = hx_min(found.part->weights->rows - found.row, job->band_rows);
    found.column += found.row;
    return found;
}

/* ---- Running -------------------------------------------------------------------------------- */

static bool is_used(const matmul *job, const step *now) {
    return now->crowd->expert < job->args->experts;
}

static const char *weights_of(const step *now, const part *own) {
    return (const char *)own->weights->data + now->crowd->expert * own->weights->expert_stride +
           now->row * own->row_bytes;
}

static void multiply_tile(const hx_cpu_table *table, hx_type type, const hx_tile *tile) {
    if (tile->tokens == 1) {
        table->matmul_one_token[type](tile);
    } else if (table->matmul_many_tokens[type] && tile->tokens >= table->many_tokens) {
        table->matmul_many_tokens[type](tile);
    } else {
        table->matmul[type](tile);
    }
}

static void multiply_part(const matmul *job, const step *now, const part *own, const char *upcoming,
                          band *results) {
    const hx_matmul_args *args = job->args;
    const int32_t *slots = job->sorted_slots + now->crowd->first;
    const void *inputs[MOST_IN_CROWD];
    for (int32_t i = 0; i < now->crowd->count; i++) {
        const int32_t row = args->input_per_slot ? slots[i] : slots[i] / (int32_t)args->top_k;
        inputs[i] = own->inputs + row * own->input_stride;
    }
    const hx_cpu_table *table = job->table;
    const hx_tile tile = {
        .weights = weights_of(now, own),
        .upcoming = upcoming,
        .row_bytes = own->row_bytes,
        .rows = now->rows,
        .columns = args->columns,
        .tokens = now->crowd->count,
        .inputs = inputs,
        .results = results,
    };
    multiply_tile(table, own->weights->type, &tile);
    for (int32_t i = 0; own->weights->bias && i < now->crowd->count; i++) {
        const float *bias = own->weights->bias + now->crowd->expert * own->weights->rows + now->row;
        table->mix(results[i], 1, bias, 1, now->rows);
    }
}

static void compute(const matmul *job, const step *now, const step *next, band *results) {
    if (!is_used(job, now)) {
        memset(results, 0, (size_t)now->crowd->count * sizeof *results);
        return;
    }
    const step *later = is_used(job, next) ? next : now;
    const char *upcoming = weights_of(later, later->part);
    if (job->args->activation == HX_ACTIVATION_NONE) {
        multiply_part(job, now, now->part, upcoming, results);
        return;
    }
    band *ups = results + MOST_IN_CROWD;
    multiply_part(job, now, &job->parts[0], weights_of(now, &job->parts[1]), results);
    multiply_part(job, now, &job->parts[1], upcoming, ups);
    for (int32_t i = 0; i < now->crowd->count; i++) {
        job->table->activate(job->args->activation, results[i], ups[i], now->rows);
    }
}

static void write_band(const matmul *job, const step *now, int64_t output_row, float *values) {
    const hx_matmul_args *args = job->args;
    const hx_type type = args->output.type;
    char *target = hx_matrix_row(&args->output, output_row) + now->column * hx_float_size(type);
    if (args->accumulate) {
        band before;
        job->table->decode(type, target, before, now->rows);
        job->table->mix(values, args->output_scale, before, 1, now->rows);
    } else if (args->output_scale != 1) {
        job->table->scale(values, values, args->output_scale, NULL, now->rows);
    }
    job->table->encode(type, values, target, now->rows);
}

static void add_to_totals(const matmul *job, const step *now, band *results, band *totals) {
    const hx_matmul_args *args = job->args;
    if (now->crowd == job->crowds) {
        memset(totals, 0, (size_t)args->tokens * sizeof *totals);
    }
    for (int32_t i = 0; is_used(job, now) && i < now->crowd->count; i++) {
        const int32_t slot = job->sorted_slots[now->crowd->first + i];
        job->table->mix(totals[slot / (int32_t)args->top_k], 1, results[i],
                        args->slot_weights[slot], now->rows);
    }
    if (now->crowd == job->crowds + job->crowd_count - 1) {
        for (int64_t token = 0; token < args->tokens; token++) {
            write_band(job, now, token, totals[token]);
        }
    }
}

static void run_task(void *context, int64_t task, int32_t thread) {
    const matmul *job = context;
    band *results = hx_piece_of(job->results, thread);
    const int64_t end = first_step_of(job, task + 1);
    for (int64_t index = first_step_of(job, task); index < end; index++) {
        const step now = step_at(job, index);
        const step next = step_at(job, hx_min(index + 1, end - 1));
        compute(job, &now, &next, results);
        if (job->args->slot_weights) {
            add_to_totals(job, &now, results, hx_piece_of(job->totals, thread));
            continue;
        }
        for (int32_t i = 0; i < now.crowd->count; i++) {
            write_band(job, &now, job->sorted_slots[now.crowd->first + i], results[i]);
        }
    }
}

hx_status hx_cpu_matmul(hx_queue *queue, const hx_matmul_args *args) {
    const hx_cpu *cpu = queue->state;
    const int32_t threads = queue->threads;
    const int64_t slots = args->tokens * args->top_k;
    const int64_t most_crowds = hx_min(args->experts + 1, slots) + slots / FEWEST_IN_FULL_CROWD;
    const size_t total_rows = args->slot_weights ? (size_t)args->tokens : 0;

    matmul job = {.table = &cpu->table, .args = args, .part_count = hx_matmul_parts(args)};
    hx_arena arena = queue->workspace;
    for (int index = 0; index < job.part_count; index++) {
        lay_out_part(&job, index, &arena);
    }
    job.expert_ends = HX_ARENA_ARRAY(&arena, int32_t, args->experts + 1);
    job.sorted_slots = HX_ARENA_ARRAY(&arena, int32_t, slots);
    job.crowds = HX_ARENA_ARRAY(&arena, crowd, most_crowds);
    job.input_row = hx_take_per_thread(&arena, threads, (size_t)args->columns * sizeof(float));
    job.results = hx_take_per_thread(&arena, threads, sizeof(band) * 2 * MOST_IN_CROWD);
    job.totals = hx_take_per_thread(&arena, threads, sizeof(band) * total_rows);
    HX_TRY(hx_queue_claim(queue, &arena));

    sort_slots(&job);
    form_crowds(&job);
    cut_bands(&job, threads);
    hx_cpu_for_rows(queue, input_rows_of(args), args->columns, prepare_input, &job);
    hx_pool_for(cpu->pool, job.task_count, run_task, &job);
    return HX_OK;
}
