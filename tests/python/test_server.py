"""The API of `hexpert serve`, mostly through the official openai client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy_models
import openai
import pytest
import tiny_models
from chat_support import ARGUMENTS, TOOLS, Driver, as_replayed, reply_as_written, says, tool
from families import END, FAMILIES
from gguf_edit import rewrite
from serving import CHAT, EMBEDDINGS, TEMPLATE, TEXT, as_pieces, serving, write_scripted_model
from tiny_models import BOS_ID, EOS_ID

CONTEXT = 448
HELLO = [says("user", "Hello")]
exact = pytest.mark.skipif(tiny_models.DEVICE != "cpu", reason="only the CPU is always exact")


@pytest.fixture(scope="module")
def tiny(hexpert, tmp_path_factory):
    return tiny_models.converter(hexpert, tmp_path_factory, numpy_models.build_any)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text(TEMPLATE)
    return path


@pytest.fixture(scope="module")
def server(hexpert, tiny, template):
    with serving(hexpert, tiny("qwen3moe"), "--template", template, "--ctx", CONTEXT) as running:
        yield running


def chat(server, messages=HELLO, **settings):
    settings = {"max_tokens": 24, "seed": 1, "temperature": 1, **settings}
    return server.client().chat.completions.create(model="any", messages=messages, **settings)


def streamed(server, messages=HELLO, **settings):
    """What the client's own helper puts together from a stream."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"include_usage": True}
    for chunk in chat(server, messages, stream=True, stream_options=options, **settings):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def essence(completion):
    return completion.usage.total_tokens, [
        (c.message.content or "", c.finish_reason, c.logprobs and c.logprobs.model_dump())
        for c in completion.choices
    ]


# ---- A real model ----


def test_the_openai_client_drives_a_real_model(hexpert, smollm):
    import transformers

    question = [says("system", "Be brief."), says("user", "What is the capital of France?")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    with serving(hexpert, smollm, "--name", "smol") as server:
        assert [model.id for model in server.client().models.list()] == ["smol"]
        assert server.post("/tokenize", messages=question)["tokens"] == ids
        whole = chat(server, question, temperature=0)
        assert "Paris" in whole.choices[0].message.content
        assert (whole.choices[0].finish_reason, whole.usage.prompt_tokens) == ("stop", len(ids))
        again = streamed(server, question, temperature=0)
        assert essence(again) == essence(whole)
        assert again.usage.prompt_tokens_details.cached_tokens == len(ids) - 1

        settings = {"model": "smol", "prompt": "1, 2, 3,", "temperature": 0, "stop": ", 6"}
        complete = server.client().completions.create
        assert complete(**settings).choices[0].text == " 4, 5"
        assert "".join(c.choices[0].text for c in complete(**settings, stream=True)) == " 4, 5"


# ---- Tool calls and text, from a model that follows a script ----


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_call_round_trip(hexpert, tmp_path, family):
    calls = [("write_file", ARGUMENTS), ("now", {})]
    template = FAMILIES[family][1]
    reply = reply_as_written(
        Driver(hexpert), template, as_replayed(calls, reasoning_content="Hm é")
    )
    scripts = {"call": as_pieces(reply.removesuffix(END))}
    model = write_scripted_model(tmp_path / "model.gguf", scripts, template + "@call@")
    with serving(hexpert, model, "--ctx", 4096) as server:
        for ask in (chat, streamed):
            choice = ask(server, tools=TOOLS, max_tokens=999).choices[0]
            message, made = choice.message, choice.message.tool_calls
            assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Hm é")
            assert [(c.function.name, json.loads(c.function.arguments)) for c in made] == calls
            assert not message.content and made[0].id != made[1].id

        replay = [*HELLO, message.model_dump(), says("tool", "Done", tool_call_id=made[0].id)]
        prompt = server.post("/tokenize", messages=replay, tools=TOOLS)
        first_byte = 3 + len(scripts["call"])
        shown = bytes(token - first_byte for token in prompt["tokens"] if token >= first_byte)
        assert b"Done" in shown and "é😀".encode() in shown and b"0.7" in shown
        assert chat(server, replay, tools=TOOLS).usage.prompt_tokens == prompt["count"]


@pytest.mark.parametrize(
    ("pieces", "stop", "text"),
    [
        ([b"\xf0\x9f", b"\x98", b"\x80\xe6", b"\x97\xa5"], None, "😀日"),
        (
            [b"a\xff", b"\xe2\x82", b'"\0', "<|hidden|>", b"\xf0\x9f"],
            None,
            'a\ufffd\ufffd"\0\ufffd',
        ),
        ([b"one S", b"T", b"OP two"], "STOP", "one "),
        ([b"one S", b"TO"], "STOP", "one STO"),
    ],
)
def test_broken_characters_and_stop_strings(hexpert, tmp_path, pieces, stop, text):
    model = write_scripted_model(tmp_path / "model.gguf", {"say": pieces}, "@say@")
    with serving(hexpert, model, "--ctx", 64) as server:
        for limit in (len(pieces), 24):
            settings = {"stop": stop, "max_tokens": limit, "logprobs": True}
            whole = chat(server, **settings)
            assert whole.choices[0].message.content == text
            assert essence(streamed(server, **settings)) == essence(whole)
        assert whole.choices[0].finish_reason == "stop"


# ---- Prompts ----


def test_only_the_template_yields_control_tokens_and_there_is_one_bos(server):
    quote = f"{tiny_models.EOS}{tiny_models.BOS}"
    messages = [says("user", quote), says("tool", quote, tool_call_id="1")]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    assert [token for token in tokens if token in (BOS_ID, EOS_ID)] == [BOS_ID, EOS_ID, EOS_ID]
    assert tokens[0] == BOS_ID
    for prompt in ("", tiny_models.BOS):
        assert server.post("/tokenize", prompt=prompt + tiny_models.EOS)["tokens"] == [
            BOS_ID,
            EOS_ID,
        ]


def test_developer_messages_text_parts_and_unknown_fields(server):
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]
    given = [says("developer", "a"), says("system", "b"), says("user", parts, colour="red")]
    plain = [says("system", "a\n\nb"), says("user", "c\nd")]
    extra = {"colour": {"red": 2**64}, "store": True, "response_format": {"type": "text"}}
    extra |= {"verbosity": "low", "prediction": {"content": "a"}, "typical_p": 1.0}
    assert essence(chat(server, given, extra_body=extra)) == essence(chat(server, plain))


def test_half_a_surrogate_pair_becomes_a_replacement_character(server):
    half, whole = (server.post("/tokenize", prompt=text) for text in ("\\😀\ud83d", "\\😀\ufffd"))
    assert half == whole


def test_the_end_of_the_context(server):
    def complete(length, status=200):
        return server.post(TEXT, status, prompt=[5] * length, max_tokens=99, ignore_eos=True)

    error = complete(CONTEXT, 400)["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    for length in (CONTEXT - 1, CONTEXT - 9):
        result = complete(length)
        assert result["choices"][0]["finish_reason"] == "length"
        assert result["usage"]["total_tokens"] == CONTEXT
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, [says("user", "x" * CONTEXT)], stream=True)
    assert caught.value.code == "context_length_exceeded"


STRICT = tool("f", "")
STRICT["function"]["strict"] = True
REFUSALS = [
    ("messages", []),
    ("messages", [says("robot", "a")]),
    ("messages", [says("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])]),
    ("messages", [says("tool", "a")]),
    ("temperature", 2.5),
    ("temperature", "hot"),
    ("n", 0),
    ("max_tokens", -2),
    ("mirostat", 2),
    ("top_n_sigma", 1),
    ("typical_p", 0),
    ("stop", 10**20),
    ("echo", True),
    ("stop_token_ids", [320]),
    ("seed", 1.5),
    ("stream", 1),
    ("stop", ["x"] * 33),
    ("top_logprobs", 3),
    ("logit_bias", {"320": 1}),
    ("response_format", {"type": "xml"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"contains": {}}}}),
    ("guided_json", {"type": "array", "uniqueItems": True}),
    ("guided_regex", "(a)\\1"),
    ("guided_choice", "a"),
    ("guided_choice", [1]),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("grammar", 'root ::= "a"'),
    ("functions", [{"name": "f"}]),
    ("tools", TOOLS),
    ("tools", [STRICT]),
    ("tool_choice", "required"),
    ("reasoning_effort", ["high"]),
]


def test_what_cannot_be_honoured_gets_a_400_that_names_it(server):
    for name, value in REFUSALS:
        error = server.post(CHAT, 400, **{"messages": HELLO, name: value})["error"]
        assert error["param"].startswith(name) and name in error["message"]
        assert error["type"] == "invalid_request_error"
    for name, value in [
        *(("prompt", prompt) for prompt in ([320], [], 10**20, [10**20])),
        ("suffix", "a"),
        ("best_of", 2),
    ]:
        assert server.post(TEXT, 400, **{"prompt": "a", name: value})["error"]["param"] == name


def test_values_that_ask_for_nothing_change_nothing(server):
    neutral = dict.fromkeys(["json_schema", "response_format", "guided_regex", "grammar"], "")
    neutral |= {"guided_json": False, "guided_choice": [], "prompt_logprobs": False}
    neutral |= {"top_n_sigma": 0, "repeat_penalty": 0, "n_predict": -2}
    usual = {"prompt": "a", "seed": 1, "max_tokens": 8}
    assert server.post(TEXT, **usual, **neutral)["choices"] == server.post(TEXT, **usual)["choices"]


def test_biases_that_leave_no_token_are_the_clients_fault(server):
    banned = dict.fromkeys(map(str, range(320)), -100)
    error = server.post(TEXT, 400, prompt="a", logit_bias=banned)["error"]
    assert "biases" in error["message"]


def test_a_number_past_64_bits_keeps_its_digits(server):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": 12345678901234567891}}}
    reply = server.post(CHAT, messages=HELLO, response_format=form)["choices"][0]["message"]
    text = server.post(TEXT, prompt="a", response_format=form, max_tokens=99)["choices"][0]["text"]
    assert json.loads(reply["content"]) == json.loads(text) == 12345678901234567891


def test_a_model_without_a_template_still_completes_text(hexpert, tiny):
    with serving(hexpert, tiny("qwen3moe")) as server:
        assert "--template" in server.post(CHAT, 400, messages=HELLO)["error"]["message"]
        assert server.post(TEXT, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16


# ---- Constraints ----

PAIR = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"type": "integer", "enum": [1, 2]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
PAIRS = r'\{\s*"a"\s*:\s*(true|false)\s*,\s*"b"\s*:\s*[12]\s*\}'


@pytest.mark.parametrize(
    ("field", "value", "pattern"),
    [
        ("response_format", {"type": "json_schema", "json_schema": {"schema": PAIR}}, PAIRS),
        ("json_schema", PAIR, PAIRS),
        ("guided_json", json.dumps(PAIR), PAIRS),
        ("structured_outputs", {"json": PAIR}, PAIRS),
        ("guided_regex", r"[0-9]{3}-x", r"[0-9]{3}-x"),
        ("structured_outputs", {"regex": "[ab]{4}"}, "[ab]{4}"),
        ("guided_choice", ["yes", "no"], "yes|no"),
        ("structured_outputs", {"choice": ["up", "down"]}, "up|down"),
    ],
)
def test_every_spelling_of_a_constraint_holds(server, field, value, pattern):
    asked = {field: value, "n": 3, "max_tokens": 200}
    texts = [choice["text"] for choice in server.post(TEXT, prompt="a", **asked)["choices"]]
    replies = server.post(CHAT, messages=HELLO, **asked)["choices"]
    for text in texts + [choice["message"]["content"] for choice in replies]:
        assert re.fullmatch(pattern, text.strip()), text


def test_formats_hold_in_responses_and_messages(server):
    form = {"type": "json_schema", "name": "pair", "schema": PAIR}
    response = server.client().responses.create(model="m", input="a", text={"format": form})
    message = server.post("/v1/messages", messages=HELLO, output_config={"format": form})
    assert re.fullmatch(PAIRS, response.output_text.strip())
    assert re.fullmatch(PAIRS, message["content"][0]["text"].strip())
    for asked in (
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json_object": True}},
    ):
        reply = server.post(TEXT, prompt="a", max_tokens=64, **asked)  # past the longest indent
        assert reply["choices"][0]["text"].lstrip()[0] == "{"


# ---- Sampling ----


def test_seeds_and_several_choices(server):
    settings = {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **settings)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert essence(streamed(server, **settings)) == essence(whole)
    assert chat(server).choices[0].message.content == texts[0]
    unseeded = chat(server, seed=None)
    assert (
        essence(chat(server, seed=None))
        != essence(unseeded)
        == essence(chat(server, seed=unseeded.seed))
    )
    both = server.post(TEXT, prompt=["a", [5, 6, 7]], n=2, max_tokens=1)
    assert [choice["index"] for choice in both["choices"]] == [0, 1, 2, 3]
    assert (both["usage"]["prompt_tokens"], both["usage"]["completion_tokens"]) == (5, 4)


def test_logprobs_are_those_of_the_logits(hexpert, server, tiny, tmp_path):
    ids = server.post("/tokenize", messages=HELLO)["tokens"]
    logits = tiny_models.hexpert_logits(hexpert, tiny("qwen3moe"), ids, tmp_path / "logits.npy")[-1]
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    settings = {"max_tokens": 1, "logit_bias": {"70": 100}}
    first = chat(server, logprobs=True, top_logprobs=20, **settings).choices[0].logprobs.content[0]
    assert first.logprob == pytest.approx(expected[70], abs=1e-3)
    top = [entry.logprob for entry in first.top_logprobs]
    assert top == pytest.approx(sorted(expected)[:-21:-1], abs=1e-3)
    older = server.post(TEXT, prompt=ids, logprobs=1, **settings)["choices"][0]["logprobs"]
    assert older["tokens"] == [first.token] == [bytes(first.bytes).decode()]
    assert older["token_logprobs"] == pytest.approx([expected[70]], abs=1e-3)
    assert list(older["top_logprobs"][0].values()) == pytest.approx(top[:1], abs=1e-3)


def test_biases_and_penalties(server):
    a, b = server.post("/tokenize", prompt="AB", add_special_tokens=False)["tokens"]

    def text(**settings):
        settings = {"logit_bias": {a: 100, b: 85}, "max_tokens": 30, "temperature": 0, **settings}
        return server.post(TEXT, prompt="x", **settings)["choices"][0]["text"]

    assert text() == "A" * 30
    assert text(frequency_penalty=2).count("B") >= 8
    assert text(repetition_penalty=10)[:2] == text(repeat_penalty=10)[:2] == "AB"
    assert text(logit_bias={}, presence_penalty=-2) != text(logit_bias={})
    assert text(logit_bias={a: -100, b: 85}) == "B" * 30


def test_stop_tokens_and_a_least_length(server):
    a, b = server.post("/tokenize", prompt="AB", add_special_tokens=False)["tokens"]

    def reply(favourite, **settings):
        settings |= {"logit_bias": {favourite: 100, b: 85}, "temperature": 0}
        choice = server.post(TEXT, prompt="x", **settings)["choices"][0]
        return choice["text"], choice["finish_reason"]

    assert reply(a, stop_token_ids=[7, a]) == reply(EOS_ID) == ("", "stop")
    assert (
        reply(a, stop_token_ids=[a], min_tokens=3) == reply(EOS_ID, min_tokens=3) == ("BBB", "stop")
    )


def test_a_prompt_is_echoed_and_scored(hexpert, server, tiny, tmp_path):
    ids = server.post("/tokenize", prompt="that é tea")["tokens"]
    logits = tiny_models.hexpert_logits(hexpert, tiny("qwen3moe"), ids, tmp_path / "logits.npy")
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    scores = pytest.approx([None, *expected[range(len(ids) - 1), ids[1:]]], abs=1e-3)
    assert server.post("/detokenize", tokens=ids)["prompt"] == tiny_models.BOS + "that é tea"

    settings = {"prompt": "that é tea", "echo": True, "logprobs": 1}
    scored = server.post(TEXT, **settings, max_tokens=0)
    assert scored["usage"]["completion_tokens"] == 0
    choice = scored["choices"][0]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("that é tea", scores)
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(axis=1)[:-1], abs=1e-3)

    ending = {**settings, "max_tokens": 1, "logit_bias": {EOS_ID: 100}}
    chunks = [event["choices"][0] for event in server.events(TEXT, **ending)]
    streamed = [value for c in chunks if c["logprobs"] for value in c["logprobs"]["token_logprobs"]]
    assert "".join(chunk["text"] for chunk in chunks) == "that é tea" and streamed[:-1] == scores

    listed = server.post(TEXT, prompt=ids, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert [
        entry and entry[str(id)]["logprob"] for entry, id in zip(listed, ids, strict=True)
    ] == scores
    assert listed[1][str(expected[0].argmax())]["rank"] == 1
    of_chat = server.post(CHAT, messages=HELLO, prompt_logprobs=0, max_tokens=1, n=2)
    assert len(of_chat["prompt_logprobs"]) == of_chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("pooling", [None, 2, 3])
def test_embeddings_are_the_pooled_hidden_states_of_transformers(hexpert, tmp_path, torch, pooling):
    original = tiny_models.build("qwen3", tmp_path)
    hexpert("convert", tmp_path, tmp_path / "f32.gguf", "--quant", "f32")
    keys = {"qwen3.pooling_type": pooling} if pooling else {}
    inputs = [[5 + (i * j) % 200 for j in range(1 + 3 * i)] for i in range(40)]
    with torch.no_grad():
        states = [original.model(torch.tensor([ids])).last_hidden_state[0] for ids in inputs]
    pooled = torch.stack([{None: s.mean(0), 2: s[0], 3: s[-1]}[pooling] for s in states])
    model = rewrite(tmp_path / "f32.gguf", tmp_path / "pooled.gguf", keys)
    with serving(
        hexpert, model, "--ctx", CONTEXT, "--parallel", 3, "--max-queue", 0, "--batch", 50
    ) as server:
        for dimensions, settings in [
            (None, {}),
            (8, {"dimensions": 8, "encoding_format": "float"}),
        ]:
            made = server.client().embeddings.create(model="any", input=inputs, **settings)
            expected = torch.nn.functional.normalize(pooled[:, :dimensions]).numpy()
            assert np.abs(np.array([item.embedding for item in made.data]) - expected).max() < 2e-3
            assert made.usage.prompt_tokens == sum(map(len, inputs))
        assert server.post(EMBEDDINGS, 400, input="x" * CONTEXT * 9)["error"]["param"] == "input"


def test_defaults_come_from_the_models_metadata(hexpert, server, tiny, template, tmp_path):
    keys = {"general.sampling.temp": 0.0, "tokenizer.chat_template": TEMPLATE}
    with serving(hexpert, rewrite(tiny("qwen3moe"), tmp_path / "cold.gguf", keys)) as cold:
        greedy = essence(chat(server, temperature=0))
        assert essence(chat(cold, temperature=None, seed=None)) == greedy != essence(chat(cold))


# ---- Batching and the prefix cache ----

KINDS = ["qwen3moe", "gemma4-moe", "qwen35moe"]  # plain, with a sliding window, and recurrent


@exact
@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("name", [*KINDS, "deepseek-v3"])
def test_a_reply_is_the_same_alone_or_in_a_crowded_cache(hexpert, tiny, template, name):
    def ask(server, i):
        messages = [says("system", "S" * 70 * (i % 3)), says("user", f"{i} " * (1 + 3 * i))]
        settings = {"max_tokens": 100, "temperature": i % 2, "extra_body": {"ignore_eos": True}}
        completion = chat(server, messages, logprobs=True, **settings)
        return essence(completion)

    options = [tiny(name), "--template", template, "--ctx", CONTEXT]
    alone = []
    for i in range(8):
        with serving(hexpert, *options) as cold:
            alone.append(ask(cold, i))
    with serving(hexpert, *options, "--cache-tokens", 640, "--chunk", 23) as server:
        blocker = server.begin(TEXT, prompt=[5], n=4, max_tokens=200, ignore_eos=True)
        with blocker, ThreadPoolExecutor(16) as pool:
            assert list(pool.map(lambda i: ask(server, i % 8), range(16))) == alone * 2
        assert server.metric("preemptions_total") > 0
        # Whether the crowd left anything in the cache for long enough is a matter of timing.
        cached = server.metric("cached_tokens_total")
        assert [ask(server, 5), ask(server, 5)] == [alone[5]] * 2
        assert server.metric("cached_tokens_total") > cached


@exact
@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("opening", ["", "(thinking)"])
@pytest.mark.parametrize("name", KINDS)
def test_each_of_twenty_turns_reads_only_its_new_tokens(hexpert, tiny, template, name, opening):
    """Replies are longer than a page. Without an opening they come back as they were generated, and
    so are not new. With one, the next prompt parts from the cache where the reply began."""
    options = [tiny(name), "--template", template, "--ctx", 2304]
    with serving(hexpert, *options) as server:
        digits = server.post("/tokenize", prompt="0123456789", add_special_tokens=False)["tokens"]
        settings = {"max_tokens": 80, "logit_bias": dict.fromkeys(digits, 100), "logprobs": True}
        settings["extra_body"] = {"chat_template_kwargs": {"opening": opening}}
        messages, known = [], 0
        for turn in range(20):
            messages.append(says("user", f"Turn {turn}"))
            before = server.metric("processed_tokens_total")
            completion = chat(server, messages, **settings)
            usage = completion.usage
            processed = server.metric("processed_tokens_total") - before - 79
            assert processed == usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
            assert processed <= usage.prompt_tokens - known + 64
            known = usage.prompt_tokens if opening else usage.total_tokens
            messages.append(says("assistant", completion.choices[0].message.content))
            chat(server, [says("user", f"Another conversation {turn}")], max_tokens=1)
    with serving(hexpert, *options) as cold:
        assert essence(chat(cold, messages[:-1], **settings)) == essence(completion)
