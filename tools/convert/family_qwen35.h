/* What Qwen4's family takes over from Qwen3.5's, beside its hx_family. */
#ifndef HX_CONVERT_FAMILY_QWEN35_H
#define HX_CONVERT_FAMILY_QWEN35_H

#include "convert/family.h"

void hx_read_qwen35_dense(hx_settings config, hx_blueprint *model);
void hx_read_qwen35_moe(hx_settings config, hx_blueprint *model);

// clang-format off
#define HX_QWEN35_MIXERS(query_heads, value_heads) \
    .heads = (query_heads), .key_length = 256, .full_interval = 4, \
    .delta_key_heads = 16, .delta_value_heads = (value_heads), .delta_head_size = 128, \
    .delta_taps = 4, .context = 262144, .rope_base = 1e7, .rotary_dim = 64, .norm_epsilon = 1e-6
// clang-format on

#endif
