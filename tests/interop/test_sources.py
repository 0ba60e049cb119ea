import os

import pytest

from drillyard import Task
from drillyard.core.errors import InputError
from drillyard.interop.named import load_named
from drillyard.interop.sources import Source, leaked_tasks

GAME = """
from drillyard import Env

class Game(Env):
    def __init__(self, size=3):
        self.size = 1 / size

    def reset(self, task):
        return "Go"

    def reward(self):
        return 0

class Unscored(Env):
    def reset(self, task):
        return "Go"
"""


@pytest.fixture
def game(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "broken.py").write_text("import no_such_package")
    return tmp_path


def test_an_environment_comes_from_a_file_with_its_arguments(game):
    assert Source(f"{game}/game.py:Game", {"size": 4}).make_env().size == 0.25


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("opps", {}, "Did you mean 'ops'"),
        ("{}/none.py:Game", {}, "does not exist"),
        ("{}/game.py:Gmae", {}, "Did you mean 'Game'"),
        ("{}/broken.py:Game", {}, "no_such_package"),
        ("{}/game.py:Game", {"sise": 1}, "Did you mean 'size'"),
        ("{}/game.py:Game", {"size": 0}, "ZeroDivisionError"),
        ("{}/game.py:Unscored", {}, "`reward`"),
    ],
)
def test_a_bad_environment_gets_one_clear_message(game, name, arguments, message):
    with pytest.raises(InputError, match=message):
        Source(name.format(game), arguments)


def test_a_leak_is_found_by_id_by_seed_or_by_data():
    def leak(train, held_out):
        found = next(leaked_tasks([Task(**task) for task in train], [Task(**task) for task in held_out]), None)
        return found and (found[0].id, found[1].id)

    assert leak([{"id": "a", "seed": 1}], [{"id": "a", "seed": 2}]) == ("a", "a")
    assert leak([{"id": "a", "seed": 1}], [{"id": "b", "seed": 1}]) == ("b", "a")
    questions = [{"id": "b", "seed": 2, "data": {"q": 7}}, {"id": "c", "seed": 3, "data": {"q": 8}}]
    assert leak([{"id": "a", "seed": 1, "data": {"q": 8}}], questions) == ("c", "a")
    levels = [{"id": str(seed), "seed": seed, "data": {"level": 1}} for seed in range(4)]
    assert leak(levels[:2], levels[2:]) is None
    assert leak([{"id": "a"}], [{"id": "b"}]) is None


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for number in (1, 2):
        (file := tmp_path / "edited.py").write_text(f"NUMBER = {number}")
        os.utime(file, (1e9, 1e9))
        assert load_named(f"{file}:NUMBER", "env") == number
