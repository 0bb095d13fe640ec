/* Reshapes a conversation for a template that would refuse it, or drop some of its text. Each step
 * touches only the latest turn, so a longer conversation keeps a shorter one as its prefix. */
#include "chat/turns.h"

typedef struct shaper {
    hx_heap *heap;
    const hx_habits *habits;
    hx_turns out;
    hx_str waiting;  /* system text that is to go before the next user message */
    bool needs_user; /* before the assistant speaks */
    bool in_calls;   /* only tool results have come since a call */
} shaper;

hx_str hx_joined(hx_heap *h, hx_str first, const char *separator, hx_str second) {
    if (first.length == 0 || second.length == 0) {
        return first.length == 0 ? second : first;
    }
    return hx_str_join(h, hx_str_join(h, first, hx_str_own(h, separator)), second);
}

static hx_turn *last_if(const shaper *s, hx_speaker role) {
    hx_turn *last = s->out.count > 0 ? &s->out.items[s->out.count - 1] : NULL;
    return last && last->role == role ? last : NULL;
}

static void append(shaper *s, hx_turn turn) {
    hx_turns *out = &s->out;
    out->items =
        hx_grow(s->heap, out->items, out->count, out->count + 1, &out->capacity, sizeof turn);
    out->items[out->count++] = turn;
    s->in_calls = turn.role == HX_SPEAKER_TOOL ? s->in_calls : turn.call_count > 0;
}

static void extend(const shaper *s, hx_str *text, hx_str more) {
    *text = hx_joined(s->heap, *text, "\n\n", more);
}

static hx_str blank(const shaper *s) {
    return hx_str_own(s->heap, s->habits->takes_empty_answer ? "" : " ");
}

/* Where the template has no place for it, system text joins the user message or tool result before
 * it, or else the next user message. A user message of its own would make some templates drop the
 * reasoning of earlier turns. */
static void add_system(shaper *s, hx_str text) {
    const bool has_place =
        s->out.count == 0 ? s->habits->shows_first_system : s->habits->shows_later_system;
    hx_turn *host = last_if(s, HX_SPEAKER_SYSTEM);
    if (!host && !has_place) {
        host =
            last_if(s, HX_SPEAKER_USER) ? last_if(s, HX_SPEAKER_USER) : last_if(s, HX_SPEAKER_TOOL);
    }
    if (host || !has_place) {
        extend(s, host ? &host->content : &s->waiting, text);
    } else {
        append(s, (hx_turn){HX_SPEAKER_SYSTEM, .content = text});
    }
}

static void add_user(shaper *s, hx_turn turn) {
    turn.content = hx_joined(s->heap, s->waiting, "\n\n", turn.content);
    s->waiting = (hx_str){0};
    s->needs_user = false;
    hx_turn *last = last_if(s, HX_SPEAKER_USER);
    if (last && !s->habits->takes_repeated_roles) {
        extend(s, &last->content, turn.content);
        return;
    }
    if (s->in_calls && !s->habits->takes_user_after_result) {
        append(s, (hx_turn){HX_SPEAKER_ASSISTANT, .content = blank(s)});
    }
    append(s, turn);
}

static void settle_user(shaper *s) {
    if (s->waiting.length > 0 || s->needs_user) {
        add_user(s, (hx_turn){.role = HX_SPEAKER_USER});
    }
}

static void add_assistant(shaper *s, hx_turn turn) {
    const hx_habits *habits = s->habits;
    settle_user(s);
    hx_turn *last = last_if(s, HX_SPEAKER_ASSISTANT);
    if (last && last->call_count == 0 && !habits->takes_repeated_roles) {
        turn.content = hx_joined(s->heap, last->content, "\n\n", turn.content);
        turn.reasoning = hx_joined(s->heap, last->reasoning, "\n\n", turn.reasoning);
        s->out.count--;
    }
    if (turn.call_count > 0 && turn.content.length > 0 && !habits->shows_text_beside_calls) {
        append(s, (hx_turn){HX_SPEAKER_ASSISTANT, .content = turn.content});
        turn.content = (hx_str){0};
        s->needs_user = !habits->takes_repeated_roles;
        settle_user(s);
    }
    turn.content = turn.content.length > 0 || turn.call_count > 0 ? turn.content : blank(s);
    append(s, turn);
}

static void add_result(shaper *s, hx_turn turn) {
    if (s->in_calls ? s->habits->shows_results : s->habits->shows_results_without_call) {
        settle_user(s);
        append(s, turn);
    } else {
        add_user(s, (hx_turn){HX_SPEAKER_USER, .content = turn.content});
    }
}

/* Gives each call a turn of its own, with its result after it. Says how many results it took. */
static int64_t add_calls_singly(shaper *s, const hx_turn *turn, int64_t following) {
    const hx_turn *results = turn + 1;
    const hx_value unused = hx_container(s->heap, HX_DICT); /* each result's index, by its id */
    int64_t count = 0;
    for (; count < following && results[count].role == HX_SPEAKER_TOOL &&
           !hx_lookup(s->heap, unused, results[count].call_id);
         count++) {
        hx_store(s->heap, unused, results[count].call_id, hx_integer(count));
    }
    for (int64_t i = 0; i < turn->call_count; i++) {
        hx_turn single = i == 0 ? *turn : (hx_turn){.role = HX_SPEAKER_ASSISTANT};
        single.calls = &turn->calls[i];
        single.call_count = 1;
        add_assistant(s, single);
        hx_value *index = hx_lookup(s->heap, unused, single.calls->id);
        if (index && index->kind == HX_INTEGER) {
            add_result(s, results[index->integer]);
            *index = hx_none();
        }
    }
    for (int64_t i = 0; i < count; i++) {
        if (unused.list->items[2 * i + 1].kind == HX_INTEGER) {
            add_result(s, results[i]);
        }
    }
    return count;
}

hx_turns hx_reshape_turns(hx_heap *h, const hx_habits *habits, hx_turns given, hx_str preamble) {
    shaper s = {h, habits, .needs_user = !habits->takes_no_user};
    for (int64_t i = 0; i < given.count; i++) {
        s.needs_user &= given.items[i].role != HX_SPEAKER_USER;
    }
    s.needs_user |= !habits->takes_answer_first;
    for (int64_t i = 0; i < given.count; i++) {
        const hx_turn *turn = &given.items[i];
        if (turn->role != HX_SPEAKER_SYSTEM && preamble.length > 0) {
            add_system(&s, preamble);
            preamble = (hx_str){0};
        }
        if (turn->role == HX_SPEAKER_SYSTEM) {
            add_system(&s, turn->content);
        } else if (turn->role == HX_SPEAKER_USER) {
            add_user(&s, *turn);
        } else if (turn->role == HX_SPEAKER_TOOL) {
            add_result(&s, *turn);
        } else if (turn->call_count > 1 && !habits->shows_parallel_calls) {
            i += add_calls_singly(&s, turn, given.count - i - 1);
        } else {
            add_assistant(&s, *turn);
        }
    }
    if (preamble.length > 0) {
        add_system(&s, preamble);
    }
    settle_user(&s);
    return s.out;
}
