"""Files that the gguf package writes load, however they are laid out; damaged ones are named."""

import os
import struct

import gguf
import numpy as np
import pytest
import tiny_models
from gguf import GGUFValueType as Value
from gguf_files import peak_megabytes, run_llama

IDS = [5, 300, 17, 42]
TENSOR = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def original(hexpert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    tiny_models.build("llama", folder)  # whose rope_freqs is smaller than the larger alignments
    hexpert("convert", folder, folder / "model.gguf", "--quant", "q8_0")
    return folder / "model.gguf"


@pytest.fixture
def assert_same_model(hexpert, original, tmp_path):
    def logits(path):
        return tiny_models.hexpert_logits(hexpert, path, IDS, tmp_path / "logits.npy")

    expected = logits(original)
    assert np.isfinite(expected).all()
    return lambda path: np.testing.assert_array_equal(logits(path), expected)


@pytest.fixture
def refusal(hexpert):
    return lambda path: hexpert("info", path, status=1).stderr


def rewrite(original, path, keys=None, alignment=32, **options):
    """Copies a model through the gguf package. `keys` maps names to (value, type[, item type])."""
    reader = gguf.GGUFReader(original)
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment != 32:
        writer.add_custom_alignment(alignment)
    own = {name: (field.contents(), *field.types) for name, field in reader.fields.items()}
    for name, typed_value in {**own, **(keys or {})}.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, *typed_value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def patch(original, path, offset, replacement):
    content = bytearray(original.read_bytes())
    content[offset : offset + len(replacement)] = replacement
    path.write_bytes(content)
    return path


def after(original, name):
    """The offset just past a key's or tensor's name."""
    spelled = u64(len(name)) + name.encode()
    return original.read_bytes().index(spelled) + len(spelled)


def u32(value):
    return struct.pack("<I", value)


def u64(value):
    return struct.pack("<Q", value)


# ---- Layouts ----


@pytest.mark.parametrize("alignment", [8, 16, 32, 64, 4096])
def test_alignment_is_honoured(original, assert_same_model, tmp_path, alignment):
    assert_same_model(rewrite(original, tmp_path / "modèle à part.gguf", alignment=alignment))


@pytest.mark.parametrize("alignment", [0, 3, 48, 2**31])
def test_bad_alignment_is_refused(original, refusal, tmp_path, alignment):
    path = rewrite(original, tmp_path / "m.gguf", {"general.alignment": (alignment, Value.UINT32)})
    assert f"general.alignment is {alignment}" in refusal(path)


def test_version_2_loads(original, assert_same_model, tmp_path):
    assert_same_model(patch(original, tmp_path / "m.gguf", 4, u32(2)))


@pytest.mark.parametrize("kind", [kind for kind in Value if "INT" in kind.name])
def test_a_count_may_be_any_integer_type(original, assert_same_model, tmp_path, kind):
    keys = {
        "llama.block_count": (2, kind),
        "llama.attention.head_count": ([8, 8], Value.ARRAY, kind),
        "llama.rope.freq_base": (5000.0, Value.FLOAT64),
    }
    assert_same_model(rewrite(original, tmp_path / "m.gguf", keys))


@pytest.mark.parametrize(
    "value",
    [("2", Value.STRING), (-2, Value.INT8), (2**64 - 1, Value.UINT64), ([2, 4], Value.ARRAY)],
)
def test_a_bad_count_is_named(original, refusal, tmp_path, value):
    key = "llama.attention.head_count_kv"
    assert key in refusal(rewrite(original, tmp_path / "m.gguf", {key: value}))


# ---- Shards ----


def split(original, folder, **options):
    rewrite(original, folder / "part.gguf", split_max_tensors=8, **options)
    shards = sorted(folder.glob("part-*.gguf"))
    assert len(shards) >= 3
    return shards


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_model(original, assert_same_model, tmp_path, small_first_shard):
    for shard in split(original, tmp_path, small_first_shard=small_first_shard):
        assert_same_model(shard)


def test_llama_cpp_shards_load(llama_cpp, original, assert_same_model, tmp_path):
    run_llama(llama_cpp, "gguf-split", "--split-max-tensors", 11, original, tmp_path / "m")
    assert_same_model(tmp_path / "m-00002-of-00002.gguf")
    merged = tmp_path / "merged.gguf"
    run_llama(llama_cpp, "gguf-split", "--merge", tmp_path / "m-00001-of-00002.gguf", merged)
    assert_same_model(merged)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_shard_is_named(original, refusal, tmp_path, missing):
    shards = split(original, tmp_path)
    shards[missing].unlink()
    assert f"{shards[missing]} is missing" in refusal(shards[1])


def test_shards_must_belong_together(original, refusal, tmp_path):
    first, second, third = split(original, tmp_path)
    renamed = tmp_path / "renamed.gguf"
    renamed.write_bytes(second.read_bytes())
    assert "must end in -00002-of-00003.gguf" in refusal(renamed)
    patch(first, first, after(first, "split.tensors.count") + 4, u32(99))
    assert "split.tensors.count is 99" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"{third}: split.no" in refusal(first)


# ---- Files that are something else ----


def test_a_cut_off_download_gives_both_sizes(original, refusal, tmp_path):
    content = original.read_bytes()
    path = tmp_path / "m.gguf"
    path.write_bytes(content[:100_000])
    assert "cut off" in refusal(path)
    assert f"expected {len(content)} bytes, found 100000" in refusal(path)
    path.write_bytes(content[:2000])
    assert "tokenizer.ggml." in refusal(path)
    assert "found 2000" in refusal(path)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 18556686912\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page of 29 bytes"),
        (LFS_POINTER, f"LFS pointer of {len(LFS_POINTER)} bytes, not the model of 18556686912"),
        (u64(8) + b'{"a": 1}', "safetensors"),
        (b"tjgg" + u32(3), "GGML"),
        (bytes(100), "not a GGUF file"),
    ],
)
def test_another_kind_of_file_is_named(refusal, tmp_path, content, words):
    (tmp_path / "m.gguf").write_bytes(content)
    assert words in refusal(tmp_path / "m.gguf")


def test_a_pipe_is_not_waited_for(refusal, tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    assert "not a regular file" in refusal(tmp_path / "m.gguf")


def test_an_unsupported_type_is_named_but_can_tokenize(hexpert, original, refusal, tmp_path):
    tq1_0 = u32(gguf.GGMLQuantizationType.TQ1_0)
    path = patch(original, tmp_path / "m.gguf", after(original, TENSOR) + 20, tq1_0)
    assert f"{TENSOR}: type TQ1_0 is not supported" in refusal(path)
    assert "Q4_K Q5_K Q6_K" in refusal(path)
    text = tmp_path / "text"
    text.write_text("a tale")
    tokens = [hexpert("tokenize", model, "-f", text).stdout for model in (path, original)]
    assert tokens[0] == tokens[1]


# ---- Damage ----

# (the name that the place is counted from, the distance, what is put there, the message)
DAMAGE = [
    (None, 4, u32(1), "version 1"),
    (None, 4, struct.pack(">I", 3), "big-endian"),
    (None, 8, u64(2**62), "tensor count is"),
    (None, 8, u64(100_000), "tensor number 21"),
    (None, 16, u64(2**64 - 1), "key count is"),
    (None, 24, u64(2**40), "key number 0: the name length"),
    ("general.architecture", 0, u32(13), "general.architecture: value type 13"),
    ("general.architecture", 4, u64(2**64 - 8), "general.architecture: string of"),
    ("tokenizer.ggml.tokens", 4, u32(Value.ARRAY), "tokens: arrays of arrays"),
    ("tokenizer.ggml.tokens", 8, u64(2**61), "tokens: the array length"),
    ("tokenizer.ggml.token_type", 8, u64(2**24), "token_type: the file is cut off or damaged"),
    ("tokenizer.ggml.eos_token_id", -12, b"b", "tokenizer.ggml.bos_token_id appears twice"),
    (TENSOR, -8, b"k", "blk.0.attn_k.weight appears twice"),
    (TENSOR, -8, b"\0", "holds a zero byte"),
    (TENSOR, 0, u32(5), f"{TENSOR}: the dimension count is 5"),
    (TENSOR, 4, u64(0), f"{TENSOR}: dimension 0"),
    (TENSOR, 4, u64(2**32) * 2, f"{TENSOR}: dimension 1 of its shape is 4294967296, which overf"),
    (TENSOR, 4, u64(250), f"{TENSOR}: its row length 250"),
    (TENSOR, 12, u64(264), f"overlaps {TENSOR}"),
    (TENSOR, 12, u64(248), f"leaves a gap after {TENSOR}"),
    (TENSOR, 20, u32(2**31), f"{TENSOR}: type number 2147483648"),
    (TENSOR, 24, u64(2**64 - 32), f"{TENSOR}: the offset"),
    (TENSOR, 24, b"\x04", "breaks general.alignment"),
]


@pytest.mark.parametrize(("name", "distance", "replacement", "words"), DAMAGE)
def test_damage_is_named(original, refusal, tmp_path, name, distance, replacement, words):
    offset = distance + (after(original, name) if name else 0)
    assert words in refusal(patch(original, tmp_path / "m.gguf", offset, replacement))


def endless_strings():
    array = u32(Value.ARRAY) + u32(Value.STRING) + u64(12_000_000)
    return b"GGUF" + u32(3) + u64(0) + u64(2) + u64(1) + b"a" + array, "key number 1"


def endless_tensors():
    count = 131_072
    shape_and_type = u32(1) + u64(8) + u32(0)
    entries = (u64(127) + b"%127d" % (i // 2) + shape_and_type + u64(32 * i) for i in range(count))
    return b"GGUF" + u32(3) + u64(count) + u64(0) + b"".join(entries), "appears twice"


@pytest.mark.parametrize("make", [endless_strings, endless_tensors])
def test_the_largest_headers_take_little_memory(hexpert, refusal, tmp_path, make):
    header, words = make()
    path = tmp_path / "m.gguf"
    path.write_bytes(header)
    os.truncate(path, 1 << 30)
    assert words in refusal(path)
    assert peak_megabytes(hexpert.path, "info", path) < 200
