/* Prints digests of a workload on a model, a line for each layout of tests/unit/layouts.h.
 *
 *   stages_driver MODEL LAYOUT...
 *
 * A letter and a star stand for as many such stages as the model can make. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../unit/workload.h"

static size_t most_stages(const hx_model *model) {
    size_t count = 1;
    for (int64_t layer = 1; layer < model->info.layers; layer++) {
        count += hx_may_begin_part(model, model->head, layer);
    }
    return count < HX_MAX_QUEUES ? count : HX_MAX_QUEUES;
}

int main(int count, char **words) {
    hx_model *model = NULL;
    if (count < 2 || hx_model_open(words[1], &model) != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        return EXIT_FAILURE;
    }
    for (int i = 2; i < count; i++) {
        char repeated[HX_MAX_QUEUES + 1] = "";
        memset(repeated, words[i][0], most_stages(model));
        layout l;
        layout_open(&l, strchr(words[i], '*') ? repeated : words[i], NULL, workload_args(model));
        const uint64_t steps = digest_of_steps(&l);
        printf("%016" PRIx64 "%016" PRIx64 "\n", steps, digest_of_requests(&l, NULL));
        layout_close(&l);
    }
    hx_model_close(model);
    return EXIT_SUCCESS;
}
