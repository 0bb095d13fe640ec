"""From a model's text to OpenAI's messages. The driver cuts every reply at every byte, and fails if
that changes the result."""

import families
import pytest
from chat_support import (
    ARGUMENTS,
    USER,
    Driver,
    as_replayed,
    parse,
    read_calls,
    real_templates,
    refuses_tools,
    render,
    reply_as_written,
    says,
    tool,
)
from families import END, FAMILIES

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture
def driver(hexpert):
    return Driver(hexpert)


# ---- Round trips ----


@pytest.mark.parametrize("family", FAMILIES)
def test_tool_calls_and_reasoning_round_trip(driver, family):
    convention, template = FAMILIES[family]
    assert render(driver, template, [USER])["convention"] == convention
    calls = [("write_file", ARGUMENTS), ("now", {})]
    content = None if convention in ("llama", "harmony") else "I will."
    message = as_replayed(calls, content, reasoning_content="Let me\n\nsee <b>")
    parsed = parse(driver, template, reply_as_written(driver, template, message).removesuffix(END))
    assert read_calls(parsed) == calls
    assert (parsed.get("content"), parsed["reasoning"]) == (content, "Let me\n\nsee <b>")

    answer = says("assistant", "It is <3 [sic] {é}", reasoning_content="Easy")
    parsed = parse(driver, template, reply_as_written(driver, template, answer).removesuffix(END))
    assert parsed == {"content": answer["content"], "reasoning": "Easy"}


@pytest.mark.parametrize("template", real_templates())
def test_real_templates_read_back_their_own_calls(driver, template):
    if refuses_tools(driver, template):
        pytest.skip("this template has no known way to call tools")
    calls = [("write_file", ARGUMENTS)]
    reply = reply_as_written(driver, template, as_replayed(calls))
    assert read_calls(parse(driver, template, "</think>" + reply)) == calls


@pytest.mark.parametrize(
    "shown",
    [
        "<x:tool_call><function={{ f.name }}><parameter=a>{{ f.arguments.a }}</parameter>",
        "{# <tool_call> #}<tool_calls>[{{ f | tojson }}]</tool_calls>",
    ],
)
def test_a_convention_that_only_looks_known_refuses_tools(driver, shown):
    assert refuses_tools(driver, families.template(shown))


# ---- What models really write ----

NOW = [("now", "{}")]
XML = (
    "<tool_call>\n<function=write_file>\n<parameter={}>\n{}\n</parameter>\n</function></tool_call>"
)
INVOKE = '<|content_invoke_tool_json|>{"name":"now","args":{}}'
REPLIES = [
    ("qwen3", '<tool_call>{"arguments": {"a": 1}, "name": "f"}', {"calls": [("f", '{"a": 1}')]}),
    ("qwen3", '<tool_call>{"name":"f","arguments":"{\\"a\\":1}"}', {"calls": [("f", '{"a":1}')]}),
    ("qwen3", '<tool_call>{"name": "now"}</tool_call>\nOk', {"calls": NOW, "content": "Ok"}),
    ("qwen3", '<tool_call>{"name":"now","arguments":{}</tool_call>', {"calls": NOW}),
    (
        "qwen3",
        '<tool_call>{"name":"f","arguments":{"a":"</tool_call>\n"}}</tool_call>',
        {"calls": [("f", '{"a":"</tool_call>\\n"}')]},
    ),
    ("qwen3", "<think>a <tool_call> b</think> c", {"reasoning": "a <tool_call> b", "content": "c"}),
    ("qwen3.5", XML.format("digits", "12"), {"calls": [("write_file", '{"digits": "12"}')]}),
    ("qwen3.5", XML.format("text", " a\n"), {"calls": [("write_file", '{"text": " a\\n"}')]}),
    ("qwen3.5", XML.format("count", "x"), {"calls": [("write_file", '{"count": "x"}')]}),
    ("qwen3.5", XML.format("other", "[1]"), {"calls": [("write_file", '{"other": [1]}')]}),
    ("qwen3.5", "<function=now>\n</function>\n</tool_call>", {"calls": NOW}),
    ("glm", "<tool_call>now\n</tool_call>", {"calls": NOW}),
    ("llama3", '<|python_tag|>{"name": "now", "parameters": {}}', {"calls": NOW}),
    ("mistral", "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now{}", {"calls": NOW * 2}),
    ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>{}", {"calls": NOW}),
    ("inkling", f"now{INVOKE}<|end_message|><|message_model|>{INVOKE}", {"calls": NOW * 2}),
    ("inkling", "<|message_model|><|content_text|>Hi<|end_message|>", {"content": "Hi"}),
    ("inkling", f"<|content_thinking|>Hm.{INVOKE}", {"reasoning": "Hm.", "calls": NOW}),
]
NO_CALLS = [
    ("qwen3", " Use <tool_call> tags, or <think>.\n"),
    ("qwen3", '<tool_call>{"a": 1}</tool_call>'),
    ("qwen3", "Half a <tool_ca"),
    ("glm", "Write <tool_call>the name here</tool_call>"),
    ("llama3", '{"name": "Ann", "parameters": {}}'),
    ("mistral", "[TOOL_CALLS] is a token"),
    ("gpt-oss", "No header at all"),
]


@pytest.mark.parametrize(("family", "reply", "expected"), REPLIES)
def test_variations(driver, family, reply, expected):
    assert parse(driver, FAMILIES[family][1], reply) == expected


@pytest.mark.parametrize(("family", "reply"), NO_CALLS)
def test_what_is_no_call_stays_text(driver, family, reply):
    assert parse(driver, FAMILIES[family][1], reply) == {"content": reply}


def test_a_value_that_may_be_a_string_keeps_its_digits(driver):
    tools = [tool("write_file", "", zip={"anyOf": [{"type": "string"}, {"type": "null"}]})]
    for text, expected in [("123", "123"), ("null", None)]:
        parsed = parse(driver, FAMILIES["qwen3.5"][1], XML.format("zip", text), tools=tools)
        assert read_calls(parsed) == [("write_file", {"zip": expected})]


def test_settings_that_limit_calls(driver):
    template, reply = FAMILIES["glm"][1], "<tool_call>now</tool_call>" * 2
    assert parse(driver, template, reply) == {"calls": NOW * 2}
    assert parse(driver, template, reply, parallel_tool_calls=False) == {"calls": NOW}
    assert parse(driver, template, reply, tool_choice="none") == {"content": reply}


def test_a_call_that_is_cut_off_does_not_look_complete(driver):
    parsed = parse(driver, FAMILIES["qwen3.5"][1], XML.format("text", "abc")[:53], completed=False)
    assert parsed == {"calls": [("write_file", '{"text": "ab')]}


def test_a_prompt_may_open_the_reasoning(driver):
    parsed = parse(driver, PLAIN + "<think>\n", "a\n</think>\n\nb", tools=None)
    assert parsed == {"reasoning": "a", "content": "b"}
    quoted = [says("user", "<think>")]
    assert parse(driver, PLAIN, "a", tools=None, messages=quoted) == {"content": "a"}


@pytest.mark.parametrize(
    "reply", [b"a\xe2\x82", b"\xff\x80b\xed\xa0\x80\xf4\x90", "é😀\0".encode()]
)
def test_bytes_become_text_as_in_python(driver, reply):
    assert parse(driver, PLAIN, reply, tools=None) == {"content": reply.decode(errors="replace")}


@pytest.mark.parametrize(
    ("reply", "content"), [("a EEND b", "a E"), ("a EN", "a EN"), ("xéèy", "x"), ("xéé", "xéé")]
)
@pytest.mark.parametrize("completed", [True, False])
def test_stop_strings_end_the_content_alone(driver, reply, content, completed):
    parsed = parse(
        driver, PLAIN, "<think>END</think>" + reply, ["END", "éè"], completed, tools=None
    )
    assert parsed == {"reasoning": "END", "content": content}
