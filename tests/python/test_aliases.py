"""Command lines as people bring them from llama.cpp and Ollama."""

import json
import re
import subprocess

import pytest
from conftest import ROOT
from serving import TEXT, serving, write_scripted_model

TEMPLATE = """
{{- messages | map(attribute='content') | join }}
{{- '@quick@' if enable_thinking is false else '@' ~ messages[0].role ~ '@' }}"""
SCRIPTS = {"quick": [b"Quick"], "system": [b"With system"], "user": [b"Plain"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("aliases") / "m.gguf", SCRIPTS, TEMPLATE)


@pytest.fixture
def outcome(hexpert, model):
    def run(line):
        result = hexpert(*[model if word == "M" else word for word in line.split()], input="a" * 99)
        return re.sub(r".* free of .*", "", result.stdout), result.stderr

    return run


@pytest.mark.parametrize(
    ("theirs", "ours", "neither"),
    [
        ("show -m M -c 777", "info M --ctx 777", "info M"),
        ("info -hf M --ctx_size=777", "info M --ctx 777", "info M"),
        ("info M -c 0 -t -1 -dev none", "info M --device cpu", "info M -c 1"),
        ("info M -ctk q8_0 -ub 16 -ngl 0", "info M --kv q8_0 --batch 16 --device cpu", "info M"),
        (
            "complete M -p a --temperature 9 -s 5",
            "complete M -p a --temp 9 --seed 5",
            "complete M -p a --temp 9",
        ),
        ("complete M -p a --n-predict 3", "complete M -p a -n 3", "complete M -p a"),
        ("complete M -p a -n -1 -c 200", "complete M -p a -n 200", "complete M -p a"),
        ("run M -p a -sys S", "run M -p a -s S", "run M -p a"),
        ("run M -p a --reasoning off", "run M -p a --reasoning none", "run M -p a"),
        ("run M -p a --think=false", "run M -p a --reasoning none", "run M -p a --think"),
        (
            "tokenize M -p @user@<|endoftext|> --no-parse-special",
            "tokenize M -p @user@<|endoftext|> --no-control",
            "tokenize M -p @user@<|endoftext|>",
        ),
    ],
)
def test_an_alias_does_what_our_option_does(outcome, theirs, ours, neither):
    printed, messages = outcome(theirs)
    assert printed == outcome(ours)[0] != outcome(neither)[0]
    assert "note:" not in messages


@pytest.mark.parametrize(
    "words", ["-ngl 99", "--jinja", "-fa", "-fa on", "--flash-attn=1", "--n-cpu-moe 9", "-np 1"]
)
def test_what_hexpert_decides_gets_one_line(outcome, words):
    printed, messages = outcome(f"run {words} M -p a")
    assert printed == "Plain\n"
    name = re.split("[ =]", words)[0]
    assert re.match(rf"note: {name} is ignored: .+\nprefill", messages)


def test_ollamas_names_for_commands(hexpert, model):
    assert hexpert("pull", model).stdout == f"{model}\n"
    assert hexpert("ls", "--json").stdout == hexpert("list", "--json").stdout != ""


def test_a_line_for_llama_server(hexpert, model):
    line = "-c 512 -np 3 --alias tiny --jinja -ngl 99 -fa on --cpu-moe -ctk q8_0 -ctv q8_0"
    with serving(hexpert, f"--model={model}", *line.split()) as server:
        assert "up to 512 tokens a request and 3 requests at once" in server.log
        assert server.log.count("note:") == 4
        assert json.loads(server.ask("/v1/models").data)["data"][0]["id"] == "tiny"


@pytest.mark.parametrize("option", ["--presence-penalty", "--frequency-penalty"])
def test_penalties_are_the_servers_defaults(hexpert, model, option):
    def text(server, **fields):
        reply = server.post(TEXT, prompt="a", max_tokens=60, seed=1, ignore_eos=True, **fields)
        return reply["choices"][0]["text"]

    field = option[2:].replace("-", "_")
    with serving(hexpert, model, "--temp", 9, option, 2) as server:
        default = text(server)
        assert default == text(server, **{field: 2}) != text(server, **{field: 0})


def test_every_alias_is_a_real_option_of_llama_cpp_or_ollama(llama_cpp):
    tools = ["server", "cli", "completion", "perplexity", "bench", "tokenize"]
    helps = [
        subprocess.run(
            [llama_cpp / f"bin/llama-{tool}", "--help"], capture_output=True, check=False
        )
        for tool in tools
    ]
    real = set(re.findall(r"-[\w-]+", "".join(result.stdout.decode() for result in helps)))
    rows = re.findall(r'^    \{"(-[^"]+)"', (ROOT / "tools/cli/aliases.c").read_text(), re.M)
    names = {name for row in rows for name in row.split("|") if name}
    ollama, converter = {"--think", "--format", "--nowordwrap"}, {"--outtype", "--outfile"}
    assert len(names) > 100 and names - real == ollama | converter
