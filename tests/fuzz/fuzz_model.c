/* Opening a model by path: mapping, splits, and its keys held against its tensors. */
#include <stdio.h>

#include "fuzz.h"
#include "hexpert/engine.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const int descriptor = file_holding(data, size);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    hx_model *model = NULL;
    if (hx_model_open(path, &model) == HX_OK) {
        hx_model_info info = {.size = sizeof info};
        EXPECT(hx_model_describe(model, &info) == HX_OK);
        EXPECT(info.layers > 0 && info.heads % info.kv_heads == 0);
        EXPECT(info.experts_used <= info.experts);
        EXPECT(info.expert_bytes < (int64_t)size);
        EXPECT(info.dense_bytes < 8 * (int64_t)size); /* derived weights may have a wider type */
        hx_model_close(model);
    }
    close(descriptor);
    return 0;
}
