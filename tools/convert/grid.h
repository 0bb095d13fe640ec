/* The search behind the quantizers: which evenly spaced grid lies closest to a group of weights. */
#ifndef HX_CONVERT_GRID_H
#define HX_CONVERT_GRID_H

enum { HX_MAX_GROUP_VALUES = 32 };

/* A code stands for step * code + origin. */
typedef struct hx_grid {
    float step;
    float origin;
} hx_grid;

typedef struct hx_group {
    const float *values;
    int count; /* 16 or 32 */
    float lowest_code;
    float highest_code;
    float weights[HX_MAX_GROUP_VALUES]; /* what each value's squared error counts for */
    float weight_sum;
    float mean; /* weighted */
    float min;  /* this and `max` count zero as one of the values */
    float max;
} hx_group;

hx_group hx_group_of(const float *values, int count, int lowest_code, int highest_code);

/* The best grid through zero, for codes of both signs. Its step may be negative. */
hx_grid hx_fit_centred_grid(const hx_group *group);

/* The best grid with an origin of at most zero, for codes from zero up. */
hx_grid hx_fit_shifted_grid(const hx_group *group);

float hx_grid_error(const hx_group *group, hx_grid grid);

/* The nearest code to each value, counted from the lowest. */
void hx_grid_codes(const hx_group *group, hx_grid grid, unsigned char *codes);

#endif
