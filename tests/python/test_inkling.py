"""What is particular to Inkling 2, beyond test_logits.py."""

import functools
import json
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import float_tensors, rewrite
from gguf_files import tensors_of as stored_tensors
from inkling_files import tensors_of, write
from safetensors.torch import load_file, save_file
from test_logits import TOLERANCE
from tiny_models import INKLING, VOCABULARY, hexpert_logits, row_errors

TOKENS = 90  # past a page, the window and the bias's extent
PADDED = {"vocab_size": VOCABULARY + 32}
NARROW = {"head_dim": 64, "swa_head_dim": 64, "num_hidden_layers": 3}
VARIANTS = {
    "looped": ("inkling2-loop", PADDED),
    "plain": ("inkling2", NARROW | {"layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]}),
    "all-full": ("inkling2", NARROW | {"layer_types": ["hybrid"] * 3, "log_scaling_alpha": 0.0}),
    "ends-in-loop": (
        "inkling2-loop",
        NARROW
        | {"layer_types": ["hybrid_sliding"] * 3, "n_layers_per_attn_res_block": 1}
        | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2},
    ),
}


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = tmp_path_factory.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny_models.MODELS, "inkling2", ("Inkling2", INKLING))
            model = tiny_models.build(VARIANTS[name][0], folder, **VARIANTS[name][1])
        ids = tiny_models.clear_cut_ids(model, TOKENS)
        expected = tiny_models.logits_of(model, ids)
        path = write(model, folder / "theirs.gguf")
        return SimpleNamespace(model=model, folder=folder, path=path, ids=ids, expected=expected)

    return prepare


@pytest.fixture
def convert(hexpert, variant, tmp_path):
    """Converts a variant's checkpoint after a change to its config."""

    def run(name, change=dict, status=0):
        folder = shutil.copytree(variant(name).folder, tmp_path / name)
        config = folder / "config.json"
        config.write_text(json.dumps(change(json.loads(config.read_text()))))
        result = hexpert("convert", folder, tmp_path / "m.gguf", "--quant", "f32", status=status)
        return result.stderr if status else tmp_path / "m.gguf"

    return run


@pytest.mark.parametrize("batch", [TOKENS, 37, 1])
@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpps_layout_gives_the_logits_of_transformers(hexpert, variant, name, batch):
    case = variant(name)
    logits = hexpert_logits(hexpert, case.path, case.ids, case.folder / "l.npy", "--batch", batch)
    assert row_errors(logits, case.expected).max() < TOLERANCE


def as_the_makers_write_it(config):
    names = {
        "moe_intermediate_size": "intermediate_size",
        "conv_kernel_size": "sconv_kernel_size",
        "max_position_embeddings": "model_max_length",
    }
    text = {names.get(key, key): value for key, value in config.items()}
    kinds = text.pop("layer_types")
    text["local_layer_ids"] = [i for i, kind in enumerate(kinds) if kind != "hybrid"]
    text["loop_config"] = {
        "core_start": text.pop("loop_layer_index_start"),
        "core_end": text.pop("loop_layer_index_end"),
        "num_passes": text.pop("loop_num_passes"),
        "gate_rank": text.pop("loop_gate_rank"),
    }
    return {"model_type": text.pop("model_type").removesuffix("_text"), "text_config": text}


def with_transformers_aliases(config):
    names = {
        "route_scale": "routed_scaling_factor",
        "sliding_window_size": "sliding_window",
        "n_routed_experts": "num_local_experts",
    }
    return {names.get(key, key): value for key, value in config.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("looped", dict),
        ("looped", as_the_makers_write_it),
        ("plain", with_transformers_aliases),
        ("all-full", dict),
    ],
)
def test_convert_writes_llama_cpps_layout(hexpert, variant, convert, name, change):
    case, path = variant(name), convert(name, change)
    ours, theirs = float_tensors(path), dict(tensors_of(case.model))
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[key].squeeze(), theirs[key]) for key in theirs)
    logits = hexpert_logits(hexpert, path, case.ids, case.folder / "l.npy")
    assert row_errors(logits, case.expected).max() < TOLERANCE


def test_the_published_files_mix_of_types_runs(hexpert, variant, tmp_path):
    """Matrices that share a matmul differ in type there."""
    case, stored, rounded = variant("looped"), {}, {}
    for name, values in tensors_of(case.model):
        is_bf16 = any(part in name for part in ("sink_proj", "conv_proj", "_ctrl_"))
        if is_bf16 or name.split(".")[-2] in ("attn_q", "attn_k", "attn_v", "attn_rel"):
            kind = gguf.GGMLQuantizationType["BF16" if is_bf16 else "Q8_0"]
            blocks = gguf.quantize(values, kind)
            stored[name] = (blocks, values.shape, kind)
            rounded[name] = gguf.dequantize(blocks, kind)

    def logits(tensors, batch):
        path = rewrite(case.path, tmp_path / "m.gguf", tensors=tensors)
        return hexpert_logits(hexpert, path, case.ids[:24], tmp_path / "l.npy", "--batch", batch)

    expected = logits(rounded, 24)
    for batch in (24, 1):  # the error is that of 8-bit activations
        tiny_models.assert_mostly_under(row_errors(logits(stored, batch), expected), 0.03)


def quantized_like_the_makers(name, shape, as_nvfp4):
    random = torch.Generator().manual_seed(sum(name.encode()))
    experts, rows, columns = shape

    def draw(low, high, run):
        size = (experts, rows, columns // run)
        return torch.randint(low, high, size, generator=random, dtype=torch.uint8)

    if not as_nvfp4:
        codes = (draw(0, 64, 1) + 128 * draw(0, 2, 1)).view(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale": draw(121, 125, 32)}
    return {
        name: draw(0, 256, 2),
        f"{name}_scale": draw(48, 64, 16).view(torch.float8_e4m3fn),
        f"{name}_amax": 30 + 60 * torch.rand(experts, generator=random),
        f"{name}_outer_scale_denominator": torch.tensor([2688.0]),
    }


def test_the_makers_quantized_experts_are_converted(hexpert, variant, tmp_path):
    case = variant("ends-in-loop")
    folder = shutil.copytree(case.folder, tmp_path / "checkpoint")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= quantized_like_the_makers(name, tensors[name].shape, ".2." not in name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = type(case.model).from_pretrained(folder, dtype=torch.float32)
    ids = tiny_models.clear_cut_ids(model, 24)

    def errors(*options):
        hexpert("convert", folder, tmp_path / "m.gguf", *options)
        logits = hexpert_logits(hexpert, tmp_path / "m.gguf", ids, tmp_path / "l.npy")
        return row_errors(logits, tiny_models.logits_of(model, ids))

    assert errors("--quant", "f32").max() < TOLERANCE
    tiny_models.assert_mostly_under(errors(), 0.03)  # of 8-bit activations
    stored = stored_tensors(tmp_path / "m.gguf")
    kinds = [stored[f"blk.{i}.ffn_gate_up_exps.weight"].tensor_type.name for i in range(3)]
    assert kinds == ["NVFP4", "NVFP4", "Q8_0"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.relative_length", 8),
        ("attention.relative_extent", 47),
        ("attention.key_length", 256),
        ("attention.head_count", [6, 6, 4, 6, 6, 6, 6]),
        ("shortconv.l_cache", 3),
        ("activation.situ_beta", 5.0),
        ("vocab_size_unpadded", 1000),
        ("loop.start", 3),
        ("loop.end", 8),
        ("loop.count", None),
        ("loop.gate_rank", 16),
        ("num_loops", 2),
    ],
)
def test_a_wrong_key_is_named(hexpert, variant, tmp_path, key, value):
    path = rewrite(variant("looped").path, tmp_path / "bad.gguf", {f"inkling2_loop.{key}": value})
    assert key in hexpert("info", path, status=1).stderr


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layer_types", ["hybrid", "hybrid_sliding", "hybrid"], "uneven intervals"),
        ("swa_head_dim", 32, "other heads"),
        ("scoring_func", "softmax", "scoring_func"),
        ("mlp_up_softcap", 7, "situ_linear_beta"),
        ("use_value_norm_no_gamma", False, "use_value_norm_no_gamma"),
    ],
)
def test_a_setting_is_refused(convert, key, value, message):
    assert message in convert("plain", lambda config: config | {key: value}, status=1)
