"""hexpert.Model: on scripted models for its replies, and against transformers for its tokens."""

import concurrent.futures
import functools
import gc
import multiprocessing

import pytest
import tiny_models
from serving import HEARD, write_scripted_model
from tiny_models import DEVICE

from hexpert import Model, Sampling

pytestmark = pytest.mark.slow
GREEDY = Sampling(temperature=0)
SCRIPTS = {
    "think": [b"<think>", b"Hm", b"</think>\n\n", b"Hi \xc3", b"\xa9 there"],
    "call": [
        b"<tool_call>\n",
        b'{"name": "now", "arguments": {"zone"',
        b': "UTC"}}',
        b"\n</tool_call>",
    ],
    "done": [b"It is noon"],
}
TEMPLATE = """
{%- for m in messages %}{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|endoftext|>{% endfor %}
{%- if add_generation_prompt %}assistant:{{ script }}{% endif %}"""
load = functools.partial(Model, device=DEVICE, threads=1)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("a é") / "model.gguf", SCRIPTS, TEMPLATE)


@pytest.fixture(scope="module", params=["qwen3moe", "qwen35"])
def tiny(request, hexpert, tmp_path_factory, torch):
    """A plain model and a recurrent one, as transformers has them and as a GGUF file."""
    folder = tmp_path_factory.mktemp(request.param)
    original = tiny_models.build(request.param, folder)
    hexpert("convert", folder, folder / "f32.gguf", "--quant", "f32")
    return original, folder / "f32.gguf"


def test_tokens_are_those_of_transformers(tiny, torch):
    original, path = tiny
    with load(path) as model:
        text = "that é😀\r\n\0 tea"
        prompt = tiny_models.make_tokenizer().encode(text)
        assert model.tokenize(text) == prompt and model.detokenize(prompt) == text
        assert model.tokenize(tiny_models.EOS, bos=False, special=True) == [tiny_models.EOS_ID]
        assert tiny_models.EOS_ID not in model.tokenize(tiny_models.EOS)
        assert (model.info.vocabulary, model.device) == (tiny_models.VOCABULARY, DEVICE)

        reply = model.generate(text, max_tokens=12, sampling=GREEDY)
        assert "".join(reply) == model.detokenize(reply.tokens) and reply.finish_reason == "length"
    logits = torch.tensor(tiny_models.logits_of(original, prompt + reply.tokens))[-13:-1]
    assert (logits.amax(dim=1) - logits[range(12), reply.tokens] < 0.01 * logits.std()).all()


def finished(reply):
    reply.message()
    return reply.tokens


def test_replies_may_be_abandoned_take_turns_or_run_in_threads(tiny):
    prompts = [[5, 6, 7] * 200, [5, 6, 7] * 100 + [9], [8]]

    def start(model, prompt):
        return model.generate(prompt, max_tokens=10, sampling=Sampling(temperature=1, seed=3))

    options = {"context": 640, "exact": True}
    expected = [finished(start(load(tiny[1], **options), prompt)) for prompt in prompts]
    model = load(tiny[1], **options)
    next(start(model, prompts[1]))
    replies = [start(model, prompt) for prompt in prompts]
    for reply in replies * 3:
        next(reply, None)
    assert [finished(reply) for reply in replies] == expected
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: finished(start(model, prompt)), prompts)) == expected


def test_a_list_of_prompts_gives_the_tokens_that_each_gives_alone(tiny):
    prompts = [[5 + i, 6, 7] * (1 + 20 * i) for i in range(8)]
    options = {"max_tokens": 20, "temperature": 1, "seed": 3, "logprobs": 2}
    alone = [load(tiny[1], exact=True).generate(prompt, **options) for prompt in prompts]
    for cache_tokens in (0, 512):  # in the second, they must wait for each other
        model = load(tiny[1], exact=True, context=512, cache_tokens=cache_tokens)
        together = model.generate(prompts, **options)
        assert [*map(finished, together)] == [*map(finished, alone)]
        assert [reply.logprobs for reply in together] == [reply.logprobs for reply in alone]
    replies = model.generate(["a", "b"], max_tokens=1)
    assert [reply.prompt_tokens for reply in replies] == [model.tokenize(text) for text in "ab"]


def test_each_turn_of_a_chat_reads_only_what_is_new(tiny):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"
    model, messages, known = load(tiny[1], context=4096, chat_template=template), [], 0
    for turn in range(20):
        messages.append({"role": "user", "content": f"Question {turn}: " + "what then? " * 4})
        reply = model.chat(messages, max_tokens=8, seed=turn)
        messages.append(reply.message())
        assert known - 64 <= reply.cached_tokens < len(reply.prompt_tokens)
        known = len(reply.prompt_tokens)
    assert known > 1000


def assert_are_those_of(logprobs, tokens, expected, top):
    assert [entry.token for entry in logprobs] == tokens and len(expected) == len(tokens)
    tolerance = 0.01 * expected.std()
    for entry, row in zip(logprobs, expected, strict=True):
        assert abs(entry.logprob - row[entry.token]) < tolerance and len(entry.top) == top
        for (token, value), best in zip(entry.top.items(), row.topk(top).values, strict=True):
            assert abs(value - row[token]) < tolerance and abs(value - best) < tolerance


def test_log_probabilities_and_scores_are_those_of_transformers(tiny, torch):
    original, path = tiny
    model, prompt = load(path), [(7 * i) % 200 + 5 for i in range(150)]
    reply = model.generate(
        prompt, max_tokens=10, logprobs=3, temperature=2, presence_penalty=1, seed=1
    )
    text = prompt + finished(reply)
    expected = torch.tensor(tiny_models.logits_of(original, text)).log_softmax(1)[:-1]
    assert_are_those_of(reply.logprobs, reply.tokens, expected[149:], 3)
    assert_are_those_of(model.score(text, top=20), text[1:], expected, 20)
    short, whole = model.score([text[100:101], text[100:]], prompt=text[:100])
    assert_are_those_of(short, text[100:101], expected[99:100], 0)
    assert_are_those_of(whole, text[100:], expected[99:], 0)
    assert model.score([9]) == [] and model.generate("a", max_tokens=1).logprobs == []


def test_seeds_and_penalties(tiny):
    model = load(tiny[1])

    def tokens(**settings):
        return tuple(finished(model.generate("a", max_tokens=30, sampling=Sampling(**settings))))

    assert tokens(seed=1) == tokens(seed=1)
    by_keyword = model.generate("a", max_tokens=30, sampling=Sampling(seed=1, top_k=1), top_k=None)
    assert tuple(finished(by_keyword)) == tokens(seed=1)
    assert len({tokens(seed=1), tokens(seed=2), tokens(), tokens()}) == 4
    assert tokens(temperature=0) == tokens(top_p=0) == tokens(top_k=1) == tokens(min_p=1)


def test_a_penalty_falls_on_the_reply_alone(scripted):
    sampling = Sampling(temperature=0, presence_penalty=1e3)
    text = "".join(load(scripted, context=64).generate("x", max_tokens=2, sampling=sampling))
    assert text == "x"


def test_reasoning_is_kept_apart_and_characters_whole(scripted):
    model = load(scripted, context=256)
    ask = functools.partial(model.chat, "Hello", chat_template_kwargs={"script": "@think@"})
    assert list(ask()) == ["Hi ", "é there"]
    assert next(ask().pieces()) == ("reasoning", "Hm")
    reply = ask(stop=["é th", "zz"])
    assert reply.message() == {"role": "assistant", "content": "Hi ", "reasoning_content": "Hm"}
    assert reply.finish_reason == "stop"
    both = model.chat(["Hello", [{"role": "user", "content": "Hi"}]], **ask.keywords)
    assert ["".join(reply) for reply in both] == ["Hi é there"] * 2
    assert "".join(ask(max_tokens=4)) == "Hi \ufffd" and list(ask(max_tokens=0)) == []


def test_a_tool_call_and_its_result(scripted):
    model = load(scripted, context=512)
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": "Time? <|endoftext|>"}]
    reply = model.chat(messages, tools=tools, chat_template_kwargs={"script": "@call@"})
    assert "Time? <|endoftext|>" in model.detokenize(reply.prompt_tokens), "it must stay text"
    (call,) = (message := reply.message())["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": '{"zone": "UTC"}'}
    assert reply.finish_reason == "tool_calls"
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "12:00"}]
    answer = model.chat(messages, tools=tools, chat_template_kwargs={"script": "@done@"})
    assert "".join(answer) == "It is noon" and '"UTC"' in model.detokenize(answer.prompt_tokens)
    assert (
        "".join(load(scripted, context=64, chat_template=HEARD + "@done@").chat("a"))
        == "It is noon"
    )


def test_the_end_of_the_context(scripted):
    model = load(scripted, context=64)
    reply = model.generate("x" * 60)
    assert ("".join(reply), reply.finish_reason) == ("x" * 5, "length")
    with pytest.raises(ValueError, match="the prompt has 65 tokens, and the context holds 64"):
        model.generate("x" * 65)


def test_a_reply_outlives_its_model_but_not_its_closing(scripted):
    reply = load(scripted, context=64).generate("x")
    gc.collect()
    assert next(reply) == "x"
    with load(scripted, context=64) as model:
        reply = model.generate("x")
    for use in (lambda: next(reply), lambda: model.tokenize("a"), lambda: model.chat("a")):
        with pytest.raises(ValueError, match="the model is closed"):
            use()
    model.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_no_hang(scripted):
    model = Model(scripted, device="cpu", threads=2, context=64)

    def child():
        with pytest.raises(RuntimeError, match="after a fork"):
            next(model.generate("x"))
        model.close()
        assert next(Model(scripted, device="cpu", threads=2, context=64).generate("y")) == "y"

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and next(model.generate("x")) == "x"


def test_a_folder_is_converted_into_the_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HEXPERT_CACHE", str(tmp_path))
    assert load(f"{tiny[1].parent}:q8_0").info == load(tiny[1]).info
    assert len(list(tmp_path.rglob("*.gguf"))) == 1
    with pytest.raises(OSError, match="cannot get"):
        load(tmp_path)


def test_a_missing_gpu_is_an_error_that_names_the_mend(scripted):
    with pytest.raises((RuntimeError, ValueError), match="HEXPERT_CUDA=ON|driver|no GPU 99"):
        load(scripted, device="cuda:99")


def test_bad_input(scripted, tmp_path):
    model, page = load(scripted, context=64), tmp_path / "page.gguf"
    page.write_text("<!DOCTYPE html><html></html>")
    for action, kind, message in [
        (lambda: load(tmp_path / "none.gguf"), FileNotFoundError, "none.gguf"),
        (lambda: load(page), ValueError, "HTML"),
        (lambda: load(scripted, device="gpu"), ValueError, "device is 'gpu'"),
        (lambda: load(scripted, tier="fastest"), RuntimeError, 'tier "fastest"'),
        (lambda: load(scripted, threads=2**32 + 1), ValueError, "threads is 4294967297"),
        (lambda: load(scripted, cache_type="q4_k"), ValueError, "cache_type is 'q4_k'"),
        (
            lambda: load(scripted, context=64, chat_template="{% if %}").chat("a"),
            ValueError,
            "line 1",
        ),
        (lambda: model.generate([2**32]), ValueError, "an id in prompt is 4294967296"),
        (lambda: model.generate([1, "a"]), TypeError, "an id in prompt is str"),
        (lambda: model.generate(""), ValueError, "the prompt is empty"),
        (lambda: model.generate("a", stop="a\0b"), ValueError, "stop holds a NUL"),
        (lambda: model.generate("a", max_tokens=-1), ValueError, "max_tokens is -1"),
        (lambda: next(model.generate("a", sampling=Sampling(top_p=2))), ValueError, "top_p"),
        (lambda: model.generate("a", temprature=1), TypeError, "temprature"),
        (lambda: model.generate("a", logprobs=21), ValueError, "logprobs is 21"),
        (lambda: model.score(""), ValueError, "the text is empty"),
        (lambda: load(scripted, context=128, cache_tokens=64), ValueError, "`cache_tokens`"),
        (lambda: model.chat([{"content": "a"}]), ValueError, "role"),
    ]:
        with pytest.raises(kind, match=message):
            action()
    assert next(model.generate("x")) == "x"
