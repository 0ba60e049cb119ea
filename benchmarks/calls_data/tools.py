"""A Seal-Tools schema, rewritten afresh each time that it is offered, so that a model must read it."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from calls_data.extras import as_object, extra_slot, switch_slot
from calls_data.quantities import number_slot
from calls_data.slots import Slot, words
from calls_data.texts import Pools, text_slot

_MOST_SLOTS = 4
_EXAMPLES = re.compile(r"\s*\(e\.g\.?,? ?(.*)\)\.?$")
_VERBS = {
    "Retrieve": ("Retrieve", "Get", "Fetch", "Find", "Returns", "Look up", "Provides", "Search for"),
    "Calculate": ("Calculate", "Compute", "Calculates", "Determine", "Estimate"),
}


@dataclass(frozen=True, kw_only=True)
class Tool:
    """`source` is its row in Seal-Tools, or its table among the model-written tools."""

    name: str
    slots: Sequence[Slot]
    schema: Mapping[str, Any]
    source: Mapping[str, Any]


def rewrite(rng: Random, source: Mapping[str, Any], pools: Pools, *, faithful: bool = False) -> Tool:
    """A `faithful` one still takes the calls that Seal-Tools has for it."""
    required = source["required"] or ([] if faithful else list(source["parameters"])[:1])
    slots = [
        replace(_slot(rng, name, given, pools, faithful=faithful), required=name in required)
        for name, given in source["parameters"].items()
    ]
    slots.sort(key=lambda slot: not slot.required)
    if not faithful:
        slots = slots[: rng.randint(2, _MOST_SLOTS)]
    for _ in range(rng.choice((0, 0, 1) if faithful or len(slots) > 2 else (0, 1, 1, 2))):
        extra = extra_slot(rng)
        crowded = extra.required and (faithful or len(slots) > 2 or any(not slot.is_scalar for slot in slots))
        if not (crowded or any(extra.properties.keys() & slot.properties.keys() for slot in slots)):
            slots.append(replace(extra, required=not faithful and (extra.required or rng.random() < 0.35)))
    if not faithful and len(slots) > 2 and rng.random() < 0.06:
        slots[-2:] = [as_object(rng, slots[-2:])]
    slots.sort(key=lambda slot: (not slot.required, 0 if faithful else rng.random()))
    return assembled(rng, source, slots)


def assembled(rng: Random, source: Mapping[str, Any], slots: Sequence[Slot]) -> Tool:
    properties = {name: _described(rng, slot, name) for slot in slots for name in slot.properties}
    names = [name for slot in slots if slot.required for name in slot.properties]
    verb, _, rest = source["api_description"].partition(" ")
    function = {
        "name": styled(rng, source["api_name"], source["field"]),
        "description": f"{rng.choice(_VERBS.get(verb, (verb,)))} {rest.rstrip('.')}.",
        "parameters": {"type": "object", "properties": properties, "required": names},
    }
    return Tool(name=function["name"], slots=slots, schema={"type": "function", "function": function}, source=source)


def styled(rng: Random, name: str, field: str) -> str:
    """In one of the styles that people use. A few say nothing, so that only the description tells what it does."""
    parts = [word.lower() for word in words(name)]
    verb, nouns, module = parts[0], parts[1:] or parts, words(field.split("/")[rng.choice((0, -1))])[0].lower()
    styles = {
        "_".join(parts): 7,
        "_".join(nouns): 1.5,
        name: 1.5,
        f"{module}.{'_'.join(parts)}": 3,
        f"{module}.{'_'.join(nouns)}": 2,
        f"{'_'.join(nouns)}.{verb}": 3,
        f"{nouns[0]}_{rng.choice(('api', 'db', 'service', 'finder'))}.{'_'.join([verb, *nouns[1:]])}": 1,
        f"{rng.choice(('fn', 'tool', 'op'))}_{''.join(rng.choices(string.ascii_lowercase, k=3))}": 1,
    }
    return rng.choices(list(styles), list(styles.values()))[0]


def _slot(rng: Random, name: str, given: Mapping[str, str], pools: Pools, *, faithful: bool) -> Slot:
    found = _EXAMPLES.search(given["description"])
    examples = [item.strip(" '\"") for item in found[1].split(", ")] if found else []
    examples = [item for item in examples if 0 < len(item) < 30 and not re.search(r"^etc|[()]|YYYY", item)]
    description = _EXAMPLES.sub("", given["description"]).rstrip(".")
    if rng.random() < 0.7:
        description = re.sub(r" (for|of|in|about|on|from) which you .*| (that )?you (want|are|wish).*", "", description)
    spaced = " ".join(words(name)) or name
    labels = [spaced, spaced]
    if said := re.match(r"(?:The|A|An) ((?:[\w-]+ ){0,2}?[\w-]+)(?: of| for| to| in| at| that| used|,|$)", description):
        labels += [said[1]] if said[1] not in ("name", "type", "number", "ID", "unique identifier") else []
    if given["type"] == "bool":
        return switch_slot(name, description, re.sub(r"^(include|is|has|require|enable|use) ", "", spaced))
    if given["type"] == "str":
        slot = text_slot(rng, name, description, examples, labels, pools, retype=not faithful)
    else:
        slot = number_slot(rng, name, description, "integer" if given["type"] == "int" else "number", labels)
    schema = dict(slot.schema)
    if examples and "enum" not in schema and rng.random() < 0.15:
        schema["description"] += f", e.g. {', '.join(examples[:2])}"
    if not faithful and len(parts := words(name)) > 1 and rng.random() < 0.15:
        name = rng.choice((parts[0] + "".join(map(str.title, parts[1:])), f"{parts[0][:4]}_{parts[-1]}"))
    return replace(slot, properties={name: schema})


def _described(rng: Random, slot: Slot, name: str) -> dict[str, Any]:
    """An optional argument often states a default, which a call then leaves out."""
    schema = dict(slot.properties[name])
    schema["description"] += "."
    if not slot.required and (slot.is_scalar or schema["type"] == "boolean") and rng.random() < 0.5:
        default = json.dumps(slot.draw(rng)[0], ensure_ascii=False).replace('"', rng.choice(("'", "")))
        schema["description"] += rng.choice((" Default is {}.", " Defaults to {}.", " Optional, default {}.")).format(
            default
        )
    return schema
