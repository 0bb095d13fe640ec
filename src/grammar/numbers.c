#include "grammar/numbers.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHORT_FRACTION = 24, LONG_FRACTION = 340 };

typedef struct decimal {
    bool negative;
    int32_t whole, fraction; /* how many digits each part has */
    char digits[DBL_MAX_10_EXP + LONG_FRACTION + 8];
} decimal;

/* The shortest decimal that reads back as the number. */
static decimal decimal_of(hx_value number) {
    decimal d = {0};
    if (number.kind == HX_INTEGER) {
        snprintf(d.digits, sizeof d.digits, "%" PRId64, number.integer);
    }
    const double real = number.kind == HX_REAL ? fmax(fmin(number.real, DBL_MAX), -DBL_MAX) : 0;
    for (int places = 0; number.kind == HX_REAL && places <= SHORT_FRACTION; places++) {
        snprintf(d.digits, sizeof d.digits, "%.*f",
                 places < SHORT_FRACTION ? places : LONG_FRACTION, real == 0 ? 0 : real);
        if (strtod(d.digits, NULL) == real) {
            break;
        }
    }
    d.negative = d.digits[0] == '-';
    memmove(d.digits, d.digits + d.negative, strlen(d.digits + d.negative) + 1);
    d.whole = (int32_t)strcspn(d.digits, ".");
    char *point = d.digits + d.whole;
    if (*point) {
        d.fraction = (int32_t)strlen(point + 1);
        memmove(point, point + 1, (size_t)d.fraction + 1);
    }
    return d;
}

hx_str hx_number_in_full(hx_heap *h, hx_value number) {
    const decimal d = decimal_of(number);
    char text[sizeof d.digits + 2];
    snprintf(text, sizeof text, "%s%.*s%s%s", d.negative ? "-" : "", (int)d.whole, d.digits,
             d.fraction > 0 ? "." : "", d.digits + d.whole);
    return hx_str_own(h, text);
}

/* ---- Comparing ------------------------------------------------------------------------------ */

typedef struct comparison {
    int32_t negative, in_fraction;
    int32_t read;     /* digits, while their number matters */
    int32_t relation; /* of the magnitudes, by the digits so far */
} comparison;

static int whole_relation(const decimal *bound, comparison c) {
    return c.in_fraction || c.read == bound->whole ? c.relation
           : c.read < bound->whole                 ? HX_BELOW
                                                   : HX_ABOVE;
}

static comparison after_digit(const decimal *bound, comparison c, int digit) {
    const int32_t end = bound->whole + (c.in_fraction ? bound->fraction : 0);
    const int other = c.read < end ? bound->digits[c.read] : '0';
    if (!c.in_fraction && c.read >= end) {
        c.relation = HX_ABOVE;
    } else if (c.relation == HX_EQUAL && digit != other) {
        c.relation = digit < other ? HX_BELOW : HX_ABOVE;
    }
    c.read = c.in_fraction && c.relation != HX_EQUAL ? 0 : (int32_t)hx_min(c.read + 1, end);
    return c;
}

/* A negative zero counts as below zero, so the caller's syntax has to leave it out. */
static int final_relation(const decimal *bound, comparison c) {
    if (c.negative != bound->negative) {
        return c.negative ? HX_BELOW : HX_ABOVE;
    }
    int relation = whole_relation(bound, c);
    const char *rest = bound->digits + c.read;
    if (relation == HX_EQUAL && rest[strspn(rest, "0")]) {
        relation = HX_BELOW;
    }
    return c.negative && relation != HX_EQUAL ? relation ^ (HX_BELOW | HX_ABOVE) : relation;
}

const hx_dfa *hx_numbers_compared(hx_heap *h, hx_value bound, int relations) {
    /* Many decimals round to one double, so an open bound becomes the closed one beside it. So does
     * any bound past 64 bits, which was itself rounded. */
    const double real = hx_need_number(h, bound);
    const int side = relations & ~HX_EQUAL;
    const bool was_rounded = bound.kind == HX_REAL && fabs(real) >= 0x1p63;
    if ((side == HX_BELOW || side == HX_ABOVE) &&
        (was_rounded || (relations == side && fabs(real) < 0x1p52))) {
        bound = hx_real(nextafter(real, side == HX_BELOW ? -INFINITY : INFINITY));
        relations |= HX_EQUAL;
    }
    const decimal d = decimal_of(bound);
    hx_dfa_builder b = {.heap = h};
    hx_spend(h, 1000);
    hx_dfa_name(&b, &(comparison){.relation = HX_EQUAL}, sizeof(comparison));
    for (hx_entry key; hx_dfa_next(&b, &key);) {
        const comparison from = *(const comparison *)key.key;
        hx_dfa_accept_if(&b, final_relation(&d, from) & relations);
        if (b.states.count == 1) {
            const comparison to = {.negative = true, .relation = HX_EQUAL};
            hx_dfa_add_edge(&b, '-', '-', hx_dfa_name(&b, &to, sizeof to));
        }
        if (!from.in_fraction) {
            const comparison to = {from.negative, true, d.whole, whole_relation(&d, from)};
            hx_dfa_add_edge(&b, '.', '.', hx_dfa_name(&b, &to, sizeof to));
        }
        for (hx_char digit = '0'; digit <= '9'; digit++) {
            const comparison to = after_digit(&d, from, (int)digit);
            hx_dfa_add_edge(&b, digit, digit, hx_dfa_name(&b, &to, sizeof to));
        }
    }
    return hx_dfa_finish(&b);
}

/* ---- Dividing ------------------------------------------------------------------------------- */

typedef struct division {
    int32_t remainder;
    int32_t places; /* read after the point, or -1 before it */
} division;

const hx_dfa *hx_numbers_divisible(hx_heap *h, hx_value divisor) {
    const decimal d = decimal_of(divisor);
    const double scaled = strtod(d.digits, NULL);
    if (d.negative || scaled < 1 || scaled > HX_MAX_DIVISOR || d.fraction > SHORT_FRACTION) {
        return NULL;
    }
    const int32_t modulus = (int32_t)scaled;
    hx_dfa_builder b = {.heap = h};
    hx_dfa_name(&b, &(division){0, -1}, sizeof(division));
    for (hx_entry key; hx_dfa_next(&b, &key);) {
        const division from = *(const division *)key.key;
        int32_t padded = from.remainder;
        for (int64_t place = hx_max(from.places, 0); place < d.fraction; place++) {
            padded = padded * 10 % modulus;
        }
        hx_dfa_accept_if(&b, padded == 0);
        if (b.states.count == 1) {
            hx_dfa_add_edge(&b, '-', '-', 0);
        }
        if (from.places < 0) {
            const division to = {from.remainder, 0};
            hx_dfa_add_edge(&b, '.', '.', hx_dfa_name(&b, &to, sizeof to));
        }
        if (from.places == d.fraction) {
            hx_dfa_add_edge(&b, '0', '0', (int32_t)b.states.count - 1);
        }
        for (hx_char digit = '0'; from.places < d.fraction && digit <= '9'; digit++) {
            const division to = {(from.remainder * 10 + (int32_t)digit - '0') % modulus,
                                 from.places + (from.places >= 0)};
            hx_dfa_add_edge(&b, digit, digit, hx_dfa_name(&b, &to, sizeof to));
        }
    }
    return hx_dfa_finish(&b);
}
