"""Search as a run's teacher, and what a recipe of only `model` and `env` does."""

import json

import pytest

import drillyard
from drillyard.pipeline import searching
from drillyard.pipeline.load import stored_recipe
from drillyard.runs.folder import RunFolder
from drillyard.training.demonstrations import read_demonstrations
from tests.rollout.search import worlds
from tests.toys import Letters

GRPO = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4, "max_turns": 2}


@pytest.fixture
def train(tiny, tmp_path):
    def train(env, **keys):
        recipe = {"model": tiny(), "env": env, "grpo": GRPO, "eval": {"episodes": 2, "also": []}, "check": False}
        return RunFolder(drillyard.train(recipe, out=tmp_path / "run", **keys).folder)

    return train


def stop_at(stage, step):
    return lambda event: 1 / ((event["event"], event.get("stage"), event.get("step")) != ("step", stage, step))


def test_demonstrations_are_kept_shown_and_reused(train, tmp_path, monkeypatch, capsys):
    warmup = {"steps": 2, "episodes_per_step": 4}
    with pytest.raises(RuntimeError, match="callback"):
        train(worlds.Phrases, warmup=warmup, callbacks=[stop_at("warmup", 1)])
    assert "in at most 20,000 episodes" in capsys.readouterr().err
    monkeypatch.setattr(searching, "search", None)
    run = train(worlds.Phrases, warmup=warmup)
    assert [stage["kind"] for stage in run.stages()] == ["baseline", "warmup", "grpo"]
    assert stored_recipe(run).warmup.teacher == "search"

    shown = read_demonstrations(run.demonstrations_file, (), "")
    assert len(shown) >= 7 and all(len(item.tools) == 2 and len(item.messages) == 4 for item in shown)
    held_out = {json.dumps(record["opening"][0]["content"]) for record in run.episodes("baseline", "eval")}
    assert not held_out & {json.dumps(item.messages[0]["content"]) for item in shown}
    trained = "".join(piece["text"] for piece in run.rendered() if piece["trained"])
    assert "where_is" in trained and "We keep that" not in trained
    assert run.report_file.read_text(encoding="utf-8").count("<mark>") == 2


@pytest.mark.parametrize("given", [{}, {"steps": 3, "teacher": "search"}])
def test_where_search_finds_nothing_grpo_goes_on_with_the_grammar(train, given, monkeypatch, capsys):
    run = train(worlds.Phrases, warmup=given | {"search_episodes": 10})
    assert [stage["kind"] for stage in run.stages()] == ["baseline", "grpo"] and stored_recipe(run).grpo.grammar is True
    assert "found nothing to imitate" in capsys.readouterr().err
    monkeypatch.setattr(searching, "search", None)
    assert train(worlds.Phrases, warmup=given | {"search_episodes": 10}, grpo={"steps": 2}).stages()[-1]["steps"] == 2


def test_by_default_the_oracle_is_imitated_until_nothing_is_left_to_learn(train, monkeypatch):
    monkeypatch.setattr("drillyard.training.warmup._GREEDY_CHOICE", -1e9)
    with pytest.raises(RuntimeError, match="callback"):
        train(Letters, callbacks=[stop_at("warmup", 4)])
    run = train(Letters)
    warmup = stored_recipe(run).warmup
    assert (warmup.teacher, warmup.steps, warmup.learning_rate) == ("oracle", 48, 1e-3)
    assert [stage["steps"] for stage in run.stages()] == [0, 4, 1] and not run.demonstrations_file.exists()
    assert train(Letters).metrics() == run.metrics() and len(run.metrics()) == 5


def test_another_machine_gets_no_more_episodes_than_training_plays(train, monkeypatch, capsys):
    monkeypatch.setattr("drillyard.interop.sources.Source.is_costly", True)
    train(worlds.Phrases, grpo={"steps": 2})
    assert "in at most 4 episodes" in capsys.readouterr().err


def test_a_model_that_is_yet_to_be_warmed_up_is_evaluated_only_as_exported(train):
    run = train(Letters, warmup={"steps": 1}, eval={"also": ["sampled"]})
    assert [list(stage.get("also", ())) for stage in run.stages()] == [[], ["sampled"], ["sampled"]]
    assert run.metrics()[0]["reproduced"] == 0 and run.metrics()[1]["mastered_groups"] == 0
