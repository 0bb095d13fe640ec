#include "api/service.h"

#include <inttypes.h>

hx_status hx_service_open(hx_service *service) {
    hx_generator_info sizes = {.size = sizeof sizes};
    service->store = (hx_response_store)HX_EMPTY_STORE;
    HX_TRY(hx_generator_describe(service->generator, &sizes));
    service->context = sizes.engine->context;
    service->parallel = sizes.parallel;
    service->shape.size = sizeof service->shape;
    return hx_model_describe(service->model, &service->shape);
}

void hx_service_close(hx_service *service) {
    hx_store_free(&service->store);
}

void hx_fault_if_queue_full(hx_fault *fault, const hx_service *service, int64_t texts) {
    if (texts > service->parallel + service->max_queue) {
        hx_fault_set(fault, 429, "queue_full",
                     "the queue is at its limit of %" PRId64
                     " texts, which --max-queue sets; try again soon",
                     service->max_queue);
    }
}
