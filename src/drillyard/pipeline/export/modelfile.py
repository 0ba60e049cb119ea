"""An Ollama Modelfile. Ollama's templates are Go's, so the trained Jinja template has to be said again in Go.

The logic is in `ollama/*.gotmpl`. The text between messages is cut from what the model's own template writes for
conversations of marks, and is given to that logic as variables.
"""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from drillyard.core.episode import Message, Reply, ToolCall, ToolSchema
from drillyard.core.schema import arguments_of
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.spec import Decoding

_MARK = "Zq7mark"
_ARGUMENTS = '{"a": 1}'
_TOOL = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": {"type": "object"}}}
_SYSTEM, _USER, _SAID, _RESULT = ({"role": role, "content": _MARK} for role in ("system", "user", "assistant", "tool"))

# All that Ollama keeps of an argument's schema.
_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")

# What a template without tools leaves empty.
_TOOL_PIECES = """beforeSystemAndTools systemToTools beforeTools betweenTools toolsToUser textWithCalls textToCalls
beforeName afterName betweenCalls afterCalls"""


def modelfile(file: str, chat: ChatFormat, tokenizer: Any, decoding: Decoding, tools: Sequence[ToolSchema] = ()) -> str:
    """With the settings of the reported figure, in place of Ollama's own. `tools` are some that it was trained with."""
    sampling = decoding.sampling
    settings = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": 0}
    settings |= {"repeat_penalty": 1, "num_ctx": decoding.max_episode_tokens}
    lines = [f"FROM ./{file}", *(f"PARAMETER {name} {value}" for name, value in settings.items())]
    lines += [f'PARAMETER stop "{tokenizer.decode([token])}"' for token in sorted(chat.stop_ids)]
    try:
        lines.append(f'TEMPLATE """{_go_template(_Cutter(chat, tokenizer), tools)}"""')
    except ValueError:
        warnings.warn("The chat template cannot be rewritten for Ollama, so the Modelfile has none.", stacklevel=1)
    return "\n".join(lines) + "\n"


def _go_template(cutter: "_Cutter", tools: Sequence[ToolSchema]) -> str:
    """It has tools where the model writes its calls as JSON, which is all that Ollama reads."""
    pieces, schema = cutter.turns(), _source("schema", FIELD=_field_writer(tools))
    head = "{{- $tools := false }}" + _define("tool", "verbatim")
    # How a template may list `_TOOL`, and the same in Go.
    listings = {
        f"{_MARK}()": _source("signature"),
        json.dumps(_TOOL): schema.replace("NAME", "spaced"),
        json.dumps(_TOOL, indent=4): schema.replace("NAME", "indented") + _json_writer("indented", "    "),
    }
    for listed, listing in listings.items():
        with suppress(ValueError):
            pieces |= cutter.tools(listed) | cutter.calls(pieces["userToAssistant"])
            # This never renders. Ollama looks in the first such block for the tag that opens a call.
            tag = "{{- if .ToolCalls }}" + pieces["beforeName"] + "{{ end }}"
            head = "\n".join([tag, "{{- $tools := .Tools }}", listing])
    variables = (f"{{{{- ${name} := {json.dumps(text, ensure_ascii=False)} }}}}" for name, text in pieces.items())
    writers = (_define(role, encoding) for role, encoding in cutter.encodings.items())
    return "\n".join([head, *variables, *writers, _source("conversation"), _json_writer("spaced", "")]).strip()


class _Cutter:
    """`encodings` says how the template writes each role's text. A method raises `ValueError` if it loses a mark."""

    def __init__(self, chat: ChatFormat, tokenizer: Any) -> None:
        self._chat, self._tokenizer = chat, tokenizer
        padded = {"content": f' "{_MARK}" '}
        self.encodings = {
            "system": self._way(_SYSTEM | padded, _USER),
            "user": self._way(_USER, _SAID, _USER | padded),
            "assistant": self._way(_USER, _SAID | padded, _USER),
            "result": self._way(_USER, _calls(1), _RESULT | padded),
        }
        self._result = json.dumps(_MARK) if self.encodings["result"] == "quoted" else _MARK

    def turns(self) -> dict[str, str]:
        """The text around messages. With no tools, a result is written as the user's."""
        pieces = dict.fromkeys(_TOOL_PIECES.split(), "")
        pieces["beforeUser"], prompt = self._cut([_USER], [_MARK])
        opening, asking, answer, again, _ = self._cut([_SYSTEM, _USER, _SAID, _USER], [_MARK] * 4)
        pieces |= {"beforeSystem": opening, "systemToUser": asking, "betweenResults": "\n", "resultToUser": "\n"}
        pieces |= dict.fromkeys(["userToPrompt", "resultToPrompt"], prompt)
        pieces |= dict.fromkeys(["userToAssistant", "resultToAssistant"], answer)
        return pieces | dict.fromkeys(["assistantToUser", "callsToResult"], again)

    def tools(self, listed: str) -> dict[str, str]:
        """The text around the list of tools, if the template shows `_TOOL` as `listed`."""
        cut = self._cut([_SYSTEM, _USER], [_MARK, listed, listed, _MARK], [_TOOL] * 2)
        pieces = dict(zip(["beforeSystemAndTools", "systemToTools", "betweenTools", "toolsToUser"], cut, strict=False))
        return pieces | {"beforeTools": self._cut([_USER], [listed, _MARK], [_TOOL])[0]}

    def calls(self, answer: str) -> dict[str, str]:
        """The text around calls and results. `answer` is what leads from the user's text to the assistant's."""
        call, result = [_MARK, _ARGUMENTS], self._result
        _, opening, named, joint, _, closing, between, prompt = self._cut(
            [_USER, _calls(2), _RESULT, _RESULT], [_MARK, *call, *call, result, result]
        )
        start = [_USER, _calls(1), _RESULT]
        to_assistant = self._cut([*start, _SAID, _USER], [_MARK, *call, result, _MARK, _MARK])[-3]
        to_user = self._cut([*start, _USER], [_MARK, *call, result, _MARK])[-2]
        end = closing.index(self._tokenizer.decode([self._chat.end_id]))
        pieces = {"beforeName": opening.removeprefix(answer), "afterName": named, "betweenCalls": joint}
        pieces |= {"afterCalls": closing[:end], "callsToResult": closing[end:], "betweenResults": between}
        pieces |= {"resultToPrompt": prompt, "resultToAssistant": to_assistant, "resultToUser": to_user}
        with suppress(ValueError):  # Llama's templates drop the text of a turn that has calls.
            gap = self._cut([_USER, _calls(1, _MARK), _RESULT], [_MARK, _MARK, *call, result])[2]
            pieces |= {"textWithCalls": "yes", "textToCalls": gap.removesuffix(pieces["beforeName"])}
        return pieces

    def _way(self, *messages: Message) -> str:
        text = self._text(messages, ())
        return "quoted" if f'\\"{_MARK}' in text else "verbatim" if f' "{_MARK}" ' in text else "trimmed"

    def _cut(self, messages: Sequence[Message], marks: Sequence[str], tools: Sequence[ToolSchema] = ()) -> list[str]:
        """The text before, between and after `marks`."""
        text = self._text(messages, tools)
        found = re.fullmatch("(.*?)".join(["", *map(re.escape, marks), ""]), text, re.DOTALL)
        if found is None or any(_MARK in piece for piece in found.groups()):
            raise ValueError(text)
        return list(found.groups())

    def _text(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str:
        return self._tokenizer.decode(self._chat.dialogue(tools).open(messages), clean_up_tokenization_spaces=False)


def _calls(count: int, text: str = "") -> Message:
    return Reply(text=text, calls=(ToolCall(name=_MARK, arguments=json.loads(_ARGUMENTS)),) * count).message()


def _define(name: str, encoding: str) -> str:
    return f'{{{{- define "{name}" }}}}{{{{ template "{encoding}" . }}}}{{{{ end -}}}}'


def _field_writer(tools: Sequence[ToolSchema]) -> str:
    """Go for an argument's schema as JSON. Ollama forgets the order of its keys, so they have the order in `tools`."""
    fields = [list(field) for tool in tools for field in arguments_of(tool["function"].get("parameters")).values()]
    # pydantic, which describes every `@tool`, sorts them. People put the type first.
    alphabetical = any(field[1:] for field in fields) and all(field == sorted(field) for field in fields)
    values = {key: f"$field.{key[0].upper()}{key[1:]}" for key in (sorted(_KEYS) if alphabetical else _KEYS)}
    pairs = " ".join(f'(or (and {value} (print `,"{key}":` (json {value}))) "")' for key, value in values.items())
    return f'(print "{{" (slice (or (print {pairs}) ",") 1) "}}")'


def _json_writer(name: str, indent: str) -> str:
    return _source("json", NAME=name, INDENT=json.dumps(indent))


def _source(name: str, **values: str) -> str:
    """One of the Go templates, with `values` in place of the words that it has in capitals."""
    text = files("drillyard.pipeline.export").joinpath("ollama", f"{name}.gotmpl").read_text(encoding="utf-8")
    for word, value in values.items():
        text = text.replace(word, value)
    return text
