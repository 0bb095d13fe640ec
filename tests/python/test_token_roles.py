"""Which tokens end a text, which are never drawn, and templates that are none."""

import json

import gguf
import pytest
from gguf_edit import rewrite
from serving import CHAT, TEMPLATE, TEXT, serving, write_scripted_model

ENDS = [
    "<eos>",
    "<|file_sep|>",
    "<|repo_name|>",
    "<|fim_pad|>",
    "[EOS]",
    "[EOT]",
    "<|end|>",
    "</s>",
]
SCRIPTS = {f"end{i}": [b"on", end, b"ward"] for i, end in enumerate(ENDS)} | {
    "typed": [b"on", b"<|im_end|>", b"ward"],
    "listed": [b"on", "<|listed|>", b"ward"],
    "filled": [b"on", "<|filled|>", b"ward"],
    "marker": [b"on", "<|fim_middle|>", b"ward"],
    "html": [b"on", b"</s>", b"ward"],
}


def spellings(path):
    return gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("roles") / "m.gguf", SCRIPTS, TEMPLATE)


def reply(server, script):
    answer = server.post(TEXT, prompt=f"@{script}@", temperature=0, max_tokens=9)["choices"][0]
    assert answer["finish_reason"] == "stop"
    return answer["text"]


def test_end_tokens_that_no_usual_key_names(hexpert, scripted, tmp_path):
    keys = {
        "tokenizer.ggml.eos_token_ids": [0, spellings(scripted).index("<|listed|>")],
        "tokenizer.ggml.fim_sep_token_id": spellings(scripted).index("<|filled|>"),
    }
    with serving(hexpert, rewrite(scripted, tmp_path / "m.gguf", keys)) as server:
        replies = {script: reply(server, script) for script in SCRIPTS}
    assert replies == dict.fromkeys(SCRIPTS, "on") | {"marker": "onward", "html": "on</s>ward"}


@pytest.mark.parametrize(
    ("script", "keys", "other"),
    [("end7", {"tokenizer.ggml.model": "gemma4"}, "<|listed|>"), ("end6", {}, "<|channel|>")],
    ids=["</s> in Gemma 4", "<|end|> in gpt-oss"],
)
def test_spellings_that_end_nothing_in_one_family(hexpert, scripted, tmp_path, script, keys, other):
    tokens = [other if token == "<|listed|>" else token for token in spellings(scripted)]
    path = rewrite(scripted, tmp_path / "m.gguf", keys | {"tokenizer.ggml.tokens": tokens})
    assert "onward" in hexpert("complete", path, "-p", f"@{script}@", "--temp", 0).stdout


def test_suppressed_tokens_are_never_drawn(hexpert, scripted, tmp_path):
    """After "x" the model says "x", and all else is equally likely."""
    tokens = spellings(scripted)
    allowed = [tokens.index(letter) for letter in "yz"] + [0]
    banned = [-1, 10**6, *(i for i in range(len(tokens)) if i not in allowed)]
    path = rewrite(scripted, tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": banned})
    favour = {"logit_bias": {str(tokens.index("x")): 100, "0": -100}}
    with serving(hexpert, path) as server:
        for settings in [{"temperature": 0}, {"temperature": 2, "top_p": 1, "n": 3}]:
            for choice in server.post(TEXT, prompt="x", max_tokens=20, **favour, **settings)[
                "choices"
            ]:
                assert len(choice["text"]) == 20
                assert set(choice["text"]) <= set("yz")
        constrained = server.post(TEXT, prompt="x", temperature=0, guided_regex="[xz]{4}")
        assert constrained["choices"][0]["text"] == "zzzz"
        refusal = server.post(TEXT, 400, prompt="x", guided_regex="x")
        assert "file suppresses" in refusal["error"]["message"]


@pytest.mark.parametrize(
    "template", ["mistral-v7-tekken", "{{ bos_token }}{{ messages | length }}"]
)
def test_a_template_that_drops_the_users_text_is_refused(hexpert, scripted, tmp_path, template):
    path = rewrite(scripted, tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    result = hexpert("run", path, "-p", "hello", status=1)
    assert "leaves out the user's text" in result.stderr
    assert result.stdout == ""
    with serving(hexpert, path) as server:
        refusal = server.post(CHAT, 400, messages=[{"role": "user", "content": "hello"}])
        assert "leaves out the user's text" in json.dumps(refusal)
        assert reply(server, "typed") == "on"
