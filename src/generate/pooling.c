#include "generate/pooling.h"

#include <stdio.h>
#include <stdlib.h>

#include "model/model.h"

/* GGUF's numbers. */
enum { POOLING_NONE, POOLING_MEAN, POOLING_FIRST, POOLING_LAST };

hx_status hx_pooling_init(hx_pooling *pooling, const hx_model *model, int64_t prompt_tokens) {
    char key[128];
    int64_t kind = POOLING_NONE;
    snprintf(key, sizeof key, "%s.pooling_type", model->info.architecture);
    HX_TRY(hx_gguf_get_int(model->file, key, HX_GGUF_OPTIONAL, POOLING_NONE, POOLING_LAST, &kind));
    *pooling = (hx_pooling){
        .wanted = kind == POOLING_LAST ? 1 : prompt_tokens,
        .averaged = kind <= POOLING_MEAN ? prompt_tokens : 1,
        .hidden_size = model->info.width,
        .embedding = calloc((size_t)model->info.width, sizeof(float)),
    };
    return pooling->embedding ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for an embedding");
}

bool hx_pooling_add(hx_pooling *pooling, const float *state) {
    for (int64_t i = 0; pooling->given < pooling->averaged && i < pooling->hidden_size; i++) {
        pooling->embedding[i] += state[i] / (float)pooling->averaged;
    }
    return ++pooling->given == pooling->wanted;
}
