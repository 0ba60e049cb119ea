"""openenv's own clients and validator, against the built-ins."""

import json
import re
from contextlib import contextmanager
from itertools import pairwise

import pytest
from openenv.cli.__main__ import app as openenv
from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient
from typer.testing import CliRunner

from drillyard.envs.base import tools_of
from drillyard.envs.code.fences import python_blocks
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.cli.kit import ROOT
from tests.interop.openenv.kit import SELF_CONTAINED, call, serve

SEED = 7


@pytest.fixture(scope="module")
def hosts():
    running = {}
    yield lambda env: running.get(env) or running.setdefault(env, serve(env))
    for host in running.values():
        host.stop()


@contextmanager
def client(host):
    with GenericEnvClient(base_url=host.url).sync() as connected:
        yield connected


def oracle(env):
    """The in-process oracle's replies to the task that `SEED` picks, and its reward."""
    source = Source(env, {})
    (played,) = Rollout(make_env=source.make_env, policy=ScriptedPolicy("oracle")).episodes(
        [(source.tasks("train")[SEED], 0)]
    )
    return [turn.reply for turn in played.turns], played.score.reward


def calls(replies):
    return [made for reply in replies for made in reply.calls]


def won(steps, reward):
    *earlier, last = steps
    return not any(each.done for each in earlier) and last.done and last.observation["solved"] and last.reward == reward


@pytest.mark.parametrize("env", SELF_CONTAINED)
def test_openenv_validate_passes(hosts, env):
    outcome = CliRunner().invoke(openenv, ["validate", "--url", hosts(env).url, "--json"])
    assert outcome.exit_code == 0 and json.loads(outcome.stdout)["passed"], outcome.output


@pytest.mark.parametrize("env", SELF_CONTAINED)
def test_every_built_in_lists_and_calls_tools(hosts, env):
    with client(hosts(env)) as connected:
        connected.reset(seed=SEED)
        tools = connected.step({"type": "list_tools"}).observation["tools"]
        assert [tool["name"] for tool in tools] == list(tools_of(Source(env, {}).probe))
        made = call(tools[0]["name"], **dict.fromkeys(tools[0]["input_schema"].get("required", ()), "x"))
        seen = connected.step(made).observation
        assert seen["result"] and seen["error"] is None
        assert connected.state().keys() == {"episode_id", "step_count", "done"}


def test_ops(hosts):
    replies, reward = oracle("ops")
    actions = [{"action_type": f"meta.{made.name}", "args": made.arguments} for made in calls(replies)]
    assert (actions[0]["action_type"], actions[-1]["action_type"]) == ("meta.read_runbook", "meta.finish")
    with client(hosts("ops")) as connected:
        opening = connected.reset(seed=SEED).observation
        assert opening["task_brief"] == opening["opening"][-1]["content"]
        assert won([connected.step(action) for action in actions], reward)


def test_sql(hosts):
    replies, reward = oracle("sql")
    with client(hosts("sql")) as connected:
        opening = connected.reset(seed=SEED).observation
        title, *tables = opening["schema_info"].splitlines()
        assert opening["question"] and not title.startswith("-") and all(line.startswith("- ") for line in tables)
        steps = [connected.step({"action_type": "SAMPLE", "argument": tables[0][2:]})]
        for made in calls(replies):
            (value,) = made.arguments.values()
            text = value if isinstance(value, str) else json.dumps(value)
            steps.append(connected.step({"action_type": made.name.upper(), "argument": text}))
        assert {each.observation["tool_name"] for each in steps} == {"sample", "describe", "query", "answer"}
        assert not any(each.observation["result"].startswith("Error") for each in steps) and won(steps, reward)


def test_wordle(hosts):
    replies, reward = oracle("wordle")
    with client(hosts("wordle")) as connected:
        steps = [connected.reset(seed=SEED)]
        steps += [connected.step({"message": f"I try [{made.arguments['word']}]"}) for made in calls(replies)]
        texts = [each.observation["messages"][0]["content"] for each in steps]
        assert all(later.startswith(earlier) for earlier, later in pairwise(texts)) and won(steps, reward)
        assert len(re.findall(r"^[XYG]( [XYG]){4}$", texts[-1], re.MULTILINE)) == len(replies)
        connected.reset(seed=SEED)
        refused = connected.step({"message": "[zzzzz]"})
        assert "You attempted an invalid move" in refused.observation["messages"][0]["content"]


def test_code(hosts):
    (reply,), reward = oracle("code")
    with client(hosts("code")) as connected:
        opening = connected.reset(seed=SEED).observation
        assert "def " in opening["buggy_code"] and opening["error_log"] and opening["test_results"]
        fixes = ["def (", opening["buggy_code"], *python_blocks(reply.text)]
        steps = [connected.step({"proposed_fix": fix}) for fix in fixes]
        assert "SyntaxError" in steps[0].observation["error_log"] and won(steps, reward)


def test_openenvs_mcp_client_plays_too():
    with serve() as host, MCPToolClient(base_url=host.url).sync() as connected:
        connected.reset(seed=3)
        assert [tool.name for tool in connected.list_tools()] == ["add", "echo"]
        assert connected.call_tool("add", amount=2) == "3:2"


def test_the_manifest_passes_openenvs_static_checks():
    outcome = CliRunner().invoke(openenv, ["validate", str(ROOT), "--level", "static", "--skip-build"])
    assert outcome.exit_code == 0, outcome.output
