"""Jinja text for the fallback formats. It all lives in the template, so an exported model needs no Drillyard.

Each piece put before a template ends with a block tag and one newline, which Jinja drops.
"""

import json
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal

_TOOLS = files("drillyard.engine.chat").joinpath("compact.jinja").read_text(encoding="utf-8")
# What `with_tools` puts before a template, from its first line to its last.
_LAID_OVER = re.compile(r"\{%- set compact_system_role,.*?\{%- set tools = none %\}\n", re.DOTALL)

FallbackName = Literal["compact", "hermes"]

# For each fallback syntax, how the model is told to write a call, and how one is written.
_CALLS: dict[FallbackName, str] = {
    "compact": """\
{%- set compact_instruction = 'Call a tool on its own line: name(arg="value")' -%}
{%- macro compact_call(function) -%}
    {{ function['name'] }}(
    {%- if function['arguments'] is mapping -%}
        {%- for name, value in function['arguments'].items() -%}
            {{ '' if loop.first else ', ' }}{{ name }}={{ value | tojson }}
        {%- endfor -%}
    {%- else -%}
        {{ function['arguments'] }}
    {%- endif -%}
    )
{%- endmacro -%}
""",
    "hermes": """\
{%- set compact_instruction =
    'Call a tool as <tool_call>{"name": "name", "arguments": {"arg": "value"} }</tool_call>' -%}
{%- macro compact_call(function) -%}
    {{ '<tool_call>\\n{"name": "' ~ function['name'] ~ '", "arguments": ' -}}
    {{ function['arguments'] | tojson }}{{ '}\\n</tool_call>' }}
{%- endmacro -%}
""",
}

# The day that Llama's templates fall back on. With a real clock, the same task would be a new prompt each day.
_DATE = "26 Jul 2024"
_DATE_FIELDS = {"Y": "2024", "y": "24", "m": "07", "B": "July", "b": "Jul", "d": "26", "-d": "26", "A": "Friday"}
_DATE_FIELDS |= {"a": "Fri", "H": "12", "M": "00", "S": "00"}
_CLOCK = (
    "{%- macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{value}')" for code, value in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """`template` with a stopped clock, and with `arguments` wherever the caller passes none.

    An exported template already has defaults. New arguments come first, so they win; its date stays.
    """
    dated = _default("date_string") in template
    defaults = json.loads(json.dumps({**({} if dated else {"date_string": _DATE}), **arguments}, default=str))
    lines = "".join(f"{_default(name)} {value!r} %}}\n" for name, value in defaults.items() if name in template)
    clock = _CLOCK if "strftime_now" in template and _CLOCK not in template else ""
    return lines + clock + template


def with_fixed_defaults(template: str) -> str:
    """`template` with the defaults of `with_defaults` in force whatever its caller passes."""
    found = re.findall(r"^\{%- set (\w+) = \1 if \1 is defined else (.*) %\}$", template, re.MULTILINE)
    return "".join(f"{{%- set {name} = {value} %}}\n" for name, value in dict(reversed(found)).items()) + template


def _default(name: str) -> str:
    return f"{{%- set {name} = {name} if {name} is defined else"


def fallback_in(template: str) -> FallbackName | None:
    """The syntax that `with_tools` gave `template`, or None if its tools are its own."""
    if found := _LAID_OVER.search(template):
        return "hermes" if "<tool_call>" in found[0] else "compact"
    return None


def with_tools(template: str, syntax: FallbackName, *, system_role: str = "system", parts: bool = False) -> str:
    """`template` made to show tools, calls and results as ordinary text, in place of any fallback that it had.

    `system_role` is the role that carries the system prompt. `parts` suits templates that take only lists as content.
    """
    options = f"{{%- set compact_system_role, compact_parts = {system_role!r}, {parts} %}}\n"
    return options + _CALLS[syntax] + _TOOLS + _LAID_OVER.sub("", template)


def plain(*, bos: str, eos: str) -> str:
    """A template for a model that has none: `User:` and `Assistant:` headings, and `eos` after the model's turns."""
    return (
        f"{{{{- {bos!r} }}}}\n"
        "{%- for message in messages %}\n"
        "    {{- message['role'] | capitalize ~ ':\\n' ~ message['content'] }}\n"
        f"    {{{{- ({eos!r} if message['role'] == 'assistant' else '') ~ '\\n' }}}}\n"
        "{%- endfor %}\n"
        "{{- 'Assistant:\\n' if add_generation_prompt else '' }}"
    )
