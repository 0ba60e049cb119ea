"""A user's own loop over the OpenAI API, as an environment."""

from contextlib import suppress
from functools import partial

import pytest
from openai import AsyncOpenAI, BadRequestError, OpenAI

import drillyard
from drillyard.core.episode import Group, Outcome, Reply
from drillyard.core.errors import InputError
from drillyard.interop.openai.agent import reusable_url
from drillyard.interop.sources import Source
from drillyard.pipeline.policies import rollout_for
from drillyard.report.terminal import Terminal
from drillyard.runs.folder import RunFolder
from drillyard.training.samples import sample_of, samples_by_group
from drillyard.training.settings import GrpoSettings
from tests.cli.kit import ROOT
from tests.engine.chat.kit import TOOLS, load, user
from tests.interop.openai.standin import StandIn, says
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


def test_a_reusable_url_leads_to_the_episode_that_has_it_now():
    urls = []

    def borrowing(task, base_url):
        with reusable_url(base_url) as url:
            urls.append(url)
            return asking(task, url, returns=task.seed)

    rounds = [play(borrowing, Reply(text="a"), Reply(text="b"), seeds=seeds) for seeds in ((1, 2), (3, 4))]
    assert [episode.score.reward for episodes in rounds for episode in episodes] == [1, 2, 3, 4] and len({*urls}) <= 2


def asking(task, base_url, returns=1, **keys):
    """Two requests with these keys, of which the second extends the first."""
    client, messages = OpenAI(base_url=base_url, api_key="-"), [user("Go")]
    for _ in range(2):
        answer = client.chat.completions.create(model="any", messages=messages, **keys)
        messages += [answer.choices[0].message, user("More")]
    return returns


@pytest.mark.parametrize("solved", [float("nan"), "False", None, 0.5, [False]])
def test_a_solved_that_is_not_true_or_false_earns_no_reward(solved):
    (episode,) = play(asking, Reply(text="a"), Reply(text="b"), returns={"solved": solved})
    assert episode.score is None and "not true or false" in episode.error


@pytest.mark.parametrize(("asked", "outcome"), [(8, Outcome.FINISHED), (50, Outcome.OUT_OF_TOKENS)])
def test_an_episode_is_out_of_tokens_only_by_the_recipes_limit(asked, outcome):
    episode = played(Source(asking, {"max_tokens": asked}), "x" * 99, "y" * 99, turn_tokens=24)
    assert [len(turn.sampled_tokens) for turn in episode.turns] == [min(asked, 24)] * 2
    assert (episode.outcome, len(episode.branches())) == (outcome, 1)


def test_a_refused_request_leaves_no_trace_and_an_episode_with_no_other_is_excluded():
    def retrying(task, base_url, texts):
        for text in texts:
            with suppress(BadRequestError):
                OpenAI(base_url=base_url, api_key="-").chat.completions.create(model="any", messages=[user(text)])
        return 1

    long = "x" * 99_999
    episode = played(Source(retrying, {"texts": [long, "A", long, "B", long]}), "a", "b", episode_tokens=99)
    assert [[m["content"] for m in branch.messages()][:2] for branch in episode.branches()] == [["A", "a"], ["B", "b"]]
    assert episode.score.reward == 1 and len(episode.messages()) == 4
    excluded = played(Source(retrying, {"texts": [long]}), episode_tokens=99)
    assert (excluded.outcome, excluded.score) == (Outcome.PROMPT_TOO_LONG, None)


def test_an_agents_keys_are_passed_on_to_an_endpoint_that_plays():
    server, keys = StandIn(), {"max_tokens": 5, "stop": ["!"], "tools": TOOLS, "tool_choice": "required"}
    server.script = [says(text="a")]
    source = Source(asking, keys)
    rollout_for(server.url, source, Terminal()).episodes([(source.tasks("train")[0], 0)])
    server.stop()
    assert [keys.items() <= request.items() for request in server.requests] == [True, True]


def test_the_trainer_scores_what_was_sampled_whatever_the_requests_ask(tiny, tmp_path):
    def varied(task, base_url):
        create = partial(OpenAI(base_url=base_url, api_key="-").chat.completions.create, model="any", tools=TOOLS)
        first = create(messages=[user("Go")], top_p=0.5, max_tokens=3, temperature=0, seed=1).choices[0].message
        messages = [user("Go"), first, user("More")]
        create(messages=messages, tool_choice={"type": "function", "function": {"name": "finish"}})
        create(messages=messages, stop=list("aeiou"), n=2, max_tokens=20)
        create(messages=messages, tools=[{"type": "function", "function": {"name": "a", "strict": True}}], max_tokens=9)
        return sum(map(ord, first.content)) % 7

    grpo = {"steps": 1, "tasks_per_step": 1, "group_size": 3, "max_turn_tokens": 64, "grammar": False}
    with pytest.warns(UserWarning, match="set a temperature"):
        run = drillyard.train(
            model=tiny(), env=varied, warmup={"steps": 0}, out=tmp_path, grpo=grpo, eval={"episodes": 0}, check=False
        )
    (row,) = RunFolder(run.folder).metrics()
    assert row["logprob_gap"] < 1e-4 and row["errors"] == 0 and row["grad_norm"] > 0


@pytest.mark.slow
def test_a_model_learns_inside_an_agent(tiny, tmp_path):
    grpo = {"steps": 12, "tasks_per_step": 2, "max_turn_tokens": 4, "learning_rate": 0.02}
    settings = {"grpo": grpo, "eval": {"episodes": 24}, "env_args": {"rounds": 1}, "check": False}
    run = RunFolder(
        drillyard.train(model=tiny(), env=summarising, warmup={"steps": 0}, out=tmp_path, **settings).folder
    )
    assert run.stages()[-1]["gain"]["reward"]["low"] > 0 and max(row["logprob_gap"] for row in run.metrics()) < 1e-4
