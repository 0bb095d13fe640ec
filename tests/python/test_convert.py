"""`hexpert convert`, held to the checkpoint, the gguf package and llama.cpp."""

import json
import resource
import shutil
import struct
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from gguf_files import peak_megabytes, run_llama, tensors_of, values_of
from safetensors.torch import load_file, save_file

MIXTURES = ["mixtral", "qwen3moe", "granitemoe"]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a tiny model's folder and the model; the folder is shared, so leave it alone."""
    built = {}

    def get(name):
        if name not in built:
            folder = tmp_path_factory.mktemp(name)
            built[name] = folder, tiny_models.build(name, folder)
        return built[name]

    return get


@pytest.fixture
def copy_of(checkpoints, tmp_path):
    return lambda name: shutil.copytree(checkpoints(name)[0], tmp_path / "modèle à part")


@pytest.fixture
def convert(hexpert, tmp_path):
    def run(folder, mix=None, *options):
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        hexpert("convert", folder, path, *(["--quant", mix] if mix else []), *options)
        return path

    return run


@pytest.fixture
def refusal(hexpert, tmp_path):
    """Also checks that an earlier output survives, with nothing left beside it."""

    def run(folder, mix="f16", **options):
        output = tmp_path / "out" / "model.gguf"
        output.parent.mkdir(exist_ok=True)
        output.write_text("earlier")
        message = hexpert("convert", folder, output, "--quant", mix, status=1, **options).stderr
        assert [path.read_text() for path in output.parent.iterdir()] == ["earlier"]
        return message

    return run


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(folder, edit):
    tensors = edit(load_file(folder / "model.safetensors"))
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def shard(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="1MB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


# ---- What is written ----


@pytest.mark.parametrize("mix", ["f32", "f16", "bf16", "q8_0"])
def test_tensors_match_the_gguf_package_bit_for_bit(checkpoints, convert, mix):
    folder, _ = checkpoints("qwen2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    written = tensors_of(convert(folder, mix))
    for name, weights in load_file(folder / "model.safetensors").items():
        tensor = written.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        kind = gguf.GGMLQuantizationType[mix.upper() if weights.ndim == 2 else "F32"]
        assert (tensor.tensor_type, tuple(tensor.shape[::-1])) == (kind, weights.shape)
        assert tensor.data.tobytes() == gguf.quantize(weights.numpy(), kind).tobytes()
    assert not written


YARN_VARIANTS = [{"attention_factor": 1.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}]


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, tiny_models.AS_LLAMA_CPP.get(name, {})) for name in tiny_models.KNOWN_TO_LLAMA_CPP]
    + [("qwen2", {"rope_scaling": tiny_models.YARN | more}) for more in YARN_VARIANTS],
)
def test_llama_cpp_gets_the_logits_of_transformers(llama_cpp, convert, tmp_path, name, settings):
    model = tiny_models.build(name, tmp_path / name, **settings)
    saved = tmp_path / "logits"
    run_llama(
        *(llama_cpp, "debug", "-m", convert(tmp_path / name, "f32"), "-t", 1, "-fa", "off"),
        *("-ctk", "f32", "-ctv", "f32", "-p", "a tale that takes a little time to tell, " * 3),
        *("--save-logits", "--logits-output-dir", saved),
    )
    ids = np.fromfile(saved / "llamacpp-0-tokens.bin", np.int32).tolist()
    actual = np.fromfile(saved / "llamacpp-0.bin", np.float32)
    assert len(ids) > 64
    limit = 1e-3 if "gemma" in name else 1e-4  # llama.cpp looks GELU up in a table of F16
    assert tiny_models.row_errors(actual, tiny_models.logits_of(model, ids)[-1]) < limit


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"num_hidden_layers": 9, "intermediate_size": 96}),
        ("mixtral", {"num_local_experts": 8}),
        ("mixtral", {"num_local_experts": 8, "hidden_size": 192}),
        ("qwen3moe", {"num_experts": 6}),
    ],
)
def test_q4_k_m_has_the_types_of_llama_cpp_and_no_more_error(
    llama_cpp, convert, tmp_path, name, settings
):
    tiny_models.build(name, tmp_path / name, **settings)
    exact_path, their_path = convert(tmp_path / name, "f32"), tmp_path / "theirs"
    run_llama(llama_cpp, "quantize", exact_path, their_path, "q4_k_m", 1)
    ours, theirs = tensors_of(convert(tmp_path / name, "q4_k_m")), tensors_of(their_path)
    for key, exact in tensors_of(exact_path).items():
        assert ours[key].tensor_type == theirs[key].tensor_type, key
        errors = [np.linalg.norm(values_of(file[key]) - exact.data) for file in (ours, theirs)]
        assert errors[0] <= errors[1], key


def test_q4_k_m_keeps_the_perplexity_of_llama_cpp(hexpert, llama_cpp, smollm, convert, tmp_path):
    ours, theirs, text = convert(smollm, "q4_k_m"), tmp_path / "theirs.gguf", tmp_path / "text"
    run_llama(llama_cpp, "quantize", convert(smollm), theirs, "q4_k_m", 1)
    assert "Paris" in run_llama(
        llama_cpp, "simple", "-m", ours, "-n", 1, "The capital of France is"
    )

    # With 4,096 tokens scored, chance moves the ratio by about 0.7%.
    text.write_text(" ".join(" ".join(topics[name] for name in sorted(topics)).split()))
    options = ["-f", text, "--ctx", 128, "--windows", 64]
    scores = [float(hexpert("perplexity", path, *options).stdout) for path in (ours, theirs)]
    assert scores[0] < 1.02 * scores[1]


def test_memory_does_not_grow_with_the_model(hexpert, smollm, tmp_path):
    path = tmp_path / "model.gguf"
    assert peak_megabytes(hexpert.path, "convert", smollm, path, "--quant", "f32", "-t", 2) < 100
    assert path.stat().st_size > 500e6
    path.unlink()


def test_a_sliding_window_limits_the_context(copy_of, convert):
    folder = copy_of("llama")
    edit_json(folder / "config.json", model_type="mistral", sliding_window=100)
    assert gguf.GGUFReader(convert(folder)).fields["llama.context_length"].contents() == 100


# ---- Checkpoints that mean the same ----


def test_the_thread_count_changes_nothing(checkpoints, convert):
    files = [convert(checkpoints("mixtral")[0], "q4_k_m", "-t", count) for count in (1, 5)]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_shards_change_nothing(checkpoints, copy_of, convert):
    original, model = checkpoints("mixtral")
    folder = copy_of("mixtral")
    shard(folder, model)
    assert convert(folder).read_bytes() == convert(original).read_bytes()


@pytest.mark.parametrize("name", MIXTURES)
def test_fused_experts_change_nothing(checkpoints, copy_of, convert, name):
    original, model = checkpoints(name)
    folder = copy_of(name)
    fused = dict(model.named_parameters())
    assert fused.keys() != load_file(folder / "model.safetensors").keys()
    edit_tensors(folder, lambda _: fused)
    assert convert(folder).read_bytes() == convert(original).read_bytes()


@pytest.mark.parametrize("name", ["llama", "llama-biases", "qwen2", "qwen3moe"])
def test_a_config_of_transformers_4_changes_nothing(checkpoints, copy_of, convert, name):
    folder = copy_of(name)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    config["num_experts"] = config.pop("num_local_experts", None)
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert convert(folder).read_bytes() == convert(checkpoints(name)[0]).read_bytes()


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float16, "F16"), (torch.bfloat16, "BF16")])
def test_16_bit_weights_are_kept_as_they_are(copy_of, convert, dtype, kind):
    folder = copy_of("qwen2")
    edit_tensors(folder, lambda tensors: {name: t.to(dtype) for name, t in tensors.items()})
    tensor = tensors_of(convert(folder))["blk.1.ffn_up.weight"]
    assert tensor.tensor_type.name == kind
    assert (values_of(tensor) == load_file(folder / "model.safetensors")[UP].float().numpy()).all()


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3"])
def test_settings_left_out_take_the_defaults_of_transformers(copy_of, convert, name):
    folder = copy_of(name)
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "rms_norm_eps", "head_dim", "hidden_act"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    sparse = convert(folder)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rms_norm_eps" in (folder / "config.json").read_text()
    assert sparse.read_bytes() == convert(folder).read_bytes()


# ---- Refusals ----


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"model_type": "gemma2"}, "model_type gemma2 is not supported"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "rope_type dynamic"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor must be"),
        ("llama", {"rope_scaling": {**tiny_models.YARN, "truncate": False}}, "truncate"),
        ("llama", {"hidden_size": "256"}, "hidden_size must be"),
        ("llama", {"num_hidden_layers": 10**12}, "num_hidden_layers must be"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("llama", {"intermediate_size": 500}, "[512, 256], but config.json implies [500, 256]"),
        ("llama", {"num_hidden_layers": 3}, "lacks tensor model.layers.2.input_layernorm"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ("llama", {"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be"),
    ],
)
def test_a_setting_is_refused_by_name(copy_of, refusal, name, changes, words):
    folder = copy_of(name)
    edit_json(folder / "config.json", **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weights: None, f"lacks tensor {UP}"),
        (lambda weights: weights.to(torch.float8_e5m2), f"{UP} has type F8_E5M2"),
        (lambda weights: weights.fill_diagonal_(torch.nan), f"{UP} holds nan"),
        (lambda weights: weights.fill_diagonal_(1e5), "use bf16"),
    ],
)
def test_a_tensor_is_refused_by_name(copy_of, refusal, change, words):
    folder = copy_of("llama")
    edit_tensors(folder, lambda tensors: {**tensors, UP: change(tensors[UP])})
    assert words in refusal(folder)


def safetensors_file(data_bytes, **entries):
    fields = ("dtype", "shape", "data_offsets")
    header = {name: dict(zip(fields, entry, strict=True)) for name, entry in entries.items()}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
        (struct.pack("<Q", 100) + b"{}", "expected at least 108 bytes, found 10"),
        (struct.pack("<Q", 5000) + b"[" * 5000, "expected JSON"),
        (safetensors_file(4, a=("F32", [2], [0, 8])), "cut off: expected"),
        (safetensors_file(8, a=("F32", [3], [0, 8])), "a: its data_offsets span 8"),
        (safetensors_file(8, a=("F32", [2], [8, 0])), "a: its data_offsets"),
        (safetensors_file(8, a=("F32", [2**32, 2**32], [0, 0])), "a: dimension 1"),
        (safetensors_file(8, a=("F32", [2], [0, 8]), b=("F32", [1], [4, 8])), "overlap"),
    ],
)
def test_a_damaged_checkpoint_is_named(copy_of, refusal, content, words):
    folder = copy_of("llama")
    (folder / "model.safetensors").write_bytes(content)
    assert words in refusal(folder)


def test_the_index_must_name_files_of_the_folder(checkpoints, copy_of, refusal):
    original, model = checkpoints("llama")
    folder = copy_of("llama")
    lost = shard(folder, model)[1]
    lost.unlink()
    assert f"{lost}: can't open" in refusal(folder)
    elsewhere = {UP: str(original / "model.safetensors")}
    edit_json(folder / "model.safetensors.index.json", weight_map=elsewhere)
    assert "a file of this folder" in refusal(folder)


def test_the_checkpoint_is_not_overwritten(hexpert, copy_of):
    weights = copy_of("llama") / "model.safetensors"
    assert "would be overwritten" in hexpert("convert", weights.parent, weights, status=1).stderr
    assert UP in load_file(weights)


def test_a_failed_write_is_reported(checkpoints, refusal):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "can't write" in refusal(checkpoints("llama")[0], preexec_fn=limit_files)


def test_bad_usage_exits_with_2(hexpert, checkpoints, tmp_path):
    command = ["convert", checkpoints("llama")[0], tmp_path / "m.gguf", "--quant", "q2_k"]
    assert "q8_0|q4_k_m" in hexpert(*command, status=2).stderr
