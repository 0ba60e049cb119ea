"""Model-written tools, whose requests are worded as people word them: "a 3 kg duck", not "with a weight of 3".

In the TOML files beside this one, a table is `[field.tool]`. Its `takes` gives each argument as
"KIND VALUES: description", where a value may be "as said=as sent". Each of `asked` is a request with `{argument}` for
a drawn value, or `{argument=value:words}` for a fixed one. An argument is required if every request gives it.
"""

import json
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from calls_data.quantities import number, spelled_out
from calls_data.requests import Request, joined
from calls_data.slots import Draw, Slot, distinct, listed, words
from calls_data.texts import Pools, codes, dates, several
from calls_data.tools import Tool, assembled

_PLACE = re.compile(r"\{(\w+)(?:=([^:]+):([^}]+))?\}")


def written_sources() -> list[dict[str, Any]]:
    """With the keys of Seal-Tools' rows that tell what a tool is."""
    return [
        {"api_name": name, "api_description": given["about"], "field": field} | given
        for path in sorted(Path(__file__).parent.glob("*.toml"))
        for field, tools in tomllib.loads(path.read_text(encoding="utf-8")).items()
        for name, given in tools.items()
    ]


def written_tool(rng: Random, source: Mapping[str, Any], pools: Pools) -> Tool:
    """A slot's first label is the name by which the requests know it."""
    slots = []
    for name, given in source["takes"].items():
        specification, _, description = given.rpartition(": ")
        schema, draw = _kind(rng, *specification.partition(" ")[::2], pools)
        required = all(name in (place[1] for place in _PLACE.finditer(text)) for text in source["asked"])
        # Other names for the same thing, so that they are read and not remembered.
        other = "_".join(word for word in words(description)[:3] if word not in ("the", "of", "a", "in", "to")).lower()
        key = other if rng.random() < 0.3 and not any(other in slot.properties for slot in slots) else name
        key = name if key in source["takes"] else key
        properties = {key: schema | {"description": description}}
        slots.append(Slot(properties=properties, draw=draw, labels=[name], required=required))
    slots.sort(key=lambda slot: (not slot.required, rng.random() < 0.3))
    return assembled(rng, source, slots)


def written_request(rng: Random, tool: Tool, count: int = 1) -> Request:
    """For `count` calls: one request in which an argument has several values, or several requests in a row."""
    text, slots = rng.choice(tool.source["asked"]), {slot.labels[0]: slot for slot in tool.slots}
    free = [place[1] for place in _PLACE.finditer(text) if not place[2] and slots[place[1]].is_scalar]
    if count > 1 and (not free or rng.random() < 0.45):
        return Request(*_in_a_row(rng, tool, min(count, 3)), "written parallel")
    varied = rng.choice(free) if count > 1 else None
    drawn: dict[str, list[Any]] = {}

    def fill(place: re.Match[str]) -> str:
        slot = slots[place[1]]
        pairs = (
            [(_decoded(place[2]), place[3])]
            if place[2]
            else distinct(rng, slot.draw, count if place[1] == varied else 1)
        )
        drawn[next(iter(slot.properties))] = [value for value, _ in pairs]
        return listed(rng, [said for _, said in pairs])

    text = re.sub(r"\b([Aa])n? (?=(\w))", lambda a: a[1] + ("n " if a[2] in "aeio" else " "), _PLACE.sub(fill, text))
    count = max(map(len, drawn.values()))
    calls = [(tool.name, {key: values[at % len(values)] for key, values in drawn.items()}) for at in range(count)]
    return Request(text, calls, "written parallel" if count > 1 else "written")


def _in_a_row(rng: Random, tool: Tool, count: int) -> tuple[str, Any]:
    whole = joined(rng, [written_request(rng, tool) for _ in range(count)])
    return whole.text, whole.calls


def _kind(rng: Random, kind: str, values: str, pools: Pools) -> tuple[dict[str, Any], Draw]:
    match kind:
        case "int" | "num":
            return {"type": "integer" if kind == "int" else "number"}, _between(values, whole=kind == "int")
        case "ints" | "nums" | "pair":
            item = {"type": "number" if kind == "nums" else "integer"}
            return {"type": "array", "items": item}, _row(_between(values, whole=kind != "nums"), pair=kind == "pair")
        case "money" | "share" | "percent" | "year":
            cast = int if kind == "year" or (kind == "money" and rng.random() < 0.5) else float
            style = "fraction" if kind == "share" else kind
            schema = {"type": "integer" if cast is int else "number"}
            return schema, lambda rng: (cast((drawn := number(rng, style))[0]), drawn[1])
        case "one" | "enum" | "some":
            return _choices(kind, values)
        case "bool":
            return {"type": "boolean"}, lambda rng: (rng.random() < 0.3, "")
        case "date":
            return {"type": "string"}, dates("%Y-%m-%d")
        case "id":
            return {"type": "string"}, codes("id")
    return {"type": "string"}, lambda rng: (value := rng.choice(pools[kind]), value)


def _choices(kind: str, values: str) -> tuple[dict[str, Any], Draw]:
    options = [option.partition("=") for option in values.split(",")]
    pairs = [(_decoded(sent) if sent else said, said) for said, _, sent in options]
    if kind == "some":
        return {"type": "array", "items": {"type": "string"}}, several(lambda rng: rng.choice(pairs), 1, 3)
    schema: dict[str, Any] = {"type": "number" if isinstance(pairs[0][0], float) else "string"}
    return schema | ({"enum": list(dict(pairs))} if kind == "enum" else {}), lambda rng: rng.choice(pairs)


def _between(limits: str, *, whole: bool) -> Draw:
    low, high = map(float, limits.split(".."))

    def draw(rng: Random) -> tuple[Any, str]:
        value = round(
            rng.uniform(low, high), 0 if whole or (high > 8 and rng.random() < 0.5) else rng.choice((1, 1, 2))
        )
        return (int(value) if whole else value), spelled_out(rng, int(value), 0.25) if value == int(value) else str(
            value
        )

    return draw


def _row(draw: Draw, *, pair: bool) -> Draw:
    def drawn(rng: Random) -> tuple[list[Any], str]:
        values = [draw(rng)[0] for _ in range(2 if pair else rng.randint(3, 6))]
        said = rng.choice((", ", ", ", ",")).join(f"{value:g}" for value in values)
        return values, f"({said})" if pair else rng.choice((f"[{said}]", said))

    return drawn


def _decoded(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
