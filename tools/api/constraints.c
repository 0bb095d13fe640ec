/* Reads constraints under the names of vLLM and llama.cpp. Those that belong to a conversation, its
 * `response_format` and its tools, are the prompt's. */
#include <string.h>

#include "api/reading.h"

static const hx_unsupported UNSUPPORTED[] = {
    {"grammar", NULL, "use a JSON Schema or a regular expression"},
    {"guided_grammar", NULL, "use a JSON Schema or a regular expression"},
    {"structural_tag", NULL, "use `tools`"},
    {0},
};

/* Whether a value is given for the generator's `argument`. A reply takes one constraint. */
static bool claim(hx_reading *r, const json_t *given, const char *field, const char *argument) {
    if (given && r->constraint_field) {
        HX_INVALID(r->fields.fault, "`%s` can't be used together with `%s`", field,
                   r->constraint_field);
    } else if (given) {
        r->constraint_field = field;
        hx_name_field(r->request, argument, json_string(field));
        return true;
    }
    return false;
}

/* vLLM also takes a schema as a string of JSON. */
static void read_schema(hx_reading *r, json_t *given, const char *field) {
    if (!claim(r, given, field, "schema")) {
        return;
    }
    r->args.schema = hx_text_of(given);
    if (!r->args.schema && (r->schema = evbuffer_new())) {
        hx_write_json(r->schema, json_incref(given));
        evbuffer_add(r->schema, "", 1);
        r->args.schema = (const char *)evbuffer_pullup(r->schema, -1);
    }
}

static void read_any_object(hx_reading *r, const json_t *given, const char *field) {
    if (claim(r, given, field, "schema")) {
        r->args.schema = "{\"type\": \"object\"}";
    }
}

static const char *text_of(const hx_reading *r, const json_t *given) {
    const char *text = hx_text_of(given);
    if (!text || strlen(text) != json_string_length(given)) {
        HX_INVALID(r->fields.fault, "`%s` takes strings with no NUL in them", r->constraint_field);
    }
    return text;
}

static void read_regex(hx_reading *r, const json_t *given, const char *field) {
    if (claim(r, given, field, "regex")) {
        r->args.regex = text_of(r, given);
    }
}

static void read_choices(hx_reading *r, const json_t *given, const char *field) {
    if (given && !json_is_array(given)) {
        HX_INVALID(r->fields.fault, "`%s` takes a list of choices", field);
    } else if (claim(r, given, field, "choices")) {
        r->args.choices = r->choices =
            (const char **)hx_watched_alloc((json_array_size(given) + 1) * sizeof *r->choices);
        for (size_t i = 0; r->choices && i < json_array_size(given); i++) {
            r->choices[r->args.choice_count++] = text_of(r, json_array_get(given, i));
        }
    }
}

void hx_read_constraint(hx_reading *r) {
    static const char NESTED[] = "structured_outputs";
    const hx_fields *f = &r->fields;
    const hx_fields nested = hx_field_object(f, NESTED);
    hx_fields_refuse(f, UNSUPPORTED);
    hx_fields_refuse(&nested, UNSUPPORTED);
    read_schema(r, hx_field_if_set(f, "json_schema"), "json_schema");
    read_schema(r, hx_field_if_set(f, "guided_json"), "guided_json");
    read_regex(r, hx_field_if_set(f, "guided_regex"), "guided_regex");
    read_choices(r, hx_field_if_set(f, "guided_choice"), "guided_choice");
    read_schema(r, hx_field_if_set(&nested, "json"), NESTED);
    read_any_object(r, hx_field_flag(&nested, "json_object", false) ? nested.root : NULL, NESTED);
    read_regex(r, hx_field_if_set(&nested, "regex"), NESTED);
    read_choices(r, hx_field_if_set(&nested, "choice"), NESTED);
}

void hx_read_text_format(hx_reading *r) {
    static const char FIELD[] = "response_format";
    const hx_fields format = {hx_field_if_set(&r->fields, FIELD), r->fields.fault};
    json_t *schema = json_object_get(hx_field_value(&format, "json_schema"), "schema");
    if (hx_member_is(format.root, "type", "json_object")) {
        read_any_object(r, format.root, FIELD);
    } else if (hx_member_is(format.root, "type", "json_schema") && schema) {
        read_schema(r, schema, FIELD);
    } else if (format.root && !hx_member_is(format.root, "type", "text")) {
        HX_INVALID(format.fault, "`response_format` must have the type text, json_object, or "
                                 "json_schema with a JSON Schema as json_schema.schema");
    }
}

void hx_read_reasoning_budget(hx_reading *r, const hx_fields *f, const char *name) {
    const int64_t budget = hx_field_integer(f, name, HX_NO_LIMIT, INT32_MAX, HX_NO_LIMIT);
    if (budget != HX_NO_LIMIT) {
        r->reasoning_budget = budget;
        r->args.reasoning_budget = &r->reasoning_budget;
    }
}
