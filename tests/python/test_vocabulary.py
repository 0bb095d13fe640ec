"""What conversion writes for a tokenizer, and what is refused in GGUF and in tokenizer.json."""

import json

import gguf
import pytest
from vocabularies import tokenize, write_gguf

KEYS = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["a", "b", "ab", "<s>"],
    "token_type": [1, 1, 1, 3],
    "merges": ["a b"],
}


def tokenizer_json(**changes):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    added = [("<s>", True), ("</s>", True), ("<think>", False), ("<|tool|>", False)]
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [
            {"id": 4 + i, "content": text, "special": special}
            for i, (text, special) in enumerate(added)
        ],
        **changes,
        "model": {**model, **changes.get("model", {})},
    }


def converted_keys(hexpert, folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert tokenize(hexpert, folder, "abb", "--no-bos", env={"HEXPERT_CACHE": str(folder)}) == [
        2,
        1,
    ]
    (path,) = folder.glob("v1/converted/*/*.gguf")
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def test_converted_keys(hexpert, tmp_path):
    settings = {
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "add_bos_token": True,
        "model_max_length": 10**30,
        "chat_template": [{"name": "rag", "template": "no"}, {"name": "default", "template": "é"}],
    }
    files = {
        "tokenizer.json": "\ufeff" + json.dumps(tokenizer_json()),
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": [5, 7], "suppress_tokens": [6, 900, 3]},
    }
    keys = converted_keys(hexpert, tmp_path, files)
    assert {key: value for key, value in keys.items() if key.startswith("tokenizer.")} == {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": ["a", "b", "ab", "[PAD3]", "<s>", "</s>", "<think>", "<|tool|>"],
        "tokenizer.ggml.token_type": [1, 1, 1, 5, 3, 3, 4, 3],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 4,
        "tokenizer.ggml.eos_token_id": 5,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.suppress_tokens": [6, 3],
        "tokenizer.chat_template": "é",
    }


def test_template_file_wins_and_config_gives_missing_ids(hexpert, tmp_path):
    files = {
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {"chat_template": "old"},
        "chat_template.jinja": "new\n",
        "config.json": {"eos_token_id": [5], "bos_token_id": 900},
    }
    keys = converted_keys(hexpert, tmp_path, files)
    assert keys["tokenizer.chat_template"] == "new\n"
    assert keys["tokenizer.ggml.eos_token_id"] == 5
    assert "tokenizer.ggml.bos_token_id" not in keys


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": [*steps, {"type": "ByteLevel"}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no tokenizer.json"),
        ('{"model": ', "expected JSON"),
        ("[" * 100_000, "expected JSON"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("{}", "not plain BPE"),
        (tokenizer_json(model={"type": "Unigram"}), "not plain BPE"),
        (tokenizer_json(model={"vocab": {"a": -1}}), "lacks an id"),
        (tokenizer_json(model={"vocab": {"a": 1e18}}), "lacks an id"),
        (tokenizer_json(model={"vocab": {"a": 0, "b": 0}}), "gives id 0 to"),
        (tokenizer_json(model={"merges": ["a b", "b a"]}), "merges[1]"),
        (tokenizer_json(model={"merges": [["a"]]}), "merges[0]"),
        (tokenizer_json(added_tokens=[{"id": 9}]), "lacks an id"),
        (tokenizer_json(normalizer={"type": "Lowercase"}), "Lowercase"),
        (tokenizer_json(pre_tokenizer=None), "neither a ByteLevel"),
        (tokenizer_json(pre_tokenizer=sequence({"type": "Whitespace"})), "hexpert has gpt-2,"),
        (tokenizer_json(pre_tokenizer=sequence(*[{"type": "Digits"}] * 9)), "pre_tokenizer"),
        (tokenizer_json(pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True}), "prefix"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_tokenizer_json(hexpert, tmp_path, content, message):
    if content is not None:
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "tokenizer.json").write_text(text)
    assert message in hexpert("tokenize", tmp_path, "-p", "a", status=1).stderr


@pytest.mark.parametrize("kind", [1, 4, 5])
def test_markers_typed_as_text_are_control_tokens(hexpert, tmp_path, kind):
    """So a template can write them, and a user can't."""
    markers = ["<s>", "[END]", "<|im_end|>", "<|im_start|>"]
    kinds = {"token_type": [1, 1, 1, kind, kind, kind, 1], "bos_token_id": 3, "eos_token_id": 4}
    model = write_gguf(tmp_path / "v.gguf", **KEYS | kinds | {"tokens": ["a", "b", "ab", *markers]})
    assert tokenize(hexpert, model, "a".join(markers)) == [3, 0, 4, 0, 5, 0, 6]
    assert set(tokenize(hexpert, model, "".join(markers), "--no-control")) == {0}


def test_an_end_token_that_is_real_text_stays_text(hexpert, tmp_path):
    model = write_gguf(tmp_path / "v.gguf", **KEYS, eos_token_id=2)
    assert tokenize(hexpert, model, "ab", "--no-control") == [2]


@pytest.mark.parametrize(
    ("marker", "token"), [("<|start_header_id|>", 128006), ("<|channel|>", 200005)]
)
def test_llama_3_and_gpt_oss_need_not_name_their_pre_tokenizer(hexpert, tmp_path, marker, token):
    """Both cut digits into threes, and only gpt-oss cuts before a capital."""
    model = {"vocab": {"a": 0, "B": 1, "aB": 2, "1": 3, "11": 4}, "merges": ["a B", "1 1"]}
    added = [{"id": token, "content": marker, "special": True}]
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(tokenizer_json(model=model, added_tokens=added))
    )
    assert tokenize(hexpert, tmp_path, "aB1111", env={"HEXPERT_CACHE": str(tmp_path)}) == [2, 4, 4]
    (path,) = tmp_path.glob("v1/converted/*/*.gguf")
    unnamed = tmp_path / "unnamed.gguf"
    unnamed.write_bytes(path.read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.old"))
    word = [0, 1] if marker == "<|channel|>" else [2]
    assert tokenize(hexpert, unnamed, "aB1111") == [*word, 4, 3, 3]


def test_merges_never_make_a_control_token(hexpert, tmp_path):
    model = write_gguf(tmp_path / "v.gguf", **{**KEYS, "token_type": [1, 1, 3, 3]})
    assert tokenize(hexpert, model, "ab") == [2]
    assert tokenize(hexpert, model, "ab", "--no-control") == [0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "tokenizer.ggml.model"),
        ({"model": "bert"}, "'bert'; hexpert has"),
        ({"pre": "falcon"}, "'falcon'; hexpert has gpt-2, smollm"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"tokens": [1, 2, 3, 4]}, "tokenizer.ggml.tokens"),
        ({"tokens": ["a", "b", "ab", "c" * 5000]}, "tokens[3]"),
        ({"token_type": [1, 1]}, "tokenizer.ggml.token_type"),
        ({"token_type": [1, 1, 1, 9]}, "token_type[3]"),
        ({"token_type": [1, 1, 1, 6]}, "token_type[3]"),
        ({"merges": None}, "tokenizer.ggml.merges"),
        ({"merges": ["a b", "ab"]}, "merges[1]"),
        ({"merges": ["a c"]}, "merges[0]"),
        ({"merges": ["a " + "b" * 5000]}, "merges[0]"),
        ({"bos_token_id": 4}, "bos_token_id"),
        ({"eos_token_id": -2}, "eos_token_id"),
        ({"add_bos_token": True}, "bos_token_id is missing"),
        ({"model": "llama", "scores": [0.0, 1.0]}, "tokenizer.ggml.scores"),
        ({"model": "llama", "scores": [0.0, 1.0, float("nan"), 2.0]}, "tokenizer.ggml.scores"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf_vocabulary(hexpert, tmp_path, changes, message):
    model = write_gguf(tmp_path / "v.gguf", **{**KEYS, **changes})
    assert message in hexpert("tokenize", model, "-p", "a", status=1).stderr
