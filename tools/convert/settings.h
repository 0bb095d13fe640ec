/* Reads the settings of a config.json. The getters keep the first failure in `status` and go on
 * with a harmless value, so that a family's settings read as a plain list. */
#ifndef HX_CONVERT_SETTINGS_H
#define HX_CONVERT_SETTINGS_H

#include "convert/blueprint.h"
#include "convert/folder.h"

typedef struct hx_settings {
    const json_t *object;
    hx_status *status;
} hx_settings;

#define HX_REFUSE(from, kind, ...)                                                                 \
    (*(from).status = *(from).status == HX_OK ? HX_FAIL((kind), __VA_ARGS__) : *(from).status)

void hx_refuse_if(hx_settings from, bool condition, const char *what);

/* NULL if it is left out or None, which both mean the default. */
const json_t *hx_setting(hx_settings from, const char *key);
bool hx_setting_is_zero(hx_settings from, const char *key);

/* The name under which a setting stands: `alias` only if that alone is there. */
const char *hx_setting_name(hx_settings from, const char *key, const char *alias);

/* A `fallback` may be HX_REQUIRED. */
hx_settings hx_setting_group(hx_settings from, const char *key);
int64_t hx_setting_count(hx_settings from, const char *key, int64_t fallback, int64_t limit);
int64_t hx_setting_count_or_zero(hx_settings from, const char *key, int64_t fallback,
                                 int64_t limit);
double hx_setting_positive(hx_settings from, const char *key, double fallback);
bool hx_setting_flag(hx_settings from, const char *key, bool fallback);
const char *hx_setting_text(hx_settings from, const char *key, const char *fallback);

/* ---- Groups of settings that several families have ------------------------------------------ */

/* What a family can do beyond plain, linear and YaRN positions on whole heads. */
typedef struct hx_rope_options {
    double rotary_share; /* the default partial_rotary_factor; 0 if it must be 1 */
    bool has_score_gain; /* YaRN scales whole scores by mscale_all_dim */
} hx_rope_options;

void hx_read_rope_settings(hx_settings config, hx_blueprint *model, hx_rope_options options);
void hx_read_expert_settings(hx_settings config, hx_blueprint *model);
void hx_read_attention_bias(hx_settings config, hx_blueprint *model, bool fallback);
void hx_require_silu(hx_settings config);

/* Qwen's files have experts in every layer, and weights that sum to 1. */
void hx_require_qwen_routing(hx_settings config, bool renormalizes_by_default);

/* The fixed interval at which layer_types has full attention, with `other` in between. */
int64_t hx_read_layer_types(hx_settings config, int64_t layers, const char *other, int64_t fallback,
                            bool ends_in_full);

#endif
