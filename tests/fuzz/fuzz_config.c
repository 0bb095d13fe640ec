/* The reader of config.json, and the tensors that follow from what it accepts. */
#include "convert/config.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *config = NULL;
    hx_blueprint model;
    hx_file_tensor *tensors = NULL;
    int64_t count = 0;
    if (hx_json_parse((const char *)data, size, &config) == HX_OK &&
        hx_config_read(config, &model) == HX_OK &&
        hx_blueprint_tensors(&model, &tensors, &count) == HX_OK) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t *shape = tensors[i].shape;
            EXPECT(tensors[i].dims > 0);
            EXPECT(hx_type_bytes(HX_F32, shape[0] * shape[1] * shape[2]) > 0);
        }
    }
    free(tensors);
    json_decref(config);
    return 0;
}
