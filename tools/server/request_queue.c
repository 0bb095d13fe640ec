#include "server/state.h"

void hx_request_queue_push(hx_request_queue *queue, hx_http_request *request) {
    request->next = NULL;
    pthread_mutex_lock(&queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = request;
    queue->last = request;
    queue->count++;
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

hx_http_request *hx_request_queue_pop(hx_request_queue *queue, bool waits) {
    pthread_mutex_lock(&queue->lock);
    while (waits && !queue->first && !queue->is_closed) {
        pthread_cond_wait(&queue->changed, &queue->lock);
    }
    hx_http_request *request = queue->first;
    queue->first = request ? request->next : NULL;
    queue->count -= request != NULL;
    pthread_mutex_unlock(&queue->lock);
    return request;
}

void hx_request_queue_close(hx_request_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->is_closed = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}
