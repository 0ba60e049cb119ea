import asyncio
import math
import threading

import pytest

from drillyard import Task, tool
from drillyard.core.episode import Outcome
from drillyard.engine.chat.format import ChatFormat
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.samples import sample_of
from tests.engine.chat.kit import load, tokenizer_for
from tests.scripted import TASK, play, scripted_rollout
from tests.toys import Guess, Letters

END = "<|im_end|>"
SECRET = 3  # Guess's, for TASK.


@pytest.fixture
def smol():
    """With the template of a model that was trained on compact calls."""
    return tokenizer_for(load("smollm2:compact")[0].template)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def trained(episode):
    sample = sample_of(episode)
    return [sample.tokens[target] for target in sample.targets]


def test_the_sampled_ids_are_trained_even_where_the_tokenizer_would_merge_them(qwen3):
    letters = [qwen3.convert_tokens_to_ids(letter) for letter in "crane"]
    assert len(qwen3.encode("crane")) < 5
    first = letters + qwen3.encode(call("echo", '{"text": "x"}') + END)
    rollout = scripted_rollout(Guess, qwen3, [first, call("answer", '{"digit": 3}') + END])
    episode = play(rollout)
    assert trained(episode)[: len(first)] == first
    prompt, second = rollout.policy.sampler.seen
    assert second[: len(prompt) + len(first)] == prompt + first


def test_tool_results_carry_no_loss(smol):
    class Wordy(Letters):
        def reply(self, text):
            return "r" * 50 if text == "abcd" else None

    episode = play(scripted_rollout(Wordy, smol, ["abcd" + END, "ef" + END]))
    assert len(episode.turns[1].context_tokens) > 50
    assert len(trained(episode)) == 8
    assert smol.decode(trained(episode)) == f"abcd{END}ef{END}"


def test_each_token_is_trained_in_the_context_it_was_sampled_in(qwen3):
    calls = [call("echo", '{"text": "a"}'), call("echo", '{"text": "b"}'), call("answer", '{"digit": 3}')]
    rollout = scripted_rollout(Guess, qwen3, [f"<think>\nstep {n}\n</think>\n\n{c}{END}" for n, c in enumerate(calls)])
    episode = play(rollout)
    sample, start = sample_of(episode), 0
    for context, turn in zip(rollout.policy.sampler.seen, episode.turns, strict=True):
        assert list(sample.tokens[: sample.targets[start]]) == context
        start += len(turn.sampled_tokens)
    text = qwen3.decode(sample.tokens)
    assert all(f"step {n}" in text for n in range(3))
    assert text.count(f"</tool_call>{END}\n<|im_start|>user\n<tool_response>") == 2


def test_template_arguments_come_from_the_recipe_or_the_task(qwen3):
    def prompt(task, **defaults):
        chat = ChatFormat(qwen3, template_kwargs=defaults)
        return qwen3.decode(play(scripted_rollout(Letters, qwen3, [END], chat=chat), task).turns[0].context_tokens)

    thinking = Task(id="t", data={"chat_template_kwargs": {"enable_thinking": True}})
    assert prompt(TASK, enable_thinking=False).endswith("</think>\n\n")
    assert prompt(thinking, enable_thinking=False).endswith("assistant\n")


@pytest.mark.parametrize("end", [END, "</s>"])
def test_either_end_of_turn_id_ends_a_turn_and_is_trained(smol, end):
    episode = play(scripted_rollout(Guess, smol, [f'echo(text="a"){end}', f"answer(digit=3){end}"]))
    assert episode.outcome == Outcome.FINISHED
    assert trained(episode).count(smol.convert_tokens_to_ids(end)) == 2


@pytest.mark.parametrize(
    "body",
    ["{}", "[]", '{"name": "answer", "argu', '{"name": "answer", "arguments": {}}']
    + [f'{{"name": "{name}", "arguments": {{"digit": "x"}}}}' for name in ("answer", "fly", "reset")],
)
def test_a_bad_call_spends_a_turn_and_runs_nothing(body):
    tokenizer = load("qwen2_5")[1]
    episode = play(scripted_rollout(Guess, tokenizer, [f"<tool_call>\n{body}\n</tool_call>{END}"], max_turns=1))
    (turn,) = episode.turns
    assert (episode.outcome, episode.score.reward, turn.well_formed) == (Outcome.OUT_OF_TURNS, 0.0, False)
    assert turn.results[0]["content"].startswith("Error: ") and len(turn.results[0]["content"]) < 120


def test_whole_calls_run_and_the_cut_one_does_not(smol):
    text = 'echo(text="a")\n' * 40 + "answer(digit=3)" + END
    episode = play(scripted_rollout(Guess, smol, [text], turn_tokens=15 * 40 + len("answer(digit=3")))
    assert [message["content"] for message in episode.turns[0].results[:40]] == ["a"] * 40
    assert (episode.outcome, episode.score.solved) == (Outcome.OUT_OF_TOKENS, False)


@pytest.mark.parametrize("between", ["\n", END])
def test_the_first_final_answer_ends_the_episode(smol, between):
    script = [text + END for text in f"answer(digit={SECRET}){between}answer(digit=9)".split(END)]
    episode = play(scripted_rollout(Guess, smol, script))
    assert (len(episode.turns), len(episode.turns[0].results), episode.score.solved) == (1, 1, True)


def test_an_answer_on_the_last_turn_is_scored(smol):
    script = [f'echo(text="a"){END}'] * 2 + [f"answer(digit={SECRET}){END}"]
    episode = play(scripted_rollout(Guess, smol, script))
    assert (episode.outcome, episode.score.reward) == (Outcome.FINISHED, 1.1)


def test_results_reach_their_own_episodes_when_one_ends_early(smol):
    class Dealer(Guess):
        def reset(self, task):
            self.card = task.id
            return "Draw."

        @tool
        async def draw(self) -> str:
            await asyncio.sleep({"A": 0.03, "C": 0.02}.get(self.card, 0))
            self.done = self.card == "B"
            return f"[{self.card}]"

    def script(request):
        _, drew, rest = smol.decode(request.tokens).rpartition("[")
        return f'echo(text="{rest[0]}"){END}' if drew and rest[1] == "]" else f"draw(){END}"

    episodes = scripted_rollout(Dealer, smol, script, max_turns=2).episodes([(Task(id=card), 0) for card in "ABCD"])
    assert [[turn.results[0]["content"] for turn in e.turns[1:]] for e in episodes] == [["A"], [], ["C"], ["D"]]


@pytest.mark.parametrize("verdict", [None, math.nan, math.inf, "high", {"part": None}, ZeroDivisionError()])
def test_a_missing_reward_is_excluded_and_never_zero(verdict):
    class Unsure(Letters):
        def reward(self):
            if isinstance(verdict, Exception):
                raise verdict
            return verdict

    episode = play(Rollout(make_env=Unsure, policy=ScriptedPolicy("oracle")))
    assert (episode.outcome, episode.score) == (Outcome.ENV_ERROR, None)
    assert episode.error


def test_a_group_shares_its_task_and_plays_concurrently():
    together = threading.Barrier(6, timeout=20)

    class Meeting(Guess):
        def reset(self, task):
            together.wait()
            return super().reset(task)

    tasks = [Task(id="a", seed=1), Task(id="b", seed=2)]
    groups = Rollout(make_env=Meeting, policy=ScriptedPolicy("oracle")).groups(tasks, 3, seed=0)
    assert [[episode.task for episode in group.episodes] for group in groups] == [[task] * 3 for task in tasks]
    assert all(episode.score.solved for group in groups for episode in group.episodes)


def test_token_limits_end_an_episode_or_skip_its_prompt(smol):
    script = [f'echo(text="{"a" * 50}"){END}'] * 3
    prompt = len(play(scripted_rollout(Guess, smol, script)).turns[0].context_tokens)
    short = play(scripted_rollout(Guess, smol, script, episode_tokens=prompt + 70))
    assert (short.outcome, len(short.turns), short.score.reward) == (Outcome.OUT_OF_TOKENS, 1, 0.0)
    skipped = play(scripted_rollout(Guess, smol, script, episode_tokens=prompt))
    assert (skipped.outcome, skipped.score) == (Outcome.PROMPT_TOO_LONG, None)
    assert "max_episode_tokens" in skipped.error


def test_a_samplers_failure_is_raised_and_every_environment_is_closed(smol):
    opened, closed = [], []

    class Tidy(Guess):
        def reset(self, task):
            opened.append(self)
            return "Go."

        def close(self):
            closed.append(self)

    def script(request):
        raise MemoryError

    with pytest.raises(MemoryError):
        scripted_rollout(Tidy, smol, script).groups([TASK], 4, seed=0)
    assert opened and set(opened) <= set(closed)


def test_episodes_can_be_played_from_inside_an_event_loop():
    async def notebook_cell():
        return play(Rollout(make_env=Guess, policy=ScriptedPolicy("oracle")))

    assert asyncio.run(notebook_cell()).score.solved
