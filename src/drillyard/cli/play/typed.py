"""What a person types, as a reply."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from drillyard.core.episode import Reply, ToolCall
from drillyard.core.errors import suggest
from drillyard.core.schema import arguments_of
from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.syntax import read_reply
from drillyard.engine.chat.values import from_literal
from drillyard.envs.tools import BadCall, Tool

_STRING = r""""(?>(?:[^"\\]|\\.)*)"|'(?>(?:[^'\\]|\\.)*)'"""
_VALUE = re.compile(rf"(?:{_STRING})(?!\S)|\S+")
_BLOCK = re.compile(r"(?P<head>[^\n]*?)(?P<fence>`{3,}+)[\w+-]*+[ \t]*+(?=\n|\Z)")


def unfinished(text: str) -> bool:
    """Whether more lines belong to this: it opened a fenced block, or triple quotes in a call, and left it open."""
    if block := _BLOCK.match(text):
        return text[block.end() :].rpartition("\n")[2].strip() != block["fence"]
    quotes = re.match(r"""\s*[\w.-]+\(.*?("{3}|'{3})""", text)
    return quotes is not None and text.count(quotes[1]) % 2 == 1


def read_typed(text: str, tools: Mapping[str, Tool], *, takes_replies: bool) -> Reply:
    """Raises `BadCall` for what the environment would refuse, so that a slip of the hand costs no turn."""
    body = None
    if block := _BLOCK.match(text):
        text, body = block["head"], text[block.end() + 1 :].rpartition("\n")[0]
    if body is not None and not text.strip() and body.partition("(")[0] in tools:  # A block of calls, one a line.
        text, body = body, None
    text = text.strip()
    name = re.split(r"[\s(]", text, maxsplit=1)[0]
    rest = text[len(name) :]
    lone = next(iter(tools.values())) if len(tools) == 1 and not takes_replies else None
    takes_bare = lone is not None and len(_fields(lone)) == 1
    if name in tools and rest.startswith("(") and body is None:
        calls = read_reply(text, COMPACT, {tool.name: _fields(tool) for tool in tools.values()}).calls
    # Alone, a tool's name may be the value: "guess" is a word.
    elif name in tools and (rest or body is not None or not takes_bare):
        calls = (_from_words(tools[name], rest.strip(), body),)
    elif takes_replies:
        return Reply(text="\n".join(part for part in (text, body) if part))
    elif lone is not None and takes_bare:
        calls = (_from_words(lone, text, body),)
    else:
        raise BadCall(f"No tool {name!r:.40}. {suggest(name, tools)}")
    if not calls:
        raise BadCall(f"Write a call as {signature(tools[name])}.")
    for call in calls:
        if call.name not in tools:
            raise BadCall(f"No tool {call.name!r:.40}. {suggest(call.name, tools)}")
        _check(call, tools[call.name])
    return Reply(calls=calls)


def signature(tool: Tool) -> str:
    """`name(text, count: integer, note?)`, where `?` marks what may be left out."""
    shown = []
    for name, schema in _fields(tool).items():
        choices = [str(value) for option in schema.get("anyOf", [schema]) for value in option.get("enum", ())]
        kind = "|".join(choices) or schema.get("type", "string")
        optional = "" if name in tool.parameters.get("required", ()) else "?"
        shown.append(f"{name}{optional}" if kind == "string" else f"{name}{optional}: {kind}")
    return f"{tool.name}({', '.join(shown)})"


def _fields(tool: Tool) -> Mapping[str, Mapping[str, Any]]:
    return arguments_of(tool.parameters)


def _check(call: ToolCall, tool: Tool) -> None:
    try:
        if call.error is not None:
            raise BadCall(call.error)
        tool.check(call.arguments)
    except BadCall as error:
        raise BadCall(f"{signature(tool)}: {error}.") from None


def _from_words(tool: Tool, rest: str, body: str | None) -> ToolCall:
    """Values in the tool's order, or as `name=value`. The last argument takes the rest of the line, as it is."""
    fields, arguments = _fields(tool), {}
    free = list(fields)
    while rest and free:
        key, equals, after = rest.partition("=")
        name, rest = (key, after.lstrip()) if equals and key in free else (free[0], rest)
        free.remove(name)
        word = _VALUE.match(rest) if free else None
        value = word[0] if word else rest
        arguments[name], rest = _value(value, fields[name]), rest[len(value) :].lstrip()
    if rest or (body is not None and not free):
        return ToolCall(name=tool.name, error="too many arguments")
    if body is not None:
        arguments[free[0]] = body if _is_text(fields[free[0]]) else _value(body, fields[free[0]])
    return ToolCall(name=tool.name, arguments=arguments)


def _value(text: str, schema: Mapping[str, Any]) -> Any:
    if re.fullmatch(_STRING, text) or not _is_text(schema):
        with suppress(ValueError):
            return from_literal(text)
    return text


def _is_text(schema: Mapping[str, Any]) -> bool:
    return any(option.get("type") == "string" for option in schema.get("anyOf", [schema]))
