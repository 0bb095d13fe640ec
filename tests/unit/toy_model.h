/* A tiny random mixture-of-experts model without a vocabulary, and short ways to run it. */
#ifndef HX_TESTS_TOY_MODEL_H
#define HX_TESTS_TOY_MODEL_H

#include "hexpert/engine.h"

enum { TOY_VOCABULARY = 50, TOY_CONTEXT = 1 << 20, TOY_MAX_TOKENS = 640 };
enum { TOY_LAYERS = 2, TOY_EXPERTS = 4 };

/* Group fixtures for cmocka: the state is the hx_model. */
int toy_model_set_up(void **state);
int toy_model_tear_down(void **state);

/* Fills in `args.size`, and fails the test if the engine can't be made. */
hx_engine *toy_engine(hx_engine_args args);

/* A fixed random text, and the logits that have come back for it. */
typedef struct toy_text {
    int32_t tokens[TOY_MAX_TOKENS];
    float logits[TOY_MAX_TOKENS][TOY_VOCABULARY];
    int64_t rows;
} toy_text;

/* The caller frees it. */
toy_text *toy_text_new(uint64_t seed);

/* The next `count` tokens of a text, asking for all their logits. */
hx_feed toy_feed(const hx_engine *engine, int64_t sequence, toy_text *text, int64_t count);

/* Fails the test unless both have the same finite logits, bit for bit. */
void toy_assert_same_logits(const toy_text *a, const toy_text *b);

#endif
