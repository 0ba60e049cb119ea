from dataclasses import replace
from random import Random

import pytest

from drillyard.report.diagnosis import diagnose
from drillyard.report.history import History
from drillyard.training.optimizer import Optimizer
from tests.report.kit import episode, metrics
from tests.toys import Letters


class SolvedOnlyHeldOut(Letters):
    def reset(self, task):
        self.solved = task.split == "eval"
        return super().reset(task)


class Hopeless(SolvedOnlyHeldOut):
    def reward(self):
        return 0.0


class Decided(Letters):
    """The task alone settles the result."""

    def reset(self, task):
        self.solved = task.seed % 2 == 0
        return "Go"

    def reward(self):
        return float(self.solved)


class Endless(Letters):
    max_turns = 2

    def reply(self, text):
        return "Go on"


class Gameable(SolvedOnlyHeldOut):
    def reward(self):
        self.solved, share = self.solved, super().reward()
        return {"task": 0.0, "looks": share}


class Flaky(Letters):
    graded = 0

    def reward(self):
        Flaky.graded += 1
        if Flaky.graded % 3 == 0:
            raise ConnectionError("the grader is down")
        return super().reward()


LONGER = {"lora.rank": 0, "grpo.steps": 16, "grpo.group_size": 8}
DRILLED = {"lora": {"rank": 0}, "warmup": {"steps": 30, "episodes_per_step": 2, "learning_rate": 0.03}}


@pytest.mark.parametrize(
    ("topic", "words", "recipe"),
    [
        ("all_failed", "all episodes fail", {"env": Hopeless, "eval.episodes": 1}),
        ("flat", "If that reward is low", {"env": Hopeless}),
        ("flat", "all get the same reward", {"env": Decided, "grpo.tasks_per_step": 4}),
        ("cut", "run out of tokens", {}),
        ("turns", "by the turn limit", {"env": Endless, "grpo.max_turn_tokens": 8} | DRILLED),
        ("entropy", "Entropy has collapsed", {"env": Hopeless, "grpo.max_turn_tokens": 8} | DRILLED),
        ("hollow", "from the part", {"env": Gameable, "eval.episodes": 1} | LONGER),
        ("excluded", "keep being excluded", {"env": Flaky}),
    ],
)
@pytest.mark.slow
def test_a_run_built_to_have_a_fault_is_told_so_live_and_in_the_report(train, capsys, topic, words, recipe):
    run = train(**{"grpo.steps": 6} | recipe)
    assert topic in History.read(run).faults("grpo")
    assert words in run.report_file.read_text()
    assert words in capsys.readouterr().err or topic == "cut"  # Which its first step warns of, in other words.


def test_a_trainer_that_scores_at_another_temperature_disagrees_with_the_sampler(train, monkeypatch, capsys):
    update = Optimizer.update
    monkeypatch.setattr(
        Optimizer, "update", lambda self, step, samples, loss, _: update(self, step, samples, loss, 0.3)
    )
    run = train(grpo={"steps": 6})
    assert "Sampler and trainer disagree" in capsys.readouterr().err
    assert "Sampler and trainer disagree" in run.report_file.read_text()


FAULTS = {
    "all_failed": {"flat_groups": 1.0, "flat_all_failed": 1.0},
    "flat": {"flat_groups": 1.0, "flat_all_solved": 0.5, "flat_all_failed": 0.5},
    "cut": {"out_of_tokens": 0.9},
    "turns": {"out_of_turns": 0.9},
    "entropy": {"entropy": 0.001},
    "disagreement": {"logprob_gap": 0.4, "ratio_min": 0.01, "ratio_max": None},
    "excluded": {"errors": 16, "commonest_error": "down"},
    "skipped": {"skipped_update": True},
}


@pytest.mark.parametrize("topic", FAULTS)
def test_a_fault_must_last_and_ends_when_it_does(topic):
    well, ill = metrics(1), metrics(1, **FAULTS[topic])
    for steps in ([ill], [ill] * 2, [well, well, ill], [well] * 8 + [ill] * 2, [ill] * 6 + [well] * 6):
        assert diagnose(steps) == {}
    assert list(diagnose([ill] * 3)) == list(diagnose([well] * 8 + [ill] * 6)) == [topic]


@pytest.mark.parametrize("solved", [1.0, None])
@pytest.mark.parametrize("count", [2, 12])
def test_a_run_that_ends_on_the_top_reward_raises_no_alarm(solved, count):
    top = metrics(
        1, reward=1.0, solved=solved, flat_groups=1.0, flat_all_solved=solved, flat_all_failed=0, entropy=1e-4
    )
    history = History(recipe={"env": "mine.py:Game"}, steps={"grpo": [top] * count})
    assert history.fault_lines() == [] and history.mastered()


def test_advice_to_warm_up_names_teachers_that_need_no_oracle():
    stuck = metrics(1, reward=0.0, solved=None, flat_groups=1.0, out_of_turns=1.0, out_of_tokens=0.6)
    for count in (1, 6):
        lines = History(recipe={"env": "agent.py:run"}, steps={"grpo": [stuck] * count}).fault_lines()
        assert len(lines) > 1 and all("warmup.teacher" in line and "warmup.data" in line for line in lines)


def test_malformed_turns_that_earn_reward_are_named():
    def steps(paid):
        played = [episode(n, n % 2 == 0) for n in range(32)]
        bad = [replace(e, turns=(replace(e.turns[0], well_formed=False),)) for e in played if e.score.solved == paid]
        return [metrics(1, [*played, *bad[:4]])] * 6

    assert list(diagnose(steps(paid=True))) == ["malformed_paid"] and diagnose(steps(paid=False)) == {}


def test_a_falling_share_of_well_formed_turns_is_named_and_a_low_steady_one_is_not():
    assert list(diagnose([metrics(n, well_formed=1 - n / 25) for n in range(14)])) == ["well_formed"]
    assert diagnose([metrics(n, well_formed=0.5 + n % 2 / 10) for n in range(14)]) == {}


def test_long_replies_collapse_when_entropy_falls_far_and_little_is_solved():
    def steps(solved):
        return [metrics(1, entropy=e, sampled_tokens=16000, solved=solved) for e in [0.8] * 6 + [0.03] * 6]

    assert list(diagnose(steps(0.4))) == ["entropy"] and diagnose(steps(0.85)) == {}


def test_reward_may_rise_alone_where_all_is_solved_or_nothing_can_be():
    def steps(solved):
        return [metrics(n, reward=n / 12, solved=solved) for n in range(12)]

    assert list(diagnose(steps(0.0))) == ["hollow"]
    assert diagnose(steps(0.0), solvable=False) == diagnose(steps(0.95)) == {}


def test_a_solve_rate_of_0_is_blamed_only_where_the_environment_reports_one():
    def faults(env, *stages):
        steps = [metrics(n, reward=n / 12, solved=0.0, flat_all_failed=0.85, entropy=0.001) for n in range(12)]
        return History(recipe={"env": env}, steps={"grpo": steps}, stages=list(stages)).faults("grpo")

    for env in ("mine.py:Game", "http://127.0.0.1:8000", None):
        found = faults(env, {"solved": {"mean": 0.0}}, {"solved": None})
        assert list(found) == ["entropy"] and "solves" not in found["entropy"]
    for found in (faults("ops"), faults("mine.py:Game", {"solved": {"mean": 0.1}})):
        assert list(found) == ["all_failed", "entropy", "hollow"] and "solves 0%" in found["entropy"]


def test_steps_with_no_scores_or_no_gap_are_no_evidence():
    failed = metrics(1, errors=32, commonest_error="down", reward=None, solved=None, out_of_tokens=None, entropy=None)
    assert list(diagnose([failed] * 6)) == ["excluded"]
    assert diagnose([metrics(1, logprob_gap=None)] * 5 + [metrics(1, logprob_gap=5.0)]) == {}


def test_noisy_healthy_runs_are_seldom_alarmed_at_any_step():
    """18 steps of 4 groups of 8, from 30% solved to 85%, on tasks that differ widely."""
    base, alarmed = metrics(1), 0
    for seed in range(100):
        random, steps = Random(seed), []
        for step in range(18):
            rate = 0.3 + 0.55 * min(1, step / 12)
            chances = [random.betavariate(3 * rate, 3 * (1 - rate)) for _ in range(4)]
            wins = [sum(random.random() < chance for _ in range(8)) for chance in chances]
            solved, easy, hard = sum(wins) / 32, wins.count(8) / 4, wins.count(0) / 4
            row = {"reward": 0.36 + 0.64 * solved + random.gauss(0, 0.03), "solved": solved, "logprob_gap": 0.03}
            row |= {"flat_groups": easy + hard, "flat_all_solved": easy, "flat_all_failed": hard}
            steps.append(base | row | {"entropy": 0.1 - 0.08 * step / 17, "sampled_tokens": 32 * 50})
        alarmed += any(diagnose(steps[:end]) for end in range(19))
    assert alarmed <= 2
