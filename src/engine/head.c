#include "engine/head.h"

#include <string.h>

#include "engine/engine.h"
#include "model/blocks.h"
#include "model/head.h"

/* ---- The table of states -------------------------------------------------------------------- */

static int32_t row_of(const hx_state_rows *rows, int64_t position) {
    const bool is_kept = position >= rows->first_position && position < rows->end_position;
    return is_kept ? (int32_t)(rows->first_row + position - rows->first_position) : -1;
}

void hx_note_states(hx_engine *engine, bool has_succeeded) {
    hx_step *step = &engine->step;
    if (!step->head_pass) {
        memset(step->states, 0, (size_t)engine->plan.sequences * sizeof *step->states);
    }
    for (int64_t i = 0, row = 0; has_succeeded && i < step->shape.sequences; i++) {
        const hx_feed *feed = &step->feeds[i];
        const int64_t end = engine->pages.lengths[feed->sequence];
        const int64_t kept = step->shape.keeps_rows ? feed->count : hx_outputs_of(feed);
        if (step->head_pass) {
            step->states[feed->sequence].drafted_row = engine->last->head.step_rows + i;
        } else {
            step->states[feed->sequence] = (hx_state_rows){end - kept, end, .first_row = row};
        }
        row += kept;
    }
}

/* An assistant caches nothing, so all its drafts stand at one position, and see the same keys. */
void hx_write_head_input(hx_engine *engine, const hx_batch *batch) {
    const hx_step *step = &engine->step;
    const hx_head *head = &engine->last->head;
    for (int64_t i = 0; i < step->shape.sequences; i++) {
        const hx_state_rows *rows = &step->states[step->feeds[i].sequence];
        const int32_t first = batch->query_starts[i];
        const int32_t before = step->head_pass > 1 ? (int32_t)rows->drafted_row
                                                   : row_of(rows, batch->positions[first] - 1);
        batch->carried_rows[i] = before;
        batch->previous_rows[first] = step->head_pass ? before : (int32_t)(head->step_rows + i);
        for (int32_t token = first + 1; token < batch->query_starts[i + 1]; token++) {
            batch->previous_rows[token] = token - 1;
        }
        if (step->head_pass && !hx_head_has_cache(head->model)) {
            batch->positions[i] -= (int32_t)step->head_pass - 1;
            batch->key_counts[i] -= (int32_t)step->head_pass;
        }
    }
}

/* ---- Passes --------------------------------------------------------------------------------- */

static hx_weights table_of(const hx_stage *stage, int64_t rows) {
    return (hx_weights){.data = stage->head.states, .type = HX_F32, .rows = rows};
}

static float *sequence_rows(const hx_stage *stage) {
    return stage->head.states + stage->head.step_rows * hx_state_size(stage->model);
}

static hx_status run_head(const hx_stage *stage, hx_pass *pass) {
    return hx_head_forward(pass, table_of(stage, stage->head.rows));
}

hx_status hx_enqueue_after_trunk(const hx_stage *stage, const hx_pass *trunk) {
    hx_pass whole = *trunk;
    if (!trunk->shape.keeps_rows) {
        return hx_model_states(&whole, whole.shape.outputs, stage->head.states);
    }
    whole.shape.outputs = whole.shape.tokens;
    HX_RUN(&whole, hx_gather,
           {
               .table = table_of(stage, stage->head.step_rows),
               .columns = hx_state_size(stage->model),
               .row_ids = whole.batch.carried_rows,
               .count = whole.shape.sequences,
               .output = hx_rows(sequence_rows(stage)),
           });
    HX_TRY(hx_model_states(&whole, whole.shape.tokens, stage->head.states));
    hx_pass head = hx_head_pass(stage, *trunk);
    head.shape.outputs = head.shape.keeps_rows = 0; /* so that it only fills its cache */
    return run_head(stage, &head);
}

hx_status hx_enqueue_head_pass(const hx_stage *stage, hx_pass *pass) {
    HX_TRY(run_head(stage, pass));
    return hx_head_states(pass, sequence_rows(stage));
}

/* ---- Drafting ------------------------------------------------------------------------------- */

hx_feed hx_drafting_feed(const hx_drafting *text, int64_t sequence, int64_t depth) {
    const hx_feed *own = text->feed;
    return (hx_feed){
        .size = sizeof(hx_feed),
        .sequence = sequence,
        .tokens = text->tokens + text->length + depth - 1,
        .count = 1,
        .sampled = text->tokens + text->length + depth,
        .temperature = own->temperature,
        .top_k = own->top_k,
        .top_p = own->top_p,
        .min_p = own->min_p,
        .seed = own->seed,
        .logit_rows = own->logit_rows,
        .receive_logits = own->receive_logits,
        .receiver = own->receiver,
    };
}

/* Gives whether any text has had a draft at this depth. */
static bool draft_at(hx_engine *engine, hx_drafting *texts, int64_t count, int64_t depth) {
    hx_step *step = &engine->step;
    int64_t feeds = 0;
    for (const hx_drafting *text = texts; text < texts + count; text++) {
        if (depth < text->count) {
            step->head_feeds[feeds++] = hx_drafting_feed(text, text->feed->sequence, depth);
        }
    }
    step->head_pass = depth + 1;
    const bool has_run = feeds > 0 && hx_engine_step(engine, step->head_feeds, feeds) == HX_OK;
    step->head_pass = 0;
    for (hx_drafting *text = texts; text < texts + count; text++) {
        if (depth < text->count && (!has_run || text->tokens[text->length + depth] < 0)) {
            text->count = depth;
        }
    }
    return has_run;
}

/* The sequences grow only so that the head has pages to write to. No recurrent state moves. */
void hx_engine_draft(hx_engine *engine, hx_drafting *texts, int64_t count) {
    for (int64_t depth = 0; draft_at(engine, texts, count, depth); depth++) {
    }
    for (const hx_drafting *text = texts; text < texts + count; text++) {
        hx_pages_resize(&engine->pages, text->feed->sequence, text->length - 1);
    }
}
