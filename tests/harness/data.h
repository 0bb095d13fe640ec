/* Seeded test data. */
#ifndef HX_HARNESS_DATA_H
#define HX_HARNESS_DATA_H

#include "format/format.h"

typedef struct hx_dice {
    uint64_t key;
    uint64_t rolls;
} hx_dice;

uint64_t hx_roll(hx_dice *dice);
int64_t hx_roll_below(hx_dice *dice, int64_t limit);
double hx_roll_between(hx_dice *dice, double low, double high);

/* Bell-shaped, with mean 0 and variance 1, and under 3.5 in size. */
double hx_roll_normal(hx_dice *dice);

#define HX_PICK(dice, array) ((array)[hx_roll_below((dice), (int64_t)HX_COUNT_OF(array))])
#define HX_CYCLE(array, index) ((array)[(size_t)(index) % HX_COUNT_OF(array)])

extern const hx_type hx_float_types[3];
extern const hx_type hx_cache_types[4];

/* Normal values of the given spread, in a float or cacheable type. */
void hx_fill_normal(hx_dice *dice, hx_type type, void *row, int64_t count, double spread);

/* Weights of about the given spread, in any type. Every bit of their codes is random. */
void hx_fill_weights(hx_dice *dice, hx_type type, void *row, int64_t count, double spread);

/* The numbers from 0 to count - 1, in random order. */
void hx_fill_shuffled(hx_dice *dice, int32_t *numbers, int64_t count);

/* The most that rounding to a float type changes a value, relative to it. */
double hx_rounding_of(hx_type type);

/* Zeroed host memory. Ends the program if there is none. */
void *hx_must_allocate(size_t bytes);

/* Ends the program, with the library's message, unless `status` is HX_OK. */
void hx_must(hx_status status);

#endif
