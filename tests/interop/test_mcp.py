"""MCP servers as environments: the example, which is the official package's, and one that misbehaves."""

import gc
import json
import runpy
import sys
from pathlib import Path

import psutil
import pytest
import uvicorn
from starlette.responses import Response

import drillyard
from drillyard.core.episode import Reply
from drillyard.core.errors import InputError
from drillyard.core.images import digests_in
from drillyard.interop.sources import Source
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from drillyard.runs.folder import RunFolder
from tests.cli.kit import ROOT, free_port
from tests.interop.openai.standin import StandIn, says
from tests.interop.openenv.kit import Host, calling, eventually, play, results

EXAMPLE = ROOT / "examples/parcels/recipe.toml"
COMMAND = ["python", str(Path(__file__).with_name("mcp_server.py"))]
ROWS = [{"prompt": f"Task {number}"} for number in range(20)]


def length(completions):
    return [len(messages) for messages in completions]


def recipe(keys=(), **arguments):
    own = {"model": "m", "env": "mcp", "train_dataset": ROWS, "reward_funcs": length}
    return load_recipe(own | {"env_args": {"command": COMMAND} | arguments} | dict(keys))


def who(source):
    return json.loads(results(play(source, calling("who"))[0])[0])


@pytest.fixture(scope="module")
def example_over_http():
    """Its `token`, if set, is demanded."""
    app = runpy.run_path(str(EXAMPLE.with_name("server.py")))["server"].streamable_http_app()

    async def guarded(scope, receive, send):
        refused = scope["type"] == "http" and host.token and (b"authorization", host.token) not in scope["headers"]
        await (Response(status_code=401) if refused else app)(scope, receive, send)

    with Host(uvicorn.Server(uvicorn.Config(guarded, log_level="error", timeout_graceful_shutdown=1))) as host:
        host.token = None
        yield host


def example_at(host, **arguments):
    return load_recipe(EXAMPLE, {"env_args": {"command": [], "url": f"{host.url}/mcp"} | arguments}).source()


@pytest.mark.parametrize("isolate", [False, True])
def test_a_server_at_a_url_is_played_on_rows_and_graded_by_a_function(example_over_http, isolate):
    row = (source := example_at(example_over_http, isolate=isolate)).tasks("train")[5].data
    moves = calling("find_parcel", order=row["order"]), calling("locate", parcel=row["parcel"]), Reply(text=row["city"])
    right, wrong = play(source, *moves, seeds=(5, 6))
    assert [message["content"] for message in right.opening] == ["Reply with the city alone.", row["prompt"]]
    assert row["parcel"] in results(right)[0] and (right.score.solved, wrong.score.solved) == (True, False)
    assert not source.is_costly


def test_a_token_is_sent_once_it_is_paired_with_the_server(example_over_http, monkeypatch):
    monkeypatch.setattr(example_over_http, "token", b"Bearer secret")
    monkeypatch.setenv("MCP_TOKEN", "secret")
    with pytest.raises(InputError, match=f"DRILLYARD_KEYS={example_over_http.url}=MCP_TOKEN"):
        example_at(example_over_http)
    monkeypatch.setenv("DRILLYARD_KEYS", f"{example_over_http.url}=MCP_TOKEN")
    assert list(example_at(example_over_http).probe.tools) == ["find_parcel", "locate"]


def test_a_servers_url_in_place_of_an_environment_is_told_the_way(example_over_http):
    with pytest.raises(InputError, match='Name it in a recipe with env = "mcp"'):
        Source(f"{example_over_http.url}/mcp", {})


def test_results_are_read_and_the_models_mistakes_are_scored():
    calls = [calling(name) for name in ("media", "data", "complain", "refuse")]
    (episode,) = play(recipe().source(), *calls, calling("count", text=1), calling("count", text="\ud800"))
    media, *others, mistyped, unsendable = results(episode)
    assert len(digests_in(media)) == 1 and media.endswith("\nA note\n[audio]")
    assert others == ['{"é": 1}', "Error: No such thing", "Error: Not so"]
    assert "does not fit" in mistyped and "not valid JSON" in unsendable
    assert [turn.well_formed for turn in episode.turns] == [True] * 3 + [False] * 3 and episode.score.reward == 12


@pytest.mark.parametrize(
    ("tool", "why", "survives"), [("fail", "Not so", True), ("hang", "in 1 s", True), ("die", "Out of disk", False)]
)
def test_a_servers_failure_excludes_the_episode_and_only_a_lost_server_is_started_again(tool, why, survives):
    before = who(source := recipe(timeout=1 if tool == "hang" else 20).source())
    (episode,) = play(source, calling(tool))
    assert episode.score is None and why in episode.error and (who(source) == before) == survives


def test_episodes_share_a_server_unless_isolated_and_the_reward_may_ask_it():
    def counted(environments):
        return [int(environment.call("count", {})) for environment in environments]

    keys = {"reward_funcs": counted, "eval": {"episodes": 0}}
    episodes = play(recipe(keys, tools="who count", isolate=True).source(), calling("count"), seeds=(1, 2))
    assert [(episode.score.reward, len(episode.tools)) for episode in episodes] == [(2, 2)] * 2
    with pytest.raises(InputError, match=r"two different episodes.*env_args\.isolate"):
        check_inputs(recipe(keys, tools="count"))


def test_a_command_gets_only_the_variables_named_and_ends_with_its_episode(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("python").symlink_to(sys.executable)
    monkeypatch.setenv("GIVEN", "a")
    monkeypatch.setenv("KEPT", "b")
    pid, *seen = who(source := recipe(command=["./python", COMMAND[1]], variables="GIVEN", isolate=True).source())
    assert seen == [str(tmp_path / "python"), "a", None] and not psutil.pid_exists(pid) and source.is_costly


def test_a_shared_server_ends_once_nothing_uses_it():
    before = set(psutil.Process().children())
    source = recipe().source()
    (server,) = set(psutil.Process().children()) - before
    del source
    gc.collect()
    eventually(lambda: not server.is_running())


def test_a_judge_can_be_the_whole_reward():
    judge = StandIn()
    judge.script = [says(text='{"episode_1": 7}')]
    keys = {"reward_funcs": [], "judges": [{"name": "j", "model": judge.url, "rubric": "Good."}], "check": False}
    (episode,) = play(check_inputs(recipe(keys)).source, calling("complain"), Reply(text="Sorry"))
    judge.stop()
    assert episode.score.reward == 0.7 and "No such thing" in str(judge.requests)


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"train_dataset": None}, {}, "has only tools"),
        ({"reward_funcs": []}, {}, "has only tools"),
        ({"reward_funcs": lambda answer: 0}, {}, "needs the argument 'answer'"),
        ({}, {"command": []}, "either the server's `url` or the `command`"),
        ({}, {"isolated": True}, "Did you mean 'isolate'"),
        ({}, {"variables": ["NOT_SET_ANYWHERE"]}, "entry 1 of `variables`"),
        ({}, {"tools": ["cont"]}, "Did you mean 'count'"),
        ({}, {"command": "no-such-program"}, "no-such-program"),
        ({}, {"command": ["python", "-c", "import absent"]}, "No module named 'absent'"),
        ({}, {"command": ["python", "-c", "import sys; sys.stdin.read()"], "timeout": 0.2}, r"no answer in 0\.2 s"),
        ({}, {"command": [], "url": "http://127.0.0.1:{port}/mcp"}, "ConnectError"),
        ({}, {"command": [], "url": "http://me:secret@127.0.0.1:{port}/mcp"}, "no query or password"),
    ],
)
def test_what_cannot_work_is_refused(keys, arguments, message):
    url = {"url": arguments["url"].format(port=free_port())} if "url" in arguments else {}
    with pytest.raises(InputError, match=message):
        recipe(keys, **arguments | url).source()


@pytest.mark.slow
def test_search_teaches_the_example_and_a_run_trains_on_it(tiny, tmp_path):
    grpo = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4}
    settings = {"warmup": {"steps": 2, "episodes_per_step": 8}, "grpo": grpo, "eval": {"episodes": 2}, "check": False}
    run = RunFolder(drillyard.train(EXAMPLE, model=tiny(), out=tmp_path, **settings).folder)
    turns = [[m for m in row["messages"] if m["role"] == "assistant"] for row in run.demonstrations()]
    calls = {tuple(call["function"]["name"] for m in own for call in m.get("tool_calls", ())) for own in turns}
    assert len(turns) == 16 and calls == {("find_parcel", "locate")}
    assert [row["kind"] for row in run.metrics()] == ["warmup", "warmup", "grpo"]
