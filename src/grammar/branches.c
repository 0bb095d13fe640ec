/* A `oneOf` must hold each branch apart from every other. Most are tagged unions, and for those the
 * tags prove it, where working out each pair's shapes would take too long for hundreds. */
#include "grammar/shapes.h"

/* Past these, comparing two branches would cost more than it saves. */
enum { MAX_TAGS = 16, MAX_COMPARISONS = 1024 };

/* A property that may have only some values. */
typedef struct tag {
    hx_str name;
    hx_list values;
    bool is_required;
} tag;

struct hx_branch {
    hx_list values; /* that alone it allows, if there are any */
    HX_LIST_OF(tag) tags;
    hx_list required;
    const hx_value *only_properties; /* if it allows no others */
};

static const hx_value *field_of(hx_schema *s, const hx_value *schema, const char *key,
                                hx_kind kind) {
    const hx_value *value = schema ? hx_schema_field(s->heap, schema, key) : NULL;
    return value && value->kind == kind ? value : NULL;
}

static const hx_value *followed(hx_schema *s, const hx_value *schema) {
    return hx_term_simplify(s, (hx_term){.value = schema}).value;
}

static hx_list listed_values(hx_schema *s, const hx_value *schema) {
    const hx_value *one = schema ? hx_schema_field(s->heap, schema, "const") : NULL;
    const hx_value *many = field_of(s, schema, "enum", HX_LIST);
    return one ? (hx_list){(hx_value *)one, .count = 1} : many ? *many->list : (hx_list){0};
}

static hx_branch describe(hx_schema *s, const hx_value *schema) {
    const hx_value *properties = field_of(s, schema, "properties", HX_DICT);
    const hx_value *required = field_of(s, schema, "required", HX_LIST);
    const hx_value *others = field_of(s, schema, "additionalProperties", HX_BOOLEAN);
    const bool is_closed = others && !others->integer && hx_member_patterns(s, schema).count == 0;
    hx_branch branch = {
        .values = listed_values(s, schema),
        .required = required ? *required->list : (hx_list){0},
        .only_properties = is_closed ? properties : NULL,
    };
    const hx_fact requirement = {HX_FACT_REQUIRED, .term.value = required};
    const hx_shape shape = {.facts = required ? &requirement : NULL};
    for (int64_t i = 0; properties && i < properties->list->count; i += 2) {
        const hx_value *entry = &properties->list->items[i];
        const hx_list values = listed_values(s, followed(s, &entry[1]));
        if (values.count > 0 && branch.tags.count < MAX_TAGS) {
            HX_PUSH(s->heap, &branch.tags,
                    (tag){entry->string, values, hx_shape_requires(s, shape, entry->string)});
        }
    }
    return branch;
}

const hx_branch *hx_branches_of(hx_schema *s, const hx_list *schemas) {
    const int32_t index = hx_intern(s->heap, &s->unions, &schemas, sizeof(void *));
    if (!s->unions.entries[index].pointer) {
        hx_branch *branches = hx_take(s->heap, schemas->count, sizeof *branches);
        for (int64_t i = 0; i < schemas->count; i++) {
            branches[i] = describe(s, followed(s, &schemas->items[i]));
        }
        s->unions.entries[index].pointer = branches;
    }
    return s->unions.entries[index].pointer;
}

static bool are_disjoint(hx_heap *h, hx_list a, hx_list b) {
    bool disjoint = a.count > 0 && b.count > 0 && a.count * b.count <= MAX_COMPARISONS;
    for (int64_t i = 0; i < a.count && disjoint; i++) {
        disjoint = !hx_contains(h, (hx_value){HX_LIST, .list = &b}, a.items[i]);
    }
    return disjoint;
}

static bool tags_differ(hx_heap *h, const hx_branch *a, const hx_branch *b) {
    for (int64_t i = 0; i < a->tags.count; i++) {
        const tag *own = &a->tags.items[i];
        hx_spend(h, 1 + b->tags.count / 4);
        for (int64_t j = 0; j < b->tags.count; j++) {
            const tag *other = &b->tags.items[j];
            if ((own->is_required || other->is_required) &&
                hx_str_equal(h, own->name, other->name) &&
                are_disjoint(h, own->values, other->values)) {
                return true;
            }
        }
    }
    return false;
}

static bool needs_what_is_forbidden(hx_heap *h, const hx_branch *a, const hx_branch *b) {
    for (int64_t i = 0; b->only_properties && i < a->required.count; i++) {
        hx_spend(h, 1);
        if (!hx_lookup(h, *b->only_properties, a->required.items[i])) {
            return true;
        }
    }
    return false;
}

bool hx_branches_exclude(hx_heap *h, const hx_branch *branches, int64_t i, int64_t j,
                         hx_json_type type) {
    const hx_branch *a = &branches[i];
    const hx_branch *b = &branches[j];
    return are_disjoint(h, a->values, b->values) ||
           (type == HX_JSON_OBJECT && (tags_differ(h, a, b) || needs_what_is_forbidden(h, a, b)));
}
