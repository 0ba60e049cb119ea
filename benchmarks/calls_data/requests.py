"""Requests written from a tool's schema, each with the calls that answer it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from calls_data.slots import Slot, distinct, listed, words
from calls_data.tools import Tool

_ASKING = {
    "Retrieve": "Find {}|Get {}|What is {}?|What's {}?|What are {}?|Show me {}|Give me {}|Tell me {}|Look up {}"
    "|Fetch {}|I need {}|I want to know {}|I'm looking for {}|Provide {}|Search for {}|Retrieve {}"
    "|Find out {}|Check {}",
    "Calculate": "Calculate {}|Compute {}|What is {}?|What's {}?|Find {}|Work out {}|Determine {}|What will be {}?"
    "|Estimate {}|How much is {}?|What would {} be?|I need to know {}",
}
_ASKING |= dict.fromkeys(("Get", "Find", "Search"), _ASKING["Retrieve"]) | {"Estimate": _ASKING["Calculate"]}
_SYNONYMS = [
    *("Create Make Generate Build", "Delete Remove", "Update Change Modify", "Check Verify", "Book Reserve"),
    *("Analyze Examine Evaluate Assess", "Perform Run Conduct Do", "Start Initiate Begin", "Predict Forecast"),
]
_POLITE = (
    "Can you {}?",
    "Could you please {}?",
    "Please {}",
    "I want to {}",
    "I'd like to {}",
    "Help me {}",
    "How do I {}?",
)
_OPENINGS = (
    *("I'm working on a project about {}.", "I have a question on {}.", "I am a student of {}.", "Hi there!"),
    *("I need some help with {} today.", "My colleague and I were talking about {}.", "This is for a report on {}."),
)
_AGAIN = (
    "Then do the same {}.",
    "Also do it {}.",
    "What about {}?",
    "And another one {}.",
    "After that, repeat it {}.",
)
_NEXT = ("Also, ", "Then, ", "After that, ", "Additionally, ", "And ", "Next, ", "")
_UNNAMED = re.compile(r"\b(?:an?|the) (?:specific |given |particular |specified |certain )?((?:[\w-]+ )?[\w-]+)$")


@dataclass(frozen=True)
class Request:
    """With no `calls`, the right answer is to decline."""

    text: str
    calls: Sequence[tuple[str, dict[str, Any]]]
    kind: str


def single(rng: Random, tool: Tool) -> Request:
    drawn = [(slot, *slot.draw(rng)) for slot in _mentioned(rng, tool)]
    text = _sentence(rng, tool, [(slot, said) for slot, _, said in drawn])
    return Request(_opened(rng, tool, text), [_call(tool, [(slot, value) for slot, value, _ in drawn])], "single")


def parallel(rng: Random, tool: Tool) -> Request:
    """Several calls of one tool. Some arguments differ, and the rest are said once."""
    slots, count = _mentioned(rng, tool), rng.choice((2, 2, 2, 3, 3, 4))
    scalars = [slot for slot in slots if slot.is_scalar]
    in_a_list = bool(scalars) and rng.random() < 0.55
    varied = _some(rng, scalars, rng.choice((1, 1, 1, 2))) if in_a_list else _some(rng, slots, rng.randint(1, 4))
    columns = [distinct(rng, slot.draw, count) for slot in varied]
    if (count := min(map(len, columns), default=0)) < 2:
        return single(rng, tool)
    rows = [[(slot, *column[row]) for slot, column in zip(varied, columns, strict=True)] for row in range(count)]
    shared = [(slot, *slot.draw(rng)) for slot in slots if slot not in varied]
    common = [(slot, said) for slot, _, said in shared]
    if in_a_list:
        lists = [(slot, listed(rng, [row[at][2] for row in rows])) for at, slot in enumerate(varied)]
        text = _sentence(rng, tool, [*common, *lists], ", respectively" if len(varied) > 1 else "")
    else:
        cases = [_phrases(rng, [(slot, said) for slot, _, said in row]) for row in rows]
        first = [*common, *((slot, said) for slot, _, said in rows[0])]
        match rng.randrange(4):
            case 0:
                text = " ".join([_sentence(rng, tool, first), *(rng.choice(_AGAIN).format(c) for c in cases[1:])])
            case 1:
                text = _sentence(rng, tool, first, "".join(f", and {rng.choice(('also ', ''))}{c}" for c in cases[1:]))
            case 2:
                ordinals = zip(("first", "second", "third", "fourth"), cases, strict=False)
                text = _sentence(rng, tool, common, f" in {('two', 'three', 'four')[count - 2]} cases")
                text += "".join(f" The {ordinal} is {case}." for ordinal, case in ordinals)
            case _:
                text = _sentence(rng, tool, common, f": first {', then '.join(cases)}")
    calls = [_call(tool, [(slot, value) for slot, value, _ in (*shared, *row)]) for row in rows]
    return Request(_opened(rng, tool, text), calls, "parallel")


def joined(rng: Random, requests: Sequence[Request]) -> Request:
    text = requests[0].text
    for request in requests[1:]:
        lead = rng.choice(_NEXT)
        text += "" if text.endswith((".", "?")) else "."
        text += f" {lead}{_lower(request.text) if lead else request.text}"
    return Request(text, [call for request in requests for call in request.calls], "several tools")


def _mentioned(rng: Random, tool: Tool) -> list[Slot]:
    return [slot for slot in tool.slots if slot.required or rng.random() < 0.45]


def _some(rng: Random, slots: Sequence[Slot], count: int) -> list[Slot]:
    return rng.sample(slots, min(count, len(slots)))


def _call(tool: Tool, values: Sequence[tuple[Slot, Any]]) -> tuple[str, dict[str, Any]]:
    return tool.name, {name: item for slot, value in values for name, item in slot.arguments(value).items()}


def _sentence(rng: Random, tool: Tool, said: Sequence[tuple[Slot, str]], tail: str = "") -> str:
    """Values go inside the first clause where they fit, after it, or in a sentence of their own."""
    said = list(said) if rng.random() < 0.5 else rng.sample(said, len(said))
    verb, thing = _topic(rng, tool)
    for slot, value in list(said):
        if (placed := _placed(rng, thing, slot, value)) is not None:
            thing = placed
            said.remove((slot, value))
            break
    thing = re.sub(r"\ban? (specific|given|particular|specified|certain) ", rng.choice(("the ", "a ", "my ")), thing)
    apart = [item for item in said if item[0].labels and not tail and rng.random() < 0.15]
    clause = f"{thing} {_phrases(rng, [item for item in said if item not in apart])}".strip() + tail
    text = rng.choice(_ASKING[verb].split("|")).format(clause) if verb in _ASKING else f"{_synonym(rng, verb)} {clause}"
    if not re.match(r"What|How|I\b", text) and rng.random() < 0.3:
        text = rng.choice(_POLITE).format(_lower(text))
    text += "" if text.endswith("?") or (not apart and not tail and rng.random() < 0.1) else "."
    if apart:
        facts = listed(rng, [f"the {rng.choice(slot.labels)} is {value}" for slot, value in apart])
        text = rng.choice((f"{text} T{facts[1:]}.", f"T{facts[1:]}. {text}", f"If {facts}, {_lower(text)}"))
    return text


def _topic(rng: Random, tool: Tool) -> tuple[str, str]:
    """The verb and its object, in the words of the description or of the name."""
    verb, _, thing = tool.source["api_description"].rstrip(".").partition(" ")
    thing = re.sub(r" (based on|given|using|with the|with specified|by its)\b.*", "", thing)
    if len(named := words(tool.source["api_name"])[1:]) > 0 and rng.random() < 0.35:
        short = [word for word in named if word not in ("info", "information", "data", "details")] or named
        thing = f"{'the' if verb in _ASKING else 'a'} {' '.join(short[-rng.choice((2, 3, 9)) :])}"
    thing = re.sub(r"^a (?=[aeio])", "an ", thing)
    other = rng.choice(("details on ", "some facts about ", "", "", "information about "))
    return verb, re.sub(r"^(the )?information (about|on) ", other, thing)


def _placed(rng: Random, thing: str, slot: Slot, value: str) -> str | None:
    """ "of a specific city" becomes "of Rome", and "a class" becomes "a yoga class"."""
    if not (slot.labels and slot.schema["type"] in ("string", "array") and rng.random() < 0.85):
        return None
    label = slot.labels[0].split()
    if (found := _UNNAMED.search(thing)) and found.start() and found[1].split()[-1].lower() in label:
        kept = f"{rng.choice(('', 'the '))}{found[1]} " if label[-1] in ("id", "number") or rng.random() < 0.25 else ""
        return thing[: found.start()] + kept + value
    if label[-1] in ("type", "category", "genre", "style", "level", "color", "size") and " " in thing:
        start, _, noun = thing.rpartition(" ")
        return f"{start} {value} {noun}"
    return None


def _phrases(rng: Random, said: Sequence[tuple[Slot, str]]) -> str:
    """Slots that could be taken for each other are told apart by their labels."""
    text, previous = "", ""
    for slot, value in said:
        alike = any(other is not slot and other.phrases[:1] == slot.phrases[:1] for other, _ in said)
        phrase = slot.phrase(rng, value, labelled=alike and rng.random() < 0.8)
        lead = phrase.split()[0]
        if lead == previous and lead in ("with", "given", "where", "if"):
            text += rng.choice((" and ", " and ", ", ")) + phrase.removeprefix(f"{lead} ")
        else:
            text += rng.choice((" ", " ", " ", ", ")) + phrase
        previous = lead
    return text.lstrip(", ")


def _opened(rng: Random, tool: Tool, text: str) -> str:
    field = tool.source["field"].split("/")[-1].lower()
    return f"{rng.choice(_OPENINGS).format(field)} {text}" if rng.random() < 0.08 else text


def _synonym(rng: Random, verb: str) -> str:
    return rng.choice(next((group.split() for group in _SYNONYMS if verb in group.split()), [verb]))


def _lower(text: str) -> str:
    return text if re.match(r"I\b", text) else text[0].lower() + text[1:]
