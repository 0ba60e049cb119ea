"""Readers for the call syntaxes that models were trained on. Their own templates do the writing."""

import re
from itertools import islice
from typing import Any

from drillyard.core.episode import ToolCall
from drillyard.engine.chat.schemas import Schema, checker, types_of
from drillyard.engine.chat.syntax import LINE_START, OTHERS, Signatures, Syntax
from drillyard.engine.chat.values import from_json, from_literal

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_TAG = re.compile(f"{_OPEN}|{_CLOSE}")

# An argument may spell the tags itself. Looking past a bounded number of them keeps reading linear.
_MAX_TAGS = 9

_BAD_JSON = "the call is not valid JSON"


def _read_hermes(start: re.Match[str], tools: Signatures) -> tuple[ToolCall, int]:
    text = start.string
    for tag in islice(_TAG.finditer(text, start.end()), _MAX_TAGS):
        if tag[0] == _CLOSE:
            try:
                return _as_call(from_json(text[start.end() : tag.start()])), tag.end()
            except ValueError:
                continue
    return _unreadable(start, _BAD_JSON)


def _as_call(body: Any) -> ToolCall:
    if not isinstance(body, dict) or not isinstance(body.get("name"), str):
        return ToolCall(error='the call must be a JSON object with a "name"')
    return ToolCall(name=body["name"], arguments=body.get("arguments", body.get("parameters", {})))


def _unreadable(start: re.Match[str], why: str) -> tuple[ToolCall, int]:
    """A broken call ends at the next tag, so the calls after it are still read."""
    tag = _TAG.search(start.string, start.end())
    if tag and tag[0] == _CLOSE:
        return ToolCall(error=why), tag.end()
    return ToolCall(error=f"the call does not end with {_CLOSE}"), tag.start() if tag else len(start.string)


_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
VALUE_END = rf"</parameter>|</function>\s*{_CLOSE}|{_OPEN}\s*<function="
_VALUE_END = re.compile(VALUE_END)
_FUNCTION_END = re.compile(rf"\s*</function>\s*{_CLOSE}")


def _read_xml(start: re.Match[str], tools: Signatures) -> tuple[ToolCall, int]:
    text = start.string
    if function := _FUNCTION.match(text, start.end()):
        name, arguments, position = function[1].strip(), {}, function.end()
        while parameter := _PARAMETER.match(text, position):
            end = _VALUE_END.search(text, parameter.end())
            if not end or end[0] != "</parameter>":
                break
            key, value = parameter[1].strip(), text[parameter.end() : end.start()].removesuffix("\n")
            schemas = tools.get(name, {})
            arguments[key], position = _typed(value, schemas.get(key, schemas.get(OTHERS, {}))), end.end()
        if closed := _FUNCTION_END.match(text, position):
            return ToolCall(name=name, arguments=arguments), closed.end()
    return _unreadable(start, "write <function=name><parameter=key>value</parameter></function>")


def _typed(text: str, schema: Schema) -> Any:
    """XML has no quotes, so only the schema tells the text `[1]` from a list."""
    try:
        literal = from_literal(text)
    except ValueError:
        return text
    types = types_of(schema)
    as_text = "string" in types and not ("null" in types and text in ("null", "None"))
    readings = [text, literal] if as_text else [literal, text]
    return next(filter(checker(schema), readings), readings[0])


_PYTHON_TAG = "<|python_tag|>"
_CALL_OBJECT = r'\{\s*"(?:name|type|parameters)"'
_JSON_PIECE = re.compile(
    rf'"(?>(?:[^"\\\n]|\\.)*)"?|[{{}}]|(?P<next>(?:\n|; ?)(?={_CALL_OBJECT})|{re.escape(_PYTHON_TAG)})'
)


def _read_llama(start: re.Match[str], tools: Signatures) -> tuple[ToolCall | None, int]:
    text = start.string
    end = _object_end(text, start.end())
    try:
        body = from_json(text[start.end() : end])
    except ValueError:
        return ToolCall(error=_BAD_JSON), end
    call = _as_call(body)
    # With no tag around calls, an answer such as {"name": "Ada", "age": 36} must stay an answer.
    meant = _PYTHON_TAG in start[0] or call.name in tools or "parameters" in body or "arguments" in body
    return call if meant else None, end


def _object_end(text: str, position: int) -> int:
    """Where the object closes, or failing that, where the next call begins."""
    depth = 0
    for piece in _JSON_PIECE.finditer(text, position):
        if piece["next"]:
            return piece.start()
        depth += (piece[0] == "{") - (piece[0] == "}")
        if piece[0] == "}" and depth <= 0:
            return piece.end()
    return len(text)


HERMES = Syntax(name="<tool_call> JSON", start=_OPEN, read=_read_hermes)
XML = Syntax(name="<tool_call> XML", start=_OPEN, read=_read_xml)
LLAMA = Syntax(
    name="Llama JSON",
    start=rf"{re.escape(_PYTHON_TAG)}\s*|(?:{LINE_START}[ \t]*|(?<=\}}),? ?|; ?)(?={_CALL_OBJECT})",
    read=_read_llama,
    begins=_CALL_OBJECT,
    separator="; ",
)

NATIVE = (HERMES, XML, LLAMA)
