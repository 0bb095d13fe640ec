#include "chat/markers.h"

#include <string.h>

enum { MAX_KEY_BYTES = 256, OPENERS = HX_PART_NAME | HX_PART_ENVELOPE };

const hx_rule *hx_rules_of(const hx_reply_form *form, hx_table table) {
    static const hx_rule NONE[] = {{0}};
    const hx_convention *c = form->convention;
    if (!c || (table != HX_REASONING_TABLE && !form->tools)) {
        return NONE;
    }
    const hx_rule *const tables[] = {c->reasoning, c->calls, form->is_held ? NULL : c->slips};
    return tables[table] ? tables[table] : NONE;
}

bool hx_has_tagged_values(const hx_reply_form *form) {
    const hx_rule *rule = hx_rules_of(form, HX_CALL_TABLE);
    while (rule->marker && rule->to != HX_PART_VALUE) {
        rule++;
    }
    return rule->marker != NULL;
}

hx_match hx_match_marker(const hx_reply_form *form, int parts, hx_unread unread) {
    hx_match best = {HX_NO, .length = 1};
    for (hx_table table = 0; table < HX_TABLES; table++) {
        for (const hx_rule *rule = hx_rules_of(form, table); rule->marker; rule++) {
            if (!(rule->from & parts) || rule->marker[0] != unread.text[0]) {
                continue;
            }
            const int64_t size = (int64_t)strlen(rule->marker);
            if (memcmp(rule->marker, unread.text, (size_t)hx_min(size, unread.length)) != 0) {
                continue;
            }
            if (size > unread.length && !unread.is_all) {
                return (hx_match){.verdict = HX_UNDECIDED};
            }
            if (size <= unread.length && (!best.rule || size > best.length)) {
                best = (hx_match){HX_YES, rule, table, size};
            }
        }
    }
    return best;
}

/* ---- Looking ahead -------------------------------------------------------------------------- */

static hx_unread from(hx_unread unread, int64_t at) {
    return (hx_unread){unread.text + at, unread.length - at, unread.is_all};
}

static int64_t skip_spaces(hx_unread unread, int64_t at) {
    while (at < unread.length && hx_byte_is_space(unread.text[at])) {
        at++;
    }
    return at;
}

static hx_verdict yes_at_the_end(hx_unread unread) {
    return unread.is_all ? HX_YES : HX_UNDECIDED;
}

/* A tag ends a value unless the value's own closing tag comes later, before another argument or
 * call begins. Then all up to that tag is the value's text. */
static hx_verdict judge_end_of_value(hx_parser *p, hx_unread unread, hx_match *m) {
    const int parts = HX_PART_VALUE | HX_PART_GAP | HX_PART_CONTENT;
    const int64_t next_word = skip_spaces(unread, m->length);
    for (p->scanned = hx_max(p->scanned, next_word); p->scanned < unread.length; p->scanned++) {
        const hx_match later = hx_match_marker(&p->form, parts, from(unread, p->scanned));
        if (later.verdict == HX_UNDECIDED) {
            return HX_UNDECIDED;
        }
        const bool closes =
            later.rule && later.rule->from & HX_PART_VALUE && later.rule->to == HX_PART_GAP;
        const bool is_doubled = m->rule->to == HX_PART_GAP && p->scanned == next_word;
        if (closes && !is_doubled) {
            m->length = p->scanned;
            return HX_NO;
        }
        if (later.rule && later.rule->to & (OPENERS | HX_PART_KEY) && later.length > 1 &&
            (p->scanned == next_word || hx_byte_is_in(unread.text[p->scanned - 1], "\n>"))) {
            return HX_YES;
        }
    }
    return yes_at_the_end(unread);
}

/* Inside a value that lacks its closing tag, a key counts if the tool has it. */
static hx_verdict judge_key(const hx_parser *p, hx_unread unread, int64_t start) {
    for (int64_t at = start; at < start + MAX_KEY_BYTES; at++) {
        if (at == unread.length) {
            return unread.is_all ? HX_NO : HX_UNDECIDED;
        }
        const hx_verdict ends = hx_match_marker(&p->form, HX_PART_KEY, from(unread, at)).verdict;
        if (ends != HX_NO) {
            return ends == HX_YES ? hx_verdict_of(hx_caller_has_parameter(
                                        &p->caller, unread.text + start, at - start))
                                  : HX_UNDECIDED;
        }
    }
    return HX_NO;
}

/* Inside a JSON string, the end of a call counts only where no valid JSON could go on: before the
 * end of the reply, or before a line that starts another call. */
static hx_verdict judge_end_in_string(const hx_parser *p, hx_unread unread, int64_t at) {
    while ((at = skip_spaces(unread, at)) < unread.length) {
        const hx_match next = hx_match_marker(&p->form, HX_PART_START, from(unread, at));
        if (next.verdict != HX_YES) {
            return next.verdict;
        }
        if (next.rule->to != HX_PART_START) {
            return hx_verdict_of(unread.text[at - 1] == '\n' && next.length > 1);
        }
        at += next.length;
    }
    return yes_at_the_end(unread);
}

/* Prose may name a function in its tag. A call goes on with another tag, or with JSON. */
static hx_verdict judge_end_of_name(hx_unread unread, int64_t at) {
    at = skip_spaces(unread, at);
    return at == unread.length ? yes_at_the_end(unread)
                               : hx_verdict_of(hx_byte_is_in(unread.text[at], "<{"));
}

/* Moves past any white space and then `word`, if that is next. */
static hx_verdict expect(hx_unread unread, int64_t *at, const char *word) {
    const int64_t start = skip_spaces(unread, *at);
    *at = start + (int64_t)strlen(word);
    if (memcmp(unread.text + start, word, (size_t)(hx_min(*at, unread.length) - start)) != 0) {
        return HX_NO;
    }
    return *at <= unread.length ? HX_YES : unread.is_all ? HX_NO : HX_UNDECIDED;
}

/* Beside verbatim content, JSON is a call only if it starts as the grammar's calls do. */
static hx_verdict judge_bare_call(hx_parser *p, hx_unread unread) {
    int64_t at = 1;
    hx_verdict verdict = expect(unread, &at, "\"name\":");
    verdict = verdict == HX_YES ? expect(unread, &at, "\"") : verdict;
    if (verdict != HX_YES) {
        return verdict;
    }
    const char *name = unread.text + at;
    const char *quote = memchr(name, '"', (size_t)(unread.length - at));
    at = quote ? quote - unread.text : unread.length;
    verdict = expect(unread, &at, "\",");
    verdict = verdict == HX_YES ? expect(unread, &at, "\"parameters\":") : verdict;
    if (verdict != HX_YES) {
        return verdict;
    }
    const hx_str tool = hx_str_decode(&p->heap, name, (size_t)(quote - name), HX_OWN);
    return hx_verdict_of(hx_lookup(&p->heap, *p->form.tools, hx_string(tool)) != NULL);
}

/* Verbatim content may start with any marker for which the grammar has no other use there. */
static hx_verdict judge_start_of_verbatim(hx_parser *p, hx_unread unread, const hx_match *m) {
    if (m->table == HX_REASONING_TABLE) {
        return hx_verdict_of(m->rule->to == HX_PART_REASONING && p->form.demands.may_reason &&
                             !p->left_reasoning);
    }
    return m->rule->marker[0] == '{' ? judge_bare_call(p, unread) : HX_YES;
}

static bool is_end_of_message(const hx_reply_form *form, const hx_rule *rule) {
    const hx_framing *framing = form->convention->framing;
    return framing && strcmp(rule->marker, framing->end) == 0;
}

static hx_verdict judge(hx_parser *p, hx_unread unread, hx_match *m) {
    const hx_part to = m->rule->to;
    if (p->form.is_verbatim && p->part & (HX_PART_START | HX_PART_CONTENT) &&
        is_end_of_message(&p->form, m->rule)) { /* the grammar puts one after the content */
        return m->length == unread.length ? yes_at_the_end(unread) : HX_NO;
    }
    if (p->form.is_verbatim && p->part == HX_PART_CONTENT) {
        return HX_NO;
    }
    if (p->form.is_verbatim && p->part == HX_PART_START) {
        return judge_start_of_verbatim(p, unread, m);
    }
    if (p->form.is_held) {
        return hx_verdict_of(!hx_repair_in_string(&p->caller.repair) || to == HX_PART_QUOTED);
    }
    if (p->part == HX_PART_VALUE) {
        return to == HX_PART_KEY ? judge_key(p, unread, m->length)
                                 : judge_end_of_value(p, unread, m);
    }
    if (hx_repair_in_string(&p->caller.repair) && to != HX_PART_QUOTED) {
        return to & OPENERS ? HX_NO : judge_end_in_string(p, unread, m->length);
    }
    if (p->part == HX_PART_NAME && to == HX_PART_GAP && hx_has_tagged_values(&p->form)) {
        return judge_end_of_name(unread, m->length);
    }
    if (p->part == HX_PART_GAP && to == HX_PART_JSON && hx_has_tagged_values(&p->form)) {
        return hx_verdict_of(!p->caller.has_text && p->label.length == 0);
    }
    return HX_YES;
}

hx_match hx_next_marker(hx_parser *p, hx_unread unread) {
    const hx_framing *framing = p->form.convention ? p->form.convention->framing : NULL;
    const bool is_literal =
        p->form.is_verbatim && p->part == HX_PART_CONTENT && !(framing && *framing->end);
    hx_match m = hx_match_marker(&p->form, is_literal ? 0 : (int)p->part, unread);
    if (m.rule) {
        m.verdict = judge(p, unread, &m);
        p->scanned = m.verdict == HX_UNDECIDED ? p->scanned : 0;
    }
    return m;
}
