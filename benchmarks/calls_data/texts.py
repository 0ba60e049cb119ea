"""Text arguments: places, people, dates and names, and lists and enums made of a schema's own examples."""

import re
import string
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from random import Random
from typing import Any

from calls_data.slots import Draw, Slot, distinct, listed, words

# Values that the public data has, by the kind of thing: "city", "person", "title" and so on, and by argument name.
Pools = Mapping[str, Sequence[str]]

_CURRENCIES = {"USD": "US dollars", "EUR": "euros", "GBP": "British pounds", "JPY": "Japanese yen", "INR": "rupees"}
_CURRENCIES |= {"CAD": "Canadian dollars", "AUD": "Australian dollars", "CHF": "Swiss francs", "MXN": "Mexican pesos"}
# A pattern for an argument's name: its pool, and phrases that need no label.
_KINDS = {
    r"^(origin|from|(source|start|departure|pickup) (location|city|point))": ("city", ["from {v}", "leaving {v}"]),
    r"^(destination|to$|(end|arrival|target) (location|city|point))": ("city", ["to {v}", "going to {v}"]),
    r"(country|nation)( name)?$": ("country", ["in {v}", "for {v}", "of {v}"]),
    r"(location|city|place|region)( name)?$": ("city", ["in {v}", "in {v}", "near {v}", "for {v}", "around {v}"]),
    r"address$": ("address", ["at {v}"]),
    r"(author|artist|director|composer)( name)?$": ("person", ["by {v}"]),
    r"(player|patient|customer|guest|person|employee|member|student|athlete|full) name": (
        "person",
        ["for {v}", "of {v}"],
    ),
    r"^source language": ("language", ["from {v}"]),
    r"^target language": ("language", ["to {v}", "into {v}"]),
    r"(company|organization|brand|manufacturer)( name)?$": ("company", ["for {v}", "of {v}", "from {v}"]),
    r"(text|message|description|content|notes?|comments?|sentence|body|query)$": ("sentence", ["for {v}"]),
}
_DATE_PHRASES = {"start|from|check in": ["from {v}", "starting {v}"], "end|to |check out": ["until {v}", "to {v}"]}


def text_slot(
    rng: Random, name: str, description: str, examples: Sequence[str], labels: list[str], pools: Pools, *, retype: bool
) -> Slot:
    """With `retype`, it may become an enum or a list."""
    spaced = " ".join(words(name))
    schema: dict[str, Any] = {"type": "string", "description": description}
    kind, phrases = next((entry for pattern, entry in _KINDS.items() if re.search(pattern, spaced)), ("", []))
    if re.search(r"\bdate\b|deadline", spaced):
        phrases = next((own for lead, own in _DATE_PHRASES.items() if re.match(lead, spaced)), ["on {v}", "for {v}"])
        layout, hint = rng.choice(
            [("%Y-%m-%d", "YYYY-MM-DD")] * (6 if retype else 1) + [("%m/%d/%Y", "MM/DD/YYYY")] * retype
        )
        schema["description"] += f", in the format {hint}" if layout[1] == "m" or rng.random() < 0.6 else ""
        draw = dates(layout)
    elif spaced.endswith("currency"):
        phrases = ["from {v}"] if re.match("from|source|base", spaced) else ["in {v}", "to {v}"]
        draw = _currency
    elif re.search(r"\b(id|number|code|password|username|sequence|email|url|website|file|path)$", spaced):
        draw, phrases = codes(spaced), [f"for {spaced.removesuffix(' id')} {{v}}", f"with {spaced} {{v}}"]
    elif kind:
        draw = _one_of(pools[kind], quoted=1.0 if kind == "sentence" else 0.05)
    elif len(examples) > 1:
        draw = _one_of(examples, quoted=0.1)
        noun = re.sub(r" (type|name|level|category)$|^type of ", "", spaced)
        phrases = ["for {v}", "for {v}", "on {v}", "in {v}", "with {v}", f"for the {{v}} {noun}", f"with {{v}} {noun}"]
        if retype and not spaced.endswith("s") and rng.random() < 0.3:
            spell = rng.choice((str, str, str.title, str.lower, lambda text: text.lower().replace(" ", "_")))
            schema["enum"] = list(dict.fromkeys(map(spell, examples)))
            draw = _spelled(examples, [spell(example) for example in examples])
    else:
        known = [*examples, *pools.get(name, ())]
        draw = _one_of(known if len(known) > 2 else pools["title"], quoted=0.4)
        phrases = ["for {v}", "of {v}", "named {v}", "called {v}", f"for the {spaced.removesuffix(' name')} {{v}}"]
    plural = spaced.endswith("s") and not spaced.endswith(("ss", "us", "is"))
    if retype and "enum" not in schema and kind != "sentence" and rng.random() < (0.8 if plural else 0.05):
        schema, draw = schema | {"type": "array", "items": {"type": "string"}}, several(draw, 1, 3)
    return Slot(properties={name: schema}, draw=draw, labels=labels, phrases=phrases)


def several(draw: Draw, least: int, most: int) -> Draw:
    def drawn(rng: Random) -> tuple[list[Any], str]:
        values, said = zip(*distinct(rng, draw, rng.randint(least, most)), strict=True)
        return list(values), listed(rng, said)

    return drawn


def _one_of(pool: Sequence[str], quoted: float) -> Draw:
    def draw(rng: Random) -> tuple[str, str]:
        value, quote = rng.choice(pool), rng.choice("''\"") if rng.random() < quoted else ""
        return value, f"{quote}{value}{quote}"

    return draw


def _spelled(said: Sequence[str], values: Sequence[str]) -> Draw:
    return lambda rng: rng.choice(list(zip(values, said, strict=True)))


def _currency(rng: Random) -> tuple[str, str]:
    code = rng.choice(list(_CURRENCIES))
    return code, rng.choice((code, _CURRENCIES[code]))


def dates(layout: str) -> Draw:
    def draw(rng: Random) -> tuple[str, str]:
        day = date(2005, 1, 1) + timedelta(rng.randrange(8000))
        nth = f"{day.day}{'th' if 3 < day.day < 21 else {1: 'st', 2: 'nd', 3: 'rd'}.get(day.day % 10, 'th')}"
        said = (
            f"{day:%B} {day.day}, {day.year}",
            f"{day:%B} {nth}, {day.year}",
            f"{nth} {day:%B %Y}",
            f"{day:{layout}}",
        )
        return f"{day:{layout}}", rng.choice(said)

    return draw


def codes(spaced: str) -> Draw:
    def draw(rng: Random) -> tuple[str, str]:
        word = rng.choice(("sales", "maria", "report", "data", "north", "alpha", "photo", "jlee", "notes", "team"))
        digits, letters = str(rng.randint(10, 99999)), "".join(rng.choices(string.ascii_uppercase, k=rng.randint(1, 3)))
        value = {
            "email": f"{word}{digits[:2]}@example.com",
            "url": f"https://example.org/{word}",
            "website": f"www.{word}.com",
            "file": f"{word}_{digits[:2]}.{rng.choice(('csv', 'png', 'txt'))}",
            "path": f"/home/{word}/{letters.lower()}.{rng.choice(('csv', 'png', 'txt'))}",
            "username": word + digits[:3],
            "sequence": "".join(rng.choices("ACGT", k=rng.randint(5, 14))),
        }.get(spaced.split()[-1], rng.choice((digits, letters + digits, f"{letters}-{digits}")))
        return value, rng.choice((value, f"'{value}'"))

    return draw
