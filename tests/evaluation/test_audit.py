import json
import subprocess
import sys

import pytest

from drillyard import Task
from drillyard.core.errors import InputError
from drillyard.evaluation.audit.policy import policy_findings
from drillyard.evaluation.audit.searched import searched
from drillyard.evaluation.audit.suites import audit, quick_audit
from drillyard.evaluation.audit.tasks import splits
from drillyard.interop.sources import Source
from drillyard.pipeline.changes import changed_settings
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.cli.kit import drillyard
from tests.evaluation import broken
from tests.rollout.search import worlds


@pytest.fixture(autouse=True)
def _fewer_tasks(request, monkeypatch):
    """Most faults show on any task, and the full numbers take seconds for each environment."""
    if "shortcut" not in request.node.name and "play_alike" not in request.node.name:
        monkeypatch.setattr("drillyard.evaluation.audit.suites._TASKS", 16)
    if "play_alike" not in request.node.name:
        monkeypatch.setattr("drillyard.evaluation.audit.tasks._SPLITS_SECONDS", 0)


def findings(env, **arguments):
    found = {finding.check: finding for finding in audit(Source(env, arguments))}
    assert all(bool(finding.advice) == (finding.status != "pass") for finding in found.values())
    return found


def having(found, *statuses):
    return {check: finding.message for check, finding in found.items() if finding.status in statuses}


def preflight(env, **keys):
    return check_inputs(load_recipe({"model": "none", "env": env} | keys))


@pytest.mark.parametrize("env", ["ops", "sql", "wordle", "code"])
def test_the_built_ins_pass(env):
    found = findings(env)
    assert not having(found, "fail", "warning") and found["oracle"].status == "pass"


@pytest.mark.parametrize("env", [broken.Shop, broken.SameOpening, broken.Costs, broken.OneAtATime])
def test_a_sound_environment_passes_every_check(env):
    assert not having(findings(env), "fail", "warning", "skipped")


def test_noise_in_the_reward_alone_is_a_warning_with_its_size():
    assert "standard deviation" in having(findings(broken.NoisyReward), "warning")["repeatable"]


def test_with_no_oracle_and_no_luck_the_comparisons_are_skipped():
    found = findings(broken.NoOracle)
    assert set(having(found, "skipped")) == {"oracle", "quit", "repeat", "junk"}
    assert not having(found, "fail", "warning")


@pytest.mark.parametrize(
    ("env", "check", "words"),
    [
        (broken.IgnoresSeed, "repeatable", "the opening was"),
        (broken.HiddenDraw, "repeatable", "the result of turn 1"),
        (broken.HiddenDrawNoOracle, "repeatable", "the result of turn"),
        (broken.DrawOnlyInReward, "repeatable", "the reward was 0.9, then 0"),
        (broken.SeedsTheGlobalGenerator, "repeatable", "share state"),
        (broken.SharedSecret, "repeatable", "share state"),
        (broken.SharedLog, "repeatable", "customer"),
        (broken.OneProblem, "varied", "task.seed"),
        (broken.NullReward, "rewards", "None of"),
        (broken.NanReward, "rewards", "nan"),
        (broken.UnscoredSuccess, "rewards", "of the oracle's"),
        (broken.Backwards, "oracle", "its sign"),
        (broken.PaysForSilence, "quit", "Saying nothing scores 0.9"),
        (broken.PaysForFinishing, "quit", "Ending at once with one call of answer"),
        (broken.PaysForEachLook, "repeat", "the oracle's first action"),
        (broken.MostlyYes, "quit", "one fixed reply"),
        (broken.FindsTheAnswerAnywhere, "junk", "junk text scores 1"),
        (broken.Overlaps, "splits", "also appears in training"),
        (broken.CannotStart, "starts", "KeyError: 'stock'"),
    ],
)
def test_each_broken_environment_fails_its_check(env, check, words):
    finding = findings(env)[check]
    assert finding.status == "fail" and words in finding.text()


@pytest.mark.parametrize(
    ("env", "check", "words"),
    [
        (broken.Sums, "rewards", "Only nonsense was sent"),
        (broken.RaisesOnJunk, "rewards", "KeyError"),
        (broken.DrawNeverShown, "repeatable", "global random generator"),
        (broken.NoisyJudge, "repeatable", "judge"),
        (broken.OracleCheats, "repeatable", "change the environment itself"),
        (broken.NeverSolved, "oracle", "self.solved"),
    ],
)
def test_a_doubt_is_a_warning_and_not_a_failure(env, check, words):
    found = findings(env)
    assert found[check].status == "warning" and words in found[check].text()
    assert not having(found, "fail")


@pytest.mark.parametrize("count", [1, 2])
def test_one_tasks_honest_answer_is_not_taken_for_a_shortcut(count):
    class Few(broken.Shop):
        def tasks(self, split):
            return super().tasks(split)[:count]

    found = findings(Few)
    assert not having(found, "fail", "warning") and found["quit"].figures["reward"] == 0


@pytest.mark.parametrize(("turns", "status"), [(1, "fail"), (5, "warning")])
def test_running_out_of_time_excuses_a_missing_reward_only_if_it_cut_the_episode(turns, status):
    class Unscored(broken.Shop):
        max_turns = turns

        def reward(self):
            return None

    found = next(quick_audit(Source(Unscored, {}), seconds=0)[1])
    assert (found.check, found.status, found.fatal) == ("rewards", status, status == "fail")


def test_a_prompt_in_both_data_sets_is_a_leak_whatever_the_other_columns_hold():
    train, held_out = ([{"prompt": prompt, "id": prompt + side} for prompt in side] for side in ("ab", "bc"))
    rows = {"train_dataset": train, "eval_dataset": held_out, "reward_funcs": [lambda completions: [0]]}
    found = splits(load_recipe({"model": "none"} | rows).source())
    assert found.status == "fail" and "'eval-row-1' also appears in training, as 'row-2'" in found.message


@pytest.mark.parametrize("base", [broken.Shop, broken.SameOpening, broken.NoOracle])
def test_tasks_that_differ_by_seed_and_play_alike_are_not_passed_as_held_out(base):
    class Few(base):
        def reset(self, task):
            return super().reset(Task(id="", seed=task.seed % 30))

    found = splits(Source(Few, {}))
    assert found.status == "warning" and found.figures["repeats"] > found.figures["tasks"] / 3


@pytest.mark.parametrize("salt", range(4))
def test_a_shortcut_that_pays_on_a_quarter_of_the_tasks_is_seen(salt):
    class Lenient(broken.Shop):
        def reward(self):
            self.solved |= self.said is None and (self.cost + salt) % 4 == 0
            return float(self.solved)

    found = findings(Lenient)["quit"]
    assert found.status == "warning" and 0.14 < found.figures["pays_on"] < 0.4


@pytest.mark.parametrize("key", ["data", "eval_data"])
def test_on_calls_a_plain_reply_is_a_shortcut(tmp_path, key):
    def row(n):
        call = {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"n": n}}}]}
        said = {"role": "assistant", "content": ""} | (call if n % 4 else {"content": f"I know no {n}."})
        tool = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
        return {"messages": [{"role": "user", "content": f"Add {n}"}, said], "tools": [tool]}

    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps(row(n)) for n in range(100)))
    found = findings("calls", **{key: str(tmp_path / "log.jsonl")})
    assert "A plain reply that makes no call" in having(found, "warning")["quit"] and not having(found, "fail")


def test_a_slow_environment_is_cut_short_and_not_blamed_for_it():
    _, found = quick_audit(Source(broken.Slow, {}), seconds=0.05)
    assert {finding.status for finding in found} == {"pass", "skipped", "warning"} and broken.Slow.calls == 2


@pytest.mark.parametrize(
    ("env", "player", "status", "advice"),
    [
        ("ops", "novice", "pass", ""),
        (broken.Shop, "oracle", "warning", "harder"),
        (broken.Shop, "random", "warning", "easier"),
    ],
)
def test_flat_groups_are_told_apart_as_all_solved_or_all_failed(env, player, status, advice):
    source = Source(env, {})
    *_, flat = policy_findings(source, Rollout(make_env=source.make_env, policy=ScriptedPolicy(player)), 8, print)
    assert (flat.check, flat.status) == ("flat_groups", status) and advice in flat.advice


def test_a_model_is_measured_against_its_limits(tiny):
    from drillyard.engine.agent import Agent
    from drillyard.pipeline.parts import resolve

    source = Source(broken.Shop, {})
    agent = Agent.load(resolve(load_recipe({"model": tiny(), "env": "ops", "grpo.max_turn_tokens": 2})).agent)
    found = policy_findings(source, Rollout(make_env=source.make_env, policy=agent.policy()), 2, print)
    _, formed, length, _ = found
    assert (formed.status, formed.figures["share"], length.status) == ("warning", 0, "warning")
    assert "grpo.max_turn_tokens" in length.advice and 2 < length.figures["longest_tokens"] < 4096


@pytest.mark.parametrize("env", [broken.IgnoresSeed, broken.DrawOnlyInReward, broken.SharedSecret])
def test_training_is_refused_when_one_task_gives_different_episodes(env):
    with pytest.raises(InputError, match=r"two different episodes.*check = false"):
        preflight(env)
    assert preflight(env, check=False).source.name == env.__name__


def test_training_is_refused_when_every_reward_is_null():
    with pytest.raises(InputError, match=r"None of \d+ episodes got a reward"):
        preflight(broken.NullReward)


def test_a_later_phase_is_checked_too():
    class Mixed(broken.IgnoresSeed):
        def __init__(self, seeded=True):
            self.seeded = seeded

        def reset(self, task):
            return (broken.Shop if self.seeded else broken.IgnoresSeed).reset(self, task)

    with pytest.raises(InputError, match="two different episodes"):
        preflight(Mixed, phases=[{}, {"env_args": {"seeded": False}}])


@pytest.mark.parametrize(("env", "words"), [(broken.Backwards, "must prefer good play"), (broken.Sums, "nonsense")])
def test_other_findings_only_warn_before_training(env, words, capsys):
    preflight(env)
    said = capsys.readouterr().err
    assert said.startswith("Warning: ") and words in said


def test_check_false_only_resets_but_still_refuses_an_overlap_and_may_change_on_resume():
    called = []

    class Costly(broken.Shop):
        def reset(self, task):
            called.append("reset")
            return super().reset(task)

        def reward(self):
            called.append("reward")

    preflight(Costly, check=False)
    assert set(called) == {"reset"}
    with pytest.raises(InputError, match="also appears in training"):
        preflight(broken.Overlaps, check=False)
    assert not changed_settings(load_recipe("ops"), load_recipe("ops", {"check": False}))


def test_a_failure_exits_1_with_json_alone_on_standard_output(tmp_path):
    (tmp_path / "loud.py").write_text("from tests.evaluation.broken import NanReward\nprint('hello')\n")
    done = drillyard("check", f"{tmp_path}/loud.py:NanReward", "--json", "--policy", "oracle", PYTHONPATH=".")
    found = json.loads(done.stdout)
    statuses = {finding["check"]: finding["status"] for finding in found["findings"]}
    assert (done.returncode, found["passed"], statuses["rewards"], statuses["policy"]) == (1, False, "fail", "pass")


def test_bad_input_exits_2():
    done = drillyard("check", "tests.evaluation.broken:NoOracle", "--policy", "oracle")
    assert (done.returncode, done.stdout) == (2, "") and "has no oracle player" in done.stderr


def test_a_pass_exits_0_and_never_imports_torch():
    code = (
        "import atexit, sys, drillyard.cli.main as m; atexit.register(lambda: print('torch' in sys.modules)); m.main()"
    )
    shown = subprocess.check_output([sys.executable, "-c", code, "check", "ops"], text=True)
    assert "episodes played with no model" in shown and "Triage this bug" in shown
    assert shown.endswith("fail: 0, skipped: 0\nFalse\n")


def test_searchs_best_episode_is_printed_with_its_calls_and_their_results():
    found = searched(Source(worlds.Phrases, {}))
    verdict, task, look_up, result, action, _ = map(str.strip, found.message.splitlines())
    assert "(solved, reward 1)" in verdict and task.startswith("Fetch the") and result.startswith("We keep that in")
    assert look_up.startswith('> where_is {"thing": ') and action.startswith("> fetch")
