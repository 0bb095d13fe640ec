"""Responses and Messages as agents send them, and the shapes of every protocol's replies."""

import json
import re

import anthropic
import numpy_models
import openai
import pytest
import tiny_models
from chat_support import ARGUMENTS, TOOLS, call, says
from families import FAMILIES
from schemas import validate
from serving import (
    CHAT,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    TEXT,
    as_pieces,
    serving,
    write_scripted_model,
)

CONTEXT = 4096
FUNCTIONS = [tool["function"] for tool in TOOLS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in FUNCTIONS
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CHATS_NAMES = r"response_format|function\.|json_schema\.|tool_call|continue_final"
THOUGHT = "<think>\nHm é\n</think>\n\n"


def calling(name, arguments):
    return f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
SCRIPTS = {
    "call": THOUGHT + "Writing." + calling("write_file", ARGUMENTS) + calling("now", {}),
    "patch": calling("patch", {"input": 'a "b"\nc'}) + calling("files__now", {}),
    "say": "It is noon. STOP here",
}


@pytest.fixture(scope="module")
def server(hexpert, tmp_path_factory):
    """It replies with the script that the request names."""
    path = tmp_path_factory.mktemp("scripted") / "model.gguf"
    scripts = {name: as_pieces(text) for name, text in SCRIPTS.items()}
    markers = "".join(
        f"{{% if (script or 'say') == '{name}' %}}@{name}@{{% endif %}}" for name in SCRIPTS
    )
    template = FAMILIES["qwen3"][1] + f"{{% if add_generation_prompt %}}{markers}{{% endif %}}"
    with serving(
        hexpert, write_scripted_model(path, scripts, template), "--ctx", CONTEXT
    ) as running:
        yield running


def script(name):
    return {"chat_template_kwargs": {"script": name}}


def prompt_of(server, path, **body):
    """Its count of tokens. The cache then shows whether another request has the same prompt."""
    usage = server.post(path, **body, max_tokens=1, max_output_tokens=1)["usage"]
    cached = usage.get("cache_read_input_tokens", 0)
    return usage.get("prompt_tokens") or usage["input_tokens"] + cached


def assert_same_prompt(server, path, body, chat):
    count = prompt_of(server, path, **body)
    usage = server.post(CHAT, **chat, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == count == usage["prompt_tokens_details"]["cached_tokens"] + 1


def test_completions_have_openais_shapes(server):
    asked = {
        "messages": [says("user", "Hi")],
        "tools": TOOLS,
        "logprobs": True,
        "top_logprobs": 2,
        **script("call"),
    }
    validate("CreateChatCompletionResponse", server.post(CHAT, **asked, n=2))
    chunks = server.events(CHAT, **asked, stream_options={"include_usage": True})
    validate("CreateChatCompletionStreamResponse", *chunks)
    assert [chunk["usage"] is None for chunk in chunks[-2:]] == [True, False]
    validate("CreateCompletionResponse", server.post(TEXT, prompt=["a", "b"], logprobs=2))
    validate("CreateEmbeddingResponse", server.post(EMBEDDINGS, input=["a", "b"]))


# ---- Responses ----


def without_ids(output):
    return [
        {key: value for key, value in item.items() if not key.endswith("id")} for item in output
    ]


def test_a_response_is_the_same_whole_and_streamed(server):
    asked = {"input": "Hi", "tools": FLAT_TOOLS, "metadata": {"a": "b"}, **script("call")}
    whole, events = server.post(RESPONSES, **asked), server.events(RESPONSES, **asked)
    validate("Response", whole)
    validate("ResponseStreamEvent", *events)
    reasoning, message, first, second = whole["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Hm é", "Writing.")
    assert (json.loads(first["arguments"]), second["name"]) == (ARGUMENTS, "now")
    assert (whole["status"], whole["metadata"]) == ("completed", {"a": "b"})
    assert 0 < whole["usage"]["output_tokens_details"]["reasoning_tokens"] < 10

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] and without_ids(done) == without_ids(
        whole["output"]
    )
    for index, text in enumerate(["Hm é", "Writing.", first["arguments"]]):
        assert "".join(e.get("delta", "") for e in events if e.get("output_index") == index) == text

    with server.client().responses.stream(model="", input="Hi") as stream:
        assert stream.get_final_response().output_text == SCRIPTS["say"]
    cut = server.events(RESPONSES, **asked, max_output_tokens=30)
    validate("ResponseStreamEvent", *cut)
    assert cut[-1]["type"] == "response.incomplete"
    assert cut[-1]["response"]["output"][-1]["status"] == "incomplete"


def test_custom_namespaced_and_hosted_tools(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "description": "Edits", "format": grammar},
        {"type": "namespace", "name": "files", "description": "Files", "tools": FLAT_TOOLS[1:]},
        {"type": "web_search"},
    ]
    events = server.events(RESPONSES, input="Hi", tools=tools, **script("patch"))
    validate("ResponseStreamEvent", *events)
    custom, function = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        'a "b"\nc',
    )
    assert (function["namespace"], function["name"]) == ("files", "now")

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"}
        for item in output
    ]
    calls = [
        call("patch", json.dumps({"input": custom["input"]}), custom["call_id"]),
        call("files__now", "{}", function["call_id"]),
    ]
    chat = [says("user", "Hi"), says("assistant", "", tool_calls=calls)]
    chat += [says("tool", "ok", tool_call_id=item["call_id"]) for item in output]
    assert_same_prompt(
        server, RESPONSES, {"input": [says("user", "Hi"), *output, *results]}, {"messages": chat}
    )


@pytest.mark.parametrize("way", ["previous_response_id", "content", "encrypted_content"])
def test_a_response_is_replayed_with_its_reasoning(server, way):
    common = {"instructions": f"Be {way}", "tools": FLAT_TOOLS}
    first = server.post(
        RESPONSES, input="Hi", include=["reasoning.encrypted_content"], **common, **script("call")
    )
    reasoning, *rest = first["output"]
    ids = [item["call_id"] for item in rest[1:]]
    picture = [{"type": "input_text", "text": "ok"}, {"type": "input_image", "image_url": "data:,"}]
    results = [{"type": "function_call_output", "call_id": id, "output": picture} for id in ids]
    if way == "previous_response_id":
        second = {"previous_response_id": first["id"], "input": results}
    else:
        replayed = {"type": "reasoning", "summary": [], way: reasoning[way]}
        second = {"input": [says("user", "Hi"), replayed, *rest, *results], "store": False}

    calls = [call(item["name"], item["arguments"], item["call_id"]) for item in rest[1:]]
    chat = [says("system", f"Be {way}"), says("user", "Hi")]
    chat.append(says("assistant", "Writing.", reasoning_content="Hm é", tool_calls=calls))
    chat += [
        says("tool", [{"type": "text", "text": "ok"}, {"type": "input_image"}], tool_call_id=id)
        for id in ids
    ]
    assert_same_prompt(server, RESPONSES, second | common, {"messages": chat, "tools": TOOLS})


def test_a_small_request_goes_on_from_a_large_response(server):
    shortened = [{"type": "a" * (1 << 20)}]  # to a note, in the prompt but not in the store
    item = {"call_id": "1", "name": "now", "arguments": "{}", "output": shortened}
    turns = [says("user", "Hi")]
    turns += [{"type": kind, **item} for kind in ("function_call", "function_call_output")]
    first = server.post(RESPONSES, input=turns)
    second = server.post(RESPONSES, input="More", previous_response_id=first["id"])
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]


def test_what_responses_refuses(server):
    unstored = server.post(RESPONSES, input="Hi", store=False)
    image = says("user", [{"type": "input_image", "image_url": "data:,"}])
    question, hosted = says("user", "Hi"), {"type": "web_search"}
    strict = {"type": "function", "name": "f", "parameters": UNENFORCEABLE, "strict": True}
    group = {"type": "namespace", "name": "n", "tools": [*FLAT_TOOLS[:1], strict]}
    result = {"type": "function_call_output", "call_id": "1"}
    for body, param in [
        ({"previous_response_id": unstored["id"]}, "previous_response_id"),
        ({"input": [image]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [says("robot", "a")]}, "input[0].role"),
        ({"input": []}, "input"),
        ({"input": "x" * CONTEXT}, "input"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0]"),
        ({"tools": [{"type": "namespace", "name": "n" * 200, "tools": []}]}, "tools[0].name"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex"),
        ({"reasoning": {"effort": []}}, "reasoning.effort"),
        ({"instructions": "Be", "input": [question, {"type": "function_call"}]}, "input[1]"),
        ({"instructions": "Be", "input": [{**result, "call_id": 1}]}, "input[0]"),
        ({"instructions": "Be", "input": [{**result, "output": [{"type": "text"}]}]}, "input[0]"),
        ({"tools": [hosted, {"type": "function"}]}, "tools[1].name"),
        ({"tools": [hosted, strict]}, "tools[1].parameters"),
        ({"tools": [hosted, group]}, "tools[1].tools[1].parameters"),
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            server.client().responses.create(model="", input="Hi", extra_body=body)
        assert caught.value.param == param
        assert not re.search(CHATS_NAMES + "|messages", caught.value.message)


# ---- Messages ----


def test_a_message_is_the_same_whole_and_streamed(server):
    asked = {
        "model": "",
        "max_tokens": 999,
        "messages": [says("user", "Hi")],
        "tools": ANTHROPIC_TOOLS,
    }
    validate("anthropic.Message", server.post(MESSAGES + "?beta=true", **asked, **script("call")))
    validate("anthropic.Event", *server.events(MESSAGES, **asked, **script("call")))
    messages = server.anthropic().messages
    with messages.stream(**asked, extra_body=script("call")) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, messages.create(**asked, extra_body=script("call"))):
        thinking, text, first, second = message.content
        assert (thinking.thinking, text.text, first.input, second.input) == (
            "Hm é",
            "Writing.",
            ARGUMENTS,
            {},
        )
        assert (
            thinking.signature
            and message.stop_reason == "tool_use"
            and message.usage.input_tokens == 1
        )
    counted = messages.count_tokens(model="", messages=asked["messages"], tools=ANTHROPIC_TOOLS)
    assert counted.input_tokens == message.usage.cache_read_input_tokens + 1

    for settings, reason, stop in [
        ({}, "end_turn", None),
        ({"stop_sequences": ["zz", "STOP"]}, "stop_sequence", "STOP"),
        ({"max_tokens": 2}, "max_tokens", None),
    ]:
        message = messages.create(**asked | settings)
        assert (message.stop_reason, message.stop_sequence) == (reason, stop)


def test_blocks_become_the_same_prompt_as_in_chat(server):
    def text(words, **others):
        return {"type": "text", "text": words, **others}

    system = [
        text("x-anthropic-billing-header: cch=12345;"),
        text("Be brief", cache_control={"type": "ephemeral"}),
    ]
    turn = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Writing."),
        {"type": "tool_use", "id": "toolu_1", "name": "write_file", "input": ARGUMENTS},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": [text("full"), IMAGE],
        "is_error": True,
    }
    messages = [
        says("user", "Hi"),
        says("assistant", turn),
        says("user", [result, text("Go on")]),
        says("system", "Note"),
    ]
    tools = [*ANTHROPIC_TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    chat = [
        says("system", "Be brief"),
        says("user", "Hi"),
        says(
            "assistant",
            "Writing.",
            reasoning_content="Hm",
            tool_calls=[call("write_file", json.dumps(ARGUMENTS), "toolu_1")],
        ),
        says("tool", [text("Error:"), text("full"), IMAGE], tool_call_id="toolu_1"),
        says("user", "Go on"),
        says("system", "Note"),
    ]
    assert_same_prompt(
        server,
        MESSAGES,
        {"system": system, "messages": messages, "tools": tools},
        {"messages": chat, "tools": TOOLS},
    )


def test_a_last_assistant_message_is_continued(server):
    messages = [says("user", "Hi"), says("assistant", "It is q")]
    assert server.post(MESSAGES, messages=messages, max_tokens=2)["content"][0]["text"] == "qq"
    reply = server.post(CHAT, messages=messages, max_tokens=2, continue_final_message=True)
    assert reply["choices"][0]["message"]["content"] == "qq"


def test_errors_name_the_fields_of_messages(server):
    def shaped(schema):
        return {"type": "json_schema", "schema": schema}

    question, hosted = says("user", "Hi"), {"type": "web_search_20250305", "name": "web_search"}
    strict = {"name": "f", "input_schema": UNENFORCEABLE, "strict": True}
    continued = [question, says("assistant", "It")]
    for body, field in [
        ({"output_config": {"format": shaped(UNENFORCEABLE)}}, "output_config.format"),
        ({"output_format": shaped(UNENFORCEABLE)}, "output_format"),
        ({"output_config": {"format": shaped(None)}}, "output_config.format.schema"),
        ({"output_config": {"format": shaped({})}, "messages": continued}, "messages[1]"),
        ({"messages": [question, says("assistant", [{"type": "tool_use"}])]}, "messages[1]"),
        ({"messages": [says("user", [{"type": "tool_result"}])]}, "messages[0]"),
        ({"system": [{"type": "text", "text": "Be"}, IMAGE]}, "system[1]"),
        ({"system": 1}, "system"),
        ({"tools": [hosted, {"input_schema": {}}]}, "tools[1].name"),
        ({"tools": [hosted, strict]}, "tools[1].input_schema"),
        ({"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "all"}}, "tool_choice.type"),
        ({"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice"),
    ]:
        asked = {"system": "Be", "messages": [question]} | body
        message = server.post(MESSAGES, 400, **asked)["error"]["message"]
        assert message.startswith(f"`{field}` ") and not re.search(CHATS_NAMES, message)


def test_errors_are_anthropics(server):
    def error(content):
        with pytest.raises(anthropic.BadRequestError) as caught:
            server.anthropic().messages.create(
                model="", max_tokens=1, messages=[says("user", content)]
            )
        assert caught.value.body["error"]["type"] == "invalid_request_error"
        return caught.value.body["error"]["message"]

    count, most = re.fullmatch(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", error("x" * CONTEXT)
    ).groups()
    assert int(count) > int(most) == CONTEXT - 1
    assert "`messages[0]` has a part of type image" in error([IMAGE])


# ---- An agent's conversation ----


def chat_turn(turn, reasoning, arguments, result):
    calls = [call("now", json.dumps(arguments), f"call_{turn}")]
    return [
        says("assistant", None, reasoning_content=reasoning, tool_calls=calls),
        says("tool", result, tool_call_id=f"call_{turn}"),
    ]


def responses_turn(turn, reasoning, arguments, result):
    return [
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": reasoning}],
        },
        {
            "type": "function_call",
            "call_id": f"call_{turn}",
            "name": "now",
            "arguments": json.dumps(arguments),
        },
        {"type": "function_call_output", "call_id": f"call_{turn}", "output": result},
    ]


def messages_turn(turn, reasoning, arguments, result):
    use = {"type": "tool_use", "id": f"toolu_{turn}", "name": "now", "input": arguments}
    return [
        says("assistant", [{"type": "thinking", "thinking": reasoning, "signature": "x"}, use]),
        says("user", [{"type": "tool_result", "tool_use_id": use["id"], "content": result}]),
    ]


def body_for(path, history, turn):
    if path == CHAT:
        return {
            "messages": [says("system", "Be brief"), *history],
            "tools": TOOLS[1:],
            "max_tokens": 4,
        }
    if path == RESPONSES:
        return {
            "instructions": "Be brief",
            "input": history,
            "tools": FLAT_TOOLS[1:],
            "store": False,
            "max_output_tokens": 4,
        }
    system = [
        {"type": "text", "text": text}
        for text in (f"x-anthropic-billing-header: cch={turn};", "Be brief")
    ]
    return {"system": system, "messages": history, "tools": ANTHROPIC_TOOLS[1:], "max_tokens": 4}


@pytest.mark.parametrize(
    "name", ["qwen3moe", pytest.param("qwen35moe", marks=[pytest.mark.heavy, pytest.mark.slow])]
)
def test_each_of_an_agents_thirty_turns_reads_only_its_new_tokens(hexpert, tmp_path_factory, name):
    model = tiny_models.converter(hexpert, tmp_path_factory, numpy_models.build_any)(name)
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(FAMILIES["qwen3"][1])
    with serving(hexpert, model, "--template", template, "--ctx", 2 * CONTEXT) as server:
        for path, turn_of in [
            (CHAT, chat_turn),
            (RESPONSES, responses_turn),
            (MESSAGES, messages_turn),
        ]:
            history, known = [says("user", f"Work on {path}")], 0
            for turn in range(30):
                before = server.metric("prompt_tokens_total"), server.metric("cached_tokens_total")
                server.events(path, **body_for(path, history, turn))
                count = server.metric("prompt_tokens_total") - before[0]
                assert server.metric("cached_tokens_total") - before[1] >= known - 16, (path, turn)
                known = count
                history += turn_of(turn, "Hm", {"zone": turn}, f"Result {turn}")
                history += [says("system", "A reminder")] if turn % 7 == 3 else []
            assert known > 2000
