"""Prompts, templates and schemas, in the encodings in which people save them."""

import json

import pytest
from serving import HEARD, write_scripted_model

TEXT = "é 日本 😀\r\ntwo"
TEMPLATE = HEARD + "{{ '@yes@' if messages[0].content == 'é 日本 😀\\r\\ntwo' else '@no@' }}\r\n"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.gguf"
    return write_scripted_model(path, {"yes": [b"Same"], "no": [b"Other"]}, "{{ messages }}")


@pytest.mark.parametrize("encoding", MARKED)
def test_a_byte_order_mark_tells_the_encoding(hexpert, model, tmp_path, encoding):
    def saved(name, text):
        (tmp_path / name).write_bytes(f"\ufeff{text}".encode(encoding))
        return tmp_path / name

    result = hexpert("run", model, "-f", saved("p", TEXT), "--template", saved("t", TEMPLATE))
    assert result.stdout == "Same\n" and "warning" not in result.stderr
    schema = saved("s", json.dumps({"const": TEXT}, ensure_ascii=False))
    assert json.loads(hexpert("complete", model, "-p", "a", "--schema", schema).stdout) == TEXT
    assert hexpert("tokenize", model, "-f", saved("empty", "")).stdout == "[]\n"


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        ("one\ncafé ü".encode("cp1252"), 0, "warning: stdin has the byte 0xE9 on line 2"),
        ("one".encode("utf-16-le"), 0, "warning: stdin has the byte 0x00 on line 1"),
        ("one".encode("utf-16")[:-1], 1, "starts as UTF-16, but is not that at byte 7"),
        (b"\xff\xfea\0\0\xd8a\0", 1, "starts as UTF-16, but is not that at byte 5"),
    ],
)
def test_no_other_encoding_is_guessed(hexpert, model, data, status, words):
    result = hexpert("tokenize", model, "-f", "-", input=data, text=False, status=status)
    assert words in result.stderr.decode() and result.stderr.count(b"\n") == 1
    assert status or len(json.loads(result.stdout)) == len(data)


@pytest.mark.parametrize(("option", "text"), [("--template", TEMPLATE), ("--schema", "{}\n")])
def test_a_nul_does_not_cut_a_template_or_schema_short(hexpert, model, tmp_path, option, text):
    (tmp_path / "file").write_bytes(f"{text}\0more".encode())
    result = hexpert("run", model, "-p", "a", option, tmp_path / "file", status=1)
    assert "byte 0x00 on line 2" in result.stderr
