"""Model files as other programs write them, and files whose keys and tensors disagree."""

import re

import gguf
import numpy as np
import pytest
import tiny_models
from gguf_edit import float_tensors, rewrite
from llama_logits import llama_logits
from tiny_models import hexpert_logits, row_errors

IDS = list(range(5, 75))


@pytest.fixture(scope="module")
def converted(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory)


@pytest.fixture
def logits(hexpert, converted, tmp_path):
    def run(name, keys=None, tensors=None):
        path = rewrite(converted(name), tmp_path / "edited.gguf", keys, tensors)
        return hexpert_logits(hexpert, path, IDS, tmp_path / "logits.npy")

    return run


def with_a_tensor_for_each_expert(path):
    changes = {}
    for name, values in float_tensors(path).items():
        if "_exps" in name:
            changes[name] = None
            for index in reversed(range(len(values))):
                changes[name.replace("_exps", f".{index}")] = values[index]
    return changes


def test_experts_may_each_have_their_own_tensor(converted, logits):
    changes = with_a_tensor_for_each_expert(converted("mixtral"))
    assert len(changes) == 2 * 3 * 5
    assert np.array_equal(logits("mixtral", tensors=changes), logits("mixtral"))


def test_experts_with_their_own_tensors_all_count_towards_a_cap(hexpert, converted, tmp_path):
    """They are copied to RAM, where of stacked ones a layer's would do."""

    def least_ram(path):
        refusal = hexpert("info", path, "--device", "cpu", "--ram", "1M", status=1).stderr
        return int(re.search(r"needs (\d+) MiB more", refusal)[1]) << 20

    stacked = converted("mixtral")
    changes = with_a_tensor_for_each_expert(stacked)
    layer_bytes = sum(values.nbytes for values in changes.values() if values is not None) // 2
    apart = rewrite(stacked, tmp_path / "apart.gguf", tensors=changes)
    assert layer_bytes > 1 << 20
    assert abs(least_ram(apart) - least_ram(stacked) - layer_bytes) < 1 << 20


def test_old_and_per_layer_keys_mean_the_same(logits):
    keys = {
        "llama.rope.scaling.type": None,
        "llama.rope.scaling.factor": None,
        "llama.rope.scale_linear": 4.0,
        "llama.rope.dimension_count": None,
        "llama.vocab_size": None,
        "llama.expert_count": 0,
        "llama.attention.head_count_kv": [2, 2],
        "llama.feed_forward_length": [512, 512],
    }
    assert np.array_equal(logits("llama-biases", keys), logits("llama-biases"))


def test_feed_forward_biases_apply(logits, tmp_path):
    model = tiny_models.build("llama", tmp_path / "biased", mlp_bias=True)
    tensors = {"token_embd.weight": model.model.embed_tokens.weight.data.numpy()}
    plain = tiny_models.build("llama", tmp_path / "plain")
    model.load_state_dict(plain.state_dict(), strict=False)
    for index, layer in enumerate(model.model.layers):
        for part in ("gate", "up", "down"):
            bias = getattr(layer.mlp, f"{part}_proj").bias
            tensors[f"blk.{index}.ffn_{part}.bias"] = bias.data.numpy()
    expected = tiny_models.logits_of(model, IDS)
    assert row_errors(logits("llama", tensors=tensors), expected).max() < 1e-3


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"yarn_attn_factor": 1.3}, {"attention_factor": 1.3}),
        ({"attn_factor": 0.8}, {"attention_factor": 0.8 * (1 + 0.1 * np.log(4))}),
        ({"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}, {"beta_fast": 8.0, "beta_slow": 2.0}),
    ],
)
def test_yarn_keys_apply(logits, tmp_path, keys, settings):
    model = tiny_models.build("qwen2", tmp_path, rope_scaling={**tiny_models.YARN, **settings})
    actual = logits("qwen2", {f"qwen2.rope.scaling.{key}": value for key, value in keys.items()})
    assert row_errors(actual, tiny_models.logits_of(model, IDS)).max() < 1e-3


def test_expert_weights_may_be_left_unnormalized(logits, tmp_path):
    model = tiny_models.build("qwen3moe", tmp_path, norm_topk_prob=False)
    actual = logits("qwen3moe", {"qwen3moe.expert_weights_norm": False})
    tiny_models.assert_mostly_under(row_errors(actual, tiny_models.logits_of(model, IDS)), 1e-3)


def fused_qkv(path):
    """Q, K and V stacked in one matrix. Layers that share a KV cache get rows that go unused."""
    tensors = float_tensors(path)
    changes = {}
    for name, values in tensors.items():
        if ".attn_q." in name:
            names = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
            unused = np.full_like(values[: len(values) // 2], 9)
            parts = [tensors.get(part, unused) for part in names]
            changes |= dict.fromkeys(names) | {
                name.replace("attn_q", "attn_qkv"): np.concatenate(parts)
            }
    assert changes
    return changes


@pytest.mark.parametrize(
    "name",
    ["llama-biases", "qwen2", "qwen3", "qwen3moe", "granitemoe", "qwen35", "gpt-oss", "gemma4"],
)
def test_q_k_and_v_may_be_fused(converted, logits, name):
    fused = logits(name, tensors=fused_qkv(converted(name)))
    tiny_models.assert_mostly_under(row_errors(fused, logits(name)), 1e-3)


@pytest.mark.parametrize("name", ["qwen3moe", "gemma4"])
def test_llama_cpp_agrees_on_fused_qkv_and_a_missing_soft_cap(
    converted, logits, llama_cpp, tmp_path, name
):
    if name == "gemma4":
        loud = {"output_norm.weight": np.full(256, 20, np.float32)}
        ours = logits(name, {"gemma4.final_logit_softcapping": None}, loud)
        assert 25 < ours.max() <= 30
    else:
        ours = logits(name, tensors=fused_qkv(converted(name)))
    theirs = llama_logits(llama_cpp, tmp_path / "edited.gguf", IDS, len(IDS))
    tiny_models.assert_mostly_under(row_errors(ours, theirs), 5e-3)


def renamed_keys(path, old, new):
    fields = gguf.GGUFReader(path).fields
    own = {name: field.contents() for name, field in fields.items() if name.startswith(f"{old}.")}
    moved = {name.replace(old, new): value for name, value in own.items()}
    return dict.fromkeys(own) | moved | {"general.architecture": new}


def renamed_tensors(path, renames):
    changes = {}
    for old, new in renames.items():
        own = {name: values for name, values in float_tensors(path).items() if old in name}
        assert own, old
        changes |= dict.fromkeys(own) | {name.replace(old, new): own[name] for name in own}
    return changes


def as_ollama_writes(name, path):
    """The keys and tensors that differ, after its converter and its layer over llama.cpp."""
    picture = {"v.blk.0.attn_q.weight": np.ones((8, 8), np.float32)}
    if name == "qwen35moe":
        keys = {
            "qwen35moe.attention.head_count_kv": [0, 2, 0],
            "qwen35moe.feed_forward_length": 0,
            "qwen35moe.rope.dimension_sections": [3, 3, 2],
            "qwen35moe.rope.mrope_interleaved": True,
            "qwen35moe.ssm.v_head_reordered": True,
            "qwen35moe.norm_top_k_prob": True,
            "qwen35moe.vision.block_count": 1,
        }
        head = {"mtp.fc.weight": np.ones((256, 512), np.float32)}
        return keys, renamed_tensors(path, {"ssm_dt.bias": "ssm_dt"}) | picture | head
    if name == "gemma4-moe":
        renames = {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
        tower = {"model.vision_tower.std_bias": np.ones(8, np.float32)}
        return {}, renamed_tensors(path, renames) | picture | tower
    if name == "gpt-oss":
        keys = {
            "gptoss.rope.scaling.type": None,
            "gptoss.expert_feed_forward_length": None,
            "gptoss.feed_forward_length": 256,
        }
        renames = {
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        }
        return renamed_keys(path, "gpt-oss", "gptoss") | keys, renamed_tensors(path, renames)
    lengths = {
        "key_length": 128,
        "value_length": 64,
        "key_length_mla": 288,
        "value_length_mla": 256,
    }
    keys = {f"glm4moelite.attention.{key}": value for key, value in lengths.items()}
    return renamed_keys(path, "deepseek2", "glm4moelite") | keys, {}


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-moe", "gpt-oss", "deepseek-v3"])
def test_ollamas_layouts_give_the_same_logits(converted, logits, name):
    assert np.array_equal(logits(name, *as_ollama_writes(name, converted(name))), logits(name))


def test_notes_and_neutral_keys_change_nothing(logits):
    keys = {
        "quantize.imatrix.file": "imatrix.dat",
        "uploader.hadamard_fan": True,
        "llama.some.new_note": 3,
        "llama.attention.causal": True,
        "llama.attention.scale": 32**-0.5,
        "llama.attention.sliding_window": 4096,
        "llama.attn_logit_softcapping": 50.0,
        "llama.expert_weights_scale": 0.0,
        "llama.norm_top_k_prob": True,
        "llama.swiglu_clamp_exp": [0.0, 0.0],
    }
    assert np.array_equal(logits("llama", keys), logits("llama"))


def refusal(hexpert, path):
    result = hexpert("info", path, status=1)
    assert result.stdout == ""
    return result.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", None),
        ("block_count", 0),
        ("block_count", 1),
        ("block_count", 3),
        ("block_count", 2**31),
        ("block_count", "2"),
        ("context_length", 0),
        ("embedding_length", 512),
        ("embedding_length", -256),
        ("vocab_size", 319),
        ("attention.head_count", 0),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 3),
        ("attention.head_count_kv", 4),
        ("attention.head_count_kv", [2, 4]),
        ("attention.key_length", 60),
        ("attention.key_length", 128),
        ("attention.value_length", 32),
        ("attention.layer_norm_rms_epsilon", None),
        ("attention.layer_norm_rms_epsilon", -1e-5),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("expert_count", 0),
        ("expert_count", 16),
        ("expert_used_count", 0),
        ("expert_used_count", 9),
        ("expert_feed_forward_length", 512),
        ("rope.dimension_count", 63),
        ("rope.dimension_count", 128),
        ("rope.freq_base", 0.0),
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.factor", -2.0),
        ("rope.scaling.original_context_length", 0),
        ("rope.scaling.yarn_beta_fast", 0.5),
        # Other programs act on these.
        ("attention.causal", False),
        ("attention.scale", 0.5),
        ("expert_weights_scale", 2.5),
        ("final_logit_softcapping", 15.0),
        ("norm_top_k_prob", False),
        ("swiglu_clamp_exp", [0.0, 7.0]),
    ],
)
def test_a_wrong_key_is_named(hexpert, converted, tmp_path, key, value):
    path = rewrite(converted("qwen3moe"), tmp_path / "bad.gguf", {f"qwen3moe.{key}": value})
    assert key in refusal(hexpert, path)


@pytest.mark.parametrize(
    ("model", "name", "values"),
    [
        ("qwen3moe", "token_embd.weight", None),
        ("qwen3moe", "output_norm.weight", None),
        ("qwen3moe", "output.weight", np.ones((319, 256), np.float32)),
        ("qwen3moe", "blk.1.attn_k_norm.weight", None),
        ("qwen3moe", "blk.1.attn_norm.weight", np.ones(256, np.float16)),
        ("qwen3moe", "blk.1.attn_norm.weight", np.ones((2, 256), np.float32)),
        ("qwen3moe", "blk.0.ffn_up_exps.weight", np.ones((7, 256, 256), np.float32)),
        ("qwen3moe", "blk.0.ffn_up_shexp.weight", np.ones((256, 256), np.float32)),
        ("qwen2", "blk.0.attn_v.bias", np.ones(31, np.float32)),
        ("llama", "rope_freqs.weight", np.ones(8, np.float32)),
        ("llama", "rope_freqs.weight", np.zeros(16, np.float32)),
    ],
)
def test_a_wrong_tensor_is_named(hexpert, converted, tmp_path, model, name, values):
    path = rewrite(converted(model), tmp_path / "bad.gguf", tensors={name: values})
    assert name in refusal(hexpert, path)


def test_weights_that_need_a_transform_are_refused(hexpert, converted, tmp_path):
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", {"prism.hadamard.block_size": 128})
    assert "prism.hadamard.block_size" in refusal(hexpert, path)


def test_another_layout_of_ollamas_is_named_as_such(hexpert, converted, tmp_path):
    keys, tensors = as_ollama_writes("gpt-oss", converted("gpt-oss"))
    interleaved = {
        "blk.0.ffn_gate_up_exps.weight": np.ones((4, 512, 256), np.float32),
        "blk.0.ffn_gate_up_exps.bias": np.ones((4, 512), np.float32),
    } | {f"blk.0.ffn_{a}_exps.{b}": None for a in ("gate", "up") for b in ("weight", "bias")}
    path = rewrite(converted("gpt-oss"), tmp_path / "bad.gguf", keys, tensors | interleaved)
    message = refusal(hexpert, path)
    assert "ffn_gate_up_exps" in message
    assert "Ollama's layout" in message


def test_the_vocabulary_must_match_the_embedding(hexpert, converted, tmp_path):
    table = {"token_embd.weight": np.ones((300, 256), np.float32)}
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", {"llama.vocab_size": None}, table)
    assert "tokenizer.ggml.tokens has 320" in refusal(hexpert, path)


def test_an_unknown_architecture_gets_the_list(hexpert, converted, tmp_path):
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", {"general.architecture": "mamba"})
    message = refusal(hexpert, path)
    assert '"mamba"' in message
    assert "llama mistral3 qwen2 qwen3 qwen3moe granitemoe" in message


def test_damaged_weights_give_an_error_and_no_text(hexpert, converted, tmp_path):
    norm = {"output_norm.weight": np.full(256, np.nan, np.float32)}
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", tensors=norm)
    for arguments in [("complete", path, "-p", "a"), ("perplexity", path, "-f", __file__)]:
        result = hexpert(*arguments, status=1)
        assert "not numbers" in result.stderr
        assert result.stdout == ""
