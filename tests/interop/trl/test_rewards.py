import asyncio
import sqlite3
import threading
import time
from functools import partial

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from drillyard.core.errors import InputError
from drillyard.interop.trl.env import TrlEnv
from drillyard.interop.trl.rewards import CallLock
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.records import episode_metrics, record_of
from tests.interop.trl.kit import Lock, length, played, source_of

CHAT = [{"role": "user", "content": "2 + 2?"}]


def scored_by(*functions, prompt="2 + 2?", **keys):
    rows = [{"prompt": prompt, "answer": 4, "completion": "four"}]
    return source_of(train_dataset=rows, reward_funcs=list(functions), eval={"episodes": 0}, **keys)


def at_random(source, groups=1, size=1, **options):
    rollout = Rollout(make_env=source.make_env, policy=ScriptedPolicy("random"), **options)
    return [e for group in rollout.groups(source.tasks("train")[:1] * groups, size, 0) for e in group.episodes]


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

    assert [episode.score.reward for episode in at_random(scored_by(careless), groups=8)] == [1] * 8


@pytest.mark.parametrize("concurrency", [1, 3, 64])
def test_a_function_gets_the_whole_group_and_what_it_logs_reaches_the_metrics(concurrency):
    def first_in_the_alphabet(completions, log_metric, log_extra):
        log_metric("size", len(completions))
        log_extra("text", completions)
        return [text == min(completions) for text in completions]

    episodes = at_random(scored_by(first_in_the_alphabet), groups=2, size=4, concurrency=concurrency)
    for group in (episodes[:4], episodes[4:]):
        assert [e.score.reward for e in sorted(group, key=lambda e: e.turns[0].reply.text)] == [1, 0, 0, 0]
    assert episode_metrics(episodes)["logged"] == {"size": 4}
    assert record_of(episodes[5])["logged"]["text"] == episodes[5].turns[0].reply.text


@pytest.mark.parametrize(("concurrency", "sizes"), [(64, [4] * 4), (3, [3, 3, 3, 1])])
def test_a_groups_environments_are_open_while_it_is_graded_as_far_as_concurrency_allows(concurrency, sizes):
    def still_open(environments):
        return [sum(not each.closed for each in environments)] * len(environments)

    source = source_of(env=Lock, reward_funcs=[still_open])
    assert [episode.score.reward for episode in at_random(source, size=4, concurrency=concurrency)] == sizes


def test_a_function_written_for_one_episode_gets_one_at_a_time():
    with pytest.warns(UserWarning, match="one episode at a time"):
        assert [e.score.reward for e in at_random(scored_by(lambda completions: [len(completions)]), size=3)] == [1] * 3


def test_an_environment_that_is_tied_to_its_thread_is_graded_there():
    class Tied(Lock):
        def reset(self, seed, **row):
            self.database = sqlite3.connect(":memory:")
            return super().reset(seed)

    def asked(environments, log_metric):
        log_metric(name="asked", value=1)
        return [each.database.execute("select 7").fetchone()[0] for each in environments]

    with pytest.warns(UserWarning, match="one episode at a time"):
        assert [e.score.reward for e in at_random(source_of(env=Tied, reward_funcs=[asked]), size=3)] == [7] * 3


def test_a_completion_that_hangs_a_function_costs_only_its_own_episode(monkeypatch):
    async def stuck(completions):
        return [await asyncio.sleep(3 * (text == bad), 1) for text in completions]

    bad = at_random(scored_by(length), size=3)[1].turns[0].reply.text
    monkeypatch.setattr(TrlEnv, "timeout", 0.7)
    with pytest.warns(UserWarning, match="one at a time"):
        assert [e.score and e.score.reward for e in at_random(scored_by(stuck), size=3)] == [1, None, 1]


def test_a_completion_that_breaks_a_function_is_excluded_and_the_rest_are_still_compared():
    bad = at_random(scored_by(length), size=4)[1].turns[0].reply.text
    episodes = at_random(scored_by(lambda completions: [len(completions) / (c != bad) for c in completions]), size=4)
    assert [episode.score and episode.score.reward for episode in episodes] == [3, None, 3, 3]


@pytest.mark.parametrize("prompt", ["2 + 2?", CHAT])
def test_a_reward_model_is_given_by_name(tiny, tmp_path, prompt):
    with pytest.raises(InputError, match="sequence classifier with one output"):
        scored_by(tiny())
    model = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    for part in (model, tokenizer := AutoTokenizer.from_pretrained(tiny())):
        part.save_pretrained(tmp_path / "critic")
    chat = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": "4"}], tokenize=False)
    tokens = tokenizer(chat if prompt == CHAT else "2 + 2?4", add_special_tokens=False, return_tensors="pt")
    score = played(scored_by(str(tmp_path / "critic"), prompt=prompt), "4").score
    assert score.parts == {"critic": pytest.approx(model(**tokens).logits.item())}


def test_the_time_limit_starts_when_a_functions_turn_comes(monkeypatch):
    def errors(seconds, size):
        source = scored_by(lambda completions: [time.sleep(seconds) or 1])
        return [episode.error for episode in at_random(source, groups=size)]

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
        ("./reward-model", "is not a function"),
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
