"""Whatever a stage trains on, it is never a held-out task: by content, under any id, seed or key."""

import json
import shutil
from random import Random

import pytest

import drillyard
from drillyard import Env, tool
from drillyard.core.episode import text_of
from drillyard.core.errors import InputError
from drillyard.evaluation.plays import choose_plays
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.folder import RunFolder

GRPO = {"steps": 6, "tasks_per_step": 4, "group_size": 2, "max_turn_tokens": 2}
ROWS = [{"prompt": f"Question {n}?"} for n in range(40)]


def length(completions):
    return [float(len(str(completion))) for completion in completions]


class Asks(Env):
    """It has `size` problems, whatever the seed, and the opening shows which."""

    max_turns = 1

    def __init__(self, size=40):
        self.size = size

    def reset(self, task):
        return f"Question {self.problem(task)}?"

    def problem(self, task):
        return Random(task.seed).randrange(self.size)

    def reply(self, text):
        self.text = text

    def reward(self):
        return float(len(getattr(self, "text", "")))


class Taught(Asks):
    def oracle(self):
        yield "abc"


class Hides(Asks):
    """Every task opens alike, and only the right look-up shows which it is."""

    max_turns = 3

    def reset(self, task):
        self.secret = self.problem(task)
        return "Open the box named blue."

    @tool
    def open(self, name: str) -> str:
        """Look in a box."""
        return f"It holds {self.secret}." if name == "blue" else "No such box."


class HidesWithOracle(Hides):
    def oracle(self):
        yield "open", {"name": "blue"}


@pytest.fixture(autouse=True)
def _short_audit(monkeypatch):
    monkeypatch.setattr("drillyard.pipeline.preflight._SURVEY_SECONDS", 0.05)


def inputs_of(**keys):
    return check_inputs(load_recipe({"model": "none", "eval": {"episodes": 8}} | keys))


def evaluated(inputs, count=8, seed=0):
    return [task for task, _ in choose_plays(inputs.source.tasks("eval"), count, seed)]


def chat(prompt, reply="Yes"):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def log(path, conversations):
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in conversations))
    return str(path)


def openings(run, stage, split):
    return {record["opening"][-1]["content"] for record in RunFolder(run.folder).episodes(stage, split)}


@pytest.mark.parametrize("env", [Asks, Hides, HidesWithOracle])
@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_task_that_plays_like_a_held_out_one_gives_way_to_another(env, seed):
    inputs, problem = inputs_of(env=env, seed=seed), env().problem
    held, drawn = set(map(problem, evaluated(inputs, seed=seed))), inputs.source.tasks("train")[:40]
    kept = inputs.hold_out.screened(inputs.source, drawn, seed)
    assert held & set(map(problem, drawn)) and not held & set(map(problem, kept)) and not inputs.one_task
    assert [old is new for old, new in zip(drawn, kept, strict=True)] == [problem(task) not in held for task in drawn]


@pytest.mark.parametrize("env", [Asks, Hides, HidesWithOracle])
def test_with_too_few_different_tasks_nothing_is_called_held_out(env, capsys):
    assert inputs_of(env=env, env_args={"size": 4}).one_task and "nothing is held out" in capsys.readouterr().err


def test_only_a_few_tasks_are_reset_before_training():
    class Counted(Asks):
        resets = 0

        def reset(self, task):
            Counted.resets += 1
            return super().reset(task)

    inputs_of(env=Counted, env_args={"size": 10**9}, check=False)
    assert Counted.resets < 50


@pytest.mark.parametrize("source", [{"env": Asks}, {"train_dataset": ROWS, "reward_funcs": length}])
@pytest.mark.parametrize("key", ["warmup", "dpo"])
@pytest.mark.parametrize("spelled", [str, str.upper, " {}\n".format])
def test_rows_of_data_that_repeat_a_held_out_task_are_left_out_and_counted(source, key, spelled, tmp_path, capsys):
    asked = [spelled(row["prompt"]) for row in ROWS]
    data = {
        "warmup": log(tmp_path / "log.jsonl", [[{"role": "system", "content": "Be brief."}, *chat(q)] for q in asked]),
        "dpo": [{"prompt": question, "chosen": "a", "rejected": "b"} for question in asked],
    }
    inputs = inputs_of(**source, **{key: {"data": data[key], "steps": 1}})
    held = {task.data.get("prompt") or f"Question {Asks().problem(task)}?" for task in evaluated(inputs)}
    kept = [text_of(d.messages[1]) for d in inputs.demonstrations] or [pair.prompt for pair in inputs.pairs["dpo"]]
    assert {text.strip().capitalize() for text in kept} == {row["prompt"] for row in ROWS} - held
    assert f"{key}.data: {len(held)} of 40 rows repeat a held-out task" in capsys.readouterr().err


class Wraps:
    def reset(self, question, **row):
        return f"Answer briefly: {question}"

    def get_reward(self):
        return 0.0


@pytest.mark.parametrize("by_class", [True, False])
def test_a_bare_question_is_left_out_where_the_task_wraps_it_in_other_text(by_class, tmp_path):
    rows = [{"question": row["prompt"], "notes": [{"role": "user", "content": [3]}]} for row in ROWS]
    wrapped = [row | {"prompt": f"Answer briefly: {row['question']}"} for row in rows]
    source = {"env": Wraps, "train_dataset": rows} if by_class else {"train_dataset": wrapped, "reward_funcs": length}
    inputs = inputs_of(**source, warmup={"data": log(tmp_path / "l.jsonl", [chat(row["prompt"]) for row in ROWS])})
    held = {task.data["question"] for task in evaluated(inputs)}
    assert {text_of(item.messages[0]) for item in inputs.demonstrations} == {row["prompt"] for row in ROWS} - held


def test_where_tasks_open_alike_only_the_demonstrations_that_play_like_a_held_out_one_are_left_out(tmp_path):
    source = load_recipe({"model": "none", "env": HidesWithOracle}).source()
    tasks = source.tasks("train")[:60]
    played = Rollout(make_env=source.make_env, policy=ScriptedPolicy("oracle")).episodes([(t, 0) for t in tasks])
    inputs = inputs_of(env=HidesWithOracle, warmup={"data": log(tmp_path / "l.jsonl", [e.messages() for e in played])})
    held = set(map(Hides().problem, evaluated(inputs)))
    expected = [f"It holds {secret}." for secret in map(Hides().problem, tasks) if secret not in held]
    assert [text_of(item.messages[-1]) for item in inputs.demonstrations] == expected and 30 < len(expected) < 60


def test_one_environments_training_tasks_do_not_repeat_anothers_held_out_ones():
    rows = {"train_dataset": ROWS, "reward_funcs": length}
    inputs = inputs_of(
        envs=[{"name": "a", "env": Asks}, {"name": "b"} | rows, {"name": "c"} | rows | {"train_dataset": ROWS[:20]}]
    )

    def asked(tasks):
        return {task.data.get("prompt") or f"Question {Asks().problem(task)}?" for task in tasks}

    drawn = inputs.hold_out.screened(inputs.source, Random(0).sample(inputs.source.tasks("train"), 300), 0)
    assert {task.env for task in drawn} == set("abc") and not asked(drawn) & asked(evaluated(inputs))


def test_training_rows_that_are_also_in_eval_dataset_are_left_out_unless_none_remains(capsys):
    rows = {"eval_dataset": [row | {"id": 1} for row in ROWS[:5]], "reward_funcs": length}
    assert [task.data for task in inputs_of(train_dataset=ROWS, **rows).source.tasks("train")] == ROWS[5:]
    assert "5 of 40 training tasks repeat a held-out task" in capsys.readouterr().err
    with pytest.raises(InputError, match="also appears in training"):
        inputs_of(train_dataset=ROWS[:3], **rows)
    assert inputs_of(train_dataset=ROWS[:3], waive="splits", **rows).one_task


def test_no_stage_of_a_run_plays_a_held_out_task(tiny, tmp_path, capsys):
    stages = {"warmup": {"steps": 2}, "dpo": {"steps": 2}, "grpo": GRPO}
    run = drillyard.train(model=tiny(), env=Taught, eval={"episodes": 12}, out=tmp_path, **stages)
    assert all(openings(run, stage, "train").isdisjoint(openings(run, stage, "eval")) for stage in stages)
    assert "repeat a held-out task, and others took their place" in capsys.readouterr().err


def test_a_step_counts_its_own_replaced_tasks_though_the_estimate_drew_ahead(tiny, tmp_path, monkeypatch):
    counts, keys = [], {"warmup": {"steps": 4}, "grpo": GRPO | {"steps": 0}, "eval": {"episodes": 12}}
    for least_steps in (1000, 1):
        monkeypatch.setattr("drillyard.pipeline.train._STEPS_TO_ESTIMATE", least_steps)
        run = drillyard.train(model=tiny(), env=Taught, out=tmp_path / str(least_steps), **keys)
        counts.append([row.get("repeated_held_out") for row in RunFolder(run.folder).metrics()])
    assert any(counts[0][1:]) and counts[0] == counts[1]


@pytest.mark.parametrize(
    "source", [{"env": Asks, "env_args": {"size": 80}}, {"train_dataset": ROWS, "reward_funcs": length}]
)
def test_a_run_is_not_evaluated_on_what_the_run_before_it_trained_on(tiny, tmp_path, source, capsys):
    recipe = source | {"warmup": {"steps": 0}, "grpo": GRPO, "eval": {"episodes": 12}}
    first = drillyard.train(recipe, model=tiny(), out=tmp_path / "first")
    trained, later = openings(first, "grpo", "train"), {"model": str(first.folder), "seed": 1, "out": tmp_path / "next"}
    held = openings(second := drillyard.train(recipe, **later, grpo={"steps": 1}), "grpo", "eval")
    assert held and held.isdisjoint(trained) and "left out of evaluation" in capsys.readouterr().err
    more = {"env_args": {"size": 80}, "episodes": 40, "seed": 1, "out": tmp_path / "more"}
    if "env" in source:
        drillyard.evaluate(Asks, first.folder, **more)
        records = map(json.loads, (tmp_path / "more" / "episodes-1.jsonl").read_text().splitlines())
        assert trained.isdisjoint(record["opening"][-1]["content"] for record in records)
        assert "left out of evaluation" in capsys.readouterr().err
    shutil.rmtree(first.folder)
    assert openings(drillyard.train(recipe, **later, grpo={"steps": 2}), "grpo", "eval") == held
    third = inputs_of(**recipe, model=str(second.folder), seed=2)
    asked = {task.data.get("prompt") or f"Question {Asks(80).problem(task)}?" for task in evaluated(third, 12, 2)}
    assert asked.isdisjoint(trained) or third.one_task


@pytest.mark.parametrize("seed", range(3))
def test_logs_alone_hold_out_whole_conversations(tmp_path, seed, capsys):
    """A log of requests: a line for each turn, and every conversation begins with the same greeting."""
    turns = [[*chat("Hi"), *chat(f"I am {n}"), *chat(f"Bye from {n}")] for n in range(30)]
    lines = Random(seed).sample([messages[:end] for messages in turns for end in (4, 6)], 60)
    inputs = inputs_of(warmup={"data": log(tmp_path / "log.jsonl", lines)}, seed=seed)
    train, held = (
        {text_of(d.messages[2]) for d in side} for side in (inputs.demonstrations, inputs.held_out_demonstrations)
    )
    assert (len(train), len(held), len(train | held)) == (27, 3, 30)
    assert all(item.messages[1]["weight"] == 0 for item in inputs.demonstrations)
    assert "54 of 135 turns answer a held-out prompt" in capsys.readouterr().err


def test_logs_alone_are_seen_once_by_default_and_report_the_held_out_loss(tiny, tmp_path):
    data = log(tmp_path / "log.jsonl", [chat(row["prompt"]) for row in ROWS])
    run = drillyard.train(model=tiny(), warmup={"data": data, "learning_rate": 0.01}, out=tmp_path / "run")
    baseline, warmed = run.summary["stages"]
    assert warmed["steps"] == 5 and 0 < warmed["held_out_loss"] < baseline["held_out_loss"] and warmed["reward"] is None


def test_a_stage_that_learns_nothing_or_never_runs_says_so(tiny, tmp_path, capsys):
    class Flat(Asks):
        def reward(self):
            return 1.0

    stages = {"warmup": {"steps": 0}, "dpo": {"beta": 0.2}, "grpo": GRPO | {"steps": 1}}
    drillyard.train(model=tiny(), env=Flat, eval={"episodes": 0}, out=tmp_path, **stages)
    said = capsys.readouterr().err
    assert all(words in said for words in ("[dpo] has no effect", "grpo learned nothing"))
