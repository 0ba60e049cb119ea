"""The built-in databases and their questions. A theme names the tables and columns; a seed fills them."""

from random import Random

from drillyard.core.episode import Split
from drillyard.core.seeds import derive
from drillyard.envs.sql.questions import Question

# An owner has a name and a place; an item a name, a kind, two numbers and an owner; an event an item and an amount.
_ROLES = ("owner", "place", "item", "kind", "x", "y", "event", "amount")
_THEMES: dict[Split, tuple[str, ...]] = {
    "train": (
        "author city book genre price length loan fee: crime poetry travel",
        "team town player role age height game score: wing guard center",
        "farm region cow breed weight age visit cost: jersey angus devon",
        "shop city product color price stock sale quantity: red green blue",
        "band town song style length rating concert crowd: jazz folk rock",
        "school district student subject age grade exam mark: art math music",
        "maker city car fuel speed price trip distance: petrol diesel electric",
        "chef town meal course price weight review score: starter main dessert",
        "studio city film genre budget length ticket price: drama comedy horror",
        "garden region plant color height age harvest weight: white pink yellow",
        "office city worker job salary age task duration: clerk driver guard",
        "hotel town room view size rate booking total: sea park street",
    ),
    "eval": (
        "port region ship cargo width depth voyage profit: coal grain timber",
        "museum city painting period value width tour income: early middle late",
        "zoo town animal diet mass lifespan checkup bill: meat fruit leaves",
        "lab district robot shape power cost test runtime: round flat tall",
    ),
}
_SEEDS_PER_THEME = 3
_PLACES = ("Paris", "Rome", "Oslo", "Lima", "Cairo", "Delhi", "Tokyo", "York", "Berlin", "Boston")
_NAMES = (
    "Ada Alex Anna Ben Carl Clara Dan Eva Finn Grace Hugo Ivy Jack Kim Leo Lily Max Mia Nina Noah Omar Paul Rose Ruby "
    "Sam Sara Tom Vera Will Zoe"
)

_OWNED = "{item}s JOIN {owner}s ON {item}s.{owner}_id = {owner}s.id"
_EVENTS = "{event}s JOIN {item}s ON {event}s.{item}_id = {item}s.id"
_TEMPLATES = {
    "How many {item}s are there?": "SELECT count(*) FROM {item}s",
    "How many {event}s are there?": "SELECT count(*) FROM {event}s",
    "What is the highest {x} of the {item}s?": "SELECT max({x}) FROM {item}s",
    "What is the lowest {y} of the {item}s?": "SELECT min({y}) FROM {item}s",
    "What is the total {amount} of the {event}s?": "SELECT sum({amount}) FROM {event}s",
    "How many {item}s have {x} above {cut}?": "SELECT count(*) FROM {item}s WHERE {x} > {cut}",
    "How many {item}s have {kind} {a_kind}?": "SELECT count(*) FROM {item}s WHERE {kind} = '{a_kind}'",
    "What is the {y} of the {item} {an_item}?": "SELECT {y} FROM {item}s WHERE name = '{an_item}'",
    "What is the {place} of the {owner} {an_owner}?": "SELECT {place} FROM {owner}s WHERE name = '{an_owner}'",
    "Name the {owner}s with {place} {a_place}.": "SELECT name FROM {owner}s WHERE {place} = '{a_place}'",
    "Name the {item} with the highest {y}.": "SELECT name FROM {item}s ORDER BY {y} DESC LIMIT 1",
    "Name the three {item}s with the lowest {x}, lowest first.": "SELECT name FROM {item}s ORDER BY {x} LIMIT 3",
    "Give the lowest and the highest {x} of the {item}s.": "SELECT min({x}), max({x}) FROM {item}s",
    "Give each {kind} and its number of {item}s.": "SELECT {kind}, count(*) FROM {item}s GROUP BY {kind}",
    "Give each {kind} and the average {y} of its {item}s.": "SELECT {kind}, avg({y}) FROM {item}s GROUP BY {kind}",
    "Name the {owner} of the {item} {an_item}.": (
        "SELECT {owner}s.name FROM " + _OWNED + " WHERE {item}s.name = '{an_item}'"
    ),
    "How many {item}s belong to {owner}s with {place} {a_place}?": (
        "SELECT count(*) FROM " + _OWNED + " WHERE {place} = '{a_place}'"
    ),
    "Name the {item}s whose {x} is above the average.": (
        "SELECT name FROM {item}s WHERE {x} > (SELECT avg({x}) FROM {item}s)"
    ),
    "Name the {owner} of the {item} with the highest {x}.": (
        "SELECT {owner}s.name FROM " + _OWNED + " ORDER BY {x} DESC LIMIT 1"
    ),
    "What is the total {amount} of the {event}s of the {item}s of the {owner} {an_owner}?": (
        "SELECT sum({amount}) FROM " + _EVENTS + " JOIN {owner}s ON {item}s.{owner}_id = {owner}s.id "
        "WHERE {owner}s.name = '{an_owner}'"
    ),
    "Name the {owner} with the most {item}s.": (
        "SELECT {owner}s.name FROM " + _OWNED + " GROUP BY {owner}s.id ORDER BY count(*) DESC LIMIT 1"
    ),
    "Give the name and {y} of each {item} that has no {event}s.": (
        "SELECT name, {y} FROM {item}s WHERE id NOT IN (SELECT {item}_id FROM {event}s)"
    ),
}
_SCHEMA = """
CREATE TABLE {owner}s (id INT, name TEXT, {place} TEXT);
CREATE TABLE {item}s (id INT, name TEXT, {kind} TEXT, {x} INT, {y} INT, {owner}_id INT);
CREATE TABLE {event}s (id INT, {item}_id INT, {amount} INT);
"""


def generated_questions() -> list[Question]:
    return [
        question
        for split, themes in _THEMES.items()
        for theme in themes
        for seed in range(_SEEDS_PER_THEME)
        for question in _questions(theme, seed, split)
    ]


def _questions(theme: str, seed: int, split: Split) -> list[Question]:
    roles, kinds = (part.split() for part in theme.split(":"))
    words: dict[str, object] = dict(zip(_ROLES, roles, strict=True))
    rng, name = Random(derive(theme, seed)), f"{words['item']}s_{seed}"
    names, places = rng.sample(_NAMES.split(), 24), rng.sample(_PLACES, 3)
    owners = [(n, names.pop(), rng.choice(places)) for n in range(1, rng.randint(4, 6) + 1)]

    # Every question has one answer: the numbers differ, each owner has an item, and one owner has the most.
    owned = [owner[0] for owner in owners] + rng.choices(range(1, len(owners) + 1), k=rng.randint(3, 11))
    owned.append(max(owned, key=owned.count))
    rng.shuffle(owned)
    xs, ys = (rng.sample(range(10, 100), len(owned)) for _ in range(2))
    items = [(n + 1, names.pop(), rng.choice(kinds), xs[n], ys[n], owner) for n, owner in enumerate(owned)]

    # An item of each owner has an event, and two items have none.
    busy = [owned.index(owner[0]) + 1 for owner in owners]
    idle = rng.sample([item[0] for item in items if item[0] not in busy], 2)
    busy += rng.choices([item[0] for item in items if item[0] not in idle], k=rng.randint(8, 30))
    events = [(n, item, rng.randint(1, 40)) for n, item in enumerate(rng.sample(busy, len(busy)), 1)]

    script = _SCHEMA.format_map(words) + "".join(
        f"INSERT INTO {words[role]}s VALUES {', '.join(map(repr, rows))};"
        for role, rows in (("owner", owners), ("item", items), ("event", events))
    )
    words |= {
        "an_owner": rng.choice(owners)[1],
        "a_place": rng.choice(owners)[2],
        "an_item": rng.choice(items)[1],
        "a_kind": rng.choice(items)[2],
        "cut": rng.choice(sorted(xs)[:-1]),
    }
    return [
        Question(
            origin=f"built-in database {name}",
            text=text.format_map(words),
            sql=sql.format_map(words),
            database=name,
            source=script,
            split=split,
        )
        for text, sql in _TEMPLATES.items()
    ]
