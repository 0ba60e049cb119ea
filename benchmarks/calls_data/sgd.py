"""Schema-Guided Dialogue: what a person said before a service was called, and that call."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from calls_data.tools import styled

_MOST_UTTERANCES = 3


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """`messages` run from the person's first word of the intent. `values` are those that they gave themselves."""

    intent: str
    messages: Sequence[dict[str, str]]
    values: Mapping[str, str]


class Dialogues:
    def __init__(self, folder: Path) -> None:
        self.services = {service["service_name"]: service for service in _read(folder / "schema.json")}
        self.exchanges: dict[str, list[Exchange]] = defaultdict(list)
        self.values: dict[str, list[str]] = defaultdict(list)
        """What the services returned, by slot."""
        for dialogue in (each for path in sorted(folder.glob("dialogues_*.json")) for each in _read(path)):
            if found := self._first_exchange(dialogue["turns"]):
                self.exchanges[found[0]].append(found[1])
            for frame in (frame for turn in dialogue["turns"] for frame in turn["frames"]):
                for result in frame.get("service_results", ()):
                    for slot, value in result.items():
                        self.values[slot].append(value)

    def tool(self, rng: Random, service: str, intent: str, exchanges: Sequence[Exchange]) -> dict[str, Any]:
        """It requires only what each of the `exchanges` gives."""
        given = next(each for each in self.services[service]["intents"] if each["name"] == intent)
        slots = {slot["name"]: slot for slot in self.services[service]["slots"]}
        used = [exchange.values for exchange in exchanges if exchange.intent == intent]
        required = [name for name in given["required_slots"] if all(name in values for values in used)]
        wanted = [name for name in (*given["required_slots"], *given["optional_slots"]) if any(name in v for v in used)]
        names = dict.fromkeys([*required, *wanted, *list(given["optional_slots"])[:1]])
        parameters = {
            "type": "object",
            "properties": {name: _schema(slots[name]) for name in names},
            "required": required,
        }
        function = {"name": styled(rng, intent, service), "description": given["description"], "parameters": parameters}
        return {"type": "function", "function": function}

    def _first_exchange(self, turns: Sequence[Any]) -> tuple[str, Exchange] | None:
        """Later calls lean on what earlier ones returned."""
        messages, values = [], {}
        for turn in turns[: 2 * _MOST_UTTERANCES]:
            frame = turn["frames"][0]
            if call := frame.get("service_call"):
                known = {name: value for name, value in values.items() if name in call["parameters"]}
                return frame["service"], Exchange(intent=call["method"], messages=messages, values=known)
            messages.append(
                {"role": "user" if turn["speaker"] == "USER" else "assistant", "content": turn["utterance"]}
            )
            if turn["speaker"] == "USER":
                values |= dict(_informed(frame))
        return None


def arguments(exchange: Exchange, tool: Mapping[str, Any]) -> dict[str, Any]:
    casts: dict[str, Any] = {"integer": int, "boolean": lambda value: value == "True", "string": str}
    properties = tool["function"]["parameters"]["properties"]
    return {
        name: casts[properties[name]["type"]](value) for name, value in exchange.values.items() if name in properties
    }


def _informed(frame: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for action in frame["actions"]:
        if action["act"] == "INFORM" and action["values"] != ["dontcare"]:
            yield action["slot"], action["values"][0]


def _schema(slot: Mapping[str, Any]) -> dict[str, Any]:
    values = slot["possible_values"] if slot["is_categorical"] else []
    if values and set(values) <= {"True", "False"}:
        return {"type": "boolean", "description": slot["description"]}
    if values and all(re.fullmatch(r"\d+", value) for value in values):
        return {"type": "integer", "description": slot["description"]}
    return {"type": "string", "description": slot["description"]} | ({"enum": values} if values else {})


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
