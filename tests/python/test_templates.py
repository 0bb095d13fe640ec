"""The template interpreter against Jinja2, as transformers sets it up."""

import itertools
import json
import random

import pytest
from chat_support import ARGUMENTS, TOOLS, Driver, call, jinja, real_templates, says
from families import FAMILIES

VARIABLES = {
    "s": "  Héllo, wörld 😀\n",
    "n": 7,
    "nothing": None,
    "xs": [3, 1, 2, 1],
    "words": ["pear", "Apple", "fig"],
    "d": {"b": 1, "a": [True, None, 0.1], "C": {"items": "x"}},
    "people": [{"name": "Ann", "age": 30}, {"name": "bob", "age": 25, "pet": {"kind": "cat"}}],
    "odd": "q'\"\\\t\x00\x7f\u00a0\u2028é😀",
    "reals": [0.7, 1.0, 1e16, 1e15, 1e-4, 1e-5, -0.0, 5e-324, 1.7976931348623157e308, 2**64],
}

# One on each line.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, 7.5 // 2, -7.5 % 2
1_000, 1.5e3, 1e-2, true + 1, n * 1.0, +n, - -n, -n | abs, 'ab' * 2, 2 * [1], [1] + [2], (1,) + ()
'a' ~ 1 ~ none ~ missing ~ [1, 'x'], 'a' "b" 'c', 1 ~ 2 * 3
'\n\t\x41\u00e9\U0001F600\101\q\'', "\"", 'é'
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 != true, 'a' < 'b', [1, 2] < [1, 3], 2 >= 2, (1, 2) == [1, 2]
1 in xs, 5 not in xs, 'a' in d, 'llo' in s, 'x' in missing, not 1 in xs, missing == missing
0 or '' or 'x', 1 and [] and 2, not none, none or missing, d == dict(d), {} or 1
'a' if n else 'b', 'a' if not n, 1 if 0 else 2 if 0 else 3
xs[0], xs[-1], xs[9], xs.1, d.b, d['a'][2], d.nope, s[2], s[-2], nothing.x, n[0], [[1, 2]].0.1
xs[1:], xs[:-1], xs[::-1], xs[::2], xs[3:0:-2], xs[-9:9], s[2:7], s[::-1], s[5:2], xs[:0:-1]
d.C['items'], d.C.items() | list, d['items'] is defined, d['items']['type'] is defined
d, odd, [odd, "it's"], reals, {1: (2,), none: {}}, namespace(a=1)
d | tojson, odd | tojson, odd | tojson(ensure_ascii=true), reals | tojson, {1: 2, none: 3} | tojson
d | tojson(indent=2), [[], {}] | tojson(indent=0), d | tojson(separators=(',', ':'), sort_keys=true)
s | trim, s | trim('\n '), s | upper, s | lower, 'straße' | upper, 'a-b c' | title, 'aB' | capitalize
s | length, d | count, missing | length, s | list, d | list, s | first, xs | last, [] | first
missing | default('x'), '' | default('x'), '' | d('x', true), nothing | default(1), missing | d
s | replace('l', 'L'), s | replace('l', '', 1), 'ab' | replace('', '-'), 11 | replace(1, 2)
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)
'42' | int, ' 4.7 ' | int, 'x' | int, 'x' | int(5), 4.7 | int, '2.5' | float, none | float, n | float
2.5 | round, 2.675 | round(2), 2.1 | round(method='ceil'), n | round, n | string, none | string
xs | sort, xs | sort(reverse=true), words | sort, words | sort(case_sensitive=true), xs | min
people | sort(attribute='age'), people | max(attribute='age'), xs | sum, people | sum('age')
xs | unique | list, xs | reverse | list, s | reverse, xs | join(', '), people | join('/', 'name')
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value'), d | items | list
words | map('upper') | list, people | map(attribute='pet.kind', default='-') | list
xs | select('odd') | list, xs | reject('equalto', 1) | list, [0, 1, ''] | select | list
people | selectattr('pet') | list, people | rejectattr('age', 'gt', 26) | map(attribute='name') | list
'yes' if [] | select else 'no', nothing | selectattr('x') | list, missing | items | list
'%s is %d%%' % ('a', 3), '%r' % 'x', '%s-%s' | format(1, 2), '{}{{}}{x}'.format(1, x=2), '{1}'.format(0, 1)
'<a href="x">&\'' | e | string | list | join, d | safe | length
n is number, n is integer, n is float, true is integer, true is boolean, s is string, d is mapping
d is sequence, s is iterable, missing is iterable, n is iterable, nothing is none, 0 is false
n is defined, missing is not defined, n is odd, n is even, n is divisibleby 7, n is in xs
n is ge(7), n is sameas 7, 'ab' is lower, 'Ab' is upper, range is callable, not n is true
s.strip(), s.lstrip(), s.rstrip('\n😀 '), s.split(), s.split('l'), s.split(',', 1), ''.split()
' a b c '.split(none, 1), ' a b c '.rsplit(none, 1), 'a,b,c'.rsplit(',', 1), ''.split(',')
'a\r\nb\n\nc'.splitlines(), 'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.rpartition('=')
s.startswith('  H'), s.endswith(('x', '\n')), s.startswith('H', 2), s.find('l'), s.rfind('l'), s.find('z')
s.count('l'), s.index('w'), 'ab'.removeprefix('a'), 'ab'.removesuffix('a'), '-'.join(words)
"they're ok".title(), '12'.isdigit(), 'é'.isalpha(), ''.isalnum(), ' '.isspace(), 'a1'.islower()
d.get('b'), d.get('z'), d.get('z', 0), d.keys() | list, d.values() | list, xs.index(2), xs.count(1)
range(3) | list, range(1, 9, 3) | list, range(3, -1, -1) | list, dict([(1, 2)], a=3), range(*[1, 3]) | list
strftime_now('%Y') | int > 2000, dict(**{'a': 1})
"""  # noqa: E501

STATEMENTS = [
    "{% for x in xs %}{{ loop.index, loop.revindex0, loop.first, loop.last }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for c in 'ab' %}{{loop.cycle(1, 2)}}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{c}}{%endfor%}",
    "{% for x in xs %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    "{% set t = 0 %}{% for x in xs %}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}{{ x }}",
    "{% for x in xs %}{{ y }}{% if loop.first %}{% set y = 1 %}{% endif %}{{ y }}{% endfor %}",
    "{% set ns = namespace(t=0) %}{% for x in xs %}{% set ns.t = ns.t + x %}{% endfor %}{{ ns.t }}",
    "{% for a in 'ab' %}{% for b in 'xy' %}{{loop.index}}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set c | upper | trim %} x{{ a }} {% endset %}{{ c }}{{ b }}",
    "{% macro f(a, b=a + 1) %}{{ a, b, n }}{% endmacro %}{% set n = 8 %}{{ f(1), f(b=0, a=2) }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(5) | length }}",
    "{% macro f(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ f(1, 2, z=3) }}",
    "{% macro f() %}{{ x }}{% set n = 1 %}{% endmacro %}{% for x in xs %}{{f()}}{% endfor %}{{n}}",
    "{% macro f() %}[{{ caller(2) }}]{% endmacro %}{% call(k) f() %}{{ k + n }}{% endcall %}",
    "{% with n = 1, m = n %}{{ n }}{{ m }}{% endwith %}{{ n }}{% filter upper %}a{% endfilter %}",
    "{% generation %}a{{ n }}{% endgeneration %}{% raw %}\n{{ x }} {% if %}{% endraw %}\nb",
    "{{ {'a': {'b': 1}}}}{{ '}}' }}{% if 0 %}{{ n | unknown }}{% endif %}a\r\nb\rc\n\n",
]

FAILURES = {
    "{{ missing.x }}": "`missing` is undefined",
    "\n\n{{ 'a' + d.nope }}": "line 3 of the chat template: `nope` is undefined",
    "{{ 'a' + 1 }}": "expected a string, and got an integer",
    "{{ 1 / 0 }}": "division by zero",
    "{{ 1 < 'a' }}": "expected a number",
    "{% for x in nothing %}{% endfor %}": "got none",
    "{% set d.x = 1 %}": "a namespace",
    "{% set a, b = xs %}": "4 values",
    "{{ raise_exception('Roles must alternate') }}": "Roles must alternate",
    "{{ n | unknown }}": "no filter `unknown`",
    "{{ missing | tojson }}": "undefined",
    "{{ range(100001) }}": "100000 items",
    "{% if n %}": "endif before the end",
    "{% endfor %}": "`endfor`",
    "{% break %}": "`break`",
    "{% include 'x' %}": "`include`",
    "{{ 'a }}": "never closed",
    "{{ (1 }}": "expected )",
}

NEST = "{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
EXCESSES = {
    "{% set r = range(100000) %}" + NEST: "steps",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "256 levels",
    "{{ " + "(" * 5000 + " }}": "256 levels",
    "{{ 1" + " + 1" * 5000 + " }}": "256 levels",
    "{% set ns = namespace() %}{% set ns.me = [ns] %}{{ ns }}": "256 levels",
    "{{ 'x' * 1000 * 1000000 }}": "characters",
}


@pytest.fixture
def driver(hexpert):
    return Driver(hexpert)


def compare(driver, cases):
    """Gives how many cases render. The others may fail only if they fail in Jinja2."""
    results = driver.many([{"template": text, "variables": given} for text, given in cases])
    rendered = 0
    for (text, given), result in zip(cases, results, strict=True):
        expected = jinja(text, given)
        mutates = ".append(" in text  # which the sandbox refuses, and hexpert allows
        if expected is not None or not mutates:
            assert result.get("text") == expected, f"{text[:200]!r}: {result.get('error')}"
        rendered += expected is not None
    return rendered


def test_expressions_and_statements(driver):
    texts = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().splitlines()] + STATEMENTS
    assert compare(driver, [(text, VARIABLES) for text in texts]) == len(texts)


def test_white_space_around_tags(driver):
    rng = random.Random(1)

    def tag():
        start, middle, end = rng.choice(
            [("{%", " set a = 1 ", "%}"), ("{#", " c ", "#}"), ("{{", " n ", "}}")]
        )
        signs = ["", "", "-", "+"]
        return start + rng.choice(signs) + middle + rng.choice(signs[: 3 + (end != "}}")]) + end

    def piece():
        return rng.choice([tag(), tag(), " ", "\t", "\n", "\n", "\r\n", "x", "\u00a0"])

    texts = ["".join(piece() for _ in range(8)) for _ in range(400)]
    assert compare(driver, [(text, VARIABLES) for text in texts]) == len(texts)


def test_failures_name_their_cause(driver):
    assert compare(driver, [(text, VARIABLES) for text in FAILURES]) == 0
    for text, cause in FAILURES.items():
        assert cause in driver(template=text, variables=VARIABLES)["error"]


@pytest.mark.slow
@pytest.mark.parametrize("text", EXCESSES, ids=range(len(EXCESSES)))
def test_limits(driver, text):
    assert EXCESSES[text] in driver(template=text, variables={})["error"]


def test_data_stays_foreign_through_every_operation(driver):
    expressions = [
        "x",
        "('<' + x + '>')[1:-1] | trim",
        "('a' ~ x).split('a')[1]",
        "x | replace('q', 'r') | lower",
        "[x] | map('string') | join",
        "'{}'.format(x)",
        "'%s' % x",
        "x | list | reverse | reverse | join",
        "echo(x)",
        "{x: 1} | list | first",
    ]
    macro = "{% macro echo(v) %}{{ v }}{% endmacro %}"
    for expression in expressions:
        result = driver(
            template=macro + "<|own|>{{ " + expression + " }}", variables={"x": "<|x|>"}
        )
        assert result == {"text": "<|own|><|x|>", "foreign": "<|x|>"}


def conversations():
    system, user = says("system", "Be brief. "), says("user", " Héllo\n")
    answer = says("assistant", "<think>\nHm\n</think>\n\nHi")
    thought = says("assistant", "Hi", reasoning_content="Hm", thinking="Hm")
    result = says("tool", "done", tool_call_id="abcdefghi", name="write_file")
    parts = says("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    chats = [[user], [system, user], [system, user, answer, user], [user, thought, user], [parts]]
    for content, arguments in itertools.product(["", None], [ARGUMENTS, json.dumps(ARGUMENTS)]):
        calls = [call("write_file", arguments)]
        one = says("assistant", content, tool_calls=calls, reasoning_content="Hm")
        two = says("assistant", content, tool_calls=[*calls, call("now", {})])
        chats += [[system, user, one, result], [user, two, result, result, thought, user]]
    settings = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]
    for messages, tools, prompt, extra in itertools.product(
        chats, [None, TOOLS], [True, False], settings
    ):
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        yield {**given, "documents": None, "bos_token": "<s>", "eos_token": "</s>", **extra}


def check_chat_template(driver, template):
    assert compare(driver, [(template, given) for given in conversations()]) >= 24


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_constructs(driver, family):
    check_chat_template(driver, FAMILIES[family][1])


def test_templates_of_downloaded_models(driver, smollm, granite):
    for folder in (smollm, granite):
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        check_chat_template(driver, settings["chat_template"])


@pytest.mark.parametrize("template", real_templates())
def test_real_templates(driver, template):
    check_chat_template(driver, template)
