"""A prompt's bounds and lifetime, through prompt_driver.c."""

import json
import subprocess

import pytest
from chat_support import TOOLS, says
from serving import write_scripted_model

CALL = '<tool_call>{"name": "write_file", "arguments": {"digits": 7}}</tool_call>'
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{# <tool_call> #}"
    "{{ raise_exception('rendered') if messages[0].content | length > 1000 }}"
)


@pytest.fixture
def run(hexpert, tmp_path):
    write_scripted_model(tmp_path / "model.gguf", {}, TEMPLATE)

    def lines(text, most_tokens, **fields):
        command = [hexpert.path.with_name("prompt_driver"), tmp_path / "model.gguf"]
        request = json.dumps({"messages": [says("user", text)], **fields})
        result = subprocess.run(
            [*command, str(most_tokens), CALL],
            input=request,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return lines


def test_a_prompt_stops_at_its_limit(run):
    assert run("x" * 100, 100)[0] == CALL
    assert run("x" * 101, 100) == ["101 the prompt has at least 101 tokens, and the limit is 100"]


def test_a_hopeless_prompt_is_not_rendered(run):
    (line,) = run("x" * 100_000, 100)
    assert 100 < int(line.split()[0]) <= 100_000


def test_replies_outlive_their_prompt(run):
    assert run("x", 0, tools=TOOLS[:1]) == ['write_file{"digits": "7"}'] * 128
