/* Attention and the merge of its parts: both are averages weighted by a softmax. */
#include <math.h>

#include "kernel/ref/reference.h"

/* How many (query, head) rows share each decoding of a key. */
enum { ROWS_AT_ONCE = 32 };

/* The sums of exp(score - largest), and of the same times each value. */
typedef struct average {
    double largest;
    double total;
    double sums[HX_MAX_VALUE_SIZE];
} average;

typedef struct sequence {
    int64_t index;
    int64_t first_query; /* among those of the whole batch */
    int64_t queries;
    int64_t keys;
    const hx_distance_bias *bias; /* or NULL */
} sequence;

typedef struct query_row {
    int64_t query;
    int64_t head;
    double q[HX_MAX_KEY_SIZE];
    average result;
} query_row;

static void add_to_average(average *mean, double score, const double *values, int64_t size) {
    if (score == -INFINITY) {
        return;
    }
    if (score > mean->largest) {
        const double shrink = exp(mean->largest - score);
        mean->largest = score;
        mean->total *= shrink;
        for (int64_t i = 0; i < size; i++) {
            mean->sums[i] *= shrink;
        }
    }
    const double weight = exp(score - mean->largest);
    mean->total += weight;
    for (int64_t i = 0; i < size; i++) {
        mean->sums[i] += weight * values[i];
    }
}

/* Writes the average and gives the log-sum-exp. */
static float finish_average(average *mean, hx_type type, void *output, int64_t size) {
    for (int64_t i = 0; mean->total != 0 && i < size; i++) {
        mean->sums[i] /= mean->total;
    }
    hx_ref_write(type, mean->sums, output, size);
    return (float)(mean->largest + log(mean->total));
}

static sequence sequence_at(const hx_attention_args *args, const hx_distance_bias *bias,
                            int64_t index) {
    const int32_t *starts = args->query_starts;
    return (sequence){
        .index = index,
        .first_query = starts ? starts[index] : index * args->max_queries,
        .queries = starts ? starts[index + 1] - starts[index] : args->max_queries,
        .keys = args->key_counts ? args->key_counts[index] : args->max_keys,
        .bias = bias,
    };
}

/* Where a row is in q, the output or the mask. */
static char *row_in(const hx_attention_args *args, const hx_tensor *tensor, const sequence *seq,
                    const query_row *row) {
    return args->query_starts ? hx_tensor_head(tensor, 0, seq->first_query + row->query, row->head)
                              : hx_tensor_head(tensor, seq->index, row->query, row->head);
}

static char *key_in(const hx_attention_args *args, const hx_tensor *cache, const sequence *seq,
                    int64_t key, int64_t kv_head) {
    if (!args->page_table) {
        return hx_tensor_head(cache, seq->index, key, kv_head);
    }
    const int32_t *pages = args->page_table + seq->index * args->pages_per_sequence;
    return hx_tensor_head(cache, pages[key / args->page_size], key % args->page_size, kv_head);
}

/* How many positions the key stands before the query. */
static int64_t distance(const sequence *seq, const query_row *row, int64_t key) {
    return seq->keys - seq->queries + row->query - key;
}

static bool is_visible(const hx_attention_args *args, int64_t behind) {
    return !args->causal || (behind >= 0 && (args->window == 0 || behind < args->window));
}

static double bias_of(const sequence *seq, const query_row *row, int64_t behind) {
    double sum = 0;
    for (int i = 0; seq->bias && behind < seq->bias->extent && i < HX_BIAS_RANK; i++) {
        sum += (double)hx_bias_weights(seq->bias, seq->first_query + row->query, row->head)[i] *
               seq->bias->profiles[behind * HX_BIAS_RANK + i];
    }
    return sum;
}

static double score_of(const hx_attention_args *args, const sequence *seq, const query_row *row,
                       int64_t key, const double *k) {
    const double mask =
        args->mask.data ? hx_ref_get(HX_F16, row_in(args, &args->mask, seq, row), key) : 0;
    if (mask == -INFINITY) {
        return mask;
    }
    double score = args->scale * (hx_ref_dot(row->q, k, args->key_size) +
                                  bias_of(seq, row, distance(seq, row, key)));
    if (args->soft_cap != 0) {
        score = args->soft_cap * tanh(score / args->soft_cap);
    }
    if (args->alibi_slopes) {
        score -= args->alibi_slopes[row->head] * fabs((double)distance(seq, row, key));
    }
    return score + mask;
}

static void add_key(const hx_attention_args *args, const sequence *seq, int64_t kv_head,
                    int64_t key, query_row *rows, int64_t count) {
    double k[HX_MAX_KEY_SIZE];
    double v[HX_MAX_VALUE_SIZE];
    bool decoded = false; /* a key that nobody sees may have no page */
    for (query_row *row = rows; row < rows + count; row++) {
        if (!is_visible(args, distance(seq, row, key))) {
            continue;
        }
        if (!decoded) {
            hx_ref_read(args->k.type, key_in(args, &args->k, seq, key, kv_head), k, args->key_size);
            hx_ref_read(args->v.type, key_in(args, &args->v, seq, key, kv_head), v,
                        args->value_size);
            decoded = true;
        }
        add_to_average(&row->result, score_of(args, seq, row, key, k), v, args->value_size);
    }
}

static void attend(const hx_attention_args *args, const sequence *seq, int64_t kv_head,
                   query_row *rows, int64_t count) {
    static const double ZEROS[HX_MAX_VALUE_SIZE];
    for (query_row *row = rows; row < rows + count; row++) {
        hx_ref_read(args->q.type, row_in(args, &args->q, seq, row), row->q, args->key_size);
        row->result = (average){.largest = -INFINITY};
        if (args->sinks || seq->bias) {
            const int64_t query = seq->first_query + row->query;
            const float sink =
                seq->bias ? hx_bias_sink(seq->bias, query, row->head) : args->sinks[row->head];
            add_to_average(&row->result, sink, ZEROS, args->value_size);
        }
    }
    for (int64_t key = 0; key < seq->keys; key++) {
        add_key(args, seq, kv_head, key, rows, count);
    }
    for (query_row *row = rows; row < rows + count; row++) {
        const float log_sum_exp =
            finish_average(&row->result, args->output.type, row_in(args, &args->output, seq, row),
                           args->value_size);
        if (args->log_sum_exp) {
            args->log_sum_exp[(seq->first_query + row->query) * args->heads + row->head] =
                log_sum_exp;
        }
    }
}

static void attend_kv_head(const hx_attention_args *args, const sequence *seq, int64_t kv_head,
                           query_row *rows) {
    const int64_t group = args->heads / args->kv_heads;
    for (int64_t first = 0; first < seq->queries * group; first += ROWS_AT_ONCE) {
        const int64_t count = hx_min(seq->queries * group - first, ROWS_AT_ONCE);
        for (int64_t i = 0; i < count; i++) {
            rows[i].query = (first + i) / group;
            rows[i].head = kv_head * group + (first + i) % group;
        }
        attend(args, seq, kv_head, rows, count);
    }
}

static hx_status attend_on_team(hx_queue *queue, const hx_attention_args *args,
                                const hx_distance_bias *bias, const hx_team *team) {
    hx_arena arena = queue->workspace;
    query_row *rows = HX_ARENA_ARRAY(&arena, query_row, ROWS_AT_ONCE);
    HX_TRY(hx_queue_claim(queue, &arena));

    /* The first member does all the work, and the others wait for it. */
    for (int64_t index = 0; team->index == 0 && index < args->sequences; index++) {
        const sequence seq = sequence_at(args, bias, index);
        for (int64_t kv_head = 0; kv_head < args->kv_heads; kv_head++) {
            attend_kv_head(args, &seq, kv_head, rows);
        }
    }
    if (team->count > 1) {
        team->barrier(team->context);
    }
    return HX_OK;
}

hx_status hx_ref_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team) {
    return attend_on_team(queue, args, NULL, team);
}

hx_status hx_ref_attention(hx_queue *queue, const hx_attention_args *args,
                           const hx_distance_bias *bias) {
    return attend_on_team(queue, args, bias, &(hx_team){.count = 1});
}

hx_status hx_ref_attention_merge(hx_queue *queue, const hx_attention_merge_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->rows; row++) {
        average mean = {.largest = -INFINITY};
        for (int64_t part = 0; part < args->parts; part++) {
            const int64_t source = part * args->rows + row;
            double values[HX_MAX_VALUE_SIZE];
            hx_ref_read(args->part_outputs.type, hx_matrix_row(&args->part_outputs, source), values,
                        args->value_size);
            add_to_average(&mean, args->part_log_sum_exp[source], values, args->value_size);
        }
        const float log_sum_exp = finish_average(
            &mean, args->output.type, hx_matrix_row(&args->output, row), args->value_size);
        if (args->log_sum_exp) {
            args->log_sum_exp[row] = log_sum_exp;
        }
    }
    return HX_OK;
}
