/* DFAs that do arithmetic on a number's digits. They expect a well-formed decimal with no exponent.
 */
#ifndef HX_GRAMMAR_NUMBERS_H
#define HX_GRAMMAR_NUMBERS_H

#include "grammar/dfa.h"

enum { HX_BELOW = 1, HX_EQUAL = 2, HX_ABOVE = 4 };
enum { HX_MAX_DIVISOR = 10000 };

/* Such a decimal, which reads back as the number. */
hx_str hx_number_in_full(hx_heap *h, hx_value number);

/* Matches the numbers that stand to `bound` in one of the `relations`. */
const hx_dfa *hx_numbers_compared(hx_heap *h, hx_value bound, int relations);

/* NULL unless the divisor, read without its point, is from 1 to HX_MAX_DIVISOR. */
const hx_dfa *hx_numbers_divisible(hx_heap *h, hx_value divisor);

#endif
