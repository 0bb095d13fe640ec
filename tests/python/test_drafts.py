"""Speculative decoding through the commands, the server and Python. tests/unit/test_drafts.c holds
every kind of draft and cache to the results without drafts."""

import json
import re

import pytest
from serving import CHAT, serving, write_scripted_model
from tiny_models import DEVICE

THOUGHT = [bytes([letter, letter]) for letter in b"cdefghijklmnop"]
SCRIPTS = {"think": [b"<think>", *THOUGHT, b"</think>\n\n", b"One ", b"two ", b"three ", b"four"]}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
QUESTION = [{"role": "user", "content": "@think@"}]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("drafts") / "m.gguf", SCRIPTS, TEMPLATE)


def complete(hexpert, model, *options, status=0):
    """This model repeats the last token for ever."""
    arguments = ["-p", "xyz", "-n", 100, "--device", DEVICE, *options]
    return hexpert("complete", model, *arguments, status=status)


def test_drafts_are_on_by_default_and_show_in_the_speeds(hexpert, scripted):
    drafted, plain = complete(hexpert, scripted), complete(hexpert, scripted, "--draft", "none")
    assert drafted.stdout == plain.stdout == "z" * 100 + "\n"
    assert re.search(r"drafts: ([1-9]\d*) of \1 accepted", drafted.stderr)
    assert "drafts" not in plain.stderr


def test_a_named_kind_with_a_count_always_drafts_that_many(hexpert, scripted):
    result = complete(hexpert, scripted, "-md", scripted, "--draft-tokens", 10)
    assert "drafts: 90 of 90 accepted" in result.stderr


def test_drafts_that_cannot_serve_are_refused_by_name(hexpert, scripted, tmp_path):
    scripts = {"think": [piece.upper() for piece in SCRIPTS["think"]]}
    other = write_scripted_model(tmp_path / "other.gguf", scripts, TEMPLATE)
    for draft, words in [
        (other, "--draft FILE has another vocabulary: 279 tokens for the model's 279, which first"),
        ("mtp", "--draft is mtp, but the model has no multi-token prediction head"),
        ("look-up", "--draft takes auto, none, lookup, mtp or a model"),
    ]:
        assert words in complete(hexpert, scripted, "--draft", draft, status=1).stderr


def test_drafts_keep_budgets_stops_and_constraints(hexpert, scripted):
    requests = [
        *({"thinking_token_budget": budget} for budget in (0, 3, 6, 7, 100)),
        {"stop": ["three"]},
        {"max_tokens": 9},
        {"guided_regex": "One two (five|six) seven", "thinking_token_budget": 4},
    ]

    def replies(server):
        for request in requests:
            settings = {"max_tokens": 60, "temperature": 0, "logprobs": True} | request
            yield server.post(CHAT, messages=QUESTION, **settings)["choices"]

    with serving(hexpert, scripted, "--draft", "none") as server:
        expected = list(replies(server))
        assert server.metric("drafted_tokens_total") == 0
    assert expected[2][0]["message"]["reasoning_content"] == "ccddeeffgghh"
    with serving(hexpert, scripted, "--draft", scripted, "--draft-tokens", 5) as server:
        assert list(replies(server)) == expected
        assert 30 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")


def test_bench_says_that_an_acceptance_is_simulated(hexpert, scripted):
    options = ["-p", 8, "-n", 100, "-d", 70, "--parallel", 2, "-r", 1, "--device", DEVICE, "--json"]
    drafts = ["--draft", "lookup", "--draft-tokens", 3, "--accept-length", 2.5]
    prefill, decode = json.loads(hexpert("bench", scripted, *options, *drafts).stdout)["cases"]
    assert decode["simulated"]
    assert not prefill["simulated"]
    assert 2.3 < decode["tokens_per_step"] < 2.6
    assert "needs --draft" in hexpert("bench", scripted, "--accept-length", 2, status=2).stderr


@pytest.mark.slow
def test_python_takes_a_draft_model(scripted):
    from hexpert import Model

    with Model(scripted, device=DEVICE, threads=1, draft=scripted, draft_tokens=4) as model:
        reply = model.generate("xyz", max_tokens=21)
        assert "".join(reply) == "z" * 21
        assert reply.drafted_tokens == reply.accepted_tokens == 16
