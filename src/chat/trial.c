#include "chat/trial.h"

enum { MAX_TRIALS = 64 }; /* keeps the time linear */

void hx_trial_end(hx_parser *p) {
    if (p->trial) {
        hx_heap_free(&p->trial->heap);
    }
    p->tried_bytes = 0;
}

static bool trial_has_text(hx_parser *trial) {
    const char *text = NULL;
    size_t length = 0;
    for (hx_piece kind; (kind = hx_pieces_next(&trial->out, &text, &length));) {
        if (kind == HX_PIECE_CONTENT || kind == HX_PIECE_REASONING) {
            return true;
        }
    }
    return trial->called_after_reasoning;
}

static hx_verdict judge_trial(hx_parser *p, hx_unread unread, bool completed) {
    hx_status status = HX_OK;
    if (p->tried_bytes == 0) {
        const hx_reply_form form = {p->form.convention, .tools = p->form.tools};
        p->trial = p->trial ? p->trial : HX_NEW(&p->heap, hx_parser);
        status = hx_parser_init(p->trial, &form, NULL, 0);
        p->trial->is_trial = true;
    }
    hx_parser *trial = p->trial;
    if (status == HX_OK) {
        status = hx_parser_add(trial, unread.text + p->tried_bytes,
                               (size_t)(unread.length - p->tried_bytes));
    }
    if (status == HX_OK && unread.is_all) {
        status = hx_parser_flush(trial);
    }
    p->tried_bytes = unread.length;
    if (status != HX_OK || trial_has_text(trial)) {
        return HX_NO;
    }
    const bool is_whole = trial->caller.calls > 0 && !trial->caller.open && trial->raw.length == 0;
    return unread.is_all ? hx_verdict_of(completed && is_whole) : HX_UNDECIDED;
}

hx_verdict hx_call_ends_reasoning(hx_parser *p, hx_unread unread, bool completed) {
    if (p->part != HX_PART_REASONING || p->form.is_held || p->is_trial || p->trials == MAX_TRIALS) {
        return HX_NO;
    }
    const hx_match m = hx_match_marker(&p->form, HX_PART_CONTENT, unread);
    if (m.verdict != HX_YES || m.table == HX_REASONING_TABLE) {
        return m.verdict == HX_UNDECIDED ? HX_UNDECIDED : HX_NO;
    }
    const hx_verdict verdict = judge_trial(p, unread, completed);
    if (verdict != HX_UNDECIDED) {
        p->trials++;
        hx_trial_end(p);
    }
    return verdict;
}
