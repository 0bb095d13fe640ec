/* Matmul. Token-expert pairs (the slots of kernels.h) are sorted into expert groups, inputs are
 * quantized as the weights need, and threads then take runs of units: one expert group times one
 * row block. */
#include <string.h>

#include "kernel/cpu/cpu.h"

enum {
    MOST_IN_GROUP = HX_TILE_TOKENS,
    FEWEST_IN_FULL_GROUP = 24,
    GROUP_BYTES = 256 << 10, /* a group's inputs stay in the second-level cache */
    FEWEST_BLOCK_ROWS = 16,
    FEWEST_FLOAT_BLOCK_ROWS = 4, /* a router has few rows, and long ones */
    ROW_BLOCK_OVERHEAD = 16,     /* the cost of reading the inputs, in rows of weights */
    TASKS_PER_THREAD = 12,
    TASKS_PER_THREAD_FOR_FEW = 3,
    INPUT_TASKS_PER_THREAD = 4,
    PREFETCHED_RUNS = 16,
    PREFETCHED_LINES = 4,         /* of each run, in a turn */
    MOST_PAIRS_SUMMED_LATER = 32, /* of a token */
    PAIRS_PER_EXPERT_SUMMED_LATER = 4,
    SUMMED_COLUMNS = 256,
};

typedef struct expert_group {
    int32_t expert; /* its place in the weights; their count, for unused pairs */
    int32_t first;  /* in the sorted pairs */
    int32_t count;
} expert_group;

typedef struct part {
    const hx_weights *weights;
    int64_t row_bytes;
    int64_t span; /* as in the table's `quantize`; 1 leaves the inputs as floats */
    bool splits;  /* those floats, with split_for_bf16 */
    char *inputs;
    int64_t input_stride;
    bool shares_inputs; /* with an earlier part */
} part;

typedef struct matmul {
    const hx_cpu_table *table;
    const hx_matmul_args *args;
    const hx_weight_source *source; /* or NULL */
    part parts[HX_MATMUL_MAX_PARTS];
    int part_count;
    int64_t most_in_tall_group;

    int32_t *expert_ends; /* [experts + 1], in the sorted pairs */
    int32_t *sorted_pairs;
    int32_t *places; /* of each pair among them */
    expert_group *groups;
    int64_t group_count;

    int64_t block_rows;
    int64_t row_block_count;
    int64_t input_task_count;
    int64_t task_count;

    hx_per_thread input_row;
    hx_per_thread results; /* of two tiles */
    hx_per_thread totals;  /* laid out as a tile's results, for all tokens; with slot_weights */
    float *kept;           /* [sorted pairs, width], if the pairs are summed afterwards */
} matmul;

/* What one kernel call covers: a unit, or for a small group, a few adjacent units. */
typedef struct step {
    const expert_group *group;
    const part *part; /* the gate, if there is an activation */
    int64_t row;
    int64_t rows;
    int64_t column; /* of the output */
    bool is_tall;
} step;

_Static_assert(HX_FEW_TOKENS *HX_TALL_TILE_ROWS <= HX_TILE_RESULTS, "a tall tile's results fit");

/* Where the results of a step's pair start. */
static int64_t results_at(const step *now, int32_t pair) {
    return pair * (int64_t)(now->is_tall ? HX_TALL_TILE_ROWS : HX_TILE_ROWS);
}

/* ---- Inputs --------------------------------------------------------------------------------- */

static int64_t input_rows_of(const hx_matmul_args *args) {
    return args->input_per_slot ? args->tokens * args->top_k : args->tokens;
}

static int64_t span_for(hx_type type) {
    if (hx_type_needs_scale(type)) {
        return type == HX_NVFP4 ? HX_HALVED_SPAN : 1;
    }
    const int64_t block = hx_format_of(type)->block_values;
    return block == HX_MAX_BLOCK_VALUES ? block : hx_min(block, HX_GROUP);
}

static void lay_out_part(matmul *job, int index, hx_arena *arena) {
    const hx_matmul_args *args = job->args;
    part *own = &job->parts[index];
    own->weights = &args->weights[index];
    own->row_bytes = hx_type_bytes(own->weights->type, args->columns);
    job->most_in_tall_group =
        job->table->matmul_few_tokens[own->weights->type] ? job->most_in_tall_group : 1;
    own->splits = own->weights->type == HX_BF16 && job->table->split_for_bf16;
    own->span = span_for(own->weights->type);
    /* The extra line keeps rows of floats from competing for the same sets of the cache. */
    own->input_stride =
        own->span == 1
            ? hx_round_up(args->columns * hx_float_size(HX_F32), HX_CACHE_LINE) + HX_CACHE_LINE
            : hx_ceil_div(args->columns, HX_MAX_BLOCK_VALUES) * (int64_t)sizeof(hx_input_block);
    for (const part *earlier = job->parts; earlier < own; earlier++) {
        if (earlier->span == own->span && earlier->splits == own->splits) {
            own->inputs = earlier->inputs;
            own->shares_inputs = true;
            return;
        }
    }
    own->inputs = hx_arena_take(arena, (size_t)(input_rows_of(args) * own->input_stride));
}

static void prepare_input(const matmul *job, int64_t row, int32_t thread) {
    const hx_cpu_table *table = job->table;
    const hx_matmul_args *args = job->args;
    const float *values = (const float *)hx_matrix_row(&args->input, row);
    if (args->input.type != HX_F32 || args->input_norm.weight) {
        float *copy = hx_piece_of(job->input_row, thread);
        table->decode(args->input.type, values, copy, args->columns);
        hx_cpu_rms_norm(table, &args->input_norm, copy, args->columns);
        values = copy;
    }
    const int64_t place = args->input_per_slot ? job->places[row] : row;
    for (const part *own = job->parts; own < job->parts + job->part_count; own++) {
        void *target = own->inputs + place * own->input_stride;
        if (own->shares_inputs) {
            continue;
        }
        if (own->splits) {
            table->split_for_bf16(values, args->columns, target);
        } else if (own->span == 1) {
            table->encode(HX_F32, values, target, args->columns);
        } else {
            table->quantize(values, args->columns, own->span, target);
        }
    }
}

static void prepare_inputs(void *context, int64_t task, int32_t thread) {
    const matmul *job = context;
    const int64_t rows = input_rows_of(job->args);
    const int64_t end = rows * (task + 1) / job->input_task_count;
    for (int64_t row = rows * task / job->input_task_count; row < end; row++) {
        prepare_input(job, row, thread);
    }
}

/* ---- Planning ------------------------------------------------------------------------------- */

static int64_t expert_of(const hx_matmul_args *args, int64_t pair) {
    const int32_t id = args->expert_ids ? args->expert_ids[pair] : 0;
    return hx_place_of(args, id) < args->local_experts ? id : args->experts;
}

/* A stable counting sort. */
static void sort_pairs(const matmul *job) {
    const hx_matmul_args *args = job->args;
    const int32_t pairs = (int32_t)(args->tokens * args->top_k);
    int32_t *next = job->expert_ends;
    memset(next, 0, (size_t)(args->experts + 1) * sizeof *next);
    for (int32_t pair = 0; pair < pairs; pair++) {
        next[expert_of(args, pair)]++;
    }
    for (int32_t expert = 0, start = 0; expert <= args->experts; expert++) {
        const int32_t count = next[expert];
        next[expert] = start;
        start += count;
    }
    for (int32_t pair = 0; pair < pairs; pair++) {
        job->places[pair] = next[expert_of(args, pair)]++;
        job->sorted_pairs[job->places[pair]] = pair;
    }
}

/* With one token, each pair is a group of its own, so that all tiles can be tall. */
static bool is_one_token(const matmul *job) {
    return job->args->tokens == 1;
}

static void form_groups(matmul *job) {
    const int64_t value_bytes = job->parts[0].span == 1 ? sizeof(float) : 1;
    const int64_t fitting = GROUP_BYTES / (job->args->columns * value_bytes);
    const int64_t limit =
        is_one_token(job) ? 1 : hx_min(hx_max(fitting, FEWEST_IN_FULL_GROUP), MOST_IN_GROUP);
    for (int32_t expert = 0, first = 0; expert <= job->args->experts; expert++) {
        while (first < job->expert_ends[expert]) {
            const int64_t left = job->expert_ends[expert] - first;
            const int32_t count = (int32_t)hx_ceil_div(left, hx_ceil_div(left, limit));
            job->groups[job->group_count++] =
                (expert_group){hx_place_of(job->args, expert), first, count};
            first += count;
        }
    }
}

/* Where most experts have few tokens, a row block of each is too short a read to stream well. Then
 * the pairs' results are kept, and summed in a second pass. */
static bool sums_later(const hx_matmul_args *args) {
    return args->slot_weights && args->top_k <= MOST_PAIRS_SUMMED_LATER &&
           args->tokens * args->top_k <= PAIRS_PER_EXPERT_SUMMED_LATER * args->experts;
}

/* Otherwise, a unit is one row block of every group, which one thread sums. Both sum in order of
 * experts: a token's sum then depends neither on the threads nor on the other tokens. */
static bool sums_at_once(const matmul *job) {
    return job->args->slot_weights && !sums_later(job->args);
}

static int64_t unit_count(const matmul *job) {
    return sums_at_once(job) ? job->row_block_count : job->row_block_count * job->group_count;
}

/* Gives the time that the busiest thread takes, in rows. */
static int64_t cut_row_blocks(matmul *job, int64_t rows, int32_t threads) {
    const int output_parts = job->args->activation == HX_ACTIVATION_NONE ? job->part_count : 1;
    job->block_rows = rows;
    job->row_block_count = 0;
    for (int index = 0; index < output_parts; index++) {
        job->row_block_count += hx_ceil_div(job->args->weights[index].rows, rows);
    }
    return hx_ceil_div(unit_count(job), threads) * (rows + ROW_BLOCK_OVERHEAD);
}

static void plan_tasks(matmul *job, int32_t threads) {
    const bool is_all_tall = job->args->tokens <= job->most_in_tall_group && !sums_at_once(job);
    const bool streams = is_one_token(job) || is_all_tall;
    int64_t best = job->parts[0].span == 1 ? FEWEST_FLOAT_BLOCK_ROWS : FEWEST_BLOCK_ROWS;
    for (int64_t rows = 2 * best; !streams && rows <= HX_TILE_ROWS; rows *= 2) {
        best =
            cut_row_blocks(job, rows, threads) <= cut_row_blocks(job, best, threads) ? rows : best;
    }
    cut_row_blocks(job, best, threads);
    const int64_t each = streams ? TASKS_PER_THREAD_FOR_FEW : TASKS_PER_THREAD;
    job->task_count = threads == 1 ? 1 : hx_min(unit_count(job), each * threads);
    job->input_task_count =
        hx_min(input_rows_of(job->args), (int64_t)INPUT_TASKS_PER_THREAD * threads);
}

/* Guided scheduling: tasks shrink steadily, down to one unit. Long ones stream well, and short ones
 * at the end let the threads finish together. */
static int64_t first_unit_of(const matmul *job, int64_t task) {
    const int64_t tasks_left = job->task_count - task;
    const double share = (double)tasks_left / (double)job->task_count;
    const double spare_units = (double)(unit_count(job) - job->task_count);
    return unit_count(job) - tasks_left - (int64_t)(spare_units * share * share);
}

/* The step that starts at a unit, in a task that ends before unit `end`. */
static step step_at(const matmul *job, int64_t unit, int64_t end) {
    step found = {
        .group = job->groups + unit / job->row_block_count,
        .part = job->parts,
        .row = unit % job->row_block_count * job->block_rows,
    };
    for (; found.row >= found.part->weights->rows; found.part++) {
        found.row -= hx_round_up(found.part->weights->rows, job->block_rows);
        found.column += found.part->weights->rows;
    }
    found.is_tall =
        sums_at_once(job) ? is_one_token(job) : found.group->count <= job->most_in_tall_group;
    const int64_t most =
        hx_min((found.is_tall ? end - unit : 1) * job->block_rows, HX_TALL_TILE_ROWS);
    found.rows = hx_min(found.part->weights->rows - found.row, most);
    found.column += found.row;
    return found;
}

/* ---- Running -------------------------------------------------------------------------------- */

static bool is_used(const matmul *job, const step *now) {
    return now->group->expert < job->args->local_experts;
}

/* Unless it `waits`, this is NULL for weights that are still on their way. */
static const char *weights_of(const matmul *job, const step *now, bool waits) {
    const hx_weights *all = now->part->weights;
    const char *stated = (const char *)all->data + now->group->expert * all->expert_stride +
                         now->row * now->part->row_bytes;
    return job->source ? job->source->find(job->source->context, stated, waits) : stated;
}

/* The others keep their order, which is that of their arrival. */
static void put_arrived_groups_first(const matmul *job) {
    expert_group *first_late = job->groups;
    for (expert_group *group = job->groups; group < job->groups + job->group_count; group++) {
        const step start = {.group = group, .part = job->parts};
        if (!is_used(job, &start) || weights_of(job, &start, false)) {
            const expert_group arrived = *group;
            memmove(first_late + 1, first_late, (size_t)(group - first_late) * sizeof *group);
            *first_late++ = arrived;
        }
    }
}

static void multiply_tile(const hx_cpu_table *table, hx_type type, const hx_tile *tile,
                          bool is_tall) {
    if (tile->tokens == 1) {
        table->matmul_one_token[type](tile);
    } else if (is_tall) {
        table->matmul_few_tokens[type](tile);
    } else if (table->matmul_many_tokens[type] && tile->tokens >= HX_MANY_TOKENS) {
        table->matmul_many_tokens[type](tile);
    } else {
        table->matmul[type](tile);
    }
}

static const char *input_of(const matmul *job, const part *own, int32_t place) {
    const hx_matmul_args *args = job->args;
    const int32_t row =
        args->input_per_slot ? place : job->sorted_pairs[place] / (int32_t)args->top_k;
    return own->inputs + row * own->input_stride;
}

/* `next` is the step that follows, for prefetching. */
static void multiply_part(const matmul *job, const step *now, const step *next, float *results) {
    const part *own = now->part;
    const void *inputs[MOST_IN_GROUP];
    for (int32_t i = 0; i < now->group->count; i++) {
        inputs[i] = input_of(job, own, now->group->first + i);
    }
    const char *weights = weights_of(job, now, true);
    const char *upcoming = weights_of(job, next, false);
    const hx_tile tile = {
        .weights = weights,
        .upcoming = upcoming ? upcoming : weights,
        .row_bytes = own->row_bytes,
        .rows = now->rows,
        .columns = job->args->columns,
        .tokens = now->group->count,
        .inputs = inputs,
        .results = results,
    };
    multiply_tile(job->table, own->weights->type, &tile, now->is_tall);
    const float *scales = job->args->weight_scales[own - job->parts];
    for (int32_t i = 0; scales && i < now->group->count; i++) {
        float *row_block = results + results_at(now, i);
        job->table->scale(row_block, row_block, scales[now->group->expert], NULL, now->rows);
    }
    for (int32_t i = 0; own->weights->bias && i < now->group->count; i++) {
        const float *bias = own->weights->bias + now->group->expert * own->weights->rows + now->row;
        job->table->mix(results + results_at(now, i), 1, bias, 1, now->rows);
    }
}

static void compute(const matmul *job, const step *now, const step *next, float *results) {
    if (!is_used(job, now)) {
        for (int32_t i = 0; i < now->group->count; i++) {
            memset(results + results_at(now, i), 0, (size_t)now->rows * sizeof *results);
        }
        return;
    }
    const step *later = is_used(job, next) ? next : now;
    if (job->args->activation == HX_ACTIVATION_NONE) {
        multiply_part(job, now, later, results);
        return;
    }
    step up = *now;
    up.part++;
    float *ups = results + HX_TILE_RESULTS;
    multiply_part(job, now, &up, results);
    multiply_part(job, &up, later, ups);
    for (int32_t i = 0; i < now->group->count; i++) {
        const int64_t at = results_at(now, i);
        job->table->activate(job->args->activation, results + at, ups + at, now->rows);
    }
}

static void write_row_block(const matmul *job, const step *now, int64_t output_row, float *values) {
    const hx_matmul_args *args = job->args;
    const hx_type type = args->output.type;
    char *target = hx_matrix_row(&args->output, output_row) + now->column * hx_float_size(type);
    if (args->accumulate) {
        float before[HX_TALL_TILE_ROWS];
        job->table->decode(type, target, before, now->rows);
        job->table->mix(values, args->output_scale, before, 1, now->rows);
    } else if (args->output_scale != 1) {
        job->table->scale(values, values, args->output_scale, NULL, now->rows);
    }
    job->table->encode(type, values, target, now->rows);
}

static void write_each_pair(const matmul *job, step now, const step *next, int32_t thread) {
    float *results = hx_piece_of(job->results, thread);
    compute(job, &now, next, results);
    for (int32_t i = 0; i < now.group->count; i++) {
        write_row_block(job, &now, job->sorted_pairs[now.group->first + i],
                        results + results_at(&now, i));
    }
}

static void write_weighted_sums(const matmul *job, step now, const step *next, int32_t thread) {
    const hx_matmul_args *args = job->args;
    const expert_group *end = job->groups + job->group_count;
    float *results = hx_piece_of(job->results, thread);
    float *totals = hx_piece_of(job->totals, thread);
    memset(totals, 0, (size_t)((args->tokens - 1) * HX_TILE_ROWS + now.rows) * sizeof *totals);
    for (; now.group < end && is_used(job, &now); now.group++) {
        step neighbour = now;
        neighbour.group++;
        compute(job, &now, neighbour.group < end ? &neighbour : next, results);
        for (int32_t i = 0; i < now.group->count; i++) {
            const int32_t pair = job->sorted_pairs[now.group->first + i];
            job->table->mix(totals + pair / (int32_t)args->top_k * HX_TILE_ROWS, 1,
                            results + results_at(&now, i), args->slot_weights[pair], now.rows);
        }
    }
    for (int64_t token = 0; token < args->tokens; token++) {
        write_row_block(job, &now, token, totals + token * HX_TILE_ROWS);
    }
}

static void keep_each_pair(const matmul *job, step now, const step *next, int32_t thread) {
    float *results = hx_piece_of(job->results, thread);
    compute(job, &now, next, results);
    for (int32_t i = 0; i < now.group->count; i++) {
        memcpy(job->kept + (now.group->first + i) * hx_matmul_width(job->args) + now.column,
               results + results_at(&now, i), (size_t)now.rows * sizeof *results);
    }
}

/* The token's pair that follows `place` among the sorted ones, or -1. */
static int32_t pair_after(const matmul *job, int64_t token, int32_t place) {
    const int32_t top_k = (int32_t)job->args->top_k;
    int32_t found = -1;
    for (int32_t pair = (int32_t)token * top_k; pair < (token + 1) * top_k; pair++) {
        const bool is_sooner = found < 0 || job->places[pair] < job->places[found];
        found = job->places[pair] > place && is_sooner ? pair : found;
    }
    return found;
}

static void sum_kept(void *context, int64_t task, int32_t thread) {
    (void)thread;
    const matmul *job = context;
    const hx_matmul_args *args = job->args;
    const int64_t width = hx_matmul_width(args);
    const int64_t token = task % args->tokens;
    const int64_t column = task / args->tokens * SUMMED_COLUMNS;
    const step piece = {.column = column, .rows = hx_min(width - column, SUMMED_COLUMNS)};
    float total[SUMMED_COLUMNS] = {0};
    for (int32_t pair = pair_after(job, token, -1);
         pair >= 0 && expert_of(args, pair) < args->experts;
         pair = pair_after(job, token, job->places[pair])) {
        job->table->mix(total, 1, job->kept + job->places[pair] * width + column,
                        args->slot_weights[pair], piece.rows);
    }
    write_row_block(job, &piece, token, total);
}

static void run_task(void *context, int64_t task, int32_t thread) {
    const matmul *job = context;
    const int64_t end = first_unit_of(job, task + 1);
    for (int64_t unit = first_unit_of(job, task); unit < end;) {
        const step now = step_at(job, unit, end);
        unit += hx_ceil_div(now.rows, job->block_rows);
        const step next = unit < end ? step_at(job, unit, end) : now;
        if (sums_at_once(job)) {
            write_weighted_sums(job, now, &next, thread);
        } else {
            (job->args->slot_weights ? keep_each_pair : write_each_pair)(job, now, &next, thread);
        }
    }
}

/* While the inputs are prepared, a task's first weights are on their way to the second-level cache.
 * A tall tile is read in several runs side by side, so it is prefetched in that way too. */
static bool prefetch_task(void *context, int64_t task, int64_t turn) {
    const matmul *job = context;
    const step first = step_at(job, first_unit_of(job, task), first_unit_of(job, task + 1));
    const char *weights = is_used(job, &first) ? weights_of(job, &first, false) : NULL;
    const int64_t run_bytes = hx_ceil_div(first.rows, PREFETCHED_RUNS) * first.part->row_bytes;
    const int64_t start = turn * PREFETCHED_LINES * HX_CACHE_LINE;
    if (!weights || start >= run_bytes) {
        return false;
    }
    for (int64_t i = 0; i < PREFETCHED_RUNS * PREFETCHED_LINES; i++) {
        const int64_t at = i % PREFETCHED_RUNS * run_bytes + i / PREFETCHED_RUNS * HX_CACHE_LINE;
        __builtin_prefetch(weights + start + at, 0, 2);
    }
    return true;
}

void hx_cpu_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    const hx_matmul_args *args = &plan->args;
    const hx_cpu *cpu = queue->state;
    const int32_t threads = queue->threads;
    const int64_t pairs = args->tokens * args->top_k;
    const int64_t most_groups =
        hx_max(hx_min(args->experts + 1, pairs) + pairs / FEWEST_IN_FULL_GROUP, args->top_k);

    matmul job = {.table = &cpu->table,
                  .args = args,
                  .part_count = hx_matmul_parts(args),
                  .most_in_tall_group = HX_FEW_TOKENS};
    const int64_t totals =
        sums_at_once(&job) ? hx_max(args->tokens * HX_TILE_ROWS, HX_TALL_TILE_ROWS) : 0;
    const int64_t width = hx_matmul_width(args);
    for (int index = 0; index < job.part_count; index++) {
        lay_out_part(&job, index, arena);
    }
    job.expert_ends = HX_ARENA_ARRAY(arena, int32_t, args->experts + 1);
    job.sorted_pairs = HX_ARENA_ARRAY(arena, int32_t, pairs);
    job.places = HX_ARENA_ARRAY(arena, int32_t, pairs);
    job.groups = HX_ARENA_ARRAY(arena, expert_group, most_groups);
    job.input_row = hx_take_per_thread(arena, threads, (size_t)args->columns * sizeof(float));
    job.results = hx_take_per_thread(arena, threads, sizeof(float) * 2 * HX_TILE_RESULTS);
    job.totals = hx_take_per_thread(arena, threads, sizeof(float) * (size_t)totals);
    job.kept = HX_ARENA_ARRAY(arena, float, sums_later(args) ? pairs *width : 0);
    _Static_assert(sizeof job <= sizeof plan->job, "the job fits a plan");
    memcpy(plan->job, &job, sizeof job);
}

hx_status hx_cpu_run_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    const hx_cpu *cpu = queue->state;
    const hx_matmul_args *args = &plan->args;
    const int64_t width = hx_matmul_width(args);
    matmul job;
    memcpy(&job, plan->job, sizeof job);
    sort_pairs(&job);
    form_groups(&job);
    job.source = plan->source;
    if (job.source && !sums_at_once(&job)) {
        put_arrived_groups_first(&job);
    }
    plan_tasks(&job, queue->threads);
    const hx_phases phases = {job.input_task_count, prepare_inputs, job.task_count, run_task,
                              prefetch_task};
    hx_pool_for_phases(cpu->pool, &phases, &job);
    if (sums_later(args)) {
        hx_pool_for(cpu->pool, args->tokens * hx_ceil_div(width, SUMMED_COLUMNS), sum_kept, &job);
    }
    return HX_OK;
}
