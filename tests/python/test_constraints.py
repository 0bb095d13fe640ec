"""Constrained output, from a model with random weights that would otherwise write noise."""

import collections
import functools
import itertools
import json
import re
import subprocess

import jsonschema
import numpy as np
import pytest
from families import FAMILIES
from random_schemas import FORMATS, NAMES, PATTERNS, random_schema
from serving import spelled, write_bigram_model, write_scripted_model
from tiny_models import DEVICE

from hexpert import Model

pytestmark = pytest.mark.slow  # a sanitized library can't go into a plain program

MARKERS = r"<[^<>{} ]{2,}>|\[/?[A-Z_]{4,}\]"
UNSATISFIABLE = "no output was found"
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "label": {"type": "string", "maxLength": 5}},
    "required": ["x", "label"],
    "additionalProperties": False,
}
UNIQUE = {"properties": {"set": {"type": "array", "uniqueItems": True}}}
COLD = {"temperature": 0, "max_tokens": 50}
load = functools.partial(Model, device=DEVICE, threads=1, context=8192, parallel=16)


def write_random_model(path, markers):
    """Its tokens span JSON's boundaries and split characters. `markers` are control tokens. Some
    ordinary tokens spell markers too, so that a string may hold them."""
    pieces = ["".join(pair) for pair in itertools.product('":,}]{[ \n\\a1.é', repeat=2)]
    pieces += ['"},', '"]}', '": "', '", "', "\\u00", "\\ud83d", "\\ude00", "null", "😀", "x" * 40]
    pieces += [
        end + after for end in ('<|"|>', "\n</parameter>", "</arg_value>") for after in ",}]\n<"
    ]
    texts = [piece.encode() for piece in pieces] + [b"\xf0\x9f", b'\xa9"', b"\x98\x80\xc3"]
    texts += [bytes([byte]) for byte in range(256)] + [b"<think> ", b"<tool_call> ", b"[THINK] "]
    tokens = [("<|endoftext|>", 3), ("ab", 1), *((marker, 3) for marker in markers)]
    tokens += [(spelled(text), 1) for text in texts]
    embedding, output = np.random.default_rng(0).standard_normal((2, len(tokens), 32), np.float32)
    embedding[:, 0], output[:, 0] = 3, 0
    output[: 2 + len(markers), 0] = 8  # makes the end and the markers likely enough to be seen
    return write_bigram_model(path, tokens, embedding, output / 8, FAMILIES["qwen3"][1])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    templates = "".join(template for _, template in FAMILIES.values())
    markers = sorted(set(re.findall(MARKERS, templates)) - {"<|endoftext|>", '<|"|>'})
    return {
        "tokens": write_random_model(folder / "tokens.gguf", [*markers, '<|"|>']),
        "text": write_random_model(folder / "text.gguf", []),
    }


@pytest.fixture(scope="module")
def model(paths):
    with load(paths["tokens"]) as loaded:
        yield loaded


def hot(seed, **options):
    return {"temperature": 1.5, "top_p": 1.0, "seed": seed, "max_tokens": 3000, **options}


def validate(text, schema):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    value = json.loads(text, parse_constant=pytest.fail)
    jsonschema.Draft202012Validator(schema, format_checker=checker).validate(value)
    return value


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def closed(**properties):
    return {**POINT, "properties": properties, "required": list(properties)}


def unless_unsatisfiable(start, *arguments, **options):
    try:
        return start(*arguments, **options)
    except ValueError as error:
        assert UNSATISFIABLE in str(error) or "`minProperties`" in str(error)
        return None


# ---- Content ----


def test_random_schemas_give_valid_json(model):
    schemas = [random_schema(seed) for seed in range(400)]
    replies = [
        unless_unsatisfiable(model.generate, ["a"], schema=schema, **hot(seed))
        for seed, schema in enumerate(schemas)
    ]
    finished = 0
    for schema, [reply] in ((s, r) for s, r in zip(schemas, replies, strict=True) if r):
        text = "".join(reply)
        if reply.finish_reason == "stop":
            validate(text, schema)
            finished += 1
    assert finished > 300  # the others have no valid value, or ran long


def test_formats(model):
    assert set(FORMATS) <= set(jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers)
    for name in [*FORMATS, "int32"]:
        schema = {"type": "string", "format": name, "maxLength": 40}
        for text in all_replies(model, 25, schema=schema):
            validate(text, schema)


def all_replies(model, count, **constraint):
    replies = [model.generate(["a"], **hot(seed, **constraint))[0] for seed in range(count)]
    texts = {"".join(reply) for reply in replies}
    assert {reply.finish_reason for reply in replies} == {"stop"}
    return texts


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "exclusiveMinimum": -12, "maximum": 15.5, "multipleOf": 3},
        {"type": "integer", "minimum": -1, "maximum": 4, "not": {"enum": [0, 2.0]}},
        {"enum": [*range(9)], "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]},
        {"enum": [*range(9)], "if": {"maximum": 4}, "then": {"minimum": 3}, "else": {"const": 8}},
        {"$ref": "#/$defs/a%20~1", "$defs": {"a /": {"enum": [1, 2, "a"], "type": "integer"}}},
    ],
)
def test_every_valid_value_can_come(model, schema):
    valid = set(filter(jsonschema.Draft202012Validator(schema).is_valid, range(-20, 20)))
    assert {json.loads(text) for text in all_replies(model, 400, schema=schema)} == valid


def test_numbers_that_only_an_exponent_can_spell_do_not_escape_one_of(model):
    schema = {"type": "number", "oneOf": [{"enum": [1e-7, 1e60, -3]}, {"minimum": 0}]}
    for text in all_replies(model, 100, schema=schema):
        validate(text, schema)


def test_regular_expressions_and_choices(model):
    for pattern in [*PATTERNS, r"\d+(\.\d\d)? (EUR|€)", r"[^\x00-\x7f]{3}"]:
        assert all(re.fullmatch(pattern, text) for text in all_replies(model, 8, regex=pattern))
    assert all(text.isupper() for text in all_replies(model, 8, regex=r"\p{Lu}{2}"))
    choices = ["", "a", "a1", 'é"\n', "😀 no"]
    assert all_replies(model, 150, choices=choices) == set(choices)


def test_enums_need_no_exponent_beside_bounds(model):
    values = [1e-05, -2.5e-9, 1e17, 3]
    texts = all_replies(model, 60, schema={"enum": values, "minimum": -1})
    assert {json.loads(text) for text in texts} == set(values)


@pytest.mark.parametrize(
    "pattern",
    [
        "a(?=b)[ab]{2}",
        "(?!a$)[ab](?!b)[ab]?|(?=c)[bc]{2}",
        "(?=[ab](?!a))[ab]{0,2}",
        "a?(?!^b)[ab]",
        "(?=.*c)^[ac]{2}$",
        "^(?!$^)a?$",
        "^((?!ab)[ab]){1,3}$",
    ],
)
def test_lookahead_allows_just_what_matches(model, pattern):
    assert all(re.fullmatch(pattern, text) for text in all_replies(model, 10, regex=pattern))
    for text in ("".join(part) for n in range(4) for part in itertools.product("abc", repeat=n)):
        schema = {"const": text, "pattern": pattern}
        reply = unless_unsatisfiable(model.generate, "a", schema=schema, max_tokens=1)
        assert bool(reply) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("time", r"^[0-2]\d:[0-5]\d(:[0-5]\d)?$"),
        ("date-time", r"^\d{4}-01-1\dT1\d:[0-5]\dZ$"),
        ("duration", r"^P(\d+W|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$"),
    ],
)
def test_times_as_zod_describes_them(model, name, pattern):
    for text in all_replies(
        model, 20, schema={"type": "string", "format": name, "pattern": pattern}
    ):
        assert re.search(pattern, json.loads(text))


def test_wide_schemas_compile(model):
    names = [f"p{number}" for number in range(10_000)]
    wide = {
        "type": "object",
        "properties": {name: {"const": 1} for name in names},
        "required": names,
    }
    assert '"p0"' in "".join(model.generate("a", schema=wide, **hot(0, max_tokens=200)))
    for branch in [
        lambda name: {"const": name, "title": name},
        lambda name: closed(version={"const": 2}, kind={"enum": [name]}, x={"type": "null"}),
        lambda name: closed(**{name: {"type": "boolean"}}),
    ]:
        schema = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in names[:900]]}
        schema["$defs"] = {name: branch(name) for name in names[:900]}
        validate("".join(model.generate("a", schema=schema, **hot(0))), schema)


@pytest.mark.parametrize(
    "branches",
    [
        [{"properties": {"a": {"const": 1}}}, {"properties": {"a": {"const": 2}}}],
        [closed(a={"enum": [1, 2]}), closed(a={"enum": [2.0, 3]})],
        [
            closed(a={"const": 1}),
            {**closed(), "patternProperties": {"a": {"maximum": 1}}},
            closed(b=True),
        ],
        [{"required": ["a"], "properties": {"a": {"const": n}}} for n in range(2)] + [{"const": 1}],
    ],
)
def test_tags_that_do_not_tell_branches_apart(model, branches):
    schema = {"oneOf": branches, "maxProperties": 1, "maxLength": 1, "maxItems": 0}
    for text in all_replies(
        model, 40, schema={**schema, "additionalProperties": {"enum": [1, 2, 3]}}
    ):
        validate(text, schema)


def test_white_space_is_bounded_and_stop_strings_do_not_cut_json(model):
    for text in all_replies(model, 20, schema={"const": [[], {"a": [1]}]}, stop=[",", "]"]):
        assert json.loads(text) == [[], {"a": [1]}] and not re.search(r"\n{3}| \n|\s{51}", text)


def test_ambiguous_recursion_stays_cheap_in_a_long_reply(model):
    """Each level doubles the readings. It is long enough that the matcher drops its old states."""
    levels = {"0": {"type": "string", "minLength": 3000, "maxLength": 3100}}
    for depth in range(40):
        inner = {"items": {"$ref": f"#/$defs/{depth}"}, "minItems": 1, "maxItems": 1}
        levels[str(depth + 1)] = {"type": "array", "anyOf": [inner, inner]}
    schema = {"$ref": "#/$defs/40", "$defs": levels}
    validate("".join(model.generate("a", schema=schema, **hot(0, max_tokens=8000))), schema)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma4", "gpt-oss", "inkling", "llama3"])
def test_formats_start_after_the_reasoning(paths, family):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 3, "maxItems": 3}
    formats = [{"type": "json_schema", "json_schema": {"schema": schema}}, {"type": "json_object"}]
    reasoned = 0
    with load(paths["tokens"], chat_template=FAMILIES[family][1]) as m:
        for seed in range(16):
            reply = m.chat("Hi", response_format=formats[seed % 2], reasoning_budget=9, **hot(seed))
            message = reply.message()
            validate(message["content"], {"type": "object"} if seed % 2 else schema)
            reasoned += "reasoning_content" in message
    assert reasoned > 0


@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma4", "gpt-oss", "inkling", "llama3"])
def test_content_may_look_like_spacing_or_markers(paths, family, with_tools):
    choices = [" a", "\n", "\n\n\nb ", "\t", "", "c\n", "<think>d", " </think>e", "[THINK]", "<th"]
    choices += ["<|channel>thought", "<channel|>f", "<|end|>g", "<tool_call>h", " [TOOL_CALLS]"]
    choices += ['{"name": "f"}', '{"name": "f", "parameters": {}}']
    tools = {"tools": [function("f", POINT, strict=True)]} if with_tools else {}
    seen = set()
    with load(paths["tokens"], chat_template=FAMILIES[family][1]) as model:
        for seed in range(4 * len(choices)):
            some = [choices[seed % len(choices)], "z"]
            reply = model.chat("Hi", choices=some, reasoning_budget=2, **hot(seed, **tools))
            if not checked_calls(reply, {"f": POINT}) and reply.finish_reason != "length":
                assert (reply.message()["content"] or "") in some
                seen.add(reply.message()["content"])
    assert len(seen) > (2 if with_tools else 8)


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
@pytest.mark.parametrize("content", [" yes", "<think>yes", "</think>"])
def test_content_after_reasoning_is_verbatim(tmp_path, gap, content):
    scripts = {"go": ["<think>", b"Hm", "</think>", (gap + content).encode()]}
    path = write_scripted_model(tmp_path / "model.gguf", scripts, "{# <think> </think> #}@go@")
    with load(path) as model:
        message = model.chat("Hi", regex=re.escape(content), **COLD).message()
    assert (message["reasoning_content"], message["content"]) == ("Hm", content)


# ---- Tools ----


def checked_calls(reply, schemas):
    calls = [call["function"] for call in reply.message().get("tool_calls", [])]
    if reply.finish_reason == "length":
        return []
    for call in calls:
        validate(call["arguments"], schemas[call["name"]])
    return [call["name"] for call in calls]


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_forced_in_each_convention(paths, family, markers):
    named = {"type": "function", "function": {"name": "f2"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    finished = 0
    with load(paths[markers], chat_template=FAMILIES[family][1]) as model:
        for seed in range(18):
            schemas = {"f": POINT, "f2": random_schema(seed + 18 * len(family), NAMES)}
            tools = [function(*pair, strict=True) for pair in schemas.items()]
            choice = ["required", named, allowed][seed % 3]
            options = hot(seed, tools=tools, tool_choice=choice, reasoning_budget=5)
            reply = unless_unsatisfiable(model.chat, "Hi", **options)
            names = checked_calls(reply, schemas) if reply else []
            if reply and reply.finish_reason != "length":
                assert reply.finish_reason == "tool_calls" and not reply.message()["content"]
                assert choice == "required" or set(names) == {"f2"}
                assert choice != named or len(names) == 1
                finished += 1
    assert finished >= 9


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama3"])
def test_a_strict_tool_leaves_the_choice_to_the_model(paths, family):
    tools = [function("f", POINT, strict=True), function("loose", UNIQUE)]
    schemas = {"f": POINT, "loose": {"type": "object"}}
    seen = collections.Counter()
    with load(paths["tokens"], chat_template=FAMILIES[family][1]) as model:
        for seed in range(30):
            reply = model.chat("Hi", tools=tools, reasoning_budget=5, **hot(seed))
            seen.update(checked_calls(reply, schemas) or [reply.finish_reason])
    assert seen["f"] > 0 and seen["stop"] > 0


@pytest.mark.parametrize(
    "schema",
    [
        closed(name={"const": "f"}, age={"const": 1}),
        closed(function={"const": "f"}),
        closed(name={"enum": ["f", "fjson", "g"]}, parameters={"const": {"x": "no"}}),
    ],
)
def test_llamas_content_is_no_call(paths, schema):
    seen = collections.Counter()
    with load(paths["tokens"], chat_template=FAMILIES["llama3"][1]) as model:
        for seed in range(40):
            options = hot(seed, tools=[function("f", POINT, strict=True)], reasoning_budget=0)
            reply = model.chat("Hi", schema=schema, **options)
            if not checked_calls(reply, {"f": POINT}):
                validate(reply.message()["content"], schema)
            seen[reply.finish_reason] += 1
    assert seen["stop"] > 0 and seen["tool_calls"] > 0


def test_llamas_content_is_no_call_to_a_tool_that_is_not_allowed(paths):
    schema = closed(name={"enum": ["g", "h"]}, parameters={"const": {}})
    allowed = {"mode": "auto", "tools": [function("f", None)]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    with load(paths["tokens"], chat_template=FAMILIES["llama3"][1]) as model:
        for other, seed in itertools.product("gh", range(20)):
            tools = [function("f", POINT, strict=True), function(other, POINT)]
            options = hot(seed, tools=tools, tool_choice=choice, reasoning_budget=0)
            reply = model.chat("Hi", schema=schema, **options)
            if not checked_calls(reply, {"f": POINT}):
                assert validate(reply.message()["content"], schema)["name"] != other


def forced_arguments(model, schema, seed=0, **more):
    options = {"tools": [function("f", schema, **more)], "tool_choice": function("f", None)}
    [call] = model.chat("Hi", reasoning_budget=0, **hot(seed, **options)).message()["tool_calls"]
    return call["function"]["arguments"]


def test_a_forced_tool_that_is_not_strict_is_held_as_far_as_it_can_be(model):
    for kept, dropped in [
        ({"type": "array", "items": {"enum": [1]}, "maxItems": 3}, {"uniqueItems": True}),
        ({"type": "array", "maxItems": 0}, {"contains": {}}),
        ({"type": "string", "maxLength": 3}, {"pattern": r"\bx", "format": "regex"}),
        ({"type": "integer"}, {"multipleOf": 1234567, "$ref": "other.json"}),
        ({"type": "object", "additionalProperties": {"const": 1}}, {"minProperties": 2}),
    ]:
        for seed in range(3):
            validate(forced_arguments(model, closed(a=kept | dropped), seed), closed(a=kept))
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    costly = closed(a={"type": "string", "pattern": "[ab]*a[ab]{30}$", "minLength": 10**8})
    for hopeless in [closed(a=False), closed(a={"type": "text"}), endless, costly]:
        validate(forced_arguments(model, hopeless), {"type": "object"})


@pytest.mark.parametrize("family", ["qwen3.5", "glm", "minimax", "gemma4"])
def test_calls_without_quotes_take_odd_keys_and_composed_schemas(paths, family):
    digits = {"type": "string", "pattern": r"^\d{3}$"}
    odd = closed(**{key: digits for key in ["first name", "a/b (c)", "größe?", "it's"]})
    either = {"anyOf": [closed(a=digits), {"$ref": "#/$defs/b"}], "$defs": {"b": closed(b=digits)}}
    with load(paths["tokens"], chat_template=FAMILIES[family][1]) as model:
        for schema in [odd, {"allOf": [closed(a=digits)]}, either]:
            for seed in range(3):
                validate(forced_arguments(model, schema, seed, strict=True), schema)
        with pytest.raises(ValueError, match='hold the property " a"; rename it'):
            forced_arguments(model, closed(**{" a": digits}), strict=True)


def drafting_model(folder):
    """It drafts a wrong call in its reasoning, and ends with that."""
    draft = [b"<tool_call>", b'{"name": "f", "arguments": {"x": "no"}}', b"</tool_call>"]
    scripts = {"go": ["<think>", b"Hm", *draft, "</think>"]}
    template = "{# <think> </think> <tool_call> #}@go@"
    return load(write_scripted_model(folder / "model.gguf", scripts, template))


def test_a_draft_in_the_reasoning_is_no_call_to_a_strict_tool(tmp_path):
    with drafting_model(tmp_path) as model:
        message = model.chat("Hi", tools=[function("f", POINT, strict=True)], **COLD).message()
    assert "tool_calls" not in message and '"no"' in message["reasoning_content"]


@pytest.mark.parametrize("family", ["qwen3.5", "glm", "minimax"])
def test_plain_text_keeps_the_type_that_its_schema_needs(paths, family):
    many = {"type": "string", "enum": [f"a{number}" for number in range(250)]}
    properties = {"a": {"anyOf": [many, {"type": "null"}]}, "b": {"enum": [1, "a"]}}
    schema = closed(**properties)
    options = {"tools": [function("f", schema)], "tool_choice": function("f", None)}
    with load(paths["tokens"], chat_template=FAMILIES[family][1]) as model:
        for seed in range(40):
            reply = model.chat("Hi", reasoning_budget=0, **hot(seed, **options))
            assert checked_calls(reply, {"f": schema}) == ["f"]


# ---- The budget ----


def test_a_budget_ends_the_reasoning_without_a_constraint(tmp_path):
    scripts = {"go": ["<think>", b"one", b" two", b" three", "</think>", b"Done"]}
    path = write_scripted_model(tmp_path / "model.gguf", scripts, "{# <think> #}@go@")
    with load(path) as model:
        for budget, thought in [
            (None, "one two three"),
            (9, "one two three"),
            (1, "one"),
            (0, None),
        ]:
            message = model.chat("Hi", temperature=0, reasoning_budget=budget).message()
            assert (message.get("reasoning_content"), message["content"]) == (thought, "Done")


@pytest.mark.parametrize("budget", range(6))
def test_a_budget_lets_a_call_in_the_reasoning_end(tmp_path, budget):
    with drafting_model(tmp_path) as model:
        reply = model.chat("Hi", tools=[function("f", POINT)], reasoning_budget=budget, **COLD)
        reply.message()
    assert reply.finish_reason == ("stop" if budget < 2 else "tool_calls")


# ---- Refusals ----


REFUSED = [
    ("`uniqueItems`", UNIQUE),
    ("`contains`", {"contains": {"const": 1}}),
    (UNSATISFIABLE, {"type": "integer", "minimum": 2**63 + 1, "maximum": 2**63 + 5}),
    ("`unevaluatedProperties`", {"unevaluatedProperties": False}),
    ("`$dynamicRef`", {"$dynamicRef": "#a"}),
    ("`$ref`", {"$ref": "other.json"}),
    ("`$ref`", {"$ref": "#"}),
    ("`format`", {"format": "regex"}),
    ("`pattern`", {"pattern": r"(a)\1"}),
    ("`pattern`", {"pattern": "(a(?=b))*"}),
    ("`pattern`", {"pattern": "(?<=a)b"}),
    ("`pattern`", {"pattern": "[ab]*a[ab]{30}$"}),
    ("`pattern`", {"pattern": "((a{999}){999}){999}"}),
    ("`patternProperties`", {"patternProperties": {r"\bx": {}}}),
    ("`multipleOf`", {"multipleOf": 1234567}),
    ("`minProperties`", {"minProperties": 2}),
    ("`minLength`", {"minLength": -1}),
    ("`type`", {"type": "text"}),
    (
        "`anyOf`",
        {"allOf": [{"anyOf": [{"required": [a]}, {"required": [a * 2]}]} for a in "abcdefghijk"]},
    ),
    (UNSATISFIABLE, {"type": "integer", "minimum": 0.2, "maximum": 0.8}),
    (UNSATISFIABLE, {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}),
    ("`minLength`: this needs more than the limit", {"minLength": 10**8}),
    ("`enum`: this needs more", {"enum": [f"{n}{'x' * 200}" for n in range(1000)]}),
    ("`oneOf`: this", {"oneOf": [{"pattern": f"^{n}-"} for n in range(900)], "type": "string"}),
    ("limit of", {"description": "x" * (3 << 20)}),
]


def test_what_cannot_be_enforced_is_refused_by_name(model):
    for cause, schema in REFUSED:
        with pytest.raises(ValueError, match=f"^`response_format` .*{re.escape(cause)}"):
            model.chat(
                "Hi", response_format={"type": "json_schema", "json_schema": {"schema": schema}}
            )
    tools = [function("f", POINT), function("g", UNIQUE)]
    strict = [tools[0], function("g", UNIQUE, strict=True)]
    missing = {"type": "function", "function": {"name": "h"}}
    for start, options in [
        ("`tools[1].function.parameters`", {"tools": strict}),
        ("`tools[1].function.parameters`", {"tools": strict, "tool_choice": "required"}),
        ("`choices`", {"tools": tools, "choices": ["<tool_call>"]}),
        ("`tool_choice`", {"tools": tools, "tool_choice": missing}),
        ("`tool_choice`", {"tools": tools, "tool_choice": "always"}),
        ("`tool_choice`", {"tool_choice": "required"}),
        ("`response_format`", {"response_format": {"type": "json_schema"}}),
        ("`schema`", {"schema": "{"}),
        ("`schema`", {"schema": '{"items":' * 500 + "{}" + "}" * 500}),
        ("`regex`", {"regex": "(a"}),
        ("`regex`", {"regex": "a", "schema": {}}),
        ("`choices`", {"choices": []}),
    ]:
        with pytest.raises(ValueError, match=f"^{re.escape(start)}"):
            model.chat("Hi", **options)
    forced = {"type": "function", "function": {"name": "f"}}
    reply = model.chat("Hi", tools=tools, tool_choice=forced, reasoning_budget=0, **hot(0))
    assert checked_calls(reply, {"f": POINT}) == ["f"]


def test_a_reply_outlives_its_grammars_place_in_the_cache(model):
    reply = model.generate("a", schema=POINT, **hot(0))
    for number in range(100):
        assert json.loads("".join(model.generate("a", schema={"const": number}))) == number
    validate("".join(reply), POINT)


@pytest.mark.parametrize("command", ["run", "complete"])
def test_the_schema_option(hexpert, paths, tmp_path, command):
    (tmp_path / "schema.json").write_text(json.dumps(POINT))
    arguments = [command, paths["tokens"], "-p", "Hi", "--seed", 1, "--device", DEVICE, "-t", 1]
    validate(hexpert(*arguments, "-n", 3000, "--schema", tmp_path / "schema.json").stdout, POINT)
    assert "incomplete" in hexpert(*arguments, "-n", 2, "--schema", tmp_path / "schema.json").stderr


def test_a_grammar_without_memory_says_so(hexpert, paths, tmp_path):
    """Its table of lengths takes 120 MB, which is within a grammar's limit."""
    (tmp_path / "schema.json").write_text('{"minLength": 30000000}')
    command = [hexpert.path, "complete", paths["tokens"], "-p", "Hi", "--device", "cpu", "-t", "1"]
    command += ["--ctx", "64", "--schema", tmp_path / "schema.json"]
    limited = ["sh", "-c", 'ulimit -v 110000 && exec "$@"', "sh", *command]
    errors = subprocess.run(limited, capture_output=True, text=True, check=False).stderr
    assert "`minLength`: out of memory" in errors and "template" not in errors
