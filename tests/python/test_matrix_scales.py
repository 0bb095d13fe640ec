"""Scale tensors, NVFP4 and F8_E4M3 in GGUF files, as llama.cpp's converter writes them."""

import zlib
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from gguf_edit import float_tensors, rewrite
from llama_logits import llama_logits
from test_logits import PLACEMENTS, TOKENS, placed_logits
from tiny_models import MODELS, assert_mostly_under, hexpert_logits, row_errors

IDS = np.random.default_rng(0).integers(2, tiny_models.VOCABULARY, TOKENS).tolist()
UNSCALED = ("token_embd", "ffn_gate_inp", "attn_k_b", "attn_v_b", "conv", "norm")
UNSCALED += ("clip", "query", "rel_bias", "loop_")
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
