import pytest

import drillyard
from drillyard.core.errors import InputError
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder
from tests.interop.trl.kit import Lock, length

GRPO = {"steps": 2, "tasks_per_step": 2, "group_size": 4, "max_turn_tokens": 6, "learning_rate": 0.02}
ROWS = [{"prompt": f"Say {n}", "letters": "abcdefghijklmnopqrstuvwxyz"} for n in range(60)]


def share(completions, letters, **kwargs):
    return [sum(c in good for c in text) / max(len(text), 1) for text, good in zip(completions, letters, strict=True)]


@pytest.fixture
def train(tiny, tmp_path):
    keys = {"model": tiny(), "warmup": {"steps": 0}, "grpo": GRPO, "eval": {"episodes": 16}, "out": tmp_path / "run"}
    return lambda *recipe, **more: RunFolder(drillyard.train(*recipe, **keys | more).folder)


def test_rows_and_a_function_teach_a_model_and_the_run_can_be_used_again(train):
    keys = {"train_dataset": ROWS, "reward_funcs": [share], "grpo": GRPO | {"steps": 15, "group_size": 8}}
    run = train(**keys)
    assert run.stages()[-1]["gain"]["reward"]["low"] > 0 and list(run.metrics()[0]["parts"]) == ["share"]
    before = run.metrics()
    assert train(**keys).metrics() == before
    assert trained_agent(run).model.snapshot()
    with pytest.raises(InputError, match=r"content of train_dataset"):
        train(**keys | {"train_dataset": ROWS[1:]})
    with pytest.raises(InputError, match="train_dataset was a Python object"):
        load_recipe(run.recipe_file).source()


def test_a_recipe_file_names_its_data_and_functions(train, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,n\na,1\nb,2\nc,3\n")
    (tmp_path / "score.py").write_text("def number(n, completions):\n    return [n[0] + len(completions[0])]\n")
    (tmp_path / "r.toml").write_text('train_dataset = "rows.csv"\nreward_funcs = ["score.py:number"]\n')
    assert [(row["errors"], list(row["parts"])) for row in train(tmp_path / "r.toml").metrics()] == [
        (0, ["number"])
    ] * 2


def test_rows_with_tools_pass_the_checks_and_train(train):
    rows = [{"prompt": [{"role": "user", "content": f"Wave {n}"}], "tools": [{"name": f"wave_{n}"}]} for n in range(9)]

    def waved(completions, tools):
        calls = [[call["function"]["name"] for call in turns[0].get("tool_calls", ())] for turns in completions]
        return [float(made == [offered[0]["function"]["name"]]) for made, offered in zip(calls, tools, strict=True)]

    run = train(train_dataset=rows, reward_funcs=waved, grpo=GRPO | {"steps": 1, "max_turn_tokens": 80})
    assert run.metrics()[0]["errors"] == 0 and run.metrics()[0]["reward"] > 0


def test_a_class_trains_as_it_stands(train):
    run = train(env=Lock, reward_funcs=length, eval={"episodes": 2})
    assert [row["errors"] for row in run.metrics()] == [0, 0]


def test_trainer_state_counts_grpo_steps_over_all_phases(train):
    def clock(trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps]

    run = train(train_dataset=ROWS, reward_funcs=clock, phases=[{}, {}], eval={"episodes": 1})
    assert [row["reward"] for row in run.metrics()] == [0, 0.25, 0.5, 0.75]
    assert [stage["reward"]["mean"] for stage in run.stages()] == [0, 0.5, 1]
