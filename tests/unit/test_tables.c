/* The tables of keys and tensors, and that the writer and the loader agree on them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "convert/family.h"
#include "convert/synthetic.h"
#include "kernel/random.h"
#include "model/model.h"

enum { TRIALS = 60 }; /* for each shape */

#define ADDRESS(name) &hx_##name,
static const hx_architecture *const ARCHITECTURES[] = {HX_ARCHITECTURES(ADDRESS)};

static void every_name_is_used_and_spelt_once(void **state) {
    (void)state;
    bool has_key[HX_KEY_COUNT] = {0};
    bool has_tensor[HX_TENSOR_COUNT] = {0};
    for (size_t i = 0; i < HX_COUNT_OF(ARCHITECTURES); i++) {
        for (const hx_key_row *row = ARCHITECTURES[i]->keys; row->key; row++) {
            has_key[row->key] = true;
        }
        for (const hx_tensor_row *row = ARCHITECTURES[i]->tensors; row->id; row++) {
            has_tensor[row->id] = true;
        }
    }
    for (int key = 1; key < HX_KEY_COUNT; key++) {
        assert_true(has_key[key]);
        for (int other = 1; other < key; other++) {
            assert_string_not_equal(hx_key_specs[key].name, hx_key_specs[other].name);
        }
    }
    for (int id = 1; id < HX_TENSOR_COUNT; id++) {
        assert_true(has_tensor[id]);
        for (int other = 1; other < id; other++) {
            assert_string_not_equal(hx_tensor_specs[id].name, hx_tensor_specs[other].name);
        }
    }
}

/* Every feature of a published shape, at a size that takes no time to write. */
static hx_blueprint shrunk(hx_blueprint model) {
    hx_hparams *h = &model.h;
    int64_t *const sizes[] = {
        &h->hidden_size, &h->intermediate_size, &h->expert_size,      &h->shared_size,
        &h->key_length,  &h->swa_key_length,    &h->mla_key_length,   &h->mla_value_length,
        &h->q_rank,      &h->kv_rank,           &h->layer_input_size, &h->delta_head_size,
        &h->trunk_size,  &h->mixer_rank,
    };
    int64_t *const counts[] = {
        &h->heads,         &h->kv_heads,         &model.swa_kv_heads,
        &h->experts_used,  &h->delta_key_heads,  &h->delta_value_heads,
        &h->full_interval, &h->shared_kv_layers, &h->heads_per_ngram,
    };
    for (size_t i = 0; i < HX_COUNT_OF(sizes); i++) {
        *sizes[i] = hx_min(*sizes[i], 16);
    }
    for (size_t i = 0; i < HX_COUNT_OF(counts); i++) {
        *counts[i] = hx_min(*counts[i], 2);
    }
    h->blocks = 4;
    h->ngram.layer = 0;
    h->vocabulary = 260;
    h->used_vocabulary = hx_min(h->used_vocabulary, 260);
    h->depth_block = hx_min(h->depth_block, 1);
    h->loop_start = hx_min(h->loop_start, 1);
    h->loop_end = hx_min(h->loop_end, 3);
    h->experts = hx_min(h->experts, 4);
    h->rotary_dim = hx_min(h->rotary_dim, 8);
    model.has_mxfp4_experts = false;
    return model;
}

/* Gives one of the architecture's integer keys a small value, which may well be wrong. */
static void disturb(hx_hparams *h, uint64_t seed) {
    static const int64_t VALUES[] = {0, 1, 2, 3, 4, 5, 8, 12, 24, 32};
    const uint64_t value = hx_random_mix(seed, 0) % HX_COUNT_OF(VALUES);
    hx_key keys[HX_KEY_COUNT] = {0};
    uint64_t count = 0;
    for (const hx_key_row *row = h->architecture->keys; row->key; row++) {
        const hx_key_spec *spec = &hx_key_specs[row->key];
        const bool counts_tokens =
            row->key == HX_KEY(vocabulary) || row->key == HX_KEY(used_vocabulary);
        if (!spec->is_real && spec->form == HX_NUMBER_KEY && !counts_tokens) {
            keys[count++] = row->key;
        }
    }
    const hx_key key = keys[hx_random_mix(seed, 1) % (count ? count : 1)];
    memcpy((char *)h + hx_key_specs[key].offset, &VALUES[value], sizeof *VALUES);
}

static int64_t parameters_in(const hx_blueprint *model) {
    hx_file_tensor *tensors = NULL;
    int64_t count = 0;
    int64_t parameters = 0;
    assert_int_equal(hx_blueprint_tensors(model, &tensors, &count), HX_OK);
    for (int64_t i = 0; i < count; i++) {
        parameters += tensors[i].shape[0] * tensors[i].shape[1] * tensors[i].shape[2];
    }
    free(tensors);
    return parameters;
}

/* Whether it was written. If so, the loader must take every value; if not, a key must be named. */
static bool write_and_load(const hx_blueprint *blueprint, const char *path) {
    const hx_convert_options options = {.mix = "f32", .threads = 1};
    if (hx_synthesize_blueprint(blueprint, NULL, path, &options) != HX_OK) {
        assert_non_null(strstr(hx_last_error(), blueprint->h.architecture->name));
        return false;
    }
    hx_model *model = NULL;
    hx_model_info info = {.size = sizeof info};
    if (hx_model_open(path, &model) != HX_OK) {
        fail_msg("%s", hx_last_error());
    }
    assert_int_equal(hx_model_describe(model, &info), HX_OK);
    assert_int_equal(info.parameters + (model->head ? model->head->info.parameters : 0),
                     parameters_in(blueprint));
    hx_model_close(model);
    return true;
}

static void whatever_is_written_loads(void **state) {
    (void)state;
    char path[] = "/tmp/hexpert-tables-XXXXXX";
    close(mkstemp(path));
    for (size_t i = 0; hx_shape_name(i); i++) {
        const hx_blueprint sound = shrunk(*hx_shape_find(hx_shape_name(i)));
        assert_true(write_and_load(&sound, path));
        int written = 0;
        for (uint64_t trial = 0; trial < TRIALS; trial++) {
            hx_blueprint model = sound;
            disturb(&model.h, hx_random_mix(i, trial));
            written += write_and_load(&model, path);
        }
        assert_in_range(written, 1, TRIALS - 1);
    }
    unlink(path);
}

static void every_architecture_has_a_shape(void **state) {
    (void)state;
    for (size_t i = 0; i < HX_COUNT_OF(ARCHITECTURES); i++) {
        bool is_found = false;
        for (size_t shape = 0; hx_shape_name(shape); shape++) {
            is_found |= hx_shape_find(hx_shape_name(shape))->h.architecture == ARCHITECTURES[i];
        }
        assert_true(is_found);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_name_is_used_and_spelt_once),
        cmocka_unit_test(every_architecture_has_a_shape),
        cmocka_unit_test(whatever_is_written_loads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
