"""Scale tensors, NVFP4 and F8_E4M3 in GGUF files as llama.cpp's converter writes them, and in
checkpoints as transformers, ModelOpt and compressed-tensors do."""

import json
import shutil
import zlib
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import float_tensors, rewrite
from gguf_files import tensors_of
from llama_logits import llama_logits
from safetensors.torch import load_file, save_file
from test_logits import PLACEMENTS, TOKENS, placed_logits
from tiny_models import MODELS, assert_mostly_under, hexpert_logits, row_errors

IDS = np.random.default_rng(0).integers(2, tiny_models.VOCABULARY, TOKENS).tolist()
UNSCALED = ("token_embd", "ffn_gate_inp", "attn_k_b", "attn_v_b", "_ctrl_", "conv", "norm")
UNSCALED += ("clip", "query", "rel_bias")
FP4_LEVELS = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def converted(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory)


@pytest.fixture
def logits(hexpert, tmp_path):
    return lambda path, *options: hexpert_logits(hexpert, path, IDS, tmp_path / "o.npy", *options)


def matrices(tensors):
    """The stem of each one's name, and its values as [experts, rows, columns]."""
    for name, values in tensors.items():
        if name.endswith(".weight") and values.ndim > 1 and not any(u in name for u in UNSCALED):
            yield name.removesuffix(".weight"), values.reshape(-1, *values.shape[-2:])


def with_scales(path, target):
    """Moves a power of two from each matrix to its scale, which changes no rounding."""
    tensors = float_tensors(path)
    for stem, values in list(matrices(tensors)):
        random = np.random.default_rng(zlib.crc32(stem.encode()))
        scales = random.choice(np.float32([0.25, 0.5, 2, 4]), len(values))
        values /= scales[:, None, None]
        tensors[f"{stem}.scale"] = scales * tensors.get(f"{stem}.scale", 1)
        tensors[f"{stem}.input_scale"] = 3 * scales
    unused = {f"blk.0.attn_{part}.{part}_scale": np.float32([3]) for part in "kv"}
    return rewrite(path, target, tensors=tensors | unused)


@pytest.mark.parametrize("name", MODELS)
def test_every_matrix_takes_a_scale(converted, logits, tmp_path, name):
    scaled = with_scales(converted(name), tmp_path / "scaled.gguf")
    for batch in (TOKENS, 1):
        errors = row_errors(
            logits(scaled, "--batch", batch), logits(converted(name), "--batch", batch)
        )
        assert_mostly_under(errors, 1e-3)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe"])
def test_scales_move_with_their_experts(hexpert, converted, logits, tmp_path, name, placement):
    scaled = with_scales(converted(name), tmp_path / "scaled.gguf")
    case = SimpleNamespace(path=lambda _: scaled, ids=IDS)
    placed = placed_logits(hexpert, case, None, *PLACEMENTS[placement])
    assert_mostly_under(row_errors(placed, logits(converted(name))), 2e-3)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.ffn_up_exps.scale", np.float32([2]), "expert_count makes it 4"),
        ("blk.0.attn_q.scale", np.ones(256, np.float32), "is 256; it must be 1"),
        ("blk.0.attn_q.scale", np.float16([2]), "must be F32"),
        ("token_embd.scale", np.float32([2]), "has no place"),
    ],
)
def test_a_scale_that_does_not_fit_is_named(hexpert, converted, tmp_path, name, values, message):
    path = rewrite(converted("mixtral"), tmp_path / "bad.gguf", tensors={name: values})
    error = hexpert("info", path, status=1).stderr
    assert name in error and message in error


# ---- The formats ----


def to_e4m3(values):
    """Gives the bytes, and the values that they stand for."""
    rounded = torch.from_numpy(np.float32(values)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return rounded.view(torch.uint8).numpy(), rounded.float().numpy()


def to_nvfp4(values):
    """Gives the codes as [..., runs, 16], the bytes of the runs' scales, and the rounded values."""
    runs = values.reshape(*values.shape[:-1], -1, 16)
    scale_bytes, scales = to_e4m3(np.abs(runs).max(axis=-1, keepdims=True) / 6)
    sizes = np.abs(runs) / np.maximum(scales, 1e-9)
    codes = np.searchsorted((FP4_LEVELS[1:] + FP4_LEVELS[:-1]) / 2, sizes)
    rounded = np.sign(runs) * FP4_LEVELS[codes] * scales
    return np.uint8(codes | 8 * (runs < 0)), scale_bytes[..., 0], rounded.reshape(values.shape)


def nvfp4_blocks(values):
    codes, scales, rounded = to_nvfp4(values)
    parts = [scales.reshape(-1, 4), (codes[..., :8] | codes[..., 8:] << 4).reshape(-1, 32)]
    return np.hstack(parts).reshape(*values.shape[:-1], -1), rounded


def in_format(path, folder, kind):
    """Gives the file in that format, and one in F32 with the same values."""
    tensors, narrow, wide = float_tensors(path), {}, {}
    for stem, values in matrices(tensors):
        scales = np.abs(values).max(axis=(1, 2), keepdims=True) / (6 * 448 if kind == 40 else 448)
        blocks, rounded = (nvfp4_blocks if kind == 40 else to_e4m3)(values / scales)
        shape = tensors[f"{stem}.weight"].shape
        narrow[f"{stem}.weight"] = (blocks.reshape(*shape[:-1], -1), shape, kind)
        narrow[f"{stem}.scale"] = scales.ravel()
        wide[f"{stem}.weight"] = (rounded * scales).reshape(shape)
    return [rewrite(path, folder / name, tensors=t) for name, t in (("n", narrow), ("w", wide))]


@pytest.mark.parametrize("kind", [40, 43], ids=["NVFP4", "F8_E4M3"])
def test_a_file_gives_the_logits_of_its_values(converted, logits, tmp_path, kind):
    narrow, wide = in_format(converted("qwen35moe"), tmp_path, kind)
    is_exact = kind == 43 and tiny_models.DEVICE == "cpu"  # else activations have 8 bits
    for batch in (TOKENS, 5, 1):
        errors = row_errors(logits(narrow, "--batch", batch), logits(wide))
        assert_mostly_under(errors, 0.01 if is_exact else 0.06, tail=3)


def test_llama_cpp_reads_nvfp4_the_same_way(converted, logits, llama_cpp, tmp_path):
    source = converted("qwen3")
    narrow, wide = in_format(source, tmp_path, gguf.GGMLQuantizationType.NVFP4)
    expected = logits(wide)
    theirs = np.median(row_errors(llama_logits(llama_cpp, narrow, IDS, 8), expected))
    assert theirs < np.median(row_errors(logits(source), expected)) / 4
    assert np.median(row_errors(logits(narrow), expected)) < 1.25 * theirs


# ---- Checkpoints. Each convention gives a matrix's tensors by their endings, and its values. ----


def as_fp8(codes):
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)


def fp8_in_blocks(rows, columns, ending, shaped=lambda scales: scales):
    def store(values):
        block = np.ones((rows or values.shape[-2], columns or values.shape[-1]), np.float32)
        counts = -(-np.array(values.shape[-2:]) // block.shape)
        scales = np.random.default_rng(0).uniform(1e-3, 4e-3, (*values.shape[:-2], *counts))
        scales = torch.from_numpy(scales).bfloat16()
        spread = np.kron(scales.float().numpy(), block)[..., : values.shape[-2], : values.shape[-1]]
        codes, rounded = to_e4m3(values / spread)
        return {"": as_fp8(codes), ending: shaped(scales)}, rounded * spread

    return store


def nvfp4(codes_ending, factor_ending, power):
    def store(values):
        factor = np.float32(2) ** np.ceil(np.log2(np.abs(values).max() / (6 * 448)))
        codes, scales, rounded = to_nvfp4(values / factor)
        pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(*values.shape[:-1], -1)
        parts = {codes_ending: torch.from_numpy(pairs), "_scale": as_fp8(scales)}
        return parts | {factor_ending: torch.tensor(factor**power)}, rounded * factor

    return store


CONVENTIONS = {  # the method, how it stores a matrix, and the type that a file then has
    "fp8-whole": ("fp8", fp8_in_blocks(0, 0, "_scale_inv", torch.squeeze), "F8_E4M3"),
    "fp8-blocks": ("fp8", fp8_in_blocks(128, 128, "_scale_inv"), "Q8_0"),
    "fp8-rows": ("compressed-tensors", fp8_in_blocks(1, 0, "_scale"), "Q8_0"),
    "modelopt-blocks": (
        "modelopt",
        fp8_in_blocks(32, 64, "_scale", lambda scales: scales[:, None, :, None]),
        "Q8_0",
    ),
    "modelopt-nvfp4": ("modelopt", nvfp4("", "_scale_2", 1), "NVFP4"),
    "compressed-nvfp4": ("compressed-tensors", nvfp4("_packed", "_global_scale", -1), "NVFP4"),
}


@pytest.fixture
def checkpoints(converted, tmp_path):
    """Writes a tiny model in a convention, and in F32 with the same values."""

    def write(name, convention, change=dict, **config):
        method, store, _ = CONVENTIONS[convention]
        source = converted(name).parent
        wide, narrow = load_file(source / "model.safetensors"), {}
        for key, values in wide.items():
            narrow[key] = values
            if values.ndim > 1 and "_proj" in key:
                parts, rounded = store(narrow.pop(key).numpy())
                narrow |= {key + ending: part for ending, part in parts.items()}
                narrow[key.removesuffix(".weight") + ".input_scale"] = torch.tensor(3.0)
                wide[key] = torch.from_numpy(rounded)
        quantized = {"quantization_config": {"quant_method": method, **config}}
        for folder, tensors, extra in [("narrow", change(narrow), quantized), ("wide", wide, {})]:
            shutil.copytree(source, tmp_path / folder, ignore=shutil.ignore_patterns("*.gguf"))
            save_file(
                {k: t.contiguous() for k, t in tensors.items()},
                tmp_path / folder / "model.safetensors",
            )
            settings = json.loads((source / "config.json").read_text()) | extra
            (tmp_path / folder / "config.json").write_text(json.dumps(settings))
        return tmp_path / "narrow", tmp_path / "wide"

    return write


@pytest.mark.parametrize(
    ("name", "convention"),
    [
        *(("qwen35moe", convention) for convention in CONVENTIONS),
        ("llama", "modelopt-nvfp4"),  # the rows of Q and K move
        ("deepseek-v3", "fp8-blocks"),  # a matrix is split and transposed
        ("deepseek-v3", "modelopt-nvfp4"),
        ("gemma4-moe", "fp8-whole"),  # the experts are stacked, and have scales of their own
        ("gpt-oss", "fp8-whole"),  # they are stored transposed
    ],
)
def test_checkpoints_convert(hexpert, checkpoints, logits, tmp_path, name, convention):
    narrow, wide = checkpoints(name, convention)
    own, decoded, expected = (tmp_path / f"{stem}.gguf" for stem in ("own", "decoded", "expected"))
    hexpert("convert", narrow, own)
    hexpert("convert", narrow, decoded, "--quant", "f32")
    hexpert("convert", wide, expected, "--quant", "f32")
    assert decoded.read_bytes() == expected.read_bytes()

    kind = CONVENTIONS[convention][2]
    assert kind in hexpert("info", own).stdout
    assert own.stat().st_size < expected.stat().st_size / (4 if kind == "NVFP4" else 2.5)
    if kind == "Q8_0":
        hexpert("convert", wide, expected, "--quant", "q8_0")
        ours, theirs = tensors_of(own), tensors_of(expected)
        rounded = [key for key in ours if ours[key].tensor_type.name == kind]
        assert len(rounded) >= 14
        assert all(np.array_equal(ours[key].data, theirs[key].data) for key in rounded)
    else:
        assert_mostly_under(row_errors(logits(own), logits(expected)), 0.06, tail=3)
    if kind == "NVFP4":
        ours, theirs = float_tensors(own), float_tensors(expected)
        scaled = [(stem, values) for stem, values in matrices(ours) if f"{stem}.scale" in ours]
        assert len(scaled) >= 14
        for stem, values in scaled:
            exact = values * ours[f"{stem}.scale"][:, None, None]
            assert np.array_equal(exact.ravel(), theirs[f"{stem}.weight"].ravel())


def test_the_shards_of_an_fp8_table_share_a_scale(hexpert, converted, tmp_path):
    folder = shutil.copytree(converted("qwen4exp").parent, tmp_path / "model")
    tensors, rounded = load_file(folder / "model.safetensors"), []
    table = next(key for key in tensors if "ngram_embedding." in key and key.endswith("weight"))
    stem = table[: table.index("ngram_embedding.")] + "ngram_embedding"
    parts = [key for key in tensors if key.startswith(stem)]
    parts.sort(key=lambda key: (len(key), key))
    whole = torch.cat([tensors.pop(key) for key in parts])
    for index, shard in enumerate(whole.chunk(2)):
        codes, values = to_e4m3(shard.numpy() * 512)
        tensors[f"{stem}.shard_{index}.weight"] = as_fp8(codes)
        rounded.append(values / 512)
    tensors[f"{stem}.weight_scale"] = torch.tensor([1 / 512], dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    hexpert("convert", folder, tmp_path / "out.gguf", "--quant", "f32")
    ours = float_tensors(tmp_path / "out.gguf")["per_layer_token_embd.weight"]
    assert np.array_equal(ours, np.vstack(rounded)[: len(ours)])


Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("convention", "changes", "config", "message"),
    [
        ("fp8-blocks", {f"{Q}_scale_inv": torch.ones(3, 2)}, {}, "can't be the scales of"),
        ("fp8-blocks", {f"{Q}_scale_inv": torch.ones(2, 2, dtype=torch.uint8)}, {}, "of type U8"),
        ("fp8-blocks", {Q: torch.ones(256, 256).to(torch.float8_e5m2)}, {}, "has type F8_E5M2"),
        ("fp8-blocks", {}, {"weight_block_size": [96, 128]}, "powers of two"),
        ("fp8-blocks", {}, {"config_groups": {"g": {"weights": {"group_size": 192}}}}, "of two"),
        ("fp8-whole", {Q: as_fp8(np.full((256, 256), 255, np.uint8))}, {}, f"{Q} holds NaN"),
        ("fp8-whole", {Q: as_fp8(np.zeros((256, 128), np.uint8))}, {}, "has shape [256, 128]"),
        ("fp8-whole", {f"{Q}_scale_inv": None}, {}, "has no scales beside it"),
        ("modelopt-nvfp4", {f"{Q}_scale_2": None}, {}, "lacks the scales of NVFP4"),
        ("modelopt-nvfp4", {f"{Q}_scale": as_fp8(np.ones((256, 8), np.uint8))}, {}, "can't be"),
        ("modelopt-nvfp4", {Q.replace("weight", "pre_quant_scale"): torch.ones(256)}, {}, "place"),
        ("compressed-nvfp4", {f"{Q}_global_scale": torch.zeros(1)}, {}, "no usable scale"),
        ("compressed-nvfp4", {}, {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_what_would_be_misread_is_refused(
    hexpert, checkpoints, convention, changes, config, message
):
    def change(tensors):
        return {key: t for key, t in (tensors | changes).items() if t is not None}

    folder, _ = checkpoints("llama", convention, change, **config)
    assert message in hexpert("convert", folder, folder / "out.gguf", status=1).stderr
    assert not (folder / "out.gguf").exists()
