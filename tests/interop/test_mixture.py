import json
from collections import Counter

import pytest

import drillyard
from drillyard.core.errors import InputError
from drillyard.pipeline.load import load_recipe
from drillyard.report.wording import verdicts
from drillyard.runs.folder import RunFolder
from tests.cli import kit
from tests.toys import Letters

ENVS = [{"env": "tests.toys:Letters", "weight": 3}, {"env": "tests.toys:Guess"}]


class Opposite(Letters):
    def reward(self):
        share = super().reward()
        self.solved = not self.solved
        return -share / 4


def test_training_tasks_follow_the_weights_and_not_the_sizes():
    tasks = load_recipe({"model": "m", "envs": [*ENVS, {"env": "ops", "weight": 0}]}).source().tasks("train")
    assert Counter(task.env for task in tasks) == {"Letters": 30_000, "Guess": 10_000}


def test_a_run_shows_what_one_environment_gains_and_another_forgets(tiny, tmp_path):
    envs = [{"env": "tests.toys:Letters"}, {"env": f"{__name__}:Opposite", "weight": 0}]
    grpo = {"steps": 12, "tasks_per_step": 2, "max_turn_tokens": 6, "learning_rate": 2e-2}
    keys = {
        "model": tiny(),
        "envs": envs,
        "warmup": {"steps": 0},
        "grpo": grpo,
        "eval": {"episodes": 40},
        "out": tmp_path,
    }
    stages = drillyard.train(**keys).summary["stages"]
    gains, run = stages[-1]["gain"]["by_env"], RunFolder(tmp_path)
    assert gains["Letters"]["reward"]["low"] > 0 > gains["Opposite"]["reward"]["high"]
    assert verdicts(stages)[0].endswith("It got worse on Opposite.")
    assert "but worse on Opposite" in run.report_file.read_text(encoding="utf-8")
    assert all(list(row["by_env"]) == ["Letters"] for row in run.metrics())
    again = drillyard.evaluate(tmp_path, tmp_path, episodes=40)["results"][0]
    alone = drillyard.evaluate(Letters, tmp_path, episodes=40)["results"][0]
    assert again["by_env"] == stages[-1]["by_env"] and alone["reward"] == again["by_env"]["Letters"]["reward"]
    assert drillyard.train(**keys).summary["stages"] == stages


def test_check_and_eval_take_each_environment(tmp_path):
    rows = "\n".join(json.dumps({"prompt": f"Say {n}"}) for n in range(20))
    (tmp_path / "rows.jsonl").write_text(rows)
    data = '{train_dataset = "rows.jsonl", reward_funcs = ["tests.interop.trl.kit:length"]}'
    (recipe := tmp_path / "r.toml").write_text(f'model = "m"\nenvs = [{{env = "tests.toys:Guess"}}, {data}]')
    found = drillyard.evaluate(recipe, "random", episodes=2)["results"][0]
    assert (
        found["solved"] is None
        and found["by_env"]["Guess"]["solved"]
        and found["by_env"]["data"]["reward"]["mean"] == 5
    )
    checks = json.loads(kit.drillyard("check", recipe, "--json").stdout)["findings"]
    assert {finding["message"].partition(":")[0] for finding in checks} == {"Guess", "data"}


def test_an_environment_with_no_score_is_counted_and_does_not_hide_the_rest(tmp_path):
    (tmp_path / "r.toml").write_text(
        'model = "m"\nenvs = [{env = "tests.toys:Guess"}, {env = "tests.toys:BrokenGrader"}]'
    )
    found = drillyard.evaluate(tmp_path / "r.toml", "oracle", "oracle", episodes=3, split="train")["results"][0][
        "by_env"
    ]
    assert found["Guess"]["solved"]["mean"] == 1
    assert found["BrokenGrader"] == {"episodes": 3, "errors": 3, "reward": None, "solved": None}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"envs": ENVS, "env": "ops"}, "env belongs in each"),
        ({"envs": ENVS, "phases": [{"env_args": {"a": 1}}]}, "env_args belongs in each"),
        ({"envs": ENVS * 2}, "the same name"),
        ({"envs": [{"env": "ops", "weight": 0}]}, "a weight above 0"),
        ({"envs": [{"name": "a"}]}, "envs: a: env is required"),
        ({"envs": [{"env": "ops", "wieght": 1}]}, "Did you mean 'weight'"),
    ],
)
def test_a_bad_mixture_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"model": "m"} | keys)
