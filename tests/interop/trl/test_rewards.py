import asyncio
import threading
import time
from functools import partial

import numpy as np
import pytest

from drillyard.core.errors import InputError
from drillyard.interop.trl.env import TrlEnv
from drillyard.interop.trl.rewards import CallLock
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.interop.trl.kit import length, played, source_of

CHAT = [{"role": "user", "content": "2 + 2?"}]


def scored_by(*functions, prompt="2 + 2?", **keys):
    rows = [{"prompt": prompt, "answer": 4, "completion": "four"}]
    return source_of(train_dataset=rows, reward_funcs=list(functions), eval={"episodes": 0}, **keys)


@pytest.mark.parametrize(("prompt", "completion"), [("2 + 2?", "4"), (CHAT, [{"role": "assistant", "content": "4"}])])
def test_a_function_gets_what_trl_gives(prompt, completion):
    seen = {}

    def spy(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("name", 1.0)
        keywords["log_extra"]("name", ["value"])
        return [1]

    episode = played(scored_by(spy, prompt=prompt), "4")
    assert (list(episode.opening), episode.score.reward) == (CHAT, 1)
    assert (seen["prompts"], seen["completions"], seen["answer"]) == ([prompt], [completion], [4])
    others = {"completion_ids", "trainer_state", "log_metric", "log_extra"}
    assert set(seen) == {"prompts", "completions", "answer"} | others


def test_each_function_is_a_weighted_part_and_none_is_no_verdict():
    async def judged(completions, answer, bonus):
        await asyncio.sleep(0)
        return np.array([bonus * (text == str(right)) for text, right in zip(completions, answer, strict=True)])

    functions = length, partial(judged, bonus=3), lambda **_: [None], lambda **_: [np.nan], length
    score = played(scored_by(*functions, reward_weights=[1, 0.5, 9, 9, -2]), "4").score
    assert (score.parts, score.reward) == ({"length": 1, "judged": 1.5, "length_2": -2}, 0.5)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda **_: [None], "every reward function returned None"),
        (lambda **_: 1 / 0, "<lambda> failed. ZeroDivisionError"),
        (lambda **_: 1.0, "must return a list"),
        (lambda **_: [1, 2], "must return a list"),
        (lambda **_: ["1"], "not a number"),
        (lambda **_: [np.inf], "not a finite number"),
    ],
)
def test_no_verdict_excludes_the_episode(function, cause):
    episode = played(scored_by(function), "4")
    assert episode.score is None and cause in episode.error


def test_a_function_cannot_change_the_row():
    source = scored_by(lambda prompts: [len(prompts[0].pop())], prompt=CHAT)
    assert played(source, "a").score == played(source, "b").score is not None


def test_sync_functions_never_overlap():
    inside = []

    def careless(completions):
        inside.append(1)
        time.sleep(0.005)
        return [len(inside) * inside.pop()]

    source = scored_by(careless)
    (group,) = Rollout(make_env=source.make_env, policy=ScriptedPolicy("random")).groups(source.tasks("train"), 8, 0)
    assert [episode.score.reward for episode in group.episodes] == [1] * 8


def test_the_time_limit_starts_when_a_functions_turn_comes(monkeypatch):
    def errors(seconds, size):
        source = scored_by(lambda completions: [time.sleep(seconds) or 1])
        rollout = Rollout(make_env=source.make_env, policy=ScriptedPolicy("random"))
        return [episode.error for episode in rollout.groups(source.tasks("train"), size, 0)[0].episodes]

    monkeypatch.setattr(TrlEnv, "timeout", 1.0)
    assert errors(0.1, 16) == [None] * 16
    assert "time limit of 1 s" in errors(3, 1)[0]


def test_a_function_that_hangs_does_not_hold_up_the_rest():
    lock, through = CallLock(patience=0.05), threading.Event()

    def second():
        with lock.held():
            through.set()

    with lock.held():
        threading.Thread(target=second, daemon=True).start()
        assert through.wait(10)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, answers: [0], "needs the argument 'answers'.*Did you mean 'answer'"),
        (lambda environments: [0], "needs the argument 'environments'"),
        ("org/reward-model", "is not a function"),
        ("tests.interop.trl.kit:lenght", "Did you mean 'length'"),
        ("none.py:length", "does not exist"),
    ],
)
def test_a_bad_function_is_refused_before_training(function, message):
    with pytest.raises(InputError, match=message):
        scored_by(function)


def test_a_function_sees_the_reasoning_and_the_sampled_tokens():
    seen, written = {}, "<think>\nTwo twos.\n</think>\n\n4"
    episode = played(scored_by(lambda **keywords: seen.update(keywords) or [1]), written)
    assert seen["completions"] == [written]
    assert seen["completion_ids"] == [list(episode.turns[0].sampled_tokens)] != [[]]
