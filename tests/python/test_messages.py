"""From OpenAI's messages to a template's, with no text lost."""

import itertools
import json

import pytest
from chat_support import (
    TOOLS,
    USER,
    Driver,
    as_replayed,
    call,
    parse,
    real_templates,
    refuses_tools,
    render,
    says,
    tool,
)
from families import FAMILIES

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture
def driver(hexpert):
    return Driver(hexpert)


def refusal(driver, messages, template=PLAIN, **fields):
    return driver(template=template, request={"messages": messages, **fields})["error"]


MIXED = [says("developer", "a"), says("system", "b"), USER, says("assistant", "c")]
MIXED += [says("system", "d"), says("user", [{"type": "text", "text": t} for t in "ef"])]
FUSSY = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and CASE }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "<system>a\n\nb<user>Hi<assistant>c<system>d<user>e\nf"),
        ("not loop.first", "<system>a\n\nb<user>Hi<assistant>c<user>d\n\ne\nf"),
        ("true", "<user>a\n\nb\n\nHi<assistant>c<user>d\n\ne\nf"),
    ],
)
def test_developer_and_system_messages_lose_no_text(driver, refused, expected):
    assert render(driver, FUSSY.replace("CASE", refused) + PLAIN, MIXED)["text"] == expected


@pytest.mark.parametrize(
    ("wire", "shown"), [('{"a": 0.7}', "{'a': 0.7}"), ("", "{}"), ("{a", "{'input': '{a'}")]
)
def test_arguments_are_a_string_on_the_wire_and_an_object_in_the_template(driver, wire, shown):
    template = PLAIN + "{% for c in messages[1].tool_calls %}{{ c.function.arguments }}{% endfor %}"
    messages = [USER, says("assistant", None, tool_calls=[call("f", wire)])]
    assert render(driver, template, messages)["text"] == "<user>Hi<assistant>" + shown


def test_ids_take_the_shape_that_a_family_knows(driver):
    messages = [USER, as_replayed([("f", {}), ("g", {})]), says("tool", "!", tool_call_id="call_1")]
    assert "tool:functions.g:1!" in render(driver, FAMILIES["kimi"][1], messages)["text"]
    assert render(driver, FAMILIES["mistral"][1], messages)["text"].count("call00001") == 2


def test_tools_and_calls_that_a_template_leaves_out_are_written_in(driver):
    messages = [says("system", "S"), USER, as_replayed([("now", {})])]
    result = render(driver, PLAIN + "{# <|tool_call|> #}", messages, tools=TOOLS)
    assert result["text"].startswith("<system>S\n\nYou have these tools")
    assert json.dumps(TOOLS[1]["function"]) in result["text"]
    assert result["text"].endswith('<tool_call>[{"name": "now", "arguments": {}}]')
    assert "<tool_call>" not in result["foreign"]


def test_settings_reach_the_template(driver):
    template = (
        "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }} {{ bos_token }}|{{ messages }}"
    )
    extra = {"mood": "calm", "bos_token": "x"}
    result = render(driver, template, [USER], reasoning_effort="low", chat_template_kwargs=extra)
    assert result["text"].startswith("True low calm <s>|")
    assert render(driver, template, [USER], reasoning_effort="none")["text"].startswith("False")


# ---- Conversations that templates dislike ----


def conversation(script):
    """A message for each letter, with words of its own. `c` and `p` make one call and two, and have
    their results after them. `b` has text beside its call."""
    words = (f"W{n}W" for n in itertools.count())
    messages = []
    for letter in script:
        if letter in "cpb":
            calls = [("now", {"a": next(words)}) for _ in range(1 + (letter == "p"))]
            messages.append(as_replayed(calls, next(words) if letter == "b" else None))
            messages += [
                says("tool", next(words), tool_call_id=f"call_{i}") for i in range(len(calls))
            ]
        else:
            role = {"s": "system", "d": "developer", "u": "user"}.get(letter, "assistant")
            messages.append(says(role, "" if letter == "e" else next(words)))
    return messages, [f"W{n}W" for n in range(int(next(words)[1:-1]))]


SCRIPTS = [
    "uu",
    "uaau",
    "au",
    "s",
    "dsuasu",
    "ueu",
    "ucu",
    "sucsc",
    "up",
    "ub",
    "uac",
    "ucdau",
    "sac",
]


def check_no_text_is_lost(driver, template):
    tools = (
        None
        if refuses_tools(driver, template)
        else [{"type": "function", "function": {"name": "now"}}]
    )
    for script in SCRIPTS:
        messages, words = conversation(script)
        text = render(driver, template, messages, tools=tools)["text"]
        assert all(word in text for word in words), (script, text)


def refusing(case, template=FAMILIES["qwen3"][1]):
    check = "{% for m in messages %}{% set last = loop.previtem.role if not loop.first %}"
    return check + "{{ raise_exception('no') if " + case + " }}{% endfor %}" + template


QWEN = FAMILIES["qwen3"][1]
ALTERNATING = refusing("m.role == last != 'tool' or (loop.first and m.role == 'assistant')")
# Like Mistral's own: it counts no call as a turn, and lists the tools before the last user message.
MISTRAL = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'user' and tools and "
    "'user' not in messages[loop.index:] | map(attribute='role') %}{{ tools | tojson }}{% endif %}"
    "<{{ m.role }}>{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% else %}{{ m.content }}{% endfor %}{% endfor %}"
)
DISLIKES = {
    "a role twice": ALTERNATING,
    "a user after a result": refusing("m.role == 'user' and last == 'tool'"),
    "an empty answer": refusing("m.role == 'assistant' and not (m.content or m.tool_calls)"),
    "no user": refusing("'user' not in messages | map(attribute='role')"),
    "results": refusing("m.role == 'tool'"),
    "later system messages": refusing("m.role == 'system' and not loop.first"),
    "a second call": QWEN.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    "text beside calls": QWEN.replace("if m.content", "if m.content and not m.tool_calls"),
    "text beside calls, and a role twice": MISTRAL,
    "no tools": "{% for t in tools %}{% endfor %}" + QWEN,
}


@pytest.mark.parametrize("template", DISLIKES.values(), ids=DISLIKES)
def test_any_conversation_is_served(driver, template):
    check_no_text_is_lost(driver, template)


@pytest.mark.parametrize("template", real_templates())
def test_real_templates_lose_no_text(driver, template):
    check_no_text_is_lost(driver, template)


def test_only_what_a_template_dislikes_is_reshaped(driver):
    messages = [USER, says("user", "b")]
    assert render(driver, PLAIN, messages)["text"] == "<user>Hi<user>b"
    assert render(driver, refusing("m.role == last", PLAIN), messages)["text"] == "<user>Hi\n\nb"


def test_text_beside_a_call_stays_where_the_model_wrote_it(driver):
    tools = [{"type": "function", "function": {"name": "now"}}]
    messages, _ = conversation("ubcap")
    messages[1]["content"] += " [TOOL_CALLS]"
    first = render(driver, MISTRAL, messages[:1], tools=tools)["text"]
    assert render(driver, MISTRAL, messages, tools=tools)["text"] == first + (
        '<assistant>W2W [TOOL_CALLS][TOOL_CALLS]now[ARGS]{"a": "W1W"}<tool>W3W'
        '<assistant>[TOOL_CALLS]now[ARGS]{"a": "W4W"}<tool>W5W'
        '<assistant>W6W[TOOL_CALLS]now[ARGS]{"a": "W7W"}[TOOL_CALLS]now[ARGS]{"a": "W8W"}'
        "<tool>W9W<tool>W10W"
    )
    assert "W2W [TOOL_CALLS]now" in render(driver, MISTRAL, messages, tools=tools)["foreign"]


def test_channel_tags_in_history_stay_text(driver):
    template = refusing("'<|channel|>final<|message|>' in m.content", FAMILIES["gpt-oss"][1])
    said = "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Yes"
    assert (
        render(driver, template, [USER, says("assistant", said), USER])["foreign"] == f"Hi{said}Hi"
    )


GATHERING = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize("template", [PLAIN, GATHERING, DISLIKES["later system messages"]])
def test_later_system_messages_keep_the_prefix(driver, template):
    texts = [
        render(driver, template, conversation(script)[0], add_generation_prompt=False)["text"]
        for script in ("su", "suasu", "suasucs", "suasucscdau")
    ]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts))


def test_older_and_rarer_forms(driver):
    custom = {"id": "1", "type": "custom", "custom": {"name": "g", "input": "{}"}}
    messages = [USER, says("assistant", None, function_call={"name": "f", "arguments": "{}"})]
    messages += [says("function", "R", name="f"), says("assistant", None, refusal="No")]
    messages += [says("assistant", None, tool_calls=[custom])]
    assert render(driver, PLAIN, messages)["text"] == (
        '<user>Hi<assistant>{"name": "f", "arguments": {}}<tool>R<assistant>No'
        '<assistant>{"name": "g", "arguments": {"input": "{}"}}'
    )


@pytest.mark.parametrize(
    "field", ["reasoning_content", "reasoning", "thinking", "content[0].thinking"]
)
def test_replayed_reasoning_stays_in_its_turn(driver, field):
    template = FAMILIES["mistral"][1].replace(
        "m.reasoning_content", f"(m.content and m.{field})" if "[" in field else f"m.{field}"
    )
    messages = [USER, says("assistant", "A", reasoning_content="Hm"), USER]
    assert "assistant:[THINK]Hm[/THINK]" in render(driver, template, messages)["text"]


def test_an_image_is_a_note_in_a_tool_result_and_refused_elsewhere(driver):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    text = render(driver, PLAIN, [says("tool", parts, tool_call_id="1")])["text"]
    assert text == "<tool>a\n[A part of type image_url is left out: this model reads only text.]"
    error = refusal(driver, [USER, says("user", parts)])
    assert error.startswith('`messages[1].content` has a part of type "image_url"')


# ---- Settings ----

SHOWN = "{{ reasoning_effort }}"
THREE = (
    "{{ raise_exception('no') if reasoning_effort | d('low') not in ['low', 'medium', 'xhigh'] }}"
)
TWO = "{{ 'high' if reasoning_effort == 'high' else 'max' }}"


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        ("", {"high": "", "none": "", 50: ""}),
        (SHOWN, {"none": "low", "minimal": "low", "xhigh": "high", "auto": ""}),
        (SHOWN, {0: "low", 20: "low", 50: "medium", 0.5: "medium", 1.0: "high", 4096: "high"}),
        (THREE + SHOWN, {"high": "xhigh", "minimal": "low", "medium": "medium", "max": "xhigh"}),
        (TWO, {"low": "high", "xhigh": "max"}),
    ],
)
def test_an_effort_becomes_the_nearest_level(driver, template, levels):
    for effort, level in levels.items():
        text = render(driver, template + PLAIN, [USER], reasoning_effort=effort)["text"]
        assert text == level + "<user>Hi"
    assert refusal(driver, [USER], reasoning_effort=[]).startswith("`reasoning_effort`")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_message_is_continued(driver, family):
    template = FAMILIES[family][1].replace("{{ m.content }}", "{{ m.content | trim }}")
    fields = {"messages": [USER, says("assistant", "Hi, Hi ")], "continue_final_message": True}
    assert render(driver, template, **fields)["text"].endswith("Hi, Hi ")
    assert parse(driver, template, " there", **fields) == {"content": " there"}


def test_reasoning_is_continued_and_other_messages_are_not(driver):
    messages, go_on = [USER, says("assistant", "<think>a")], {"continue_final_message": True}
    parsed = parse(driver, QWEN, " b</think>c", messages=messages, **go_on)
    assert parsed == {"reasoning": " b", "content": "c"}
    assert "from the assistant" in refusal(driver, [USER], **go_on)
    assert "both" in refusal(driver, messages, add_generation_prompt=True, **go_on)


# ---- Bounds ----


def many_system_messages(count):
    return {"messages": [says("system", "x" * 100)] * count + [USER]}


def many_properties(count):
    big = tool("f", "", **{f"p{i}": {"$ref": f"#/$defs/p{i}"} for i in range(5 * count)})
    schema = big["function"]["parameters"]
    schema["required"] = list(schema["properties"])
    schema["$defs"] = {name: {"type": "string"} for name in schema["required"]}
    return {"messages": [USER], "tools": [big]}


@pytest.mark.parametrize("grown", [many_system_messages, many_properties])
def test_work_is_linear(driver, grown):
    template = QWEN + (
        "{% set ns = namespace(text='') %}"
        "{% for t in tools or [] %}{% set p = t.function.parameters %}"
        "{% for k in p.properties if k in p.required %}{% set ns.text = ns.text + k + ' ' %}"
        "{% endfor %}{% endfor %}{{ ns.text }}"
    )
    small, large = (render(driver, template, **grown(count)) for count in (500, 2000))
    assert large["work"] < 5 * small["work"]
    assert grown is many_system_messages or large["text"].endswith("p9998 p9999 ")


def test_unused_fields_take_no_memory(driver):
    junk = [{"a": [1, "b\n"]}] * 20000
    messages = [says("user", [{"type": "text", "text": "Hi", "extra": junk}], extra=junk)]
    plain, padded = render(driver, PLAIN, [USER]), render(driver, PLAIN, messages, metadata=junk)
    assert padded["text"] == plain["text"]
    assert padded["work"] - plain["work"] < len(json.dumps(junk))


def test_the_count_of_values_is_limited(driver):
    request = json.dumps({"messages": [USER], "tools": [0] * 2**20})
    assert "limit of 1048576 values" in driver(template=PLAIN, request=request)["error"]
