/* Reads the settings of sampling, under OpenAI's names and those of vLLM and llama.cpp. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "api/reading.h"

enum { MAX_BIAS = 100 };

static const char NO_SAMPLER[] = "hexpert has no such sampler";

static const hx_unsupported UNSUPPORTED[] = {
    {"bad_words", NULL, "use `logit_bias`"},
    {"allowed_token_ids", NULL, "use `logit_bias`"},
    {"include_stop_str_in_output", NULL, "a reply ends before its stop string"},
    {"truncate_prompt_tokens", "-1", "prompts are never cut"},
    {"use_beam_search", NULL, NO_SAMPLER},
    {"typical_p", "1", NO_SAMPLER},
    {"tfs_z", "1", NO_SAMPLER},
    {"top_a", "0", NO_SAMPLER},
    {"mirostat", "0", NO_SAMPLER},
    {"dynatemp_range", "0", NO_SAMPLER},
    {"dry_multiplier", "0", NO_SAMPLER},
    {"xtc_probability", "0", NO_SAMPLER},
    {0},
};

void hx_read_stops(hx_reading *r, const char *name) {
    const json_t *given = hx_field_value(&r->fields, name);
    const size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    r->args.stops = r->stops;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        const char *text = hx_text_of(stop);
        if (!text || count > HX_MAX_STOPS || strlen(text) != json_string_length(stop) ||
            strlen(text) > HX_MAX_STOP_BYTES) {
            HX_INVALID(r->fields.fault, "`%s` must be up to %d strings, each of up to %d bytes",
                       name, HX_MAX_STOPS, HX_MAX_STOP_BYTES);
        } else if (text[0]) {
            r->stops[r->args.stop_count++] = text;
        }
    }
}

static void read_stop_tokens(hx_reading *r) {
    const json_t *given = hx_field_list(&r->fields, "stop_token_ids");
    const int64_t vocabulary = r->request->service->shape.vocabulary;
    r->args.stop_tokens = r->stop_tokens;
    for (size_t i = 0; i < json_array_size(given); i++) {
        int64_t token = 0;
        if (i == HX_MAX_STOP_TOKENS ||
            !hx_is_whole_number(json_array_get(given, i), 0, vocabulary - 1, &token)) {
            HX_INVALID(r->fields.fault,
                       "`stop_token_ids` must be up to %d token ids below %" PRId64,
                       HX_MAX_STOP_TOKENS, vocabulary);
            return;
        }
        r->stop_tokens[r->args.stop_token_count++] = (int32_t)token;
    }
}

/* As at OpenAI, the lowest bias bans a token. */
static void read_biases(hx_reading *r) {
    json_t *given = hx_field_value(&r->fields, "logit_bias");
    const int64_t vocabulary = r->request->service->shape.vocabulary;
    bool valid = !given || (json_is_object(given) && json_object_size(given) <= HX_MAX_BIASES);
    r->args.biases = r->biases;
    for (void *at = json_object_iter(given); valid && at; at = json_object_iter_next(given, at)) {
        const char *key = json_object_iter_key(at);
        const double bias = json_number_value(json_object_iter_value(at));
        char *end = NULL;
        const long long token = strtoll(key, &end, 10);
        valid = end != key && !*end && token >= 0 && token < vocabulary &&
                json_is_number(json_object_iter_value(at)) && fabs(bias) <= MAX_BIAS;
        r->biases[r->args.bias_count++] = (hx_token_bias){
            (int32_t)token, bias <= -MAX_BIAS ? -INFINITY : (float)fmin(bias, MAX_BIAS)};
    }
    if (!valid) {
        HX_INVALID(r->fields.fault,
                   "`logit_bias` must map up to %d token ids below %" PRId64
                   " to numbers from -100 to 100",
                   HX_MAX_BIASES, vocabulary);
    }
}

/* Points `*setting` at `value` if the request gives one. */
static void read_number(const hx_fields *f, const char *name, double low, double high,
                        double *value, const double **setting) {
    if (hx_field_value(f, name)) {
        *value = hx_field_number(f, name, low, high, low);
        *setting = value;
    }
}

/* Responses tell it, so it is one that JavaScript can hold. */
static int64_t random_seed(void) {
    uint64_t random = 0;
    (void)!getrandom(&random, sizeof random, 0);
    return (int64_t)(random >> 11);
}

void hx_read_settings(hx_reading *r) {
    const hx_fields *f = &r->fields;
    hx_request_args *args = &r->args;
    hx_fields_refuse(f, UNSUPPORTED);
    if (json_number_value(hx_field_value(f, "top_n_sigma")) > 0) {
        hx_fields_refuse(f, (hx_unsupported[]){{"top_n_sigma", NULL, NO_SAMPLER}, {0}});
    }
    r->request->form.stream = hx_field_flag(f, "stream", false);
    r->request->seed = hx_field_integer(f, "seed", INT64_MIN, INT64_MAX, random_seed());
    read_number(f, "temperature", 0, 2, &r->temperature, &args->temperature);
    r->top_k = hx_max(hx_field_integer(f, "top_k", -1, INT32_MAX, 0), 0);
    args->top_k = hx_field_value(f, "top_k") ? &r->top_k : args->top_k;
    read_number(f, "top_p", 0, 1, &r->top_p, &args->top_p);
    read_number(f, "min_p", 0, 1, &r->min_p, &args->min_p);
    args->presence_penalty = hx_field_number(f, "presence_penalty", -2, 2, args->presence_penalty);
    args->frequency_penalty =
        hx_field_number(f, "frequency_penalty", -2, 2, args->frequency_penalty);
    if (hx_field_number(f, "repeat_penalty", 0, 10, 0) != 0) { /* 0 is off in llama.cpp */
        read_number(f, "repeat_penalty", 0.01, 10, &r->repetition_penalty,
                    &args->repetition_penalty);
    }
    read_number(f, "repetition_penalty", 0.01, 10, &r->repetition_penalty,
                &args->repetition_penalty);
    args->min_tokens = hx_field_integer(f, "min_tokens", 0, INT32_MAX, 0);
    args->ignore_end = hx_field_flag(f, "ignore_eos", false);
    read_stop_tokens(r);
    read_biases(r);
    hx_read_constraint(r);
    hx_read_reasoning_budget(r, f, "thinking_token_budget");
}
