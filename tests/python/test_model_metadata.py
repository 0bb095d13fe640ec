"""Model files as other programs write them, and files whose keys and tensors disagree."""

import numpy as np
import pytest
import tiny_models
from gguf_edit import float_tensors, rewrite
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


def test_experts_may_each_have_their_own_tensor(converted, logits):
    changes = {}
    for name, values in float_tensors(converted("mixtral")).items():
        if "_exps" in name:
            changes[name] = None
            for index in reversed(range(len(values))):
                changes[name.replace("_exps", f".{index}")] = values[index]
    assert len(changes) == 2 * 3 * 5
    assert np.array_equal(logits("mixtral", tensors=changes), logits("mixtral"))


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


def test_the_vocabulary_must_match_the_embedding(hexpert, converted, tmp_path):
    table = {"token_embd.weight": np.ones((300, 256), np.float32)}
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", {"llama.vocab_size": None}, table)
    assert "tokenizer.ggml.tokens has 320" in refusal(hexpert, path)


def test_an_unknown_architecture_gets_the_list(hexpert, converted, tmp_path):
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", {"general.architecture": "mamba"})
    message = refusal(hexpert, path)
    assert '"mamba"' in message
    assert "llama qwen2 qwen3 qwen3moe granitemoe" in message


def test_damaged_weights_give_an_error_and_no_text(hexpert, converted, tmp_path):
    norm = {"output_norm.weight": np.full(256, np.nan, np.float32)}
    path = rewrite(converted("llama"), tmp_path / "bad.gguf", tensors=norm)
    for arguments in [("complete", path, "-p", "a"), ("perplexity", path, "-f", __file__)]:
        result = hexpert(*arguments, status=1)
        assert "not numbers" in result.stderr
        assert result.stdout == ""
