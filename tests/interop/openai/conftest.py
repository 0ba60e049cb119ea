"""The two sides of the one request path: `drillyard host`, and the URL that a function agent is given in training."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import openai
import pytest

from drillyard.engine.samplers.base import Sampling
from drillyard.interop.openai.server import create_app
from drillyard.interop.openenv.server.app import create_server
from drillyard.interop.sources import Source
from drillyard.pipeline.host import Hosted
from drillyard.pipeline.policies import agent_for
from drillyard.report.terminal import Terminal
from drillyard.rollout.loop import Rollout
from tests.engine.chat.kit import load
from tests.interop.openenv.kit import Host
from tests.scripted import play, scripted_rollout


@pytest.fixture(scope="module")
def _host():
    """One server for a module's tests, each of which gives it a model."""
    with Host(create_server(create_app("drillyard", lambda *asked: server.model.answer(*asked)))) as server:
        yield server


@contextmanager
def _episode(policy):
    """The test is the agent: its episode lasts as long as this block."""
    url, ended = Future(), threading.Event()

    def agent(task, base_url):
        url.set_result(base_url)
        return float(ended.wait(60))

    with ThreadPoolExecutor(1) as pool:
        played = pool.submit(play, Rollout(make_env=Source(agent, {}).make_env, policy=policy, max_turns=500))
        try:
            yield url.result(30)
        finally:
            ended.set()
        played.result()  # No request may end the run.


@pytest.fixture(params=["host", "training"])
def connect(request):
    """`connect(policy)` is an OpenAI client of that model."""
    with ExitStack() as stack:

        def connect(policy):
            if request.param == "host":
                server = request.getfixturevalue("_host")
                server.model, url = Hosted(policy), f"{server.url}/v1"
            else:
                url = stack.enter_context(_episode(policy))
            return stack.enter_context(openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=60))

        yield connect


def scripted(*turns, template="qwen3", end="<|im_end|>", **limits):
    """A model that writes `turns`, and then the last again. Its tokens are bytes."""
    left = list(turns)

    def write(_):
        return (left.pop(0) if left[1:] else left[0]) + end

    chat, tokenizer = load(template)
    return scripted_rollout(None, tokenizer, write, chat=chat, **{"episode_tokens": 4096} | limits).policy


@pytest.fixture(scope="session")
def random_model(tiny):
    """It writes noise, unless a grammar holds it."""
    policy = agent_for(str(tiny()), Terminal())[0].policy()
    return replace(policy, sampling=Sampling(), max_turn_tokens=120)
