"""Stock agents of other libraries, which are given nothing of ours but a URL."""

import asyncio
import inspect
import json
import re
from itertools import count

import pytest

import drillyard
from drillyard import Task
from drillyard.interop.named import load_named
from drillyard.interop.sources import Source
from drillyard.pipeline.host import Hosted
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder
from tests.cli.kit import ROOT
from tests.engine.chat.kit import load
from tests.interop.trl.kit import call
from tests.scripted import play, scripted_rollout
from tests.tiny import save_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(params=["agents_sdk", "langchain", "pydantic_ai", "smolagents"])
def library(request, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return request.param


@pytest.fixture
def cashier(library):
    example = load_named(f"{ROOT}/examples/frameworks/with_{library}.py:cashier", library)
    return (lambda task, url: asyncio.run(example(task, url))) if inspect.iscoroutinefunction(example) else example


def knowing(library):
    """A model that reads the fruit and then its price from its prompt, and charges that."""
    tokenizer, turns = load("qwen3")[1], count()

    def write(request):
        text = tokenizer.decode(request.tokens)
        match next(turns):
            case 0:
                said = call("price_of", json.dumps({"fruit": re.search(r"buys (\w+)", text)[1]}))
            case 1:
                said = call("charge", json.dumps({"cents": int(re.findall(r"\n(\d{3})\b", text)[-1])}))
            case _:
                said = call("final_answer", '{"answer": "Done"}') if library == "smolagents" else "Done"
        return f"{said}<|im_end|>"

    return tokenizer, write


def test_a_model_that_knows_the_way_solves_the_task_in_training_and_when_hosted(library, cashier, _host):
    task = Task(id="a", seed=1)
    episode = play(scripted_rollout(Source(cashier, {}).make_env, *knowing(library), episode_tokens=9000), task)
    assert episode.error is None and episode.score.solved and len(episode.turns) == 3
    assert len(episode.branches()) == (3 if library == "smolagents" else 1)  # It writes past calls out again as text.
    _host.model = Hosted(scripted_rollout(None, *knowing(library), episode_tokens=9000).policy)
    assert cashier(task, f"{_host.url}/v1") == {"solved": True}


@pytest.mark.parametrize("said", [call("fly"), call("charge", '{"cents": "no"}')])
def test_a_model_that_does_not_is_scored(cashier, said):
    rollout = scripted_rollout(
        Source(cashier, {}).make_env, load("qwen3")[1], lambda _: f"{said}<|im_end|>", episode_tokens=9000, max_turns=3
    )
    episode = play(rollout, Task(id="a"))
    assert episode.error is None and episode.score.reward == 0


def test_it_takes_a_training_step_and_then_talks_to_the_trained_model(cashier, tmp_path, _host):
    numbers, answered = count(), []

    def varied(task, base_url):  # A random model solves nothing, and equal rewards teach nothing.
        return cashier(task, base_url) | {"luck": next(numbers)}

    grpo = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4, "max_episode_tokens": 8000}
    keys = {"warmup": {"steps": 0}, "grpo": grpo | {"max_turns": 1}, "eval": {"episodes": 0}, "check": False}
    model = save_tiny(tmp_path / "model", max_position_embeddings=8192)
    run = RunFolder(drillyard.train(model=model, env=varied, out=tmp_path / "run", **keys).folder)
    (row,) = run.metrics()
    assert row["logprob_gap"] < 1e-4 and row["errors"] == 0 and row["grad_norm"] > 0

    class Counted(Hosted):
        async def answer(self, *asked):
            answered.append(await super().answer(*asked))
            return answered[-1]

    _host.model = Counted(trained_agent(run).policy())
    assert cashier(Task(id="a"), f"{_host.url}/v1") == {"solved": False} and answered[0].sampled_tokens
