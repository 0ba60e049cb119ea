"""Numeric arguments, said as people say them: with units, commas, signs and number words."""

import re
from random import Random
from typing import Any

from calls_data.slots import Slot, words

_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBER_WORDS += ["eleven", "twelve"]
# A pattern for an argument's name: its units, and phrases that need no label.
_QUANTITIES = {
    r"\bage\b": (["years"], ["for a {v} old", "for someone who is {v} old", "aged {v}"]),
    r"duration|period|term|time|span|interval": (
        ["years", "days", "seconds", "minutes", "hours", "months", "weeks"],
        ["for {v}", "over {v}", "after {v}", "for the next {v}", "over a period of {v}", "for the past {v}", "in {v}"],
    ),
    r"mass|weight|load": (["kg", "grams", "pounds", "kilograms"], ["weighing {v}", "that weighs {v}", "for {v}"]),
    r"speed|velocity": (["m/s", "km/h", "mph"], ["at {v}", "moving at {v}", "travelling at {v}"]),
    r"temperature": (["degrees Celsius", "Kelvin", "degrees Fahrenheit", "K"], ["at {v}", "when it is {v}"]),
    r"distance|radius|range": (["km", "miles", "meters", "cm"], ["within {v}", "over {v}", "at {v} away"]),
    r"height|altitude": (["meters", "cm", "feet", "inches"], ["that is {v} tall", "that is {v} high"]),
    r"length": (["meters", "cm", "feet", "units"], ["that is {v} long"]),
    r"width|diameter|thickness": (["meters", "mm", "inches", "units"], ["that is {v} wide"]),
    r"depth": (["meters", "feet"], ["that is {v} deep"]),
    r"area": (["square feet", "square meters", "acres"], ["covering {v}", "of {v}"]),
    r"volume|capacity": (["liters", "ml", "cubic meters"], ["that holds {v}", "for {v}"]),
    r"pressure": (["atm", "Pa", "psi"], ["at {v}", "under {v}"]),
    r"frequency": (["Hz", "MHz"], ["at {v}"]),
    r"voltage": (["volts", "V"], ["at {v}"]),
    r"current$": (["amperes", "A"], ["carrying {v}"]),
    r"force": (["newtons", "N"], ["under {v}"]),
    r"angle": (["degrees"], ["at {v}"]),
}
_MONEY = r"price|cost|budget|amount|income|revenue|salary|expense|investment|principal|fee|payment|value|balance"
_STATED_UNIT = re.compile(r"\bin ((?:square |cubic )?(?:[a-z]+s|Kelvin|Celsius|Hz|kg|km|cm|mm|feet)(?: per \w+)?)\b")


def number_slot(rng: Random, name: str, description: str, kind: str, labels: list[str]) -> Slot:
    """`kind` is "integer" or "number"."""
    spaced, phrases, unit, style = " ".join(words(name)), [], "", "plain"
    counted = re.search(r"(?:number|num|no|count) of (\w+)|^num (\w+)|(\w+) count$", f"{spaced}") or re.search(
        r"number of (\w+)", description
    )
    if re.search(r"\byear$", spaced):
        style, phrases = "year", ["in {v}", "for {v}", "for the year {v}", "from {v}", "during {v}"]
    elif re.search(r"\bid$", spaced):
        style, phrases = "id", [f"for {spaced[:-2].strip() or 'ID'} {{v}}", "with ID {v}"]
    elif re.search(r"rate|percent|probability|efficiency|yield|discount", spaced) and kind == "number":
        style, phrases = rng.choice(("fraction", "fraction", "percent")), [f"at a {{v}} {spaced}", "at {v}"]
        hints = (
            (" as a decimal", " (between 0 and 1)", "") if style == "fraction" else (" in percent", " as a percentage")
        )
        description = re.sub(r" (as a percentage|in percent\w*)", "", description) + rng.choice(hints)
    elif counted or spaced in ("years", "days", "months", "hours", "participants", "quantity", "repetitions"):
        things = next(filter(None, counted.groups())) if counted else {"quantity": "units"}.get(spaced, spaced)
        things += "" if things.endswith("s") or things == "people" else "s"
        style, phrases = "count", [f"{lead} {{v}} {things}" for lead in ("for", "with", "over", "given", "assuming")]
    elif found := next((entry for pattern, entry in _QUANTITIES.items() if re.search(pattern, spaced)), None):
        stated = _STATED_UNIT.search(description)
        unit, phrases = stated[1] if stated else rng.choice(found[0]), found[1]
        description += "" if stated or rng.random() < 0.3 else f" in {unit}"
    elif re.search(_MONEY, spaced):
        style, phrases = "money", ["for {v}", "of {v}", f"with a {{v}} {spaced}", "worth {v}"]
    elif stated := _STATED_UNIT.search(description):
        unit = stated[1]

    def draw(rng: Random) -> tuple[Any, str]:
        value, said = number(rng, style, whole=kind == "integer")
        if unit and rng.random() < 0.9:
            said += ("" if len(unit) < 3 and said[-1].isdigit() and rng.random() < 0.4 else " ") + unit
        return (value if kind == "integer" else float(value)), said

    return Slot(
        properties={name: {"type": kind, "description": description}}, draw=draw, labels=labels, phrases=phrases
    )


def number(rng: Random, style: str = "plain", *, whole: bool = True) -> tuple[float, str]:
    value: float
    match style:
        case "year":
            value = rng.randint(1985, 2026) if rng.random() < 0.8 else rng.randint(1400, 1984)
            return value, str(value)
        case "id":
            value = rng.randint(10, 10 ** rng.randint(3, 6))
            return value, str(value)
        case "fraction" | "percent":
            value = rng.choice((rng.randint(1, 12), rng.randint(1, 19) * 5, rng.randint(11, 99) / 10))
            share = round(value / 100, 4)
            if style == "fraction" and rng.random() < 0.25:
                return share, str(share)
            return (share if style == "fraction" else value), f"{value}{rng.choice(('%', '%', '%', ' percent'))}"
        case "money":
            value = rng.choice((rng.randint(1, 99), rng.randint(1, 9), rng.randint(2, 19) * 5)) * 10 ** rng.randint(
                0, 4
            )
            if rng.random() < 0.1:
                value = rng.randint(1, 20)
                return value * 10**6, f"${value} million"
            return value, rng.choice((f"${value}", f"${value:,}", f"${value:,}", f"{value} dollars", f"{value:,} USD"))
    value = rng.choice((rng.randint(1, 10), rng.randint(1, 30), rng.randint(1, 99), rng.randint(1, 40) * 25))
    if style == "count" and rng.random() < 0.7:
        value = rng.randint(2, 12)
    if style == "plain" and not whole and rng.random() < 0.5:
        value = round(rng.uniform(0, 10 ** rng.randint(0, 2)), rng.randint(1, 3))
    if style == "plain" and rng.random() < 0.05:
        value = rng.choice((-value, 0))
    return value, spelled_out(rng, value, 0.4 if style == "count" else 0.1) if isinstance(value, int) else str(value)


def spelled_out(rng: Random, value: int, chance: float) -> str:
    """A small number may be a word."""
    return _NUMBER_WORDS[value] if 1 < value < len(_NUMBER_WORDS) and rng.random() < chance else str(value)
