import pytest

from drillyard.interop.named import load_named
from drillyard.interop.source_code import code_of, needs_main_thread

SCRIPT = """
import signal
from {package}.grade import score

prices = {{"win": 1}}
prices["draw"] = 2

def unused():
    return signal.SIGALRM

class Helper:
    def pay(self):
        return 3

class Mine:
    cost = 4
    def reward(self):
        return score() + prices["win"] + Helper().pay() - self.cost
"""


@pytest.fixture
def mine(tmp_path):
    (package := tmp_path / f"lib_{tmp_path.name}").mkdir()
    (package / "grade.py").write_text("def score():\n    return 5")
    (tmp_path / "mine.py").write_text(SCRIPT.format(package=package.name))
    return load_named(f"{tmp_path}/mine.py:Mine", "")


@pytest.mark.parametrize(
    ("old", "counts"), [(": 1", True), ("] = 2", True), ("n 3", True), ("= 4", True), ("n 5", True), ("ALRM", False)]
)
def test_an_edit_counts_if_the_class_can_reach_it(mine, tmp_path, old, counts):
    before = code_of(mine)
    for file in tmp_path.rglob("*.py"):
        file.write_text(file.read_text().replace(old, f"{old}0"))
    assert (code_of(mine) != before) == counts


def test_only_an_alarm_within_reach_needs_the_main_thread(mine, tmp_path):
    assert not needs_main_thread(mine)
    next(tmp_path.rglob("grade.py")).write_text("from math_verify import parse")
    assert needs_main_thread(mine)
