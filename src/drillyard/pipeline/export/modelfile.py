"""An Ollama Modelfile. Ollama's templates are Go's, so one is cut from what the model's own writes for marked text."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from typing import Any

_SYSTEM, _ASK, _SAID, _NEXT, _NAME = (f"MARK{name}" for name in ("system", "ask", "said", "next", "name"))
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "", "parameters": {"type": "object"}}}

# A capital word stands for a piece of the model's text. Each message is written with what leads up to it.
_PLAIN = """{{- if .System }}OPEN{{ .System }}ASK{{ else }}BARE{{ end }}"""
_TOOLS = (
    "{{- if .Tools }}{{ if .System }}OPEN{{ .System }}LIST{{ else }}BARELIST{{ end }}"
    "{{ range $i, $t := .Tools }}{{ if $i }}BETWEEN{{ end }}%s{{ end }}LISTED{{ else }}" + _PLAIN + "{{ end }}"
)
_SIGNATURE = (
    '{{ .Function.Name }}({{ $comma := "" }}{{ range $name, $p := .Function.Parameters.Properties }}'
    '{{ $comma }}{{ $comma = ", " }}{{ $name }}{{ $type := print $p.Type }}'
    "{{ if $p.Enum }}: {{ range $n, $value := $p.Enum }}{{ if $n }}|{{ end }}{{ json $value }}{{ end }}"
    '{{ else if eq $type "integer" }}: int{{ else if eq $type "number" }}: float{{ else if eq $type "boolean" }}: bool'
    '{{ else if ne $type "string" }}: {{ $type }}{{ end }}{{ end }})'
    "{{ with .Function.Description }}: {{ . }}{{ end }}"
)
# How a template may list `_TOOL`, and the same in Go.
_LISTINGS = {json.dumps(_TOOL): '{"type": "function", "function": {{ .Function }}}', f"{_NAME}()": _SIGNATURE}
_CALLS = (
    "{{ if .ToolCalls }}{{ range .ToolCalls }}CALL{{ .Function.Name }}WITH{{ .Function.Arguments }}CALLED"
    "{{ end }}{{ end }}"
)
_TURNS = (
    '{{- $last := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ if $last }}AGAIN{{ end }}{{ .Content }}PROMPT'
    '{{ $last = "user" }}{{ else if eq .Role "assistant" }}{{ .Content }}%s{{ $last = "assistant" }}'
    '{{ else if eq .Role "tool" }}RESULT{{ .Content }}RESUME{{ $last = "tool" }}{{ end }}{{ end }}'
)


def modelfile(file: str, tokenizer: Any, stop_ids: Set[int], end_id: int) -> str:
    stops = "".join(f"PARAMETER stop {json.dumps(tokenizer.decode([token]))}\n" for token in sorted(stop_ids))
    template = go_template(tokenizer, tokenizer.decode([end_id]))
    # Ollama's own defaults would sample otherwise than the model was evaluated.
    return f"FROM ./{file}\n" + f'TEMPLATE """{template}"""\n' * bool(template) + stops + "PARAMETER repeat_penalty 1\n"


def go_template(tokenizer: Any, end: str) -> str | None:
    """It has tools where the model writes its calls as JSON. None if the text cannot be cut up."""

    def cut(*messages: Any, marks: list[str], tools: Any = None) -> list[str]:
        text = tokenizer.apply_chat_template(list(messages), tools=tools, add_generation_prompt=True, tokenize=False)
        found = re.fullmatch("(.*?)".join(["", *map(re.escape, marks), ""]), text, re.DOTALL)
        if found is None or any("MARK" in piece or '"""' in piece for piece in found.groups()):
            raise ValueError(text)
        return list(found.groups())

    system, ask, said, again = (
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant", "user"), (_SYSTEM, _ASK, _SAID, _NEXT), strict=True)
    )
    pieces, form = {}, _PLAIN + _TURNS % ""
    try:
        pieces["BARE"], pieces["PROMPT"] = cut(ask, marks=[_ASK])
        pieces["OPEN"], pieces["ASK"], _, pieces["AGAIN"], _ = cut(
            system, ask, said, again, marks=[_SYSTEM, _ASK, _SAID, _NEXT]
        )
        pieces |= {"RESULT": pieces["AGAIN"], "RESUME": pieces["PROMPT"]}
    except ValueError:
        return None
    calling = {"type": "function", "function": {"name": _NAME, "arguments": {"a": 1}}}
    turns = ask, {"role": "assistant", "content": "", "tool_calls": [calling]}, {"role": "tool", "content": _NEXT}
    for listed, listing in _LISTINGS.items():
        with suppress(ValueError):
            _, pieces["LIST"], pieces["BETWEEN"], pieces["LISTED"], _ = cut(
                system, ask, tools=[_TOOL] * 2, marks=[_SYSTEM, listed, listed, _ASK]
            )
            pieces["BARELIST"] = cut(ask, tools=[_TOOL], marks=[listed, _ASK])[0]
            _, before, pieces["WITH"], after, pieces["RESUME"] = cut(*turns, marks=[_ASK, _NAME, '{"a": 1}', _NEXT])
            pieces["CALL"], place = before.removeprefix(pieces["PROMPT"]), after.index(end)
            pieces["CALLED"], pieces["RESULT"], form = after[:place], after[place:], _TOOLS % listing + _TURNS % _CALLS
    return re.sub(r"[A-Z]{3,}", lambda word: _literal(pieces[word[0]]), form)


def _literal(text: str) -> str:
    return text.replace("{{", '{{ "{{" }}')
