#include "grammar/references.h"

const hx_value *hx_schema_field(hx_heap *h, const hx_value *schema, const char *key) {
    for (int64_t i = 0; schema->kind == HX_DICT && i < schema->list->count; i += 2) {
        hx_spend(h, i % 8 == 0);
        if (hx_is_word(schema->list->items[i], key)) {
            return &schema->list->items[i + 1];
        }
    }
    return NULL;
}

static bool is_string(hx_heap *h, hx_value value, hx_str text) {
    return value.kind == HX_STRING && hx_str_equal(h, value.string, text);
}

static bool has_id(hx_heap *h, hx_value schema, hx_str id) {
    return is_string(h, hx_field(schema, "$id"), id) || is_string(h, hx_field(schema, "id"), id) ||
           (hx_str_at(id, 0) == '#' &&
            is_string(h, hx_field(schema, "$anchor"), hx_str_slice(id, 1, id.length)));
}

static const hx_value *find_id(hx_heap *h, const hx_value *within, hx_str id) {
    if (within->kind != HX_DICT && within->kind != HX_LIST) {
        return NULL;
    }
    const hx_value *found = has_id(h, *within, id) ? within : NULL;
    hx_descend(h);
    hx_spend(h, within->list->count);
    for (int64_t i = 0; !found && i < within->list->count; i++) {
        found = find_id(h, &within->list->items[i], id);
    }
    hx_ascend(h);
    return found;
}

static hx_str without_percents(hx_heap *h, hx_str text) {
    size_t length = 0;
    char *bytes = (char *)hx_str_encode(h, text, &length);
    size_t kept = 0;
    for (size_t at = 0; at < length; at++) {
        const bool is_escape = bytes[at] == '%' && at + 2 < length;
        const hx_char digits[2] = {(uint8_t)bytes[at + is_escape],
                                   (uint8_t)bytes[at + 2 * (size_t)is_escape]};
        const int64_t byte = is_escape ? hx_str_hex((hx_str){digits, 2}, 0, 2) : -1;
        bytes[kept++] = (char)(byte < 0 ? bytes[at] : byte);
        at += byte < 0 ? 0 : 2;
    }
    return hx_str_decode(h, bytes, kept, HX_OWN);
}

static const hx_value *child_of(hx_heap *h, const hx_value *parent, hx_str name) {
    if (parent->kind == HX_DICT) {
        return hx_lookup(h, *parent, hx_string(name));
    }
    int64_t index = name.length > 0 && name.length < 9 ? 0 : -1;
    for (int64_t i = 0; i < name.length && index >= 0; i++) {
        index = hx_str_at(name, i) - '0' < 10 ? index * 10 + (hx_str_at(name, i) - '0') : -1;
    }
    const bool exists = parent->kind == HX_LIST && index >= 0 && index < parent->list->count;
    return exists ? &parent->list->items[index] : NULL;
}

static const hx_value *follow_pointer(hx_heap *h, const hx_value *at, hx_str pointer) {
    for (int64_t i = 0; at && i < pointer.length;) {
        hx_builder name = {.heap = h};
        for (i++; i < pointer.length && hx_str_at(pointer, i) != '/'; i++) {
            const hx_char c = hx_str_at(pointer, i);
            hx_put_char(&name, c != '~' ? c : hx_str_at(pointer, ++i) == '1' ? '/' : '~');
        }
        at = child_of(h, at, hx_built(&name));
    }
    return at;
}

static bool is_resource(hx_value value) {
    const hx_value id = hx_field(value, "$id");
    return id.kind == HX_STRING && id.string.length > 0 && hx_str_at(id.string, 0) != '#';
}

/* The innermost schema with an `$id` of its own that holds `inner`, or else `resource`. NULL if
 * `inner` is not within `at`. */
static const hx_value *resource_of(hx_heap *h, const hx_value *at, const hx_value *inner,
                                   const hx_value *resource) {
    if (at == inner || (at->kind != HX_DICT && at->kind != HX_LIST)) {
        return at == inner ? resource : NULL;
    }
    resource = is_resource(*at) ? at : resource;
    const hx_value *found = NULL;
    hx_descend(h);
    hx_spend(h, at->list->count / 4);
    for (int64_t i = 0; !found && i < at->list->count; i++) {
        found = resource_of(h, &at->list->items[i], inner, resource);
    }
    hx_ascend(h);
    return found;
}

static bool holds_resource(hx_heap *h, const hx_value *at) {
    bool holds = false;
    hx_descend(h);
    for (int64_t i = 0; (at->kind == HX_DICT || at->kind == HX_LIST) && i < at->list->count; i++) {
        holds = holds || is_resource(at->list->items[i]) || holds_resource(h, &at->list->items[i]);
    }
    hx_ascend(h);
    return holds;
}

static const hx_value *find_target(hx_heap *h, const hx_document *d, const hx_value *reference) {
    const hx_str text = reference->string;
    const int64_t hash = hx_str_find(h, text, hx_str_own(h, "#"), 0);
    const hx_str address = hx_str_slice(text, 0, hash < 0 ? text.length : hash);
    const hx_str pointer = hx_str_slice(text, address.length + 1, text.length);
    if (pointer.length > 0 && hx_str_at(pointer, 0) != '/') {
        return find_id(h, d->root, text);
    }
    const hx_value *base = d->root;
    if (address.length > 0) {
        base = find_id(h, d->root, address);
        base = base ? base : find_id(h, d->root, hx_str_slice(text, 0, hash + 1));
    } else if (d->is_bundle) {
        base = resource_of(h, d->root, reference, d->root);
    }
    return follow_pointer(h, base, without_percents(h, pointer));
}

const hx_value *hx_document_find(hx_heap *h, hx_document *d, const hx_value *reference) {
    const int64_t known = d->targets.count;
    d->is_bundle = known == 0 ? holds_resource(h, d->root) : d->is_bundle;
    const int32_t index = hx_intern(h, &d->targets, &reference, sizeof(void *));
    if (index == known) {
        d->targets.entries[index].pointer = find_target(h, d, reference);
    }
    return d->targets.entries[index].pointer;
}
