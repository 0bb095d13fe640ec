"""Models write their own conventions sloppily. A call's arguments are valid JSON without markup,
and what can't be repaired comes back as text."""

import json
import random

import pytest
from chat_support import Driver, as_replayed, parse, read_calls, reply_as_written, tool
from families import END, FAMILIES

STRING = {"type": "string"}
CARD = tool(
    "file_card",
    "",
    name=STRING,
    body=STRING,
    copies={"type": "integer"},
    labels={"type": "array", "items": STRING},
    shelf={"$ref": "#/$defs/Shelf"},
    loop={"$ref": "#/$defs/Loop"},
)
CARD["function"]["parameters"]["$defs"] = {
    "Shelf": {"allOf": [STRING]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 9},
}


@pytest.fixture
def read(hexpert):
    def run(family, reply, **options):
        message = parse(Driver(hexpert), FAMILIES[family][1], reply, tools=[CARD], **options)
        return {**message, "calls": read_calls(message)} if "calls" in message else message

    return run


@pytest.fixture
def written(hexpert):
    """A call as the family's template writes it, from its first marker on."""

    def write(family, name="file_card", **arguments):
        message = as_replayed([(name, arguments)])
        text = reply_as_written(Driver(hexpert), FAMILIES[family][1], message)
        return text.removesuffix(END).strip()

    return write


def card(**arguments):
    return {"calls": [("file_card", arguments)]}


XML = "<tool_call>\n<function=file_card>\n"
GLM = "<tool_call>file_card"
MINIMAX = '<minimax:tool_call>\n<invoke name="file_card">\n'
GEMMA = "<|tool_call>call:file_card"
Q = '<|"|>'
TWO_COPIES = [
    ("qwen3.5", XML + "<parameter=copies>\n2\n</function>\n</tool_call>"),
    ("qwen3.5", XML + "<parameter=copies>\n2\n</tool_call>"),
    ("qwen3.5", XML + "<parameter=copies>\n2\n"),
    ("qwen3.5", XML + "<parameter=copies\n2\n</parameter\n</function>"),
    ("qwen3.5", XML + '<parameter name="copies">2</parameter></parameter></function>'),
    ("qwen3.5", XML + '{"copies": 2}\n</function>\n</tool_call>'),
    ("qwen3.5", "<tool_call><function=file_card\n<parameter=copies>2</parameter></function>"),
    ("qwen3.5", '<tool_call>{"name": "file_card", "arguments": {"copies": 2}}</tool_call>'),
    ("glm", GLM + "<arg_key>copies</arg_key><arg_value>2</tool_call>"),
    ("glm", GLM + "<arg_key>copies<arg_value>2</arg_value></tool_call>"),
    ("glm", GLM + "<arg_key>copies</arg_key>2</arg_value></tool_call>"),
    ("glm", GLM + '{"copies": 2}</tool_call>'),
    ("minimax", MINIMAX + '<parameter name="copies">2</invoke>'),
    ("minimax", MINIMAX + "<parameter name=copies>2</parameter></minimax:tool_call>"),
    ("minimax", MINIMAX + '{"copies": 2}\n</invoke>'),
    ("minimax", MINIMAX[:-2] + '\n<parameter name="copies">2</parameter></invoke>'),
    ("minimax", '<invoke name=file_card><parameter name="copies">2</parameter></invoke>'),
    ("qwen3", '<tool_call>{"name": "file_card", "arguments": {"copies": 2</tool_call>'),
    ("qwen3", '<tool_call>{"arguments": {"copies": 2}, "name": "file_card"</tool_call>'),
    ("qwen3", "<tool_call>{'name': 'file_card', 'arguments': \"{'copies': 2}\"}}</tool_call>"),
    ("qwen3", '<tool_call>{"name": "file_card", "copies": 2}</tool_call>'),
    ("qwen3", '<tool_call>{"function": {"name": "file_card", "arguments": {"copies": 2}}}'),
    ("qwen3", '{"name": "file_card", "arguments": {"copies": 2}}\n</tool_call>'),
    ("granite", '<tool_call>[{"name": "file_card", "arguments": {"copies": 2]</tool_call>'),
    ("granite", '[{"name": "file_card", "arguments": {"copies": 2}}]'),
    ("llama3", '{"name": "file_card", "parameters": {"copies": "2"}'),
    ("mistral", '[TOOL_CALLS]file_card[CALL_ID]abcdefghi{"copies": 2'),
    ("mistral", '[TOOL_CALLS]file_card[ARGS]"{\\"copies\\": 2}"'),
    ("kimi", '<|tool_call_begin|>functions.file_card:0{"copies": 2<|tool_call_end|>'),
    ("deepseek-v3.1", '<｜tool▁call▁begin｜>file_card{"copies": 2}<｜tool▁calls▁end｜>'),
    ("gemma4", GEMMA + "{copies:2<tool_call|>"),
    ("gemma4", GEMMA + "(copies=2)<tool_call|>"),
    ("gemma4", "call:file_card{copies:2}<tool_call|>"),
    ("gpt-oss", '<|channel|>commentary to=functions.file_cardjson<|message|>{"copies": 2}'),
    ("gpt-oss", '<|channel|>analysis to=functions.file_card<|message|>{"copies": 2<|end|>'),
]


@pytest.mark.parametrize(("family", "reply"), TWO_COPIES)
def test_a_tag_left_out_or_malformed(read, family, reply):
    assert read(family, reply) == card(copies=2)


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3.5", XML + "<parameter=name>\na\n<parameter=body>\nb\n</function>"),
        ("glm", GLM + "<arg_key>name</arg_key><arg_value>a<arg_key>body</arg_key><arg_value>b"),
        ("minimax", MINIMAX + '<parameter name="name">a<parameter name="body">b</invoke>'),
        ("gemma4", GEMMA + '{name:<|"|>a<|"|>,body:<|"|>b}<tool_call|>'),
        ("gemma4", GEMMA + "{name='a', body=\"b\"}<tool_call|>"),
        ("qwen3", '<tool_call>{"name":"file_card","arguments":{"name":"a","body":"b}}</tool_call>'),
    ],
)
def test_a_string_that_is_not_closed_has_no_markup(read, family, reply):
    assert read(family, reply) == card(name="a", body="b")


def test_prose_and_then_a_function_without_its_outer_tag(read):
    reply = "Filing.\n<function=file_card>\n<parameter=copies>\n2\n</parameter>\n</function>"
    assert read("qwen3.5", reply) == {"content": "Filing.", **card(copies=2)}


def test_an_element_that_names_no_tool_is_content(read):
    reply = 'Thus:\n<invoke name="other">\n<parameter name="x">1</parameter>\n</invoke>'
    assert read("minimax", reply) == {"content": reply}


def test_text_inside_a_call_follows_it(read):
    reply = XML + "<parameter=copies>\n2\n</parameter>\nThat is all.\n</function>"
    assert read("qwen3.5", reply) == {"content": "That is all.", **card(copies=2)}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_value_may_quote_the_tags_that_close_it(read, written, family):
    tags = ["</parameter>", "</parameter>\n</function>\n</tool_call>", "</function>", "<|end|>"]
    tags += ["<parameter=x>", "</arg_value>", "<tool_call|>", Q, "[TOOL_CALLS]", "<tool_call>"]
    for tag in [*tags, "<|tool_call_end|>", "<｜tool▁call▁end｜>"]:
        arguments = {"body": f'END = "{tag}"\nsecond line', "copies": 1}
        assert read(family, written(family, **arguments)) == card(**arguments), tag


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3.5", XML + "<parameter=labels>\n['damp', 'green']\n</parameter>"),
        ("qwen3.5", XML + "<parameter=labels>\n('damp', \"green\",)\n</parameter>"),
        ("glm", GLM + "<arg_key>labels</arg_key><arg_value>[damp, green]</arg_value>"),
        ("gemma4", GEMMA + "{labels:['damp', \"green\"]}"),
        ("mistral", "[TOOL_CALLS]file_card[ARGS]{\"labels\": \"['damp', 'green']\"}"),
    ],
)
def test_a_list_in_another_spelling(read, family, reply):
    assert read(family, reply) == card(labels=["damp", "green"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'a': True, b: None, 'c': 'it\\'s',}", {"a": True, "b": None, "c": "it's"}),
        ('{"a": 1 // one\n "b": "x" "c": [1, 2}', {"a": 1, "b": "x", "c": [1, 2]}),
        ('{"a": "print("x", y)", "b": "\\d\\u12"}', {"a": 'print("x", y)', "b": "\\d\\u12"}),
        ('{"a": 007, "b": NaN, "c"}', {"a": "007", "b": "NaN", "c": None}),
    ],
)
def test_json_is_repaired(read, text, expected):
    assert read("mistral", "[TOOL_CALLS]file_card[ARGS]" + text) == card(**expected)


def test_valid_json_comes_out_as_it_was_written(hexpert):
    rng = random.Random(1)

    def text():
        return "".join(rng.choices("\"\\'{}[](),: \n/#=aé", k=rng.randrange(6)))

    def value(depth):
        items = [value(depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
        return rng.choice([text(), -1.5e-9, None, items, {text(): item for item in items}])

    for _ in range(60):
        given = json.dumps({text(): value(3) for _ in range(3)}, indent=rng.choice([None, 1]))
        reply = f'<tool_call>{{"name": "f", "arguments": {given}}}'
        assert parse(Driver(hexpert), FAMILIES["qwen3"][1], reply) == {"calls": [("f", given)]}


@pytest.mark.parametrize("family", FAMILIES)
def test_types_follow_references(read, written, family):
    assert read(family, written(family, shelf=4711, loop=1)) == card(shelf="4711", loop=1)


THOUGHTS = {"mistral": ("[THINK]", "[/THINK]"), "gemma4": ("<|channel>thought", "<channel|>")}
THOUGHTS["mistral-list"] = THOUGHTS["mistral"]
FRAMED = {"gpt-oss", "inkling"}  # whose messages have headers


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - FRAMED - {"llama3"}))
def test_a_call_that_ends_the_reasoning(read, written, family):
    start, end = THOUGHTS.get(family, ("<think>", "</think>"))
    call = written(family, copies=2)
    for rest in ("", f"\n{end}\n"):
        assert read(family, f"{start}Hm.\n{call}{rest}") == {"reasoning": "Hm.", **card(copies=2)}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "glm", "minimax", "granite"])
def test_other_calls_stay_in_the_reasoning(read, written, family):
    call, unknown = written(family, copies=2), written(family, "other", copies=2)
    assert read(family, f"<think>{call} No.") == {"reasoning": f"{call} No."}
    assert read(family, f"<think>{call}</think>No.") == {"reasoning": call, "content": "No."}
    assert read(family, f"<think>{call}</think>{call}") == {"reasoning": call, **card(copies=2)}
    assert read(family, f"<think>{unknown}") == {"reasoning": unknown}
    assert read(family, f"<think>{call}", completed=False) == {"reasoning": call}


MENTIONS = ["<tool_call>...</tool_call>", "<tool_call></tool_call>", "<tool_call>name</tool_call>"]
MENTIONS += ["<function=file_card>", "[TOOL_CALLS]...[ARGS]", "<|tool_call>...<tool_call|>"]
MENTIONS += ["<|tool_calls_section_begin|><|tool_call_begin|>...<|tool_call_end|>"]
MENTIONS += ["<｜tool▁calls▁begin｜>...<｜tool▁calls▁end｜>", "<|tool_call|>"]
MENTIONS += ["<minimax:tool_call>...</minimax:tool_call>", '<invoke name="file_card">']


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"gpt-oss"}))
def test_prose_about_markers_stays_whole(read, family):
    for reply in [f"It looks like {tags} in the log." for tags in MENTIONS] + ['[{"a": 1}]', "[]"]:
        assert read(family, reply) == {"content": reply}


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        *[(family, "<tool_call>[]") for family in ("granite", "qwen3", "qwen3.5", "glm")],
        ("qwen3", "<tool_call>\n{}\n</tool_call>"),
        ("glm", "<tool_call></tool_call>"),
        ("mistral", "[TOOL_CALLS][]"),
        ("kimi", "<|tool_calls_section_begin|><|tool_calls_section_end|>"),
    ],
)
def test_an_empty_call_leaves_no_marker(read, family, reply):
    assert read(family, "None. " + reply) == {"content": "None."}


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - FRAMED - {"llama3"}))
def test_a_call_cut_off_before_its_name_leaves_no_marker(read, written, family):
    call = written(family)
    reply = "Now. " + call[: call.index("file_card") + 4]
    assert read(family, reply, completed=False) == {"content": "Now."}
    assert "<" not in read(family, reply)["content"]


@pytest.mark.parametrize("rest", ["file", 'file_card<|content_invoke_tool_json|>{"name":"fi'])
def test_nor_does_one_in_a_framed_message(read, rest):
    reply = f"<|content_text|>Now.<|end_message|><|message_model|>{rest}"
    assert read("inkling", reply, completed=False) == {"content": "Now."}


@pytest.mark.parametrize(
    ("stop", "content"), [("<|file_sep|>", "a + b"), ("b<|file_sep|>", "a + "), ("z", "a + bc.py")]
)
def test_a_control_token_in_a_stop_string(read, stop, content):
    tokens = ["<|file_sep|>", "c.py"]
    assert read("qwen3", "a + b", stop=[stop], tokens=tokens) == {"content": content}
