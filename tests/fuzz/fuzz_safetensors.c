/* The safetensors reader. */
#include "convert/safetensors.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const hx_input file = {file_holding(data, size), (int64_t)size};
    hx_checkpoint checkpoint = {0};
    if (hx_safetensors_list(file, &checkpoint) == HX_OK) {
        for (int64_t i = 0; i < checkpoint.tensor_count; i++) {
            const hx_stored_tensor *tensor = &checkpoint.tensors[i];
            int64_t values = 1;
            for (int32_t dim = 0; dim < tensor->dims; dim++) {
                values *= tensor->shape[dim];
            }
            EXPECT(tensor->offset > 0 && tensor->bytes >= 0);
            EXPECT(tensor->offset + tensor->bytes <= file.size);
            EXPECT(!tensor->is_readable || tensor->bytes == hx_type_bytes(tensor->type, values));
        }
    }
    hx_checkpoint_close(&checkpoint);
    close(file.descriptor);
    return 0;
}
