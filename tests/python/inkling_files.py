"""Writes a transformers model of Inkling 2 as llama.cpp does, without hexpert's converter."""

import re

import gguf
import numpy as np
from gguf_edit import finish

OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "token_embd",
    "model.embed_tokens.embed_norm.weight": "token_embd_norm",
    "model.final_input.query": "output_res_query",
    "model.norm.weight": "output_norm",
    "lm_head.weight": "output",
}
IN_LAYERS = {
    "attention_input.query": "attn_res_query",
    "input_layernorm.weight": "attn_norm",
    "self_attn.q_proj.norm.scale": "attn_q_clip",
    "self_attn.o_proj.gate_proj.weight": "attn_gate",
    "self_attn.o_proj.linear.weight": "attn_output",
    "self_attn.sink_proj.weight": "attn_sink_proj",
    "self_attn.relative_position_bias.proj": "attn_rel_bias",
    "self_attn.relative_position_bias.linear.weight": "attn_rel",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip",
    "post_attention_convolution.conv1d.weight": "attn_post_conv",
    "mlp_input.query": "ffn_res_query",
    "post_attention_layernorm.weight": "ffn_norm",
    "mlp.gate.weight": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "post_mlp_convolution.conv1d.weight": "ffn_post_conv",
}
for x in "qkv":
    IN_LAYERS[f"{x}_input_layernorm.weight"] = f"attn_{x}_inp_norm"
    IN_LAYERS[f"self_attn.{x}_proj.linear.weight"] = f"attn_{x}"
for x in "kv":
    IN_LAYERS[f"self_attn.{x}_proj.sconv.conv1d.weight"] = f"attn_{x}_conv"
    IN_LAYERS[f"self_attn.{x}_proj.sconv.static_weight"] = f"attn_{x}_conv"
    IN_LAYERS[f"self_attn.{x}_proj.sconv.weight_proj.weight"] = f"attn_{x}_conv_proj"
for x, gate in [("q", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn")]:
    for matrix, role in [("down", "down"), ("forget_gate", "forget"), ("message_gate", "gain")]:
        IN_LAYERS[f"{x}_message_gate.{matrix}_proj.weight"] = f"loop_{gate}_ctrl_{role}"


def rearranged(name, values):
    """A channel's taps lie side by side, the oldest token's first, as do a distance's weights."""
    if name.endswith("conv1d.weight"):
        return values[:, 0]
    if name.endswith("static_weight"):
        return values[::-1].T
    return values.T if name.endswith("position_bias.proj") else values


def tensors_of(model):
    config = model.config
    for name, tensor in model.state_dict().items():
        values = rearranged(name, tensor.numpy())
        if in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            ending = "bias" if name.endswith("_bias") else "weight"
            yield f"blk.{in_layer[1]}.{IN_LAYERS[in_layer[2]]}.{ending}", values
        elif name == "model.message_input.query":
            for layer, queries in enumerate(values, config.loop_layer_index_start):
                yield f"blk.{layer}.loop_msg_query.weight", queries
        else:
            padding = config.vocab_size - len(values) if name == "lm_head.weight" else 0
            padded = np.concatenate([values, np.zeros((padding, *values.shape[1:]), np.float32)])
            yield f"{OUTSIDE_LAYERS[name]}.weight", padded


def keys_of(config):
    layers = config.num_hidden_layers
    keys = {
        "block_count": layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.moe_intermediate_size,
        "vocab_size": config.vocab_size,
        "vocab_size_unpadded": config.unpadded_vocab_size,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.dimension_count": 0,
        "attention.head_count": [config.num_attention_heads] * layers,
        "attention.head_count_kv": [config.num_key_value_heads] * layers,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.key_length_swa": config.swa_head_dim,
        "attention.value_length_swa": config.swa_head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window_size,
        "attention.sliding_window_pattern": [kind != "hybrid" for kind in config.layer_types],
        "attention.relative_length": config.d_rel,
        "attention.relative_extent": config.rel_extent,
        "attention.qk_clip": config.qk_l2_clip_threshold,
        "attention.relative_clip": config.rel_l2_clip_threshold,
        "attention.log_scale_floor": config.log_scaling_n_floor,
        "attention.log_scale_alpha": config.log_scaling_alpha,
        "shortconv.l_cache": config.conv_kernel_size,
        "attn_res.block_size": config.n_layers_per_attn_res_block,
        "activation.situ_beta": config.mlp_gate_softcap,
        "activation.situ_linear_beta": config.mlp_up_softcap,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": config.route_scale,
    }
    if hasattr(config, "loop_num_passes"):
        keys["loop.start"] = config.loop_layer_index_start
        keys["loop.end"] = config.loop_layer_index_end
        keys["loop.count"] = config.loop_num_passes
        keys["loop.gate_rank"] = config.loop_gate_rank
    return keys


def write(model, path):
    architecture = model.config.model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path, architecture)
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in keys_of(model.config).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    for name, values in tensors_of(model):
        writer.add_tensor(name, np.ascontiguousarray(values))
    finish(writer)
    return path
