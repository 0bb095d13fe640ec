"""Small chat templates, written for these tests, that show each family's convention for reasoning
and tool calls. `END` closes every turn, so a reply is the text of an assistant's turn."""

END = "<|endoftext|>"
HEADER = "<|start|>assistant"

SKELETON = """
{%- macro bare(v) -%}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for k, x in v | dictsort %}{{ k }}:{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}}
  {%- elif v is sequence %}[{% for x in v %}{{ bare(x) ~ (',' if not loop.last) }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
{{ bos_token }}
{%- if tools %}tools: @TOOLS@{{ '\n' }}{% endif -%}
{%- for m in messages -%}
  {{ m.role }}:
  {%- if m.reasoning_content %}{% set thought = m.reasoning_content %}@THOUGHT@{% endif -%}
  {{ m.tool_call_id }}{% if m.content %}@CONTENT@{% endif -%}
  {%- for c in m.tool_calls %}{% set f = c.function %}@CALL@{% endfor -%}
  <|endoftext|>
{%- endfor -%}
{%- if add_generation_prompt %}assistant:{% endif -%}
"""
THINK = "<think>\n{{ thought }}\n</think>\n\n"
LIST = "{{ '[' if loop.first else ', ' }}{{ f | tojson }}{{ ']' if loop.last }}"
VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"


def template(call, thought=THINK, content="{{ m.content }}", tools="{{ tools | tojson }}"):
    parts = {"@CALL@": call, "@THOUGHT@": thought, "@CONTENT@": content, "@TOOLS@": tools}
    text = SKELETON.replace('<|"|>', '<|"|>' if "bare(" in call else "")
    for name, part in parts.items():
        text = text.replace(name, part)
    return text


def between(first, each, last):
    return f"{{{{ '{first}' if loop.first }}}}{each}{{{{ '{last}' if loop.last }}}}"


def deepseek(each):
    each = f"<｜tool▁call▁begin｜>{each}<｜tool▁call▁end｜>"
    return template(between("<｜tool▁calls▁begin｜>", each, "<｜tool▁calls▁end｜>"), tools="")


# name: (the convention that hexpert should find, the template)
FAMILIES = {
    "qwen3": ("hermes", template("{{ '\\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>")),
    "qwen3.5": (
        "qwen-xml",
        template(
            "{{ '\\n' }}<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
            f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n{{% endfor %}}"
            "</function>\n</tool_call>"
        ),
    ),
    "glm": (
        "glm",
        template(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
        ),
    ),
    "glm-4.5": (
        "glm",
        template(
            "{{ '\\n' }}<tool_call>{{ f.name + '\\n' }}{% for k, v in f.arguments.items() %}"
            "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}"
            "</arg_value>\n{% endfor %}</tool_call>",
            "{{ '\\n' }}<think>{{ thought }}</think>\n",
        ),
    ),
    "minimax": (
        "minimax",
        template(
            between(
                "<minimax:tool_call>\\n",
                '<invoke name="{{ f.name }}">\n{% for k, v in f.arguments | items %}'
                '<parameter name="{{ k }}">{{ v if v is string else v | tojson }}</parameter>\n'
                "{% endfor %}</invoke>\n",
                "</minimax:tool_call>",
            )
        ),
    ),
    "llama3": (
        "llama",
        template(
            '{# <|start_header_id|> #}{"name": "{{ f.name }}", "parameters": '
            "{{ f.arguments | tojson }}}"
        ),
    ),
    "granite": ("granite", template("{{ '<|tool_call|>' if loop.first }}" + LIST)),
    "mistral-list": (
        "mistral",
        template("{{ '[TOOL_CALLS]' if loop.first }}" + LIST, "[THINK]{{ thought }}[/THINK]"),
    ),
    "mistral": (
        "mistral",
        template(
            "{{ raise_exception('bad id') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
            "[THINK]{{ thought }}[/THINK]",
        ),
    ),
    "deepseek-r1": (
        "deepseek-v3",
        deepseek("function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"),
    ),
    "deepseek-v3.1": (
        "deepseek-v3.1",
        deepseek("{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"),
    ),
    "kimi": (
        "kimi",
        template(
            between(
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
                "{{ f.arguments | tojson }}<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            )
        ),
    ),
    "gemma4": (
        "gemma",
        template(
            "<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>",
            "<|channel>thought\n{{ thought }}\n<channel|>",
        ),
    ),
    "inkling": (
        "inkling",
        template(
            "{{ '<|message_model|>' if m.content or not loop.first }}{{ f.name }}"
            '<|content_invoke_tool_json|>{"name":"{{ f.name }}","args":{{ f.arguments | tojson }}}'
            "<|end_message|>",
            "<|content_thinking|>{{ thought }}<|end_message|><|message_model|>",
            "<|content_text|>{{ m.content }}<|end_message|>",
        ),
    ),
    "gpt-oss": (
        "harmony",
        template(
            f"{{{{ '<|end|>{HEADER}' if not loop.first }}}}<|channel|>commentary "
            "to=functions.{{ f.name }} <|constrain|>json<|message|>{{ f.arguments | tojson }}",
            f"<|channel|>analysis<|message|>{{{{ thought }}}}<|end|>{HEADER}",
            "<|channel|>final<|message|>{{ m.content }}",
        ),
    ),
}
