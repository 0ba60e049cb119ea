"""The rules of an episode, and the worker that runs an environment's code."""

import asyncio
import concurrent.futures
import math
import sqlite3
import threading
from random import Random

import numpy as np
import pytest

from drillyard.core.episode import Reply, Score, Task, ToolCall
from drillyard.core.errors import RunError
from drillyard.envs.base import Env, defines, tools_of
from drillyard.envs.session import Session
from drillyard.envs.tools import tool


class Sums(Env):
    system = "Be exact."

    def reset(self, task):
        self.ran, self.refused = [], []
        return "What is 3 + 4?"

    @tool
    def add(self, a: int, b: int) -> int:
        self.ran.append((a, b))
        return a + b

    @tool
    async def answer(self, value: int) -> str:
        self.ran.append(value)
        self.done, self.solved = True, value == 7
        return "Noted"

    def malformed(self, error):
        self.refused.append(error)

    def reward(self):
        return float(self.solved)


def variant(**members):
    return type("Variant", (Sums,), members)


def call(name, **arguments):
    return ToolCall(name=name, arguments=arguments)


def calls(*items):
    return Reply(calls=items)


class Played:
    """A whole session: started, given every reply, scored and closed."""

    def __init__(self, make_env, *replies):
        self.session = Session(make_env, Task(id="task"))

        async def play():
            try:
                self.opening = await self.session.start()
                self.responses = [await self.session.act(reply) for reply in replies]
                self.score = await self.session.score()
            finally:
                await self.session.close()

        asyncio.run(play())
        self.env = self.session.env
        self.texts = [message["content"] for response in self.responses for message in response.messages]


def test_the_opening_is_the_system_prompt_and_the_task():
    played = Played(Sums)
    assert played.opening == ({"role": "system", "content": "Be exact."}, {"role": "user", "content": "What is 3 + 4?"})
    assert [schema["function"]["name"] for schema in played.session.schemas()] == ["add", "answer"]


def test_a_system_message_from_reset_replaces_the_default():
    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Go."}]
    assert Played(variant(reset=lambda self, task: messages)).opening == tuple(messages)


@pytest.mark.parametrize("opening", [None, 3, [], ["text"], [{"role": "user"}]])
def test_a_reset_that_returns_no_messages_is_an_error(opening):
    with pytest.raises(RunError, match="reset must return"):
        Played(variant(reset=lambda self, task: opening))


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (ToolCall(), "no tool named"),
        (ToolCall(error="the call is not valid JSON"), "not valid JSON"),
        (ToolCall(name="add", arguments={}), "missing argument a"),
        (ToolCall(name="add", arguments=[]), "must be an object"),
        (ToolCall(name="add", arguments=None), "must be an object"),
        (ToolCall(name="add", arguments='{"a": 1,'), "not valid JSON"),
        (call("add", a=1), "missing argument b"),
        (call("add", a="one", b=2), "a: Input should be a valid integer"),
        (call("add", a=1, b=2, c=3), "unknown argument c"),
        (call("fly"), "no tool named fly"),
        (call("reset"), "no tool named reset"),
        (call("x" * 5000), "no tool named"),
    ],
)
def test_a_bad_call_gets_a_short_error_and_nothing_runs(bad, why):
    played = Played(Sums, calls(bad))
    (text,) = played.texts
    assert text.startswith("Error: ") and why in text and len(text) < 100
    assert not played.responses[0].well_formed
    assert (played.env.ran, len(played.env.refused), played.env.done) == ([], 1, False)


@pytest.mark.parametrize("bad", [call("\ud800"), call("add", a=1, b=2, **{"\ud800": 3}), ToolCall(error="\ud800")])
def test_an_error_that_quotes_a_lone_surrogate_can_be_tokenized(bad):
    assert Played(Sums, calls(bad)).texts[0].encode().startswith(b"Error: ")


@pytest.mark.parametrize("arguments", ['{"a": 3, "b": 4}', {"a": "3", "b": 4.0}, '{"a": "3", "b": "4"}'])
def test_arguments_are_decoded_and_cast(arguments):
    played = Played(Sums, calls(ToolCall(name="add", arguments=arguments)))
    assert played.texts == ["7"]
    assert played.responses[0].well_formed


def test_valid_broken_and_valid_calls_answer_in_order():
    played = Played(Sums, calls(call("add", a=1, b=2), ToolCall(error="broken"), call("add", a=3, b=4)))
    assert played.texts == ["3", "Error: broken", "7"]
    assert {message["role"] for message in played.responses[0].messages} == {"tool"}
    assert not played.responses[0].well_formed


RIGHT, WRONG = call("answer", value=7), call("answer", value=8)


@pytest.mark.parametrize(
    "replies",
    [[calls(RIGHT, WRONG)], [calls(RIGHT), calls(WRONG)], [calls(RIGHT, call("fly"))], [calls(RIGHT), Reply(text="8")]],
)
def test_the_episode_ends_at_the_first_final_answer(replies):
    played = Played(Sums, *replies)
    assert (played.texts, played.env.ran, played.env.refused) == (["Noted"], [7], [])
    assert played.score == Score(reward=1.0, solved=True)


def test_a_plain_reply_is_malformed_where_only_tools_are_taken():
    played = Played(Sums, Reply(text="7"))
    assert played.responses[0].messages == ({"role": "user", "content": "Error: call a tool"},)
    assert not played.responses[0].well_formed
    assert played.env.refused == ["call a tool"]


def test_an_environment_answers_plain_replies_until_it_returns_none():
    chat = variant(reply=lambda self, text: None if text == "bye" else text.upper())
    played = Played(chat, Reply(text="hello"), Reply(text="bye"))
    assert played.texts == ["HELLO"]
    assert played.env.done and all(response.well_formed for response in played.responses)


@pytest.mark.parametrize(
    ("result", "text"), [("a\nb", "a\nb"), ({"café": [1, None]}, '{"café": [1, null]}'), ("a\ud800", "a?")]
)
def test_a_result_is_shown_as_text_or_json(result, text):
    assert Played(variant(look=tool(lambda self: result)), calls(call("look"))).texts == [text]


def test_an_argument_may_share_a_name_with_the_workers_own():
    env = variant(echo=tool(lambda self, what, seconds, function: what + seconds + function))
    assert Played(env, calls(call("echo", what="a", seconds="b", function="c"))).texts == ["abc"]


def test_every_method_may_be_async():
    class Remote(Env):
        async def reset(self, task):
            return "Go."

        async def reply(self, text):
            return text * 2

        async def reward(self):
            return 0.5

        async def close(self):
            self.closed = True

    played = Played(Remote, Reply(text="a"))
    assert (played.texts, played.score.reward, played.env.closed) == (["aa"], 0.5, True)


def test_all_sync_code_runs_on_one_thread():
    class Database(Env):
        """SQLite raises if its connection is used from a second thread."""

        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def reset(self, task):
            self.db.execute("create table log (note)")
            return "Go."

        @tool
        def note(self, text: str):
            self.db.execute("insert into log values (?)", [text])

        def malformed(self, error):
            self.note(error)

        def reward(self):
            return self.db.execute("select count(*) from log").fetchone()[0]

        def close(self):
            self.db.close()

    assert Played(Database, calls(call("note", text="a"), call("fly")), Reply(text="hm")).score.reward == 3


def test_sync_tools_of_different_episodes_run_at_once():
    barrier = threading.Barrier(3, timeout=10)
    env = variant(meet=tool(lambda self: barrier.wait()))

    async def play():
        session = Session(env, Task(id="task"))
        await session.start()
        response = await session.act(calls(call("meet")))
        await session.close()
        return response.messages[0]["content"]

    async def together():
        return await asyncio.gather(play(), play(), play())

    assert sorted(asyncio.run(together())) == ["0", "1", "2"]


@pytest.mark.parametrize("name", ["block", "sleep"])
def test_a_tool_past_its_time_limit_fails_the_episode_and_close_still_runs(name):
    release, closed = threading.Event(), threading.Event()

    class Stuck(Sums):
        @tool(timeout=0.05)
        def block(self):
            release.wait(30)

        @tool(timeout=0.05)
        async def sleep(self):
            await asyncio.sleep(30)

        def close(self):
            closed.set()

    try:
        with pytest.raises(RunError, match=rf"tool {name} took more than its time limit of 0\.05 s"):
            Played(Stuck, calls(call(name)))
        assert closed.is_set()
    finally:
        release.set()


@pytest.mark.parametrize("method", ["reset", "reward", "add"])
def test_the_environments_time_limit_covers_its_methods(method):
    async def slow(self, task=None):
        await asyncio.sleep(30)

    with pytest.raises(RunError, match=f"{method} took more than its time limit"):
        Played(variant(timeout=0.5, **{method: slow}), calls(call("add")))


@pytest.mark.parametrize("name", ["plain", "awaited"])
@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (KeyError, KeyError),
        (TimeoutError, TimeoutError),
        (StopIteration, RuntimeError),
        (SystemExit, RuntimeError),
        (asyncio.CancelledError, RuntimeError),
        (concurrent.futures.CancelledError, (RuntimeError, concurrent.futures.CancelledError)),
    ],
)
def test_whatever_a_tool_raises_fails_only_its_episode(name, raised, seen):
    class Broken(Sums):
        timeout = 2

        @tool
        def plain(self):
            raise raised

        @tool
        async def awaited(self):
            raise raised

    with pytest.raises(seen) as caught:
        Played(Broken, calls(call(name)))
    assert "time limit" not in str(caught.value)


def test_an_episode_can_be_cancelled_during_a_tool():
    async def cancel():
        entered = asyncio.Event()

        async def wait(self):
            entered.set()
            await asyncio.sleep(30)

        session = Session(variant(wait=tool(wait)), Task(id="task"))
        await session.start()
        acting = asyncio.create_task(session.act(calls(call("wait"))))
        await entered.wait()
        acting.cancel()
        await asyncio.wait([acting])
        await session.close()
        return acting

    assert asyncio.run(cancel()).cancelled()


def test_a_failed_constructor_is_the_error_that_is_seen():
    with pytest.raises(ZeroDivisionError):
        Played(lambda: 1 / 0)


@pytest.mark.parametrize("value", [None, math.nan, math.inf, "1", {}, {"a": 1, "b": None}, {"a": math.nan}])
def test_a_missing_or_non_finite_reward_is_an_error_and_never_zero(value):
    with pytest.raises(RunError, match="not a finite number"):
        Played(variant(reward=lambda self: value))


@pytest.mark.parametrize(
    ("value", "score"),
    [
        (0, Score(reward=0.0)),
        (True, Score(reward=1.0)),
        (np.float32(-0.5), Score(reward=-0.5)),
        ({"a": 0.75, "b": -0.25}, Score(reward=0.5, parts={"a": 0.75, "b": -0.25})),
    ],
)
def test_a_reward_is_a_number_or_the_sum_of_its_parts(value, score):
    assert Played(variant(reward=lambda self: value)).score == score


def test_default_tasks_have_unique_ids_and_seeds_across_splits():
    tasks = [*Sums().tasks("train"), *Sums().tasks("eval")]
    assert len({task.id for task in tasks}) == len({task.seed for task in tasks}) == 11_000


def test_defines_tells_an_override_from_the_default():
    assert defines(Sums(), "malformed") and defines(variant()(), "malformed")
    assert not defines(Sums(), "oracle")


def test_the_default_random_player_writes_valid_calls():
    env = Sums()
    script, tools = env.random(Random(0)), tools_of(env)
    moves = [next(script) for _ in range(30)]
    assert {name for name, _ in moves} == {"add", "answer"}
    assert all(tools[name].check(arguments) == arguments for name, arguments in moves)


def test_the_default_random_player_replies_where_there_are_no_tools():
    assert isinstance(next(Env().random(Random(0))), str)
