"""Tools and rewards behave as they do when Python calls them."""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from enum import StrEnum
from random import Random
from typing import Annotated

import numpy as np
import pytest
from pydantic import BaseModel, Field

import drillyard
from drillyard import Env, tool
from drillyard.cli.play.typed import signature
from drillyard.core.episode import Outcome
from drillyard.core.errors import InputError
from drillyard.envs.base import tools_of
from drillyard.envs.content import MAX_RESULT_CHARACTERS, as_text
from drillyard.interop.sources import Source
from tests.cli.kit import command
from tests.cli.kit import drillyard as run_command
from tests.engine.chat.kit import load, parse
from tests.interop.openenv.kit import calling, play, results
from tests.scripted import play as play_scripted
from tests.scripted import scripted_rollout
from tests.toys import Guess


class Version(StrEnum):
    OLD, NEW = "3.9", "3.12"


@dataclass
class Shelf:
    item: str


class Box(BaseModel):
    shelves: list[Shelf]


class Workshop(Env):
    def reset(self, task):
        self.random, self._tools, self.pick = Random(task.seed), [], "a value"
        return "Go"

    @tool
    def pick(self, version: Version, other: Version | None = None) -> str:
        """Args:
        version: Which one.
        """
        return version

    @tool
    def close(self, door: Annotated[str, "Its name."], force: int = Field(3, description="How hard.", ge=1)) -> int:
        """
        Args:
            door: Which door.
        """
        return force

    def reward(self):
        return 1


def test_an_enum_of_numerals_is_text_in_xml_and_its_choices_are_shown():
    pick = tools_of(Workshop())["pick"]
    values = "".join(f"<parameter={name}>\n3.9\n</parameter>\n" for name in ("version", "other"))
    reply = parse(
        "qwen3_coder", f"<tool_call>\n<function=pick>\n{values}</function>\n</tool_call>", tools=[pick.schema()]
    )
    assert pick.check(reply.calls[0].arguments) == {"version": Version.OLD, "other": Version.OLD}
    assert signature(pick) == "pick(version: 3.9|3.12, other?: 3.9|3.12)"


def test_arguments_are_described_however_python_describes_them():
    fields = {k: v for each in tools_of(Workshop()).values() for k, v in each.parameters["properties"].items()}
    assert [fields[name]["description"] for name in ("version", "door", "force")] == [
        "Which one.",
        "Which door.",
        "How hard.",
    ]


def test_attributes_and_tools_may_have_the_names_of_optional_methods():
    (episode,) = play(
        Workshop, calling("pick", version="3.9"), calling("close", door="a"), calling("close", door="a", force=0)
    )
    assert results(episode)[:2] == ["3.9", "3"] and results(episode)[2].startswith("Error: force")
    assert drillyard.evaluate(Workshop, "random", episodes=2)["results"][0]["errors"] == 0


def test_a_tool_named_as_a_required_member_is_refused():
    with pytest.raises(InputError, match="clashes with Env's own `done`"):
        Source(type("Clash", (Guess,), {"done": tool(lambda self: "")}), {})


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        (Shelf("tea"), {"item": "tea"}),
        (Box(shelves=[Shelf("tea")]), {"shelves": [{"item": "tea"}]}),
        ({"n": np.int64(3), "grid": np.eye(2), "ok": np.True_}, {"n": 3, "grid": [[1, 0], [0, 1]], "ok": True}),
        (np.int64(3), 3),
        ([{"type": "image", "path": "logo.png"}], [{"type": "image", "path": "logo.png"}]),
    ],
)
def test_objects_are_shown_as_json(value, meant):
    assert json.loads(as_text(value)) == meant


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"reset": lambda *_: [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}, "cannot be read"),
        ({"reset": lambda *_: [{"role": "user", "content": b"Go"}]}, "text content"),
        ({"reset": lambda *_: [{"type": "audio", "audio": b"a"}]}, "reads only text and images"),
        ({"reward": lambda _: {"a": 1e308, "b": 1e308}}, "within 1e+15"),
    ],
)
def test_what_cannot_be_used_is_named(members, said):
    (episode,) = play(type("Odd", (Workshop,), members), calling("pick", version="3.9"))
    assert episode.score is None and said in episode.error


def test_no_turn_limit_is_a_message():
    with pytest.raises(InputError, match="max_turns must be a whole number"):
        drillyard.evaluate(type("Endless", (Guess,), {"max_turns": None}), "oracle")


def test_a_huge_text_is_never_tokenized(monkeypatch):
    chat, tokenizer = load("qwen3")
    monkeypatch.setattr("drillyard.engine.chat.dialogue.Dialogue.open", None)
    huge = type("Huge", (Guess,), {"reset": lambda *_: "x" * 24_000_000})
    episode = play_scripted(scripted_rollout(huge, tokenizer, [], chat=chat, episode_tokens=4096))
    assert episode.outcome == Outcome.PROMPT_TOO_LONG and len(as_text("x" * 10**7)) < MAX_RESULT_CHARACTERS + 50


USERS_FILE = """
import atexit, ctypes, re, signal, sys
from drillyard import Env, tool

atexit.register(print, "at exit")

def graded(completions=(), **row):
    try:
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.alarm(5)
        signal.alarm(0)
        return [0.75]
    except Exception:
        return [0.0]

class Alarmed(Env):
    max_turns = 1
    def reset(self, task):
        ctypes.CDLL(None).printf(b"from C")
        return "Go"
    @tool
    def look(self) -> str:
        return "ok"
    def reward(self):
        return graded()[0]
"""
STUCK = """
import re, sys
from drillyard import Env

class Stuck(Env):
    timeout = 1
    def reset(self, task):
        print("stuck", file=sys.stderr, flush=True)
        re.match("(a+)+$", "a" * 64 + "b")
    def reward(self):
        return 0
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there are no alarms")
def test_a_reward_may_set_an_alarm_and_json_is_all_that_is_printed(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_FILE)
    done = run_command("eval", f"{tmp_path}/mine.py:Alarmed", "--policy", "random", "--episodes", 4, "--json")
    assert json.loads(done.stdout)["results"][0]["reward"]["mean"] == 0.75
    assert "from C" in done.stderr and "at exit" in done.stderr
    (tmp_path / "rows.csv").write_text("prompt\na\nb")
    (tmp_path / "r.toml").write_text('model = "m"\ntrain_dataset = "rows.csv"\nreward_funcs = "mine.py:graded"')
    done = run_command("eval", tmp_path / "r.toml", "--policy", "random", "--json")
    assert json.loads(done.stdout)["results"][0]["reward"]["mean"] == 0.75


@pytest.mark.skipif(sys.platform == "win32", reason="there is no watchdog")
def test_ctrl_c_stops_a_call_that_holds_the_interpreter(tmp_path):
    (tmp_path / "mine.py").write_text(STUCK)
    arguments = command("eval", f"{tmp_path}/mine.py:Stuck", "--policy", "random", "--episodes", 1)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == "stuck\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) != 0 and "stuck in C code" in process.stderr.read()
        finally:
            process.kill()
