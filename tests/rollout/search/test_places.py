import json

import pytest

from drillyard.rollout.search.places import Shown, places_of


def shown(task, result):
    return Shown((("", task), ("look", result)), frozenset({"find", "the", "of"}))


def table(*rows):
    return json.dumps({"rows": [{"id": ref, "name": name} for ref, name in rows]})


@pytest.mark.parametrize(
    ("value", "here", "there", "wanted"),
    [
        ("Oslo", ("Find Ada", "Ada: in Oslo\nBo: in Rome"), ("Find Cy", "Di: in Lima\nCy: in La Paz"), "La Paz"),
        ("u1", ("Find Ada", table(("u1", "Ada"), ("u2", "Bo"))), ("Find Cy", table(("u3", "Di"), ("u4", "Cy"))), "u4"),
        (
            "7",
            ("Find Ada", "name: Bo\nage: 9\nname: Ada\nage: 7"),
            ("Find Cy", "name: Cy\nage: 3\nname: Di\nage: 4"),
            "3",
        ),
        ("1200.5", ("Find it", "tax $3, total $1,200.50"), ("Find it", "tax $4, total $88.10"), "88.10"),
        ("#a-b", ("Find it", "Post in #a-b."), ("Find it", "Post in #c."), "#c"),
        ("a, b", ("Find it", '{"title": "a, b"}'), ("Find it", '{"title": "c; d, e"}'), "c; d, e"),
        ("25", ("Find it", "weight=25kg"), ("Find it", "weight=1,300kg"), "1,300kg"),
        ("+4471", ("Find it", "Call +4471 now"), ("Find it", "Call +1-555 now"), "+1-555"),
        ("./a/b.py", ("Find it", "See ./a/b.py."), ("Find it", "See ~/.c/d.toml."), "~/.c/d.toml"),
        ("a:1.2", ("Find it", "Runs a:1.2, since May"), ("Find it", "Runs b/c?d=4#e, since June"), "b/c?d=4#e"),
        ("Ada Li", ("Ada Li wants it", ""), ("Bo de Wit wants it", ""), "Bo de Wit"),
    ],
)
def test_the_likeliest_place_holds_another_tasks_value(value, here, there, wanted):
    assert next(filter(None, (place.read(shown(*there)) for place in places_of(value, shown(*here))))) == wanted


@pytest.mark.parametrize("result", ["", "[" * 5000, '{"a": [[], {}]}', "9" * 5000, "' \" `", "x " * 100_000])
def test_a_value_that_is_not_shown_has_no_place(result):
    assert places_of("12", shown("Find it", result)) == []
