/* Small made-up models, one with each kind of cache. */
#ifndef HX_TESTS_SMALL_MODELS_H
#define HX_TESTS_SMALL_MODELS_H

#include "hexpert/engine.h"

enum { VOCABULARY = 260, HIDDEN_SIZE = 16, WINDOW = 70 };
enum { PLAIN, LATENT, RECURRENT, WINDOWED, SHARED_KV, SPARSE, LOOPED, KINDS };

/* LATENT, RECURRENT and SPARSE have heads for multi-token prediction, and SHARED_KV has this
 * assistant. The last is PLAIN without its last control token. */
enum { ASSISTANT = KINDS, FEWER_TOKENS, SMALL_FILES };

extern hx_model *small_models[SMALL_FILES];

/* Makes one of them, with so many layers unless that is 0. */
hx_status small_model_open(int kind, int64_t layers, hx_model **model);

/* Group fixtures for cmocka. */
int small_models_set_up(void **state);
int small_models_tear_down(void **state);

#endif
