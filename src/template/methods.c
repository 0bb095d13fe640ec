/* The methods of Python's strings, lists and dicts. */
#include <string.h>
#include <utf8proc.h>

#include "template/builtins.h"

static hx_str string_argument(const hx_invocation *call, int64_t position) {
    return hx_need_string(call->heap, hx_argument(call, position, ""));
}

/* ---- Case ----------------------------------------------------------------------------------- */

static bool is_lower(hx_char c) {
    return utf8proc_category((int32_t)hx_code(c)) == UTF8PROC_CATEGORY_LL;
}

static bool is_upper(hx_char c) {
    return utf8proc_category((int32_t)hx_code(c)) == UTF8PROC_CATEGORY_LU;
}

static bool wants_capital(hx_str s, int64_t index, hx_casing casing) {
    const hx_char before = hx_str_at(s, index - 1);
    switch (casing) {
    case HX_CAPITALIZED:
        return index == 0;
    case HX_TITLE:
        return !is_lower(before) && !is_upper(before);
    case HX_WORD_TITLE:
        return hx_char_is_space(before) || (before < 0x80 && strchr("-({[<", (int)before));
    default:
        return casing == HX_UPPER;
    }
}

hx_str hx_str_recase(hx_heap *h, hx_str s, hx_casing casing) {
    enum { SHARP_S = 0xdf };
    hx_builder out = {.heap = h};
    hx_spend(h, s.length);
    for (int64_t i = 0; i < s.length; i++) {
        const int32_t code = (int32_t)hx_code(s.chars[i]);
        const bool capital = wants_capital(s, i, casing);
        if (capital && code == SHARP_S) {
            hx_put_ascii(&out, casing == HX_UPPER ? "SS" : "Ss", hx_origin(s.chars[i]));
        } else {
            const int32_t cased = capital ? utf8proc_toupper(code) : utf8proc_tolower(code);
            hx_put_char(&out, hx_origin(s.chars[i]) + (hx_char)cased);
        }
    }
    return hx_built(&out);
}

static hx_value recase(const hx_invocation *call) {
    return hx_string(hx_str_recase(call->heap, call->self.string, (hx_casing)call->variant));
}

static hx_value has_case(const hx_invocation *call) {
    const hx_str s = call->self.string;
    bool lower = false;
    bool upper = false;
    hx_spend(call->heap, s.length);
    for (int64_t i = 0; i < s.length; i++) {
        lower |= is_lower(s.chars[i]);
        upper |= is_upper(s.chars[i]);
    }
    return hx_boolean(lower != upper && lower == (call->variant == HX_LOWER));
}

enum { LETTERS = 1, DIGITS = 2, SPACES = 4 };

static hx_value consists_of(const hx_invocation *call) {
    const hx_str s = call->self.string;
    bool all = s.length > 0;
    hx_spend(call->heap, s.length);
    for (int64_t i = 0; all && i < s.length; i++) {
        const utf8proc_category_t category = utf8proc_category((int32_t)hx_code(s.chars[i]));
        const bool is_letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
        all = call->variant & (is_letter * LETTERS | (category == UTF8PROC_CATEGORY_ND) * DIGITS |
                               hx_char_is_space(s.chars[i]) * SPACES);
    }
    return hx_boolean(all);
}

/* ---- Searching ------------------------------------------------------------------------------ */

static bool has_at_side(hx_heap *h, hx_str s, hx_str part, int side) {
    const int64_t start = side == HX_LEFT ? 0 : s.length - part.length;
    return part.length <= s.length &&
           hx_str_equal(h, hx_str_slice(s, start, start + part.length), part);
}

/* The part between the optional `start` and `end` arguments. */
static hx_str searched_part(const hx_invocation *call, int64_t *offset) {
    const hx_str s = call->self.string;
    const int64_t start = hx_integer_argument(call, 1, "", 0);
    const int64_t end = hx_integer_argument(call, 2, "", s.length);
    *offset = start < 0 ? hx_max(start + s.length, 0) : hx_min(start, s.length);
    return hx_str_slice(s, *offset, end < 0 ? end + s.length : hx_min(end, s.length));
}

static hx_value has_affix(const hx_invocation *call) {
    hx_value given = hx_argument(call, 0, "");
    const hx_list choices = given.kind == HX_TUPLE ? *given.list : (hx_list){&given, 1, 1, NULL};
    int64_t offset = 0;
    const hx_str s = searched_part(call, &offset);
    bool found = false;
    for (int64_t i = 0; !found && i < choices.count; i++) {
        hx_spend(call->heap, 1);
        found =
            has_at_side(call->heap, s, hx_need_string(call->heap, choices.items[i]), call->variant);
    }
    return hx_boolean(found);
}

static hx_value remove_affix(const hx_invocation *call) {
    const hx_str s = call->self.string;
    const hx_str part = string_argument(call, 0);
    const int64_t cut = has_at_side(call->heap, s, part, call->variant) ? part.length : 0;
    return hx_string(call->variant == HX_LEFT ? hx_str_slice(s, cut, s.length)
                                              : hx_str_slice(s, 0, s.length - cut));
}

static int64_t find_from_side(hx_heap *h, hx_str s, hx_str part, int side) {
    return side & HX_LEFT ? hx_str_find(h, s, part, 0) : hx_str_find_last(h, s, part);
}

enum { MUST_FIND = 4 };

static hx_value find(const hx_invocation *call) {
    int64_t offset = 0;
    const hx_str s = searched_part(call, &offset);
    const int64_t index = find_from_side(call->heap, s, string_argument(call, 0), call->variant);
    if (index < 0 && call->variant & MUST_FIND) {
        hx_raise(call->heap, "the substring was not found");
    }
    return hx_integer(index < 0 ? -1 : offset + index);
}

static hx_value count_parts(const hx_invocation *call) {
    int64_t at = 0;
    const hx_str s = searched_part(call, &at);
    const hx_str part = string_argument(call, 0);
    int64_t count = 0;
    for (at = 0; (at = hx_str_find(call->heap, s, part, at)) >= 0; at += hx_max(part.length, 1)) {
        count++;
    }
    return hx_integer(count);
}

/* ---- Cutting and joining -------------------------------------------------------------------- */

static hx_value strip(const hx_invocation *call) {
    const hx_value given = hx_argument(call, 0, "chars");
    const hx_str set = hx_is_absent(given) ? (hx_str){0} : hx_need_string(call->heap, given);
    return hx_string(hx_str_strip(call->heap, call->self.string, hx_is_absent(given) ? NULL : &set,
                                  (hx_sides)call->variant));
}

static hx_value replace(const hx_invocation *call) {
    const hx_str s = call->self.string;
    const hx_str old = string_argument(call, 0);
    const hx_str fresh = string_argument(call, 1);
    hx_builder out = {.heap = call->heap};
    int64_t copied = 0;
    int64_t left = hx_max(hx_integer_argument(call, 2, "count", -1), -1);
    for (int64_t at = 0; left-- != 0 && (at = hx_str_find(call->heap, s, old, at)) >= 0;
         at += hx_max(old.length, 1)) {
        hx_put(&out, hx_str_slice(s, copied, at));
        hx_put(&out, fresh);
        copied = at + old.length;
    }
    hx_put(&out, hx_str_slice(s, copied, s.length));
    return hx_string(hx_built(&out));
}

static int64_t find_space(hx_heap *h, hx_str s, int side) {
    for (int64_t i = 0; i < s.length; i++) {
        const int64_t index = side == HX_LEFT ? i : s.length - 1 - i;
        hx_spend(h, 1);
        if (hx_char_is_space(s.chars[index])) {
            return index;
        }
    }
    return -1;
}

static hx_value split(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_sides side = (hx_sides)call->variant;
    const hx_value given = hx_argument(call, 0, "sep");
    const bool at_spaces = hx_is_absent(given);
    const int64_t width = at_spaces ? 1 : hx_need_string(h, given).length;
    const int64_t most = hx_integer_argument(call, 1, "maxsplit", -1);
    if (width == 0) {
        hx_raise(h, "the separator is empty");
    }
    const hx_value parts = hx_container(h, HX_LIST);
    hx_str rest = call->self.string;
    for (;;) {
        rest = at_spaces ? hx_str_strip(h, rest, NULL, side) : rest;
        const int64_t at =
            at_spaces ? find_space(h, rest, side) : find_from_side(h, rest, given.string, side);
        if (at < 0 || parts.list->count == most) {
            break;
        }
        const hx_str before = hx_str_slice(rest, 0, at);
        const hx_str after = hx_str_slice(rest, at + width, rest.length);
        hx_append(h, parts, hx_string(side == HX_LEFT ? before : after));
        rest = side == HX_LEFT ? after : before;
    }
    if (rest.length > 0 || !at_spaces) {
        hx_append(h, parts, hx_string(rest));
    }
    return hx_slice(h, parts, (hx_value[]){hx_none(), hx_none(), hx_integer(3 - 2 * (int)side)});
}

static hx_value partition(const hx_invocation *call) {
    const hx_str s = call->self.string;
    const hx_str separator = string_argument(call, 0);
    const int64_t found = find_from_side(call->heap, s, separator, call->variant);
    const int64_t start = found >= 0 ? found : call->variant == HX_LEFT ? s.length : 0;
    const int64_t end = found >= 0 ? found + separator.length : start;
    hx_value parts[] = {hx_string(hx_str_slice(s, 0, start)),
                        hx_string(hx_str_slice(s, start, end)),
                        hx_string(hx_str_slice(s, end, s.length))};
    return hx_copy_as(call->heap, (hx_list){parts, 3, 3, NULL}, HX_TUPLE);
}

static bool ends_line(hx_char c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 ||
           c == 0x2029;
}

hx_value hx_str_lines(hx_heap *h, hx_str s, bool keep_ends) {
    const hx_value lines = hx_container(h, HX_LIST);
    hx_spend(h, s.length / 4);
    for (int64_t start = 0; start < s.length;) {
        int64_t end = start;
        while (end < s.length && !ends_line(hx_str_at(s, end))) {
            end++;
        }
        const int64_t next = hx_min(end + 1 + hx_str_has_at(s, end, "\r\n"), s.length);
        hx_append(h, lines, hx_string(hx_str_slice(s, start, keep_ends ? next : end)));
        start = next;
    }
    return lines;
}

static hx_value split_lines(const hx_invocation *call) {
    return hx_str_lines(call->heap, call->self.string, hx_truth(hx_argument(call, 0, "keepends")));
}

static hx_value join(const hx_invocation *call) {
    const hx_list items = hx_iterate(call->heap, hx_argument(call, 0, ""));
    hx_builder out = {.heap = call->heap};
    for (int64_t i = 0; i < items.count; i++) {
        hx_put(&out, i > 0 ? call->self.string : (hx_str){0});
        hx_put(&out, hx_need_string(call->heap, items.items[i]));
    }
    return hx_string(hx_built(&out));
}

const hx_builtin hx_string_methods[] = {
    {"strip", strip, HX_BOTH},
    {"lstrip", strip, HX_LEFT},
    {"rstrip", strip, HX_RIGHT},
    {"split", split, HX_LEFT},
    {"rsplit", split, HX_RIGHT},
    {"splitlines", split_lines, 0},
    {"partition", partition, HX_LEFT},
    {"rpartition", partition, HX_RIGHT},
    {"startswith", has_affix, HX_LEFT},
    {"endswith", has_affix, HX_RIGHT},
    {"removeprefix", remove_affix, HX_LEFT},
    {"removesuffix", remove_affix, HX_RIGHT},
    {"find", find, HX_LEFT},
    {"rfind", find, HX_RIGHT},
    {"index", find, HX_LEFT | MUST_FIND},
    {"rindex", find, HX_RIGHT | MUST_FIND},
    {"count", count_parts, 0},
    {"replace", replace, 0},
    {"join", join, 0},
    {"format", hx_format_method, 0},
    {"lower", recase, HX_LOWER},
    {"upper", recase, HX_UPPER},
    {"capitalize", recase, HX_CAPITALIZED},
    {"title", recase, HX_TITLE},
    {"islower", has_case, HX_LOWER},
    {"isupper", has_case, HX_UPPER},
    {"isalpha", consists_of, LETTERS},
    {"isdigit", consists_of, DIGITS},
    {"isalnum", consists_of, LETTERS | DIGITS},
    {"isspace", consists_of, SPACES},
    {0},
};

/* ---- Lists, dicts and loops ----------------------------------------------------------------- */

static hx_value search_list(const hx_invocation *call) {
    int64_t count = 0;
    for (int64_t i = 0; i < call->self.list->count; i++) {
        count += hx_equal(call->heap, call->self.list->items[i], hx_argument(call, 0, ""));
        if (count > 0 && call->variant == MUST_FIND) {
            return hx_integer(i);
        }
    }
    if (call->variant == MUST_FIND) {
        hx_raise(call->heap, "the value is not in the list");
    }
    return hx_integer(count);
}

static hx_value append(const hx_invocation *call) {
    hx_append(call->heap, call->self, hx_argument(call, 0, ""));
    return hx_none();
}

static hx_value pop(const hx_invocation *call) {
    hx_list *list = call->self.list;
    const int64_t asked = hx_integer_argument(call, 0, "", -1);
    const int64_t index = asked < 0 ? asked + list->count : asked;
    if (index < 0 || index >= list->count) {
        hx_raise(call->heap, "there is no such item to pop");
    }
    const hx_value item = list->items[index];
    list->count--;
    list->index = NULL;
    hx_spend(call->heap, list->count - index);
    memmove(list->items + index, list->items + index + 1,
            (size_t)(list->count - index) * sizeof item);
    return item;
}

/* Jinja's sandbox refuses `append` and `pop`, but templates edited for GGUF files use them. */
const hx_builtin hx_list_methods[] = {
    {"index", search_list, MUST_FIND},
    {"count", search_list, 0},
    {"append", append, 0},
    {"pop", pop, 0},
    {0},
};

static hx_value get(const hx_invocation *call) {
    const hx_value *found = hx_lookup(call->heap, call->self, hx_argument(call, 0, ""));
    return found ? *found : call->positional.count > 1 ? call->positional.items[1] : hx_none();
}

static hx_value items(const hx_invocation *call) {
    return hx_pairs(call->heap, call->self);
}

static hx_value keys_or_values(const hx_invocation *call) {
    const hx_value all = {.kind = HX_LIST, .list = call->self.list};
    return hx_slice(call->heap, all,
                    (hx_value[]){hx_integer(call->variant), hx_none(), hx_integer(2)});
}

const hx_builtin hx_dict_methods[] = {
    {"get", get, 0},
    {"items", items, 0},
    {"keys", keys_or_values, 0},
    {"values", keys_or_values, 1},
    {0},
};

static hx_value cycle(const hx_invocation *call) {
    return hx_argument(call, call->self.position % hx_max(call->positional.count, 1), "");
}

const hx_builtin hx_loop_methods[] = {{"cycle", cycle, 0}, {0}};
