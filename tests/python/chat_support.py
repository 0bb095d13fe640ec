"""What the tests of templates and replies share: the driver, Jinja2, and some conversations."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest


class Driver:
    """Runs cases through chat_driver.c, which describes them."""

    def __init__(self, hexpert):
        self.program = hexpert.path.with_name("chat_driver")
        assert self.program.is_file(), f"{self.program} is missing: build with -DHX_TESTS=ON"

    def many(self, cases):
        result = subprocess.run(
            [self.program], input=json.dumps(cases).encode(), capture_output=True, check=False
        )
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    def __call__(self, **case):
        return self.many([case])[0]


def jinja(template, variables):
    """What transformers renders, or None if it fails."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        return _compile_jinja_template(template).render(**variables)
    except Exception:
        return None


def real_templates():
    """The *.jinja files of the folder that HEXPERT_TEMPLATES names, as pytest parameters."""
    folder = os.environ.get("HEXPERT_TEMPLATES")
    if not folder:
        reason = "set HEXPERT_TEMPLATES to a folder of models' own *.jinja chat templates"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    paths = sorted(Path(folder).glob("*.jinja"))
    assert paths, f"HEXPERT_TEMPLATES={folder} has no *.jinja files"
    return [pytest.param(path.read_text(), id=path.stem) for path in paths]


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool(name, description, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, arguments, id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [
    tool(
        "write_file",
        "Writes a <file> & says 'done'",
        text={"type": "string", "description": "Any text, even “日本語”"},
        digits={"type": "string"},
        mode={"type": "string", "enum": ["add", "replace"], "default": "add"},
        count={"type": "integer", "minimum": -1, "maximum": 2**64 - 1},
        ratio={"type": "number", "default": 0.7},
        force={"type": "boolean"},
        tags={"type": "array", "items": {"type": "string"}},
        place={"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
    ),
    tool("now", "Tells the time"),
]
ARGUMENTS = {
    "text": 'if (a < b) {\n\tputs("é😀\\n");\n}',
    "digits": "007",
    "count": -3,
    "ratio": 0.7,
    "force": True,
    "tags": ["a, b", "}"],
    "place": {"x": 1e-07},
}
USER = says("user", "Hi")


def render(driver, template, messages, **fields):
    result = driver(template=template, request={"messages": messages, **fields})
    assert "error" not in result, result["error"]
    return result


def as_replayed(calls, content=None, **fields):
    listed = [call(name, json.dumps(given), f"call_{i}") for i, (name, given) in enumerate(calls)]
    return says("assistant", content, tool_calls=listed, **fields)


def reply_as_written(driver, template, message):
    """The text with which a template shows an assistant's message, its end token included."""
    prompt = render(driver, template, [USER], tools=TOOLS)["text"]
    whole = render(driver, template, [USER, message], tools=TOOLS, add_generation_prompt=False)
    shared = os.path.commonprefix([prompt, whole["text"]])
    return whole["text"][len(re.sub(r"<[^<>]*$", "", shared)) :]  # not from within a marker


def parse(driver, template, reply, stop=(), completed=True, tokens=(), **fields):
    """The reply as OpenAI's message, with each call's arguments as text."""
    result = driver(
        template=template,
        request={"messages": [USER], "tools": TOOLS, **fields},
        reply=(reply if isinstance(reply, bytes) else reply.encode()).decode("latin-1"),
        stop=stop,
        completed=completed,
        tokens=tokens,
    )
    assert "error" not in result, result["error"]
    message = {"content": "", "reasoning": "", "calls": []}
    for kind, text in result["pieces"]:
        if kind == "call":
            message["calls"].append((text, ""))
        elif kind == "arguments":
            message["calls"][-1] = (message["calls"][-1][0], text)
        elif kind != "end":
            message[kind] += text
    return {name: value for name, value in message.items() if value}


def read_calls(message):
    return [(name, json.loads(arguments)) for name, arguments in message.get("calls", [])]


def refuses_tools(driver, template):
    result = driver(template=template, request={"messages": [USER], "tools": TOOLS})
    return "no known way to call tools" in result.get("error", "")
