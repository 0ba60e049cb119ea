"""A user's own loop over the OpenAI API, as an environment."""

import pytest
from openai import AsyncOpenAI, OpenAI

import drillyard
from drillyard.core.episode import Group, Outcome, Reply
from drillyard.core.errors import InputError
from drillyard.interop.sources import Source
from drillyard.runs.folder import RunFolder
from drillyard.training.samples import sample_of, samples_by_group
from drillyard.training.settings import GrpoSettings
from tests.cli.kit import ROOT
from tests.engine.chat.kit import load, user
from tests.interop.openenv.kit import play
from tests.interop.trl.kit import call, played

PORTER = f"{ROOT}/examples/agent.py:porter"


async def summarising(task, base_url, rounds=3):
    """Its second request extends the first, and its third starts afresh."""
    client, messages, said = AsyncOpenAI(base_url=base_url, api_key="-"), [user(f"Go {task.seed}")], ""
    for turn in range(rounds):
        stream = await client.chat.completions.create(model="any", messages=messages, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        said += text
        messages = [user("Anew")] if turn == 1 else [*messages, {"role": "assistant", "content": text}, user("More")]
    return sum("a" <= letter <= "z" for letter in said) / max(len(said), 1)


def test_calls_that_extend_a_history_continue_its_tokens_exactly():
    source = Source(PORTER, {})
    guest = played(source, "Hm").opening[0]["content"].split()[-1][:-1]
    finding = call("find_room", f'{{"guest":   "{guest}"}}')  # Spaces that a second rendering would lose.
    room = played(source, finding, "Hm").turns[0].results[0]["content"]
    episode = played(source, finding, call("deliver", f'{{"room": {room}}}'))
    assert episode.score.solved and episode.score.reward == 1 and len(episode.branches()) == 1
    assert finding in load("qwen3")[1].decode(sample_of(episode).tokens)


def test_a_rewritten_history_starts_a_branch_with_the_same_advantage():
    episodes = tuple(played(Source(summarising, {}), *turns) for turns in ("abc", "ABC"))
    (items,) = samples_by_group([Group(task=episodes[0].task, episodes=episodes)], GrpoSettings(credit="episode"))
    texts = [load("qwen3")[1].decode(item.sample.tokens) for item in items]
    assert ["More" in text for text in texts] == ["Anew" not in text for text in texts] == [True, False] * 2
    assert [item.sample.advantages[0] > 0 for item in items] == [True, True, False, False]


def test_an_agent_that_runs_out_of_turns_is_let_finish_and_scored():
    (episode,) = play(summarising, Reply(text="ab"), rounds=5)
    assert (episode.outcome, episode.score.reward) == (Outcome.OUT_OF_TURNS, 1)


def test_an_agents_failure_is_excluded_and_a_wrong_signature_refused():
    def broken(task, base_url):
        OpenAI(base_url=base_url, api_key="-").chat.completions.create(model="any", messages=[user("Go")])
        raise OSError("no disk")

    assert "no disk" in play(broken, Reply(text="a"))[0].error
    assert "without calling the model" in play(lambda task, base_url: 1, Reply())[0].error
    with pytest.raises(InputError, match=r"must take \(task, base_url\)"):
        Source(lambda task: 1, {})


@pytest.mark.slow
def test_a_model_learns_inside_an_agent(tiny, tmp_path):
    grpo = {"steps": 12, "tasks_per_step": 2, "max_turn_tokens": 4, "learning_rate": 0.02}
    settings = {"grpo": grpo, "eval": {"episodes": 24}, "env_args": {"rounds": 1}, "check": False}
    run = RunFolder(drillyard.train(model=tiny(), env=summarising, out=tmp_path, **settings).folder)
    assert run.stages()[-1]["gain"]["reward"]["low"] > 0 and max(row["logprob_gap"] for row in run.metrics()) < 1e-4
