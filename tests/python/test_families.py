"""What is particular to the families other than Llama's, beyond test_logits.py."""

import json

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import float_tensors, rewrite
from gguf_files import tensors_of
from safetensors.torch import load_file, save_file
from test_logits import TOLERANCE
from test_quantized_accuracy import assert_as_accurate, quantize
from tiny_models import hexpert_logits, row_errors

IDS = np.random.default_rng(0).integers(2, tiny_models.VOCABULARY, 700).tolist()
JUNK = np.ones((4, 32), np.float32)


@pytest.fixture(scope="module")
def converted(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory)


@pytest.fixture
def logits(hexpert, tmp_path):
    def run(path, *options, count=24):
        return hexpert_logits(hexpert, path, IDS[:count], tmp_path / "logits.npy", *options)

    return run


@pytest.fixture
def reconvert(hexpert, converted, tmp_path):
    """Converts a tiny model's checkpoint after a change to its tensors or its config."""

    def run(name, change_tensors=dict, change_config=dict, status=0):
        source = converted(name).parent
        tensors = change_tensors(load_file(source / "model.safetensors"))
        save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / "model.safetensors")
        config = change_config(json.loads((source / "config.json").read_text()))
        (tmp_path / "config.json").write_text(json.dumps(config))
        tiny_models.make_tokenizer().save_pretrained(tmp_path)
        path = tmp_path / "out.gguf"
        result = hexpert("convert", tmp_path, path, "--quant", "f32", status=status)
        return result.stderr if status else path

    return run


# ---- Latent attention ----


@pytest.fixture(scope="module")
def dense_latent(hexpert, tmp_path_factory):
    """Without experts, so that no token of a long text can be near a tie."""
    folder = tmp_path_factory.mktemp("latent")
    model = tiny_models.build("deepseek-v3", folder, first_k_dense_replace=2)
    hexpert("convert", folder, folder / "f32.gguf", "--quant", "f32")
    return folder / "f32.gguf", model


def in_the_old_layout(path, target, model, keep_new=False):
    config, tensors = model.config, {}
    for index, layer in enumerate(model.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.data.numpy()
        if not keep_new:
            tensors |= {f"blk.{index}.attn_{part}_b.weight": None for part in "kv"}
    keys = {
        "deepseek2.attention.head_count_kv": config.num_attention_heads,
        "deepseek2.attention.key_length": config.qk_head_dim,
        "deepseek2.attention.value_length": config.v_head_dim,
        "deepseek2.attention.key_length_mla": None,
        "deepseek2.attention.value_length_mla": None,
    }
    return rewrite(path, target, keys, tensors)


@pytest.mark.slow
def test_long_prefill_expands_the_cache(dense_latent, logits):
    path, model = dense_latent
    absorbed, expanded = (logits(path, "--batch", batch, count=700) for batch in (100, 370))
    assert not np.array_equal(absorbed[:370], expanded[:370])
    assert not np.array_equal(absorbed[370:], expanded[370:])
    assert row_errors(expanded, tiny_models.logits_of(model, IDS)).max() < TOLERANCE


@pytest.mark.parametrize(("count", "keep_new"), [(24, False), (400, False), (24, True)])
def test_both_layouts_give_the_same_logits(dense_latent, logits, tmp_path, count, keep_new):
    path, model = dense_latent
    old = in_the_old_layout(path, tmp_path / "old.gguf", model, keep_new)
    assert np.array_equal(logits(old, count=count), logits(path, count=count))


def test_the_old_layout_is_as_accurate_when_quantized(hexpert, llama_cpp, dense_latent, tmp_path):
    old = in_the_old_layout(dense_latent[0], tmp_path / "old.gguf", dense_latent[1])
    path = quantize(llama_cpp, old, tmp_path / "model.gguf", "Q4_K_M")
    assert tensors_of(path)["blk.0.attn_kv_b.weight"].tensor_type.name == "Q4_K"
    assert_as_accurate(hexpert, llama_cpp, path, IDS[:400])


@pytest.mark.parametrize("count", [24, 400])
@pytest.mark.slow
def test_a_quantized_latent_cache_stays_close(dense_latent, logits, count):
    path, model = dense_latent
    expected = tiny_models.logits_of(model, IDS[:count])
    errors = row_errors(logits(path, "--kv", "q8_0", count=count), expected)
    assert np.median(errors) > 0.0005 and errors.max() < 0.03


def test_mistral3_keys_as_others_write_them(hexpert, converted, logits, tmp_path):
    path, prefix = converted("mistral3"), "mistral3.rope.scaling"
    keys = {f"{prefix}.attn_factor": None, f"{prefix}.yarn_log_multiplier": 0.6}
    llama_cpps = rewrite(path, tmp_path / "m.gguf", keys)
    assert row_errors(logits(llama_cpps), logits(path)).max() < 1e-3
    for key, value in [(f"{prefix}_beta", 0.1), (f"{prefix}.type", "none")]:
        other = rewrite(path, tmp_path / "other.gguf", {key: value})
        refusal = hexpert("logits", other, "--ids", "2", "-o", tmp_path / "l.npy", status=1).stderr
        assert key.removeprefix("mistral3.") in refusal


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4moe", "minimax-m2"])
def test_a_file_may_leave_the_sigmoid_unstated(converted, logits, tmp_path, name):
    path, prefix = converted(name), name.replace("deepseek-v3", "deepseek2")
    unstated = rewrite(path, tmp_path / "m.gguf", {f"{prefix}.expert_gating_func": None})
    assert np.array_equal(logits(unstated), logits(path))


@pytest.mark.parametrize(
    ("prefix", "settings"),
    [
        ("Glm4MoeLite", tiny_models.LATENT | {"q_lora_rank": 256, "rope_scaling": None}),
        ("Glm4Moe", tiny_models.MODELS["glm4moe"][1] | {"use_qk_norm": False, "n_group": 2}),
        ("Gemma4Unified", tiny_models.GEMMA | {"attention_k_eq_v": True}),
    ],
)
def test_relatives_are_converted(hexpert, logits, tmp_path, monkeypatch, prefix, settings):
    monkeypatch.setitem(tiny_models.MODELS, prefix, (prefix, settings))
    model = tiny_models.build(prefix, tmp_path)
    hexpert("convert", tmp_path, tmp_path / "m.gguf", "--quant", "f32")
    errors = row_errors(logits(tmp_path / "m.gguf"), tiny_models.logits_of(model, IDS[:24]))
    tiny_models.assert_mostly_under(errors, TOLERANCE)


# ---- Other ways to write the same model ----


def test_gate_and_up_may_be_fused_or_apart(converted, logits, tmp_path):
    path, changes = converted("gemma4-moe"), {}
    for name, values in float_tensors(path).items():
        if "gate_up" in name:
            gate, up = (half.copy() for half in np.split(values, 2, axis=1))
            changes |= {name: None, name.replace("_up", ""): gate, name.replace("gate_", ""): up}
    assert len(changes) == 9
    assert np.array_equal(logits(rewrite(path, tmp_path / "m.gguf", tensors=changes)), logits(path))


def with_packed_projections(path, target):
    """As early files of Qwen3-Next have them, which is as its checkpoint does."""
    checkpoint, changes = load_file(path.parent / "model.safetensors"), {}
    for layer in (0, 2):
        packed = checkpoint[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        changes[f"blk.{layer}.ssm_in.weight"] = packed.numpy()
        changes |= {f"blk.{layer}.attn_{part}.weight": None for part in ("qkv", "gate")}
    return rewrite(path, target, tensors=changes)


def test_projections_may_be_packed_or_apart(converted, logits, tmp_path):
    path = converted("qwen3next")
    assert np.array_equal(logits(with_packed_projections(path, tmp_path / "m.gguf")), logits(path))


def test_packed_projections_are_as_accurate_when_quantized(hexpert, llama_cpp, converted, tmp_path):
    packed = with_packed_projections(converted("qwen3next"), tmp_path / "packed.gguf")
    path = quantize(llama_cpp, packed, tmp_path / "model.gguf", "Q4_K_M")
    assert tensors_of(path)["blk.0.ssm_in.weight"].tensor_type.name == "Q4_K"
    assert_as_accurate(hexpert, llama_cpp, path, IDS[:400])


def test_a_file_may_hold_what_text_does_not_use(converted, logits, tmp_path):
    path = converted("qwen35")
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    names = ["blk.3.nextn.eh_proj", "blk.3.attn_q", "v.blk.0.attn_q", "mm.0", "mtp.fc"]
    larger = rewrite(path, tmp_path / "m.gguf", keys, {f"{name}.weight": JUNK for name in names})
    assert np.array_equal(logits(larger), logits(path))


def test_layers_that_share_a_kv_cache_may_hold_keys_and_values(converted, logits, tmp_path):
    path = converted("gemma4")
    unused = {f"blk.3.attn_{name}.weight": JUNK for name in ("k", "v", "k_norm")}
    assert np.array_equal(logits(rewrite(path, tmp_path / "m.gguf", tensors=unused)), logits(path))


@pytest.mark.parametrize(
    ("name", "prefix", "extras"),
    [
        ("qwen35moe", "model.language_model.", ["model.visual.merger.weight", "mtp.fc.weight"]),
        ("gemma4", "model.language_model.", ["model.audio_tower.x", "model.embed_vision.x"]),
        ("deepseek-v3", "language_model.model.", ["language_model.model.layers.2.enorm.weight"]),
    ],
)
def test_a_checkpoint_may_be_multimodal_or_have_mtp(converted, reconvert, name, prefix, extras):
    def nest(tensors):
        bare = {key.replace("language_model.", ""): values for key, values in tensors.items()}
        moved = {key.replace("model.", prefix, 1): values for key, values in bare.items()}
        return moved | {key: torch.ones(2) for key in extras}

    path = reconvert(name, nest, lambda config: {"model_type": "outer", "text_config": config})
    ours, expected = float_tensors(path), float_tensors(converted(name))
    assert ours.keys() == expected.keys()
    assert all(np.array_equal(ours[key], expected[key]) for key in expected)


def test_a_gemma_config_may_name_its_global_heads(converted, reconvert):
    def older(config):
        config.pop("per_layer_config", None)
        return config | {"global_head_dim": 128, "num_global_key_value_heads": 1}

    ours, expected = reconvert("gemma4-moe", change_config=older), converted("gemma4-moe")
    assert float_tensors(ours).keys() == float_tensors(expected).keys()


def test_mxfp4_experts_are_repacked_without_loss(reconvert, logits, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    decoded = {}

    def pack(tensors):
        random = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(key).shape
            shape, options = (experts, rows, columns // 32), {"dtype": torch.uint8}
            blocks = torch.randint(256, (*shape, 16), generator=random, **options)
            scales = torch.randint(119, 123, shape, generator=random, **options)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    packed = reconvert("gpt-oss", pack, lambda config: config | quantized).rename(tmp_path / "p")
    plain = reconvert(
        "gpt-oss", lambda tensors: tensors | {k: v.contiguous() for k, v in decoded.items()}
    )
    kinds = [tensor.tensor_type for tensor in tensors_of(packed).values()]
    assert kinds.count(gguf.GGMLQuantizationType.MXFP4) == 6
    ours, expected = float_tensors(packed), float_tensors(plain)
    assert all(np.array_equal(ours[key], expected[key]) for key in expected)
    errors = row_errors(logits(packed), logits(plain))
    tiny_models.assert_mostly_under(errors, 0.03)  # of 8-bit activations


# ---- Refusals ----


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v3", "attention.kv_lora_rank", 128),
        ("deepseek-v3", "attention.kv_lora_rank", 1024),
        ("deepseek-v3", "attention.q_lora_rank", 128),
        ("deepseek-v3", "attention.key_length_mla", 100),
        ("deepseek-v3", "attention.temperature_scale", 0.1),
        ("deepseek-v3", "rope.dimension_count", 128),
        ("deepseek-v3", "expert_gating_func", 3),
        ("deepseek-v3", "expert_group_count", 5),
        ("deepseek-v3", "expert_group_used_count", 5),
        ("deepseek-v3", "expert_shared_count", 1),
        ("qwen3next", "ssm.v_head_reordered", True),
        ("qwen35moe", "ssm.conv_kernel", 5),
        ("qwen35moe", "ssm.group_count", 3),
        ("qwen35moe", "ssm.state_size", 24),
        ("qwen35moe", "ssm.inner_size", 512),
        ("qwen35moe", "nextn_predict_layers", 3),
        ("gpt-oss", "attention.sliding_window", 0),
        ("gemma4", "attention.sliding_window_pattern", [True, False]),
        ("gemma4", "attention.shared_kv_layers", 3),
        ("gemma4", "attention.key_length_swa", 60),
        ("gemma4", "embedding_length_per_layer_input", 32),
    ],
)
def test_a_wrong_key_is_named(hexpert, converted, tmp_path, name, key, value):
    architecture = "deepseek2" if name == "deepseek-v3" else name
    path = rewrite(converted(name), tmp_path / "bad.gguf", {f"{architecture}.{key}": value})
    assert key in hexpert("info", path, status=1).stderr


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v3", "rope_interleave", False),
        ("qwen3next", "mlp_only_layers", [1]),
        ("deepseek-v3", "quantization_config", {"quant_method": "awq"}),
        ("qwen35", "linear_value_head_dim", 64),
        ("qwen35", "layer_types", ["linear_attention", "full_attention", "full_attention"]),
        ("gpt-oss", "swiglu_limit", 5),
        ("gemma4", "use_bidirectional_attention", "all"),
    ],
)
def test_a_setting_is_refused_by_name(reconvert, name, key, value):
    assert key in reconvert(name, change_config=lambda config: config | {key: value}, status=1)


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("llama", {"head_dim": 100}, "attention.key_length"),
        ("llama", {"rms_norm_eps": 2.0}, "attention.layer_norm_rms_epsilon"),
        ("deepseek-v3", {"n_group": 5}, "expert_group_count"),
        ("deepseek-v3", {"topk_group": 1, "num_experts_per_tok": 4}, "expert_group_used_count"),
        ("deepseek-v3", {"v_head_dim": 60}, "attention.value_length_mla"),
        ("qwen35", {"linear_conv_kernel_dim": 5}, "ssm.conv_kernel"),
        ("gpt-oss", {"sliding_window": 2**25}, "attention.sliding_window"),
        ("gemma4", {"num_kv_shared_layers": 3}, "attention.shared_kv_layers"),
    ],
)
def test_what_the_loader_would_refuse_is_not_converted(reconvert, name, changes, key):
    assert key in reconvert(name, change_config=lambda config: config | changes, status=1)
