"""What is particular to qwen4exp, beyond test_logits.py and test_heads.py."""

import json
import os
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import rewrite
from safetensors.torch import load_file, save_file
from test_logits import TOKENS, TOLERANCE, placed_logits
from tiny_models import EOS_ID, hexpert_logits, row_errors

# Checkpoints' names, and llama.cpp's.
NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "hyper_connection_mixer.": "output_hc_",
    "attn_hyper_connection.": "hc_attn_",
    "mlp_hyper_connection.": "hc_ffn_",
    "_hc_norm": "_norm",
    "input_mix_weight_": "",
    "block_inject_weight": "inject",
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.": "ple_",
    "self_attn.indexer": "indexer",
    "layernorm": "norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    "self_attn.": "attn_",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.": "ssm_",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in ("gate_up", "down")},
}
TABLE = "per_layer_token_embd.weight"
MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def cycle_key_heads(config, name, values):
    """llama.cpp has the value heads in the order in which their key heads cycle."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if name.endswith("ssm_out.weight"):
        return cycle_key_heads(config, "ssm_a", values.T).T
    first = 2 * keys * config.linear_key_head_dim if re.search("qkv|ssm_conv", name) else 0
    if not re.search(r"attn_qkv|attn_gate|ssm_(conv|a|beta|dt)", name):
        return values
    moved = values[first:].reshape(keys, heads // keys, -1).swapaxes(0, 1)
    return np.concatenate([values[:first], moved.reshape(values[first:].shape)])


def published_tensors(model):
    config, tensors = model.config, {}
    for name, parameter in model.named_parameters():
        name = name.removeprefix("model.").replace("layers.", "blk.")
        for old, new in NAMES.items():
            name = name.replace(old, new)
        name = re.sub(r"blk\.\d+\.(?=per_layer)", "", name)
        values = parameter.detach().numpy().squeeze()
        values = values + 1 if "norm" in name and "ssm_norm" not in name else values
        values = -np.exp(values) if name.endswith("ssm_a") else values
        if "index_qk" in name:
            q, values = np.split(values, [-config.indexer_head_dim])
            tensors[name.replace("index_qk", "q")], name = q, name.replace("index_qk", "k")
        tensors[name] = cycle_key_heads(config, name, values)
    return tensors


def merged(config, tensors):
    """Newer files merge some matrices, and some give a norm a row for each stream."""
    tensors = dict(tensors)
    for layer in range(config.num_hidden_layers):
        for whole, parts in MERGED.items():
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            if names[0] in tensors:
                tensors[f"blk.{layer}.{whole}.weight"] = np.vstack([tensors.pop(n) for n in names])
    return {
        name: values.reshape(config.hc_count, -1)
        if re.search("hc_.*norm|ple_norm", name)
        else values
        for name, values in tensors.items()
    }


def write_as_published(path, model, tensors, padding=0):
    """The table comes last, and is padded with that many rows, as a hole in the file."""
    config, ngrams = model.config, model.model.layers[2].ple.ple_embedding
    writer = gguf.GGUFWriter(path, "qwen4exp")
    counts = {
        "block_count": 3,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "full_attention_interval": 2,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "embedding_length_per_layer_input": ngrams.ngram_embedding.embedding_dim,
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": EOS_ID,
        "ple.image_token_id": 300,
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen4exp.{key}", count)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_array("qwen4exp.attention.compress_ratios", [0, config.indexer_compress_ratio, 0])
    writer.add_array("qwen4exp.ple.layers", [2])
    for key, values in [
        ("layer_multipliers", ngrams.layer_multipliers),
        ("head_offsets", ngrams.ngram_heads_offsets),
        ("head_vocab_sizes", ngrams.ngram_heads_vocab_sizes),
    ]:
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        writer.add_key_value(f"qwen4exp.ple.{key}", values.tolist(), *kinds)
    for name in sorted(tensors, key=lambda name: name == TABLE):
        writer.add_tensor(name, np.ascontiguousarray(tensors[name]))
    writer.tensors[0][TABLE].shape = len(tensors[TABLE]) + padding, tensors[TABLE].shape[1]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + padding * tensors[TABLE][0].nbytes)
    return path


@pytest.fixture(scope="module")
def case(hexpert, tmp_path_factory):
    """End tokens stand alone, in pairs, and on either side of a chunk's edge."""
    folder = tmp_path_factory.mktemp("qwen4exp")
    model = tiny_models.build("qwen4exp", folder)
    ends = dict.fromkeys([5, 20, 21, 36, 74], EOS_ID)
    ids = tiny_models.clear_cut_ids(model, TOKENS, fixed=ends)
    tensors = published_tensors(model)
    expected = tiny_models.logits_of(model, ids)

    def errors(path, *options):
        return row_errors(hexpert_logits(hexpert, path, ids, folder / "l.npy", *options), expected)

    path = write_as_published(folder / "published.gguf", model, tensors)
    return SimpleNamespace(
        folder=folder,
        model=model,
        tensors=tensors,
        path=path,
        ids=ids,
        expected=expected,
        errors=errors,
    )


@pytest.mark.parametrize("batch", [37, 1])
def test_files_as_llama_cpp_writes_them(case, tmp_path, batch):
    newer = merged(case.model.config, case.tensors)
    for path in case.path, write_as_published(tmp_path / "m.gguf", case.model, newer):
        assert case.errors(path, "--batch", batch).max() < TOLERANCE


def test_a_table_of_32_gib_takes_no_memory(hexpert, case, tmp_path):
    path = write_as_published(tmp_path / "m.gguf", case.model, case.tensors, padding=2**28)
    assert case.errors(path, "--ram", "1G").max() < TOLERANCE
    on_gpu = placed_logits(
        hexpert, SimpleNamespace(path=lambda _: path, ids=case.ids), None, 0, 2, 37
    )
    assert row_errors(on_gpu, case.expected).max() < TOLERANCE
    path.unlink()


def test_threads_share_the_look_up_of_n_grams(hexpert, case, tmp_path):
    """A step of all the tokens has several tasks' worth of rows, and the last task is not full."""
    one, three = (
        hexpert_logits(hexpert, case.path, case.ids, tmp_path / "l.npy", "-t", threads)
        for threads in (1, 3)
    )
    assert np.array_equal(one, three) and row_errors(three, case.expected).max() < TOLERANCE


def test_the_table_may_have_a_scale(case, tmp_path):
    scaled = {TABLE: 8 * case.tensors[TABLE], "per_layer_token_embd.scale": np.float32([1 / 8])}
    path = write_as_published(tmp_path / "m.gguf", case.model, case.tensors | scaled)
    assert case.errors(path).max() < TOLERANCE


def test_the_indexer_chooses_and_a_layer_may_go_without(case, tmp_path):
    keys = {"qwen4exp.attention.compress_ratios": [0, 0, 0]}
    errors = case.errors(rewrite(case.path, tmp_path / "m.gguf", keys))
    assert errors[:71].max() < TOLERANCE < np.median(errors[71:]) / 3


@pytest.mark.parametrize(("cache", "limit"), [("q8_0", 0.02), ("q4_0", 0.2)])
def test_blocks_are_found_in_every_kind_of_cache(case, cache, limit):
    assert np.median(case.errors(case.path, "--kv", cache, "--batch", 37)[71:]) < limit


@pytest.mark.parametrize("prefix", ["Qwen4", "Qwen4Moe"])
def test_transformers_other_types(hexpert, tmp_path, monkeypatch, prefix):
    others = {"hc_count": 3, "indexer_n_heads": 16, "indexer_compress_ratio": 2}
    settings = tiny_models.DELTA_NET | tiny_models.STREAMS_AND_INDEXER | others
    if prefix == "Qwen4Moe":
        settings |= tiny_models.GATED_SHARED_EXPERT | tiny_models.NGRAMS
        settings |= {"ple_layer_ids": [1], "ngram_size": 5, "split_ngram_parts": 1}
    monkeypatch.setitem(tiny_models.MODELS, "other", (prefix, settings))
    model = tiny_models.build("other", tmp_path)
    ids = tiny_models.clear_cut_ids(model, 80)
    hexpert("convert", tmp_path, tmp_path / "m.gguf", "--quant", "f32")
    logits = hexpert_logits(hexpert, tmp_path / "m.gguf", ids, tmp_path / "l.npy", "--batch", 3)
    assert row_errors(logits, tiny_models.logits_of(model, ids)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.compress_ratios", [0, 3, 0], "must divide both 64 and"),
        ("attention.indexer.key_length", 48, "multiple of 32"),
        ("hyper_connection.count", 1, "from 2 to 16"),
        ("ple.layers", [1], "must be a recurrent one"),
        ("ple.layers", [0, 2], "ple.layers"),
        ("ple.eos_token_id", 320, "ple.eos_token_id"),
        ("ple.layer_multipliers", [1, 3], "ple.layer_multipliers"),
        ("ple.head_vocab_sizes", [0] * 8, "ple.head_vocab_sizes"),
        ("ple.head_offsets", [5000] * 8, TABLE),
    ],
)
def test_keys_that_can_not_be_right_are_named(hexpert, case, tmp_path, key, value, message):
    path = rewrite(case.path, tmp_path / "m.gguf", {f"qwen4exp.{key}": value})
    assert message in hexpert("logits", path, "--ids", 2, "-o", tmp_path / "l", status=1).stderr


def test_checkpoints_that_would_run_wrongly_are_refused(hexpert, case, tmp_path):
    config = json.loads((case.folder / "config.json").read_text())
    tensors = load_file(case.folder / "model.safetensors")
    module = "model.layers.2.ple.ple_embedding."
    shard = module + "ngram_embedding.shard_3.weight"
    for settings, changed, message in [
        ({"output_gate_type": "silu"}, {}, "output_gate_type"),
        ({"ple_layer_ids": [1, 3]}, {}, "more than one of ple_layer_ids"),
        ({}, {module + "layer_multipliers": torch.ones(3)}, "layer_multipliers of 3 I64"),
        ({}, {shard: tensors[shard][1:]}, "shard_3.weight has shape"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        save_file(tensors | changed, tmp_path / "model.safetensors")
        assert message in hexpert("convert", tmp_path, tmp_path / "m.gguf", status=1).stderr
