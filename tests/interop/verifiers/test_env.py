"""Environments of verifiers, by name. All but the first test need the library: run scripts/test_verifiers.sh."""

import os
from pathlib import Path

import pytest

import drillyard
from drillyard.core.errors import InputError
from drillyard.interop.openai.server import create_app
from drillyard.interop.openenv.server.app import create_server
from drillyard.interop.sources import Source
from drillyard.pipeline.host import Hosted
from drillyard.runs.folder import RunFolder
from tests.interop.openai.conftest import scripted
from tests.interop.openenv.kit import Host
from tests.interop.trl.kit import call, played, results

PYTHON = os.environ.get("VERIFIERS_PYTHON")
needs_verifiers = pytest.mark.skipif(not PYTHON, reason="run scripts/test_verifiers.sh")


@pytest.fixture(autouse=True)
def _tasksets(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("tasksets")))


def source_of(name, **arguments):
    return Source(f"verifiers:{name}", {"python": PYTHON} | arguments)


def test_a_python_without_verifiers_is_refused(monkeypatch, tmp_path):
    (tmp_path / "verifiers.py").touch()  # It hides the library, if that is installed.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for arguments in ({}, {"python": "no-such-python"}):
        with pytest.raises(InputError, match=r"could not load halves.*Install verifiers 0\.4"):
            Source("verifiers:halves", arguments)


@needs_verifiers
def test_it_has_its_own_tasks_and_weighted_rewards_and_a_grader_may_set_an_alarm():
    source = source_of("owner/halves", taskset={"first": 3})
    assert (len(source.tasks("train")), len(source.tasks("eval"))) == (1800, 200) and source.is_costly
    right, wrong, broken = (played(source, said) for said in (r"\boxed{1.5}", "1", "crash"))
    assert [message["content"] for message in right.opening] == ["Box it.", "Half of 3?"] and not right.tools
    assert right.score.parts["solved_reward"] == 2 and wrong.score.parts == {"solved_reward": 0, "variety": 0.49}
    assert broken.score is None and "no disk" in broken.error


@needs_verifiers
def test_its_tools_are_offered_and_the_conversation_is_one_branch():
    door = int((source := source_of("vault")).tasks("train")[0].data["prompt"].split()[1])
    episode = played(source, call("code_of", f'{{"door": {door}}}'), str(door * 7))
    assert results(episode) == [str(door * 7)] and episode.score.reward == 1 and len(episode.branches()) == 1
    unfinished = played(source, call("code_of", '{"door": 1}'), max_turns=1)
    assert (unfinished.outcome, unfinished.score.reward) == ("out_of_turns", 0)


@needs_verifiers
def test_another_agent_is_played_by_its_own_model():
    with Host(create_server(create_app("user", Hosted(scripted("Half of 1?", "###DONE###")).answer))) as server:
        user = {"model": "user", "client": {"type": "eval", "base_url": f"{server.url}/v1", "api_key_var": "NONE"}}
        episode = played(source_of("halves", id="user-sim", user=user), r"\boxed{0.5}")
    assert len(episode.turns) == 1 and episode.score.parts["solved_reward"] == 2


@needs_verifiers
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("absent", {}, "'absent' not found"),
        ("needy", {}, "No module named 'absent_library'"),
        ("halves", {"taskset": {"frist": 1}}, "frist"),
        ("halves", {"agent": {"harness": {"id": "bash"}}}, r"runs the model's code.*agent\.runtime\.type"),
        ("halves", {"id": "user-sim"}, "plays one of assistant, user"),
    ],
)
def test_what_cannot_work_is_refused(name, arguments, message):
    with pytest.raises(InputError, match=message):
        source_of(name, **arguments)


@needs_verifiers
def test_a_run_takes_a_step_on_its_reward(tiny, tmp_path):
    grpo = {"steps": 1, "tasks_per_step": 1, "group_size": 3, "max_turn_tokens": 8}
    keys = {"env_args": {"python": PYTHON}, "grpo": grpo, "eval": {"episodes": 0}, "check": False}
    (row,) = RunFolder(drillyard.train(model=tiny(), env="verifiers:halves", out=tmp_path, **keys).folder).metrics()
    assert row["logprob_gap"] < 1e-4 and row["errors"] == 0 and row["grad_norm"] > 0
