"""`vllm.lag`, against a stand-in server. tests/engine/samplers/test_vllm.py has a real one."""

import threading

import pytest

import drillyard
from drillyard import training
from drillyard.core.errors import InputError, RunError
from drillyard.runs.folder import RunFolder
from drillyard.training.groups import GroupPlayer
from drillyard.training.optimizer import Optimizer
from tests.engine.samplers.vllm_standin import standing_in

COMPLETIONS = "/v1/completions"
GRPO = {"steps": 3, "tasks_per_step": 2, "max_turn_tokens": 3, "learning_rate": 0.01}


@pytest.fixture
def standin(tiny):
    with standing_in(tiny()) as standin:
        yield standin


@pytest.fixture
def train(tiny, standin, tmp_path):
    def train(name="run", lag=1, mode="server", **changes):
        recipe = {
            "model": tiny(),
            "env": "tests.toys:Letters",
            "warmup": {"steps": 0},
            "lora": {"rank": 4},
            "eval": {"episodes": 0},
        }
        vllm = {"url": standin.url, "lag": lag, "mode": mode}
        drillyard.train(recipe, out=tmp_path / name, grpo=GRPO | changes, vllm=vllm, check=False)
        return RunFolder(tmp_path / name).metrics()

    return train


def test_the_next_step_is_played_during_the_update_and_weighted_for_its_lag(train, standin, monkeypatch):
    asked, update, losses, weighted = threading.Event(), Optimizer.update, training.losses.token_losses, set()

    def once_sampling_has_begun(optimizer, step, *given):
        assert step == GRPO["steps"] or asked.wait(60)
        return update(optimizer, step, *given)

    def watched(*given):
        weighted.add(abs(losses(*given)["policy"] - losses(*given[:-1])["policy"]).max().item() > 1e-3)
        return losses(*given)

    on_policy = train("on-policy", lag=0)
    standin.answers["/reset_prefix_cache"] = lambda _: asked.clear()
    standin.answers[COMPLETIONS] = lambda _: asked.set()
    monkeypatch.setattr(Optimizer, "update", once_sampling_has_begun)
    monkeypatch.setattr(training.losses, "token_losses", watched)
    lagged = train()
    assert [row["policy_lag"] for row in on_policy + lagged] == [0, 0, 0, 0, 1, 1] and True in weighted
    assert [row["logprob_gap_max"] > 1e-2 for row in on_policy + lagged] == [False] * 4 + [True] * 2
    assert lagged[0]["grad_norm"] == on_policy[0]["grad_norm"]


def test_a_failure_while_playing_ahead_loses_no_finished_step(train, standin, monkeypatch, tmp_path):
    play = GroupPlayer.play

    def failing(player, step):
        standin.answers = {COMPLETIONS: lambda _: (500, "down")} if step == 2 else {}
        return play(player, step)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="HTTP 500"):
        patch.setattr(GroupPlayer, "play", failing)
        train()
    assert [row["step"] for row in RunFolder(tmp_path / "run").metrics()] == [1]
    standin.answers = {}
    assert [(row["step"], row["policy_lag"]) for row in train()] == [(1, 0), (2, 0), (3, 1)]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"vllm_importance_sampling_correction": False}, "needs grpo.vllm_importance_sampling_correction"),
        ({"temperature": 0.7, "top_k": 5}, "needs vLLM's log-probs"),
        ({"mode": "colocate"}, "lag needs a server"),
    ],
)
def test_a_lag_that_could_not_be_corrected_is_refused(train, changes, said):
    with pytest.raises(InputError, match=said):
        train(**changes)
