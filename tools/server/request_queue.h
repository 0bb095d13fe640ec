/* Passes requests from one thread to another. */
#ifndef HX_SERVER_REQUEST_QUEUE_H
#define HX_SERVER_REQUEST_QUEUE_H

#include <pthread.h>
#include <stdbool.h>

typedef struct hx_api_request hx_api_request;

typedef struct hx_request_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    hx_api_request *first, *last;
    bool is_closed;
} hx_request_queue;

#define HX_EMPTY_REQUEST_QUEUE                                                                     \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER }

void hx_request_queue_push(hx_request_queue *queue, hx_api_request *request);

/* NULL if it is empty. If it `waits`, that is only once the queue is closed. */
hx_api_request *hx_request_queue_pop(hx_request_queue *queue, bool waits);

void hx_request_queue_close(hx_request_queue *queue);

#endif
