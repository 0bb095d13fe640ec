/* The shapes of `hexpert synth` against the sizes that their makers state. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "convert/synthetic.h"

static double billions_in(hx_blueprint model) {
    hx_file_tensor *tensors = NULL;
    int64_t count = 0;
    assert_int_equal(hx_blueprint_tensors(&model, &tensors, &count), HX_OK);
    int64_t parameters = 0;
    for (int64_t i = 0; i < count; i++) {
        parameters += tensors[i].shape[0] * tensors[i].shape[1] * tensors[i].shape[2];
    }
    free(tensors);
    return (double)parameters / 1e9;
}

/* The figures are of the language models alone, to the digits given. */
static void shapes_have_the_parameters_of_their_models(void **state) {
    (void)state;
    static const struct {
        const char *name;
        double billions, step;
    } SIZES[] = {
        {"deepseek-v2-lite", 15.7, 0.1}, {"glm-4.7-flash", 30, 1},
        {"qwen3.5-35b-a3b", 35, 1},      {"qwen3.5-9b", 9, 1},
        {"gpt-oss-20b", 20.91, 0.01},    {"gpt-oss-120b", 116.83, 0.01},
        {"gemma-4-26b-a4b", 25.2, 0.1},  {"qwen3-next-80b-a3b", 80, 1},
        {"glm-4.5-air", 106, 2},         {"minimax-m2", 229, 1},
        {"qwen3.8-27b", 27, 1},          {"qwen3.8-flash-next", 125 + 51, 4},
        {"ministral-3-8b", 8.4, 0.2},    {"inkling-2-mini", 26, 1},
    };
    for (size_t i = 0; i < HX_COUNT_OF(SIZES); i++) {
        const hx_blueprint model = *hx_shape_find(SIZES[i].name);
        assert_true(fabs(billions_in(model) - SIZES[i].billions) <= SIZES[i].step / 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_have_the_parameters_of_their_models)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
