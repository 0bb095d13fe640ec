/* What is served, which all requests share. */
#ifndef HX_API_SERVICE_H
#define HX_API_SERVICE_H

#include <stdatomic.h>

#include "api/fault.h"
#include "api/store.h"
#include "hexpert/generate.h"

typedef struct hx_service {
    /* Its maker sets these, and leaves the rest zero. */
    const hx_model *model;
    const char *model_name;
    hx_generator *generator;
    const hx_chat *chat;      /* or NULL, */
    const char *chat_error;   /* and then why */
    hx_request_args defaults; /* of sampling, where a request is silent */
    int64_t max_queue;

    hx_model_info shape;
    int64_t context;
    int64_t parallel;

    /* Only these change. */
    _Atomic int64_t texts; /* that are running or waiting */
    hx_response_store store;
} hx_service;

/* Fills in the rest. Close it also after a failure. */
hx_status hx_service_open(hx_service *service);
void hx_service_close(hx_service *service);

/* Sets a 429 if so many texts are more than can run and wait. */
void hx_fault_if_queue_full(hx_fault *fault, const hx_service *service, int64_t texts);

#endif
