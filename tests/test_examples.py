"""Examples, each played by a model that writes the right moves."""

import ast
import json
import re

import pytest

import drillyard
from drillyard.evaluation.audit.tasks import splits
from drillyard.interop.sources import Source
from tests.cli.kit import ROOT
from tests.interop.trl.kit import call, played


def example(name, /, **arguments):
    return Source(f"{ROOT}/examples/{name}", arguments)


def test_returns_pays_for_each_step():
    source, moves = example("returns.py:Returns"), []
    astray = call("book_return", '{"depot": "Nowhere"}')
    steps = [
        ("find_order", "customer", r"^\w+"),
        ("track_order", "order", r"A\d+"),
        ("book_return", "depot", r"\w+(?=, status)"),
    ]
    for (name, argument, pattern), reward in zip(steps, (0, 0.25, 0.5), strict=True):
        episode = played(source, *moves, astray)
        assert episode.score.reward == reward
        heard = episode.turns[-2].results if moves else episode.opening
        moves.append(call(name, json.dumps({argument: re.search(pattern, heard[-1]["content"])[0]})))
    assert played(source, *moves).score.reward == 1


def test_gymnasium():
    source, moves = example("lake.py:Lake"), ["right"] * 3 + ["down"] * 3
    assert played(source, call("move", '{"direction": "up"}'), max_turns=1).score.reward == 0
    assert played(source, *(call("move", f'{{"direction": "{move}"}}') for move in moves)).score.solved


def test_reasoning_gym():
    pytest.importorskip("reasoning_gym")
    source = example("reasoning.py:Gym", max_terms=2)
    left, sign, right = played(source, "?").opening[0]["content"].split()[-4:-1]
    answer = int(left) + int(sign + right)
    assert [played(source, call("answer", f'{{"text": "{n}"}}')).score.solved for n in (answer, answer + 1)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", ["lookup.py:Directory", "lookup.py:Helpdesk", "returns.py:Returns", "lake.py:Lake"])
def test_held_out_tasks_do_not_play_like_training_ones(name, monkeypatch):
    monkeypatch.setattr("drillyard.evaluation.audit.tasks._MOST_COMPARED", 64)
    assert splits(example(name)).figures["repeats"] == 0


def test_examples_import_only_public_names():
    nodes = [node for file in ROOT.glob("examples/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    names = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    names |= {f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
    ours = {name.removeprefix("drillyard.") for name in names if name.startswith("drillyard.")}
    assert ours and ours <= set(drillyard.__all__)
