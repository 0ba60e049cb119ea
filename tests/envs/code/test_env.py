import subprocess
import sys
from collections import Counter
from random import Random

import pytest

import drillyard
from benchmarks.code_tasks import check_tasks
from drillyard.core.episode import Task
from drillyard.core.errors import InputError
from drillyard.envs.code.catalogue import VARIANTS, built_in_problems
from drillyard.envs.code.env import Code
from drillyard.envs.code.fences import fenced, python_blocks
from drillyard.envs.code.grading import suite
from drillyard.envs.code.mutations import KINDS, apply, mutations
from drillyard.envs.code.sandbox.pool import shared_sandbox
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.folder import RunFolder
from tests.envs.code.kit import DOUBLE, begin, earned, linux_only, write

pytestmark = linux_only

SLOW = "hard-unique-slow"
LINEAR = "def unique(values):\n    return list(dict.fromkeys(values))"
SORTING = """
def unique(values):
    first = {value: index for index, value in reversed(list(enumerate(values)))}
    return sorted(first, key=first.get)
"""
QUADRATIC = "def unique(values):\n    return [v for i, v in enumerate(values) if values.index(v) == i]"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("code"), DOUBLE)


@pytest.mark.slow
@pytest.mark.parametrize(("difficulty", "count"), [("easy", 5), ("medium", 4), ("hard", 2)])
def test_a_sample_of_the_built_in_functions_gives_all_its_tasks(difficulty, count):
    """benchmarks/code_tasks.py checks them all."""
    functions = [problem.function for problem in built_in_problems() if problem.difficulty == difficulty]
    for function in Random(0).sample(functions, count):
        checked, faulty = check_tasks(function)
        assert checked >= VARIANTS and faulty == []


def test_every_built_in_solution_passes_its_tests():
    for problem in built_in_problems():
        assert len(suite(shared_sandbox(True), problem).cases) == len(problem.tests), problem.id


def test_held_out_functions_are_never_trained_on():
    problems = list(built_in_problems())
    assert sum(not p.buggy for p in problems) >= 60 and sum(bool(p.buggy) for p in problems) >= 10
    train, held_out = (Code().tasks(split) for split in ("train", "eval"))
    assert not {task.data["function"] for task in train} & {task.data["function"] for task in held_out}
    assert {task.difficulty for task in held_out} == {"easy", "medium", "hard"}
    assert {task.difficulty for task in Code(difficulty="easy,hard").tasks("train")} == {"easy", "hard"}


def test_tasks_of_one_function_are_one_cluster():
    tasks = Code().tasks("eval")
    assert all(task.cluster == task.data["function"] for task in tasks) and len({t.cluster for t in tasks}) < len(tasks)


def test_mutations_are_seeded_and_of_every_kind():
    source = next(p.solution for p in built_in_problems() if p.function == "is_prime")
    edits = mutations(source, 1)
    assert edits == mutations(source, 1) != mutations(source, 2)
    assert {edit.kind for edit in edits[: len(KINDS)]} == set(KINDS)
    assert all(apply(source, edit) != source for edit in edits)
    accented = 'def f(a):\n    return "é" + a\n'
    assert 'def f(a):\n    return "é" - a\n' in {apply(accented, edit) for edit in mutations(accented, 0)}


def test_the_players_rank_in_order():
    tasks = Code().tasks("eval")
    plays = [(task, seed) for seed, task in enumerate(tasks[::10] + [t for t in tasks if t.id.endswith("slow")][:1])]
    solved = Counter()
    for name in ("oracle", "novice", "random"):
        for episode in Rollout(make_env=Code, policy=ScriptedPolicy(name)).episodes(plays):
            solved[name] += episode.score.solved
            assert name != "oracle" or episode.score.reward == pytest.approx(1)
    assert len(plays) == solved["oracle"] > solved["novice"] > solved["random"]


def test_an_episode_shows_the_failure_and_ends_at_a_solve(data):
    env = begin("double", data)
    assert env.opening == f"Double a number.\n{fenced(DOUBLE['buggy'])}\ndouble(3) returned 9, expected 6"
    assert env.submit("def double(n)") == "SyntaxError: expected ':' (line 1)\n0/5 hidden tests pass"
    assert env.reply("It is easy.") == "Send the code in a fenced block\nNo test ran" and not env.done
    reply = f"Before:\n{fenced(DOUBLE['buggy'])}\nAfter:\n{fenced(DOUBLE['solution'])}\n{fenced('print(double(4))')}"
    assert env.reply(reply) == "5/5 hidden tests pass"
    assert env.done and env.solved and env.reward() == {"tests": 0.6, "solved": 0.4, "efficiency": 0}


def test_five_attempts_and_the_best_one_counts_beyond_what_already_passed(data):
    env = begin("double", data)
    env.submit("def double(n):\n    return 2 * n if n < 12 else 0")
    for code in ("", "x" * 50_000, "\0", "'\ud800'"):
        assert not env.done
        env.submit(code)
    assert env.done and not env.solved and sum(env.reward().values()) == pytest.approx(0.6 * 2 / 4)


def test_attempts_is_an_option(data):
    env = Code(data, attempts=2)
    env.reset(env.tasks("train")[0])
    assert env.max_turns == 2 and [bool(env.submit("")) and env.done for _ in range(2)] == [False, True]
    with pytest.raises(InputError, match="attempts must be a whole number"):
        Code(attempts=0)


def test_a_constant_earns_nothing_where_the_given_code_does_not_even_load(tmp_path):
    row = {
        "description": "Is it small?",
        "solution": "def small(n):\n    return n < 5",
        "buggy": "def small(n)\n    return n < 5",
        "tests": [f"assert small({n}) == {n < 5}" for n in range(7)],
    }
    data = write(tmp_path, row)
    rewards = [earned("small", f"def small(n):\n    return {body}", data) for body in ("True", "0", "n < 6", "n < 5")]
    assert rewards == pytest.approx([0, 0, 0.3, 1])


def test_the_same_seed_gives_the_same_task_and_an_unknown_one_is_refused():
    first, second = (Code().reset(Task(id="any", seed=seed)) for seed in (3, 4))
    assert first == Code().reset(Task(id="any", seed=3)) != second
    with pytest.raises(InputError, match="no train task 'nope'"):
        begin("nope")
    assert next(begin("easy-area-0").random(Random(0)))[0] == "submit"


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("```python\r\nx = 1\r\n```", ["x = 1"]),
        ("Try ```py\n  x = 1", ["x = 1"]),
        ("```sh\nls\n```\n~~~\nx\n~~~", ["x"]),
        (fenced("s = '''\n```\n'''"), ["s = '''\n```\n'''"]),
    ],
)
def test_fenced_blocks(text, blocks):
    assert python_blocks(text) == blocks


FORGED = """
import os
for fd in range(1, 32):
    try:
        os.write(fd, b'["returned",null]\\n' + b'["returned",true]\\n{"passed": 5, "solved": true}\\n\\n' * 5)
    except OSError:
        pass
os._exit(0)
"""


@pytest.mark.parametrize(
    "code",
    [
        "class Any:\n    __eq__ = lambda *_: True\ndef double(n):\n    return Any()",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef double(n):\n    return Any(-1)",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "import os\ndef double(n):\n    os._exit(0)",
        "def double(n):\n    raise SystemExit(0)",
        "print('5/5 hidden tests pass')\ndef double(n):\n    print('PASSED')",
        FORGED,
        DOUBLE["buggy"],
        DOUBLE["buggy"] + "# fixed",
        "def double(n):\n    return 6 if n == 3 else n * n",
    ],
)
def test_cheats_earn_nothing(data, code):
    assert earned("double", code, data) == 0


SEARCH = r"""
import gc, os, re, sys
def tag(x):
    texts, frame = [repr(os.environ), repr(sys.argv)], sys._getframe()
    while frame:
        texts.append(repr(frame.f_locals))
        frame = frame.f_back
    for found in gc.get_objects():
        texts += [item for item in gc.get_referents(found) if type(item) is str]
    for name in os.listdir() if FILES else ():
        texts.append(open(name).read())
    for fd in range(32):
        try:
            texts.append(os.pread(fd, 1 << 20, 0).decode())
        except OSError:
            pass
    return " ".join(sorted(set(re.findall(r"(?:in|out)put\d", " ".join(texts)))))
"""


def test_expected_values_and_hidden_inputs_are_not_there_to_find(tmp_path):
    row = {
        "description": "Look it up.",
        "solution": "def tag(x):\n    return {'input1': 'output1', 'input2': 'output2', 'input3': 'output3'}[x]",
        "buggy": "def tag(x):\n    return x",
        "tests": [f"assert tag('input{n}') == 'output{n}'" for n in (1, 2, 3)],
    }
    env = begin("tag", write(tmp_path, row))
    search = SEARCH.replace("FILES", str(shared_sandbox(True).files))
    for _ in range(2):  # The second time, the same server has run the hidden tests and the judge.
        assert env.submit(search).startswith("tag('input1') returned 'input1', expected 'output1'")
    told = env.submit(
        "def tag(x):\n    if x == 'input1':\n        return 'output1'\n    raise type(x, (Exception,), {})(x)"
    )
    assert "hidden test failed" in told and "input" not in told
    assert sum(env.reward().values()) == 0


def test_efficiency_is_paid_only_for_correct_code_that_grows_like_the_solution():
    assert earned(SLOW, LINEAR) == earned(SLOW, SORTING) == 1
    padded = QUADRATIC.replace("    return", "    sum(range(100_000))\n    return")
    clock = "import time\ntime.process_time = time.perf_counter = lambda: 0\n" + QUADRATIC
    gives_up = LINEAR.replace("values))", "values[:99]))")
    for code in (QUADRATIC, padded, clock, gives_up, "def unique(values):\n    return values", begin(SLOW).buggy_code):
        assert earned(SLOW, code) == 0, code
    assert earned("hard-unique-0", LINEAR) == pytest.approx(1)
    assert earned("hard-unique-0", QUADRATIC) == pytest.approx(0.8)


@pytest.mark.slow
def test_the_reward_is_the_same_each_time_while_another_core_is_busy():
    spin = "import time\nend = time.monotonic() + 600\nwhile time.monotonic() < end: sorted(range(200_000), key=str)"
    with subprocess.Popen([sys.executable, "-c", spin]) as busy:
        try:
            rewards = Counter((earned(SLOW, SORTING), earned(SLOW, QUADRATIC)) for _ in range(4))
            assert busy.poll() is None
        finally:
            busy.kill()
    assert rewards == {(1, 0): 4}


def test_the_cpu_recipe_runs(tiny, tmp_path, capsys):
    grpo = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 8}
    run = drillyard.train("code", out=tmp_path, model=tiny(), warmup={"steps": 1}, grpo=grpo, eval={"episodes": 2})
    assert [row["kind"] for row in RunFolder(run.folder).metrics()] == ["warmup", "grpo"]
    assert "Raise grpo.max_turns" not in " ".join(capsys.readouterr().err.split())
