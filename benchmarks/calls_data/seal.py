"""Seal-Tools' own requests. Most ask for three things, so each is also cut into a request for each call."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calls_data.requests import Request
from calls_data.slots import words
from calls_data.tools import Tool

_CONNECTIVE = re.compile(
    r"^(?:(?:And|Then|Next|Also|Finally|Lastly|First(?:ly)?|Second(?:ly)?|Additionally|Furthermore|Moreover|Afterwards?"
    r"|In addition|After that|Following that|Subsequently),? |(?:After|Once) [^,]*, )+"
)
_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool}


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def own_requests(row: Mapping[str, Any], tools: Mapping[str, Tool]) -> list[Request]:
    """Only those whose arguments are all in their text. `tools` are by their names in Seal-Tools."""
    sentences = re.split(r"(?<=[.?!])\s+(?=[A-Z])", re.sub(r"\s\d\.\s", " ", row["query"]).strip())
    calls = [(tools[call["api"]], call["parameters"]) for call in row["calling"]]
    owners = [_owner(sentence, calls) for sentence in sentences]
    requests = []
    for index, (tool, given) in enumerate(calls):
        own = [sentence for sentence, owner in zip(sentences, owners, strict=True) if owner == index or len(calls) == 1]
        text = _CONNECTIVE.sub("", " ".join(own[-2:])).replace(" also ", " ")
        if text and (arguments := _grounded(text, tool, given)) is not None:
            requests.append(Request(text[0].upper() + text[1:], [(tool.name, arguments)], "seal"))
    return requests


def _owner(sentence: str, calls: Sequence[tuple[Tool, Mapping[str, Any]]]) -> int | None:
    """The call that a sentence is about, unless it is about none, or about two."""
    said = {word[:5] for word in re.findall(r"[a-z]+", sentence.lower())}

    def evidence(tool: Tool, given: Mapping[str, Any]) -> int:
        named = {word.lower()[:5] for word in words(tool.source["api_name"])} - {"get", "info", "infor"}
        return len(named & said) + 2 * sum(str(value).lower() in sentence.lower() for value in given.values())

    (best, index), (second, _), *_ = sorted([(0, -1), *((evidence(*call), i) for i, call in enumerate(calls))])[::-1]
    return index if best >= 2 and second <= min(2, best - 2) else None


def _grounded(text: str, tool: Tool, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments as the text spells them. None if one is not there, or is not of its schema's type."""
    parameters, arguments = tool.schema["function"]["parameters"], {}
    for name, value in given.items():
        kind = parameters["properties"].get(name, {}).get("type")
        if kind not in _TYPES or not isinstance(value, _TYPES[kind]) or value == "":
            return None
        found = re.search(rf"(?<!\w){re.escape(str(value))}(?!\d)", text, re.IGNORECASE)
        dated = kind == "string" and re.fullmatch(r"\d{4}-\d\d-\d\d", value) and value[:4] in text
        if not (found or dated or kind == "boolean"):
            return None
        arguments[name] = found[0] if found and kind == "string" else float(value) if kind == "number" else value
    return arguments if arguments.keys() >= set(parameters["required"]) else None
