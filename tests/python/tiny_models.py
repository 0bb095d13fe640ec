"""Tiny random transformers models, with every feature of their architecture switched on.

`build(name, folder)` writes one as a Hugging Face folder. Rows are multiples of 256 long, so that
every block format applies. Nothing here needs the network. PyTorch is imported only where it is
used, since `make test` runs without it.
"""

import copy
import functools
import os

import numpy as np
import tokenizers
import transformers

DEVICE = os.environ.get("HEXPERT_DEVICE", "cpu")
VOCABULARY = 320
CONTEXT = 512
BOS, EOS = "<|begin|>", "<|endoftext|>"
BOS_ID, EOS_ID = 0, 1

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-2,  # large enough to show in the logits
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-6,  # which transformers' norms of the latents have in any case
    "rope_scaling": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rms_norm_eps": 1e-6,  # llama.cpp uses it for the lengths of Q and K too
    "rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2]},
}
GATED_SHARED_EXPERT = {
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 512,
    "num_experts": 8,
    "num_experts_per_tok": 3,
}
STREAMS_AND_INDEXER = {
    "partial_rotary_factor": 0.25,
    "hc_lowrank": 64,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 6,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 68,  # a step within the first page is dense, and a later one sparse
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [3],
    "ple_embed_dim": 256,
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 5,
    "eos_token_id": [EOS_ID],
}
GEMMA = {
    "num_attention_heads": 4,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 5000.0,
        },
    },
}
INKLING = {
    "num_hidden_layers": 7,
    "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid"] * 2 + ["hybrid_sliding"],
    "n_layers_per_attn_res_block": 2,
    "unpadded_vocab_size": VOCABULARY,
    "num_attention_heads": 6,
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 2,
    "head_dim": 128,
    "swa_head_dim": 128,
    "sliding_window_size": 20,
    "rel_extent": 48,
    "log_scaling_n_floor": 32,
    "log_scaling_alpha": 0.3,
    "qk_l2_clip_threshold": 11.0,  # which about half of the heads reach
    "rel_l2_clip_threshold": 4.0,
    "final_logit_softcapping": 3.0,
    "intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
}
LOOP = {"loop_layer_index_start": 2, "loop_layer_index_end": 6, "loop_gate_rank": 32}

# name: (the prefix of transformers' classes, settings)
MODELS = {
    "llama": ("Llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": (
        "Llama",
        {"rope_scaling": LINEAR, "attention_bias": True, "head_dim": 64},
    ),
    "mistral3": (
        "Ministral3",
        {
            "head_dim": 64,
            "rope_parameters": {
                **YARN,
                "original_max_position_embeddings": 40,
                "mscale": 1.0,
                "mscale_all_dim": 0.6,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "mixtral": ("Mixtral", {**EXPERTS, "sliding_window": None}),
    "qwen2": ("Qwen2", {"rope_scaling": YARN, "num_key_value_heads": 1}),
    "qwen3": ("Qwen3", {"head_dim": 128, "num_attention_heads": 4, "tie_word_embeddings": True}),
    "qwen3moe": (
        "Qwen3Moe",
        {
            "rope_scaling": YARN,
            "head_dim": 64,
            "moe_intermediate_size": 256,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
        },
    ),
    "granitemoe": (
        "GraniteMoe",
        {
            **EXPERTS,
            "num_key_value_heads": 8,
            "tie_word_embeddings": True,
            "embedding_multiplier": 6.0,
            "attention_multiplier": 0.125,
            "residual_multiplier": 0.4,
            "logits_scaling": 3.0,
        },
    ),
    "deepseek-v2": (
        "DeepseekV2",
        {
            **LATENT,
            "q_lora_rank": None,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
        },
    ),
    "deepseek-v3": (
        "DeepseekV3",
        {**LATENT, "q_lora_rank": 256, "n_routed_experts": 12, "n_group": 4, "topk_group": 2},
    ),
    "glm4moe": (
        "Glm4Moe",
        {
            "head_dim": 64,
            "attention_bias": True,
            "use_qk_norm": True,
            "moe_intermediate_size": 256,
            "n_routed_experts": 12,
            "n_shared_experts": 2,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
        },
    ),
    "minimax-m2": ("MiniMaxM2", {**EXPERTS, "head_dim": 64, "rotary_dim": 32}),
    "qwen3next": ("Qwen3Next", {**DELTA_NET, **GATED_SHARED_EXPERT, "rope_scaling": YARN}),
    "qwen35": (
        "Qwen3_5",
        {**DELTA_NET, "linear_num_key_heads": 8, "tie_word_embeddings": True},
    ),
    "qwen35moe": ("Qwen3_5Moe", {**DELTA_NET, **GATED_SHARED_EXPERT}),
    "qwen4exp": ("Qwen4Exp", {**DELTA_NET, **GATED_SHARED_EXPERT, **STREAMS_AND_INDEXER, **NGRAMS}),
    "gpt-oss": (
        "GptOss",
        {
            **EXPERTS,
            "head_dim": 64,
            "sliding_window": 20,
            "rope_scaling": {**YARN, "truncate": False},
        },
    ),
    "gemma4": (
        "Gemma4",
        {
            **GEMMA,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "gemma4-moe": (
        "Gemma4",
        {
            **GEMMA,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "moe_intermediate_size": 96,
            "num_experts": 8,
            "top_k_experts": 3,
        },
    ),
    "inkling2-loop": ("Inkling2Loop", {**INKLING, **LOOP}),
}
# In the release that the tests use.
KNOWN_TO_LLAMA_CPP = [name for name in MODELS if name not in ("inkling2-loop", "qwen4exp")]

# llama.cpp ranks V2's groups as V3 does, and rounds the ends of gpt-oss's YaRN ramp. This base and
# original context put both ends on whole numbers.
WHOLE_RAMP = {"truncate": False, "rope_theta": 2.0**20, "original_max_position_embeddings": 201}
AS_LLAMA_CPP = {
    "deepseek-v2": {"topk_method": "greedy"},
    "gpt-oss": {"rope_scaling": YARN | WHOLE_RAMP},
}


def make_tokenizer():
    """Byte-level BPE with a few merges, which starts every text with BOS."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pairs = [(a, b) for a in "Ġtae" for b in "abcdefghilmnorst"]
    merges = pairs[: VOCABULARY - 258]
    spellings = [BOS, EOS, *sorted(byte_level.alphabet()), *(a + b for a, b in merges)]
    ids = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS
    )


def randomize(model, seed):
    """Gives every part a say in the logits: the usual start has unit norms and zero biases."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    stored = model.state_dict(keep_vars=True)
    buffers = [(name, values) for name, values in model.named_buffers() if name in stored]
    buffers = [(name, values) for name, values in buffers if values.is_floating_point()]
    for name, parameter in [*model.named_parameters(), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = start_of(model.config.model_type, name, noise)


def start_of(model_type, name, noise):
    is_zero_centred = model_type.startswith(("qwen3_5", "qwen3_next", "qwen4"))
    if is_zero_centred and "norm" in name and "linear_attn" not in name:
        return 0.2 * noise  # 1 is added
    if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        return (1 + 0.2 * noise) / 3  # its scores have no other scale
    if "norm" in name or name.endswith(("scale", "scalar")):
        return 1 + 0.2 * noise
    if name.endswith("A_log"):
        return noise - 2  # memories that last from a few tokens to a few dozen
    if name.endswith(("bias", "conv1d.weight", "static_weight", "position_bias.proj")):
        return 0.3 * noise
    if name.endswith(("sinks", "router.proj.weight")):
        return noise
    if model_type.startswith("deepseek") and name.endswith("embed_tokens.weight"):
        return noise  # or attention is nearly all of the stream, and the F16 cache alone costs 1e-3
    if model_type == "gpt_oss" and name.endswith("_proj"):
        return noise / (5 if "gate_up" in name else 200)  # some reach the clamp
    if model_type.startswith("inkling") and name.endswith(("embed_tokens.weight", "query")):
        return 0.5 * noise + 0.25  # mixes favour the embedding, or the F16 cache alone costs 1e-3
    if model_type.startswith("inkling") and name.endswith("_proj"):
        return noise / (6 if "gate_up" in name else 100)  # so that the caps show
    return noise / 16


def build(name, folder, **overrides):
    """Writes the model to `folder` in F32, and returns it."""
    prefix, settings = MODELS[name]
    settings = copy.deepcopy({**COMMON, **settings, **overrides})  # the config writes into it
    model_class = getattr(transformers, f"{prefix}ForCausalLM")
    model = model_class(model_class.config_class(**settings)).eval()
    randomize(model, seed=sum(name.encode()))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def converter(hexpert, tmp_path_factory, build=build):
    """A function from a model's name to its F32 GGUF file, which is made once."""

    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp(name)
        build(name, folder)
        hexpert("convert", folder, folder / "f32.gguf", "--quant", "f32")
        return folder / "f32.gguf"

    return convert


def logits_of(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def routing_margins(model, ids):
    """For each token, how close any router came to picking another expert, or any indexer
    another block."""
    import torch

    least = np.full(len(ids), np.inf)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function in (torch.topk, torch.Tensor.topk):
                picked = result[0].shape[-1]
                ranked = args[0].sort(descending=True)[0]
                if ranked.ndim == 3 and len(ranked) == 1 and picked < ranked.shape[-1]:
                    # An indexer's blocks, of which an early token sees too few to choose.
                    last, following = ranked[0, :, picked - 1], ranked[0, :, picked]
                    gaps = ((last - following) / ranked[0, :, 0]).nan_to_num(nan=1, posinf=1)
                    np.minimum(least, 4 * gaps.numpy(), out=least)
                # DeepSeek also ranks within groups, where a near tie changes no sum, and masks
                # some.
                if ranked.ndim == 2:
                    spread = ranked.nan_to_num(neginf=0).std(dim=1)
                    gaps = (ranked[:, picked - 1] - ranked[:, picked]) / spread
                    np.minimum(least, gaps.numpy(), out=least)
            return result

    with Watcher():
        logits_of(model, ids)
    return least


def clear_cut_ids(model, count, seed=0, fixed=None):
    """Random ids on which no router is near a tie, where rounding may rightly go either way.
    `fixed` gives the ids at some positions, where a tie changes an earlier one instead."""
    random = np.random.default_rng(seed)
    fixed = fixed or {}
    ids = random.integers(2, VOCABULARY, count)
    for _ in range(10 * count):
        ids[list(fixed)] = list(fixed.values())
        close = np.flatnonzero(routing_margins(model, ids) < 0.01)
        if len(close) == 0:
            return ids.tolist()
        close -= 2 * np.isin(close, list(fixed))
        ids[close] = random.integers(2, VOCABULARY, len(close))
    raise AssertionError("found no ids with clear-cut routing")


def hexpert_logits(hexpert, model_path, ids, output, *options):
    """Runs `hexpert logits` on the device that HEXPERT_DEVICE names."""
    listed = ",".join(map(str, ids))
    hexpert("logits", model_path, "--ids", listed, "-o", output, "--device", DEVICE, *options)
    return np.load(output)


def row_errors(actual, expected):
    """Each position's error, relative to the spread of its logits."""
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    assert np.isfinite(expected).all()
    difference = actual.astype(np.float64) - expected
    return np.sqrt((difference**2).mean(axis=-1)) / expected.std(axis=-1)


def assert_mostly_under(errors, limit, tail=1.5):
    """For rounding that rightly changes a few tokens' experts, and with them their logits. Half of
    the errors are under the limit, and nine in ten under `tail` times as much."""
    assert np.median(errors) < limit
    assert np.percentile(errors, 90) < tail * limit
