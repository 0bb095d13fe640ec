/* A queue of requests, which threads may share. */
#ifndef HX_SERVER_REQUEST_QUEUE_H
#define HX_SERVER_REQUEST_QUEUE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct hx_http_request hx_http_request;

typedef struct hx_request_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    hx_http_request *first, *last;
    int64_t count;
    bool is_closed;
} hx_request_queue;

#define HX_EMPTY_REQUEST_QUEUE                                                                     \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER }

void hx_request_queue_push(hx_request_queue *queue, hx_http_request *request);

/* NULL if it is empty. If it `waits`, that is only once the queue is closed. */
hx_http_request *hx_request_queue_pop(hx_request_queue *queue, bool waits);

void hx_request_queue_close(hx_request_queue *queue);

#endif
