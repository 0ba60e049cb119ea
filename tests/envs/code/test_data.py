import csv
import json
import sys

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.code.data import load
from drillyard.envs.code.env import Code
from drillyard.envs.code.fences import fenced
from drillyard.envs.code.sandbox.pool import shared_sandbox
from tests.envs.code.kit import DOUBLE, begin, earned, linux_only, write

pytestmark = linux_only

SOLUTION, ASSERTS = DOUBLE["solution"], DOUBLE["tests"]
CHECK = "def check(candidate):\n" + "".join(f"    {a.replace('double', 'candidate')}\n" for a in ASSERTS)


def loaded(data):
    return load(shared_sandbox(True), str(data))


def chat(*answers):
    turns = [[{"role": "user", "content": "Double it."}, {"role": "assistant", "content": a}] for a in answers]
    return {"messages": [message for turn in turns for message in turn]}


def named(function, **more):
    return json.loads(json.dumps(DOUBLE).replace("double", function)) | more


@pytest.mark.parametrize(
    ("row", "tests"),
    [
        (DOUBLE, 6),
        (DOUBLE | {"tests": "\n".join(ASSERTS)}, 6),
        (DOUBLE | {"tests": [test.removeprefix("assert ") for test in ASSERTS]}, 6),
        (DOUBLE | {"tests": "\n".join(ASSERTS).replace("assert ", "")}, 6),
        (DOUBLE | {"tests": CHECK.replace("assert ", "") + "check(double)"}, 6),
        (DOUBLE | {"tests": f"def test_it():\n    {'; '.join(ASSERTS)}\ntest_it()"}, 6),
        ({"text": "Double.", "code": SOLUTION.replace("\n", "\r\n"), "test_setup_code": "", "test_list": ASSERTS}, 6),
        (
            {
                "prompt": "Double.",
                "code": SOLUTION,
                "test_imports": ["import math"],
                "test_list": [f"assert math.isclose(double({n}), {2 * n})" for n in (0.5, 1.5, 3.0)],
            },
            3,
        ),
        (
            {
                "declaration": "def double(n):\n",
                "docstring": "Double.",
                "canonical_solution": "    return 2 * n\n",
                "buggy_solution": "    return n\n",
                "entry_point": "double",
                "test": f"{CHECK}check(double)",
            },
            6,
        ),
        (chat(fenced(f"K = 2\n{SOLUTION.replace('2', 'K')}x = 4\nprint(double(x))") + "\n" + fenced("double(5)")), 2),
        (chat(fenced(f"{SOLUTION}if __name__ == '__main__':\n    for n in (3, 4, 5):\n        print(double(n))")), 3),
        (chat(fenced(SOLUTION) + "\n```\n>>> double(3)\n6\n>>> print(double(4))\n8\n```", "You are welcome."), 2),
        (chat(*(fenced(f"{code}double(3)\ndouble(4)") for code in (DOUBLE["buggy"], SOLUTION))), 2),
        ({"query": "Double it.", "answer": fenced(SOLUTION + "\n".join(ASSERTS))}, 6),
    ],
)
def test_each_layout_gives_tasks_that_a_fresh_solution_solves(tmp_path, row, tests):
    data = write(tmp_path, row)
    for name, entry in loaded(data).catalogue.items():
        puzzle, given = entry.start()
        assert len(puzzle.suite.cases) == tests and not given.correct and "print" not in puzzle.code
        assert earned(name, "def double(n):\n    return n + n", data) == 1


def test_rows_are_skipped_and_counted_by_reason(tmp_path, caplog):
    skips = {
        "no tests": {"description": "d", "solution": SOLUTION},
        "no solution": {"tests": ASSERTS},
        "the tests are not Python": DOUBLE | {"tests": ["assert ("]},
        "the solution is not Python": DOUBLE | {"solution": "int f() {}"},
        "the solution fails its tests": DOUBLE | {"solution": DOUBLE["buggy"]},
        "the buggy code passes every test": DOUBLE | {"buggy": "def double(n):\n    return n + n"},
        "no test calls the function": DOUBLE | {"tests": ["assert True"]},
        "a value is not plain": DOUBLE | {"solution": "def double(n):\n    return object()"},
        "the solution's results are not repeatable": DOUBLE
        | {"solution": "seen = []\ndef double(n):\n    seen.append(n)\n    return n * seen[0]"},
        "the workload does not give a list of plain arguments": DOUBLE | {"workload": "n +"},
        "repeats another row": DOUBLE,
        "no Python function": chat("```sh\nls\n```"),
        "no example calls": chat(fenced(SOLUTION)),
        "needs more than the standard library": chat(fenced(f"import numpy\n{SOLUTION}double(1)\ndouble(2)")),
        "fewer than two example calls give a result": chat(fenced(f"{SOLUTION}double(int(input()))\ndouble(2)")),
    }
    found = loaded(write(tmp_path, DOUBLE, *skips.values()))
    assert found.skipped == dict.fromkeys(skips, 1) and list(found.catalogue) == ["double"]
    assert "skipped 15 of 16 rows" in caplog.text and "rows.jsonl, line 2)" in caplog.text


def test_rows_that_a_stub_passes_are_skipped(tmp_path):
    weak = ["print(double(3))", "double(1) == 2\ndouble(1.0) == 2", "double(1) != 4\ndouble(2) != 2"]
    rows = [DOUBLE | {"tests": tests, "buggy": "def double(n)"} for tests in weak]
    assert loaded(write(tmp_path, DOUBLE, *rows)).skipped == {"a constant answer passes every test": 3}


def test_a_conversation_whose_own_example_is_wrong_is_skipped(tmp_path):
    with pytest.raises(InputError, match="the solution fails its tests: 1"):
        Code(write(tmp_path, chat(fenced(SOLUTION) + "\n```\n>>> double(3)\n7\n>>> double(4)\n8\n```")))


def test_a_csv_with_a_workload(tmp_path):
    row = {
        "Description": "Count the distinct numbers.",
        "Solution": "def count(xs):\n    return len(set(xs))",
        "Buggy": "def count(xs):\n    return sum(x not in xs[:i] for i, x in enumerate(xs))",
        "Tests": json.dumps(["assert count([1, 1]) == 1", "assert count([1, 2]) == 2"]),
        "Workload": "[list(range(n))]",
    }
    with (path := tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([row, row.values()])
    assert "too slow" in begin("count", path).opening and earned("count", row["Solution"], path) == 1


def test_splits_keep_a_function_on_one_side(tmp_path):
    def sides(*rows):
        env = Code(write(tmp_path, *rows))
        return [[task.id for task in env.tasks(split)] for split in ("train", "eval")]

    assert list(map(len, sides(named("f"), named("g")))) == [1, 1]
    other = named("f", buggy="def f(n):\n    return n")
    assert sides(named("f"), other, named("g")) in ([["f", "f.2"], ["g"]], [["g"], ["f", "f.2"]])
    assert sides(named("f"), named("f", split="Test"), other, named("g")) == [["g"], ["f", "f.2"]]


def test_bad_input_gets_one_message(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    for data, message in [
        (3, "must be a file"),
        ("nowhere/rows.jsonl", "there is no file"),
        ("owner/name", "datasets extra"),
        (write(tmp_path), "has no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            Code(data)
    with pytest.raises(InputError, match="line 2: difficulty is 'tough'"):
        Code(write(tmp_path, DOUBLE, DOUBLE | {"difficulty": "tough"}))


def test_a_data_set_keeps_its_splits(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for split, function in (("train", "f"), ("test", "g")):
        datasets.Dataset.from_list([named(function)]).to_parquet(folder / f"{split}.parquet")
    assert [[task.id for task in Code(folder).tasks(split)] for split in ("train", "eval")] == [["f"], ["g"]]
    assert list(loaded(folder / "test.parquet").catalogue) == ["g"]
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: asked.append((*names, split)) or [DOUBLE])
    assert list(loaded("owner/name/python:test").catalogue) == ["double"]
    assert asked == [("owner/name", "python", "test")]


def test_humanevalpack(shared_data, tmp_path):
    rows = (shared_data / "code" / "humanevalpack-python.jsonl").read_text("utf-8").splitlines()[30:50]
    found = loaded(write(tmp_path, *map(json.loads, rows)))
    assert len(found.catalogue) >= 19
    for puzzle, given in (entry.start() for entry in found.catalogue.values()):
        assert puzzle.grade(puzzle.suite.problem.solution).correct and not given.correct


def test_mbpp_and_code_feedback(shared_data, tmp_path):
    folder = shared_data / "code"
    full = map(json.loads, (folder / "mbpp.jsonl").read_text("utf-8").splitlines()[:15])
    sanitized = json.loads((folder / "sanitized-mbpp.json").read_text("utf-8"))[-15:]
    assert sum(loaded(write(tmp_path, *full, *sanitized)).skipped.values()) <= 3
    with pytest.raises(InputError, match="skipped 2 of 2 rows"):
        Code(folder / "code-feedback.jsonl")
