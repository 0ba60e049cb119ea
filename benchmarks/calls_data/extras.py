"""Arguments that real tools have and Seal-Tools lacks: switches, limits, lists of numbers, pairs and objects."""

from dataclasses import replace
from random import Random
from typing import Any

from calls_data.quantities import number
from calls_data.slots import Draw, Slot, listed

_SWITCHES = ["details", "history", "images", "reviews", "taxes", "a summary", "sources", "comments", "statistics"]
_SWITCHES += ["fees", "charts", "metadata"]
# Names, description, values, phrases.
_CHOICES = [
    ("unit units", "The unit of the result", "meters,feet,km,miles,inches", "in {v}|measured in {v}"),
    ("unit scale", "The temperature scale", "Celsius,Fahrenheit,Kelvin", "in {v}"),
    ("format output_format", "The format of the output", "json,csv,pdf,xml", "as {v}|in {v} format"),
    ("sort_by order_by", "What to sort the results by", "price,rating,date,distance", "sorted by {v}|ordered by {v}"),
    ("order direction", "The order of the results", "ascending,descending", "in {v} order"),
    ("detail_level detail", "How much detail to give", "brief,detailed,full", "in {v} form|as a {v} report"),
    ("frequency interval", "How often it is taken", "daily,weekly,monthly,annually", "taken {v}|updated {v}"),
    ("day weekday", "The day of the week", "Monday,Tuesday,Friday,Saturday,Sunday", "on {v}|for {v}"),
    ("month", "The month of interest", "January,March,June,August,December", "in {v}|during {v}"),
]
# Names, description, kind, phrases.
_NUMBERS = [
    (
        "limit count top_n max_results",
        "The number of results to return",
        "count",
        "and show the top {v}|up to {v} results",
    ),
    ("precision decimal_places digits", "Digits after the decimal point", "count", "to {v} decimal places"),
    ("days num_days period", "The number of days to cover", "count", "for the next {v} days|over the last {v} days"),
    ("years time term", "The time in years", "count", "over {v} years|after {v} years|for {v} years|in {v} years"),
    ("people guests party_size", "How many people it is for", "count", "for {v} people|for a group of {v}"),
    ("max_price budget", "The most that it may cost", "money", "under {v}|for at most {v}|that costs less than {v}"),
    ("min_rating rating", "The lowest rating to accept", "count", "rated at least {v}|with {v} stars or more"),
    ("year season", "The year of interest", "year", "in {v}|for {v}|in the {v} season"),
    ("n number value", "The number to use", "plain", "of {v}|for {v}|for the number {v}"),
]
# The names of two or three numbers, their descriptions, and how they are said together.
_GROUPS = [
    (
        "a b|num1 num2|number1 number2|x y",
        "The first number|The second number",
        "of {} and {}|for the numbers {} and {}",
    ),
    ("start end|lower upper|min_value max_value", "The lower bound|The upper bound", "from {} to {}|between {} and {}"),
    (
        "length width|rows columns|width height",
        "The first dimension|The second dimension",
        "that is {} by {}|of size {}x{}",
    ),
    (
        "a b c|first second third",
        "The first value|The second value|The third value",
        "for {}, {} and {}|with values {}, {}, and {}",
    ),
    ("x y|latitude longitude", "The first coordinate|The second coordinate", "at ({}, {})|at the point {}, {}"),
    (
        "initial final|old_value new_value",
        "The value before|The value after",
        "that went from {} to {}|starting at {} and ending at {}",
    ),
    (
        "k n|successes trials|part total",
        "How many succeeded|How many there are in all",
        "for {} out of {}|given {} of {}",
    ),
]


def extra_slot(rng: Random) -> Slot:
    return rng.choices((_switch, _choice, _number, _group, _numbers, _point), (3, 3, 4, 2.5, 1.5, 0.7))[0](rng)


def switch_slot(name: str, description: str, thing: str) -> Slot:
    def draw(rng: Random) -> tuple[bool, str]:
        yes = (
            "with {}",
            "including {}",
            "and include {}",
            "along with {}",
            "and I want {} too",
            "taking {} into account",
        )
        no = ("without {}", "but leave out {}", "with no {}", "excluding {}")
        value = rng.random() < 0.72
        return value, rng.choice(yes if value else no).format(thing)

    return Slot(properties={name: {"type": "boolean", "description": description}}, draw=draw, phrases=["{v}"])


def as_object(rng: Random, slots: list[Slot]) -> Slot:
    """One argument whose fields are these slots."""
    name = rng.choice(("options", "filters", "details", "criteria", "preferences", "settings"))
    fields = {
        key: {"type": schema["type"]} | _items(schema) for slot in slots for key, schema in slot.properties.items()
    }

    def draw(rng: Random) -> tuple[dict[str, Any], str]:
        drawn = [(slot, *slot.draw(rng)) for slot in slots]
        value = {key: item for slot, own, _ in drawn for key, item in slot.arguments(own).items()}
        return value, listed(rng, [slot.phrase(rng, said, labelled=True) for slot, _, said in drawn])

    schema = {"type": "object", "description": f"The {name} to apply", "properties": fields}
    return Slot(properties={name: schema}, draw=draw, phrases=["{v}"], required=any(slot.required for slot in slots))


def _items(schema: Any) -> dict[str, Any]:
    return {key: schema[key] for key in ("items", "enum", "properties") if key in schema}


def _switch(rng: Random) -> Slot:
    thing = rng.choice(_SWITCHES)
    name = rng.choice(("include_", "include_", "with_", "show_", "")) + thing.split()[-1]
    return switch_slot(name, rng.choice(("Whether to include ", "If true, the result has ")) + thing, thing)


def _choice(rng: Random) -> Slot:
    names, description, joined, phrases = rng.choice(_CHOICES)
    values = joined.split(",")
    schema = {"type": "string", "description": description} | ({"enum": values} if rng.random() < 0.5 else {})
    return Slot(
        properties={rng.choice(names.split()): schema},
        draw=lambda rng: (value := rng.choice(values), value),
        phrases=phrases.split("|"),
    )


def _number(rng: Random) -> Slot:
    names, description, style, phrases = rng.choice(_NUMBERS)
    schema = {"type": "integer", "description": description}
    return Slot(
        properties={rng.choice(names.split()): schema}, draw=lambda rng: number(rng, style), phrases=phrases.split("|")
    )


def _typed(kind: str) -> Draw:
    def draw(rng: Random) -> tuple[Any, str]:
        value = number(rng, whole=kind == "integer")[0]
        return (value if kind == "integer" else float(value)), str(value)

    return draw


def _group(rng: Random) -> Slot:
    names, descriptions, phrases = (column.split("|") for column in rng.choice(_GROUPS))
    kind = rng.choice(("integer", "integer", "number"))

    def draw(rng: Random) -> tuple[tuple[Any, ...], str]:
        values, said = zip(*sorted(_typed(kind)(rng) for _ in descriptions), strict=True)
        return values, rng.choice(phrases).format(*said)

    schemas = ({"type": kind, "description": description} for description in descriptions)
    properties = dict(zip(rng.choice(names).split(), schemas, strict=True))
    return Slot(properties=properties, draw=draw, phrases=["{v}"], required=True)


def _numbers(rng: Random, name: str = "", sizes: tuple[int, int] = (3, 6), layouts: str = "[]  ") -> Slot:
    name, kind = (
        name or rng.choice(["numbers", "values", "data", "scores", "samples", "weights"]),
        rng.choice(("integer", "number")),
    )

    def draw(rng: Random) -> tuple[list[Any], str]:
        values, said = zip(*(_typed(kind)(rng) for _ in range(rng.randint(*sizes))), strict=True)
        left, right = rng.choice((layouts[:2], layouts[2:]))
        return list(values), listed(rng, said) if left == " " else left + rng.choice((", ", ",")).join(said) + right

    schema = {"type": "array", "items": {"type": kind}, "description": f"The {name} to use"}
    return Slot(properties={name: schema}, draw=draw, labels=[name], phrases=["of {v}", "for {v}"], required=True)


def _point(rng: Random) -> Slot:
    name = rng.choice(("point", "coordinates", "position", "vector", "center"))
    return replace(_numbers(rng, name, (2, 3), "[]()"), phrases=["at {v}", f"for the {name} {{v}}"])
