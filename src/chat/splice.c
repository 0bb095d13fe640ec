#include "chat/splice.h"

#include <string.h>

hx_list hx_lift_texts(hx_heap *h, hx_turns turns) {
    static const hx_char MARK[] = {HX_SPLICE_CHAR};
    const hx_value texts = hx_container(h, HX_LIST);
    for (hx_turn *turn = turns.items; turn < turns.items + turns.count; turn++) {
        if (turn->call_count > 0 && turn->content.length > 0) {
            hx_call *calls = hx_take(h, turn->call_count, sizeof *calls);
            memcpy(calls, turn->calls, (size_t)turn->call_count * sizeof *calls);
            calls->name = hx_string(hx_str_join(h, (hx_str){MARK, 1}, calls->name.string));
            hx_append(h, texts, hx_string(turn->content));
            turn->calls = calls;
            turn->content = (hx_str){0};
        }
    }
    return *texts.list;
}

hx_str hx_splice_texts(hx_heap *h, hx_str rendered, const char *opener, hx_list texts) {
    hx_builder out = {.heap = h};
    int64_t copied = 0;
    int64_t latest_opener = -1;
    for (int64_t at = 0, spliced = 0; at < rendered.length; at++) {
        if (hx_origin(rendered.chars[at]) == HX_OWN && hx_str_has_at(rendered, at, opener)) {
            latest_opener = at;
        }
        if (rendered.chars[at] != HX_SPLICE_CHAR) {
            continue;
        }
        if (latest_opener >= copied && spliced < texts.count) {
            hx_put(&out, hx_str_slice(rendered, copied, latest_opener));
            hx_put(&out, texts.items[spliced++].string);
            copied = latest_opener;
        }
        hx_put(&out, hx_str_slice(rendered, copied, at));
        copied = at + 1;
    }
    hx_put(&out, hx_str_slice(rendered, copied, rendered.length));
    return hx_built(&out);
}
