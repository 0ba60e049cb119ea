"""Code that sets an alarm scores as it does when it is called directly, wherever that code lives."""

import asyncio
import signal
import sys
import threading
from itertools import count

import pytest

from drillyard import Env, tool
from drillyard.envs.worker import off_the_clock
from drillyard.interop.openenv.server.catalogue import Catalogue
from drillyard.interop.openenv.server.session import ServerSession
from drillyard.interop.openenv.wire import Reset
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there are no alarms")

# Compiled from text, so that it has no source to search, like a grader in a library.
GRADER = """
def grade():
    try:
        {call}
        return 0.75
    except {caught}:
        return 0.0
"""
CALLS = [
    "signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))",
    "assert not signal.alarm(0) and threading.current_thread() is threading.main_thread()",
    "assert signal.setitimer(signal.ITIMER_VIRTUAL, 0) and threading.current_thread() is threading.main_thread()",
]


def grader(call=CALLS[0], caught="Exception"):
    exec(GRADER.format(call=call, caught=caught), names := {"signal": signal, "threading": threading})
    return names["grade"]


def graded_in(method, grade):
    class Graded(Env):
        def reset(self, task):
            self.paid, self.looks = grade() if method == "reset" else 0.0, []
            return "Go"

        @tool
        def look(self) -> str:
            self.looks.append(threading.current_thread())
            self.paid += grade() if method == "look" else 0.0
            return "Seen"

        def reward(self):
            return (self.paid + (grade() if method == "reward" else 0.0)) * len(self.looks)

        def oracle(self):
            yield "look", {}

    return Source(Graded, {})


def play(source):
    rollout = Rollout(make_env=source.make_env, policy=ScriptedPolicy("oracle"))
    return rollout.episodes([(task, 0) for task in source.tasks("eval")[:4]])


@pytest.mark.parametrize("method", ["reset", "look", "reward"])
@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
@pytest.mark.parametrize("call", CALLS)
def test_a_grader_that_sets_an_alarm_scores_as_when_called_directly(call, caught, method):
    grade = grader(call, caught)
    assert [episode.score.reward for episode in play(graded_in(method, grade))] == [grade()] * 4 == [0.75] * 4


async def served(source):
    """On the main thread's loop, as under `drillyard serve`."""
    session = ServerSession(Catalogue(source.name, source.make_env, source.probe, source.tasks))
    await session.reset(Reset(seed=0))
    await session.step({"type": "call_tool", "tool_name": "look", "arguments": {}})
    return await session.step({"type": "end"})


@pytest.mark.parametrize("method", ["reset", "look", "reward"])
def test_a_served_call_that_is_broken_off_leaves_no_trace_in_its_episode(method):
    assert asyncio.run(served(graded_in(method, grader())))["reward"] == 0.75


def test_a_served_episode_that_goes_another_way_when_replayed_has_no_reward():
    grade, openings = grader(), map(str, count())

    class Unseeded(Env):
        def reset(self, task):
            return next(openings)

        def reward(self):
            return grade()

    ended = asyncio.run(served(Source(Unseeded, {})))
    assert ended["reward"] is None and "main_thread = True" in ended["observation"]["failure"]


def test_code_that_only_names_an_alarm_stays_off_the_main_thread():
    source = graded_in("reward", lambda: float(signal.SIGALRM and threading.current_thread().daemon))
    assert {episode.score.reward for episode in play(source)} == {1} and not source.make_env.main_thread.needed


def test_with_the_main_thread_busy_the_episode_is_excluded_and_not_scored_as_a_failure():
    episodes = []
    (thread := threading.Thread(target=lambda: episodes.extend(play(graded_in("reward", grader()))))).start()
    thread.join()
    assert len(episodes) == 4 and all(not e.score and "main thread is not free" in e.error for e in episodes)


def test_a_call_on_the_main_thread_leaves_no_clock_behind():
    assert asyncio.run(served(graded_in("reward", grader())))["reward"] == 0.75
    with off_the_clock():  # It would reach for that call's event loop, which has closed.
        pass


def test_later_episodes_reuse_the_threads_of_earlier_ones():
    source = graded_in("reward", lambda: 1.0)
    play(source)
    before = set(threading.enumerate())
    play(source)
    assert set(threading.enumerate()) <= before


def scored_elsewhere(where, grade):
    """Code that does not run on an episode's own thread."""

    class Async(Env):
        def reset(self, task):
            return "Go"

        async def reward(self):
            await asyncio.sleep(0)
            return grade()

    class Trl:
        def reset(self, **_):
            return "Go"

        async def look(self) -> str:
            """Look."""
            self.paid = grade()
            return "Seen"

        def get_reward(self):
            return self.paid

    def agent(task, base_url):
        return grade()

    source = Source({"async": Async, "trl": Trl, "agent": agent}[where], {})
    rollout = Rollout(make_env=source.make_env, policy=ScriptedPolicy("random"), max_turns=1)
    return rollout.episodes([(source.tasks("eval")[0], 0)])[0]


@pytest.mark.parametrize("where", ["async", "trl", "agent"])
def test_an_alarm_in_code_that_cannot_move_excludes_the_episode_and_is_never_a_zero(where):
    episode = scored_elsewhere(where, grader("signal.signal(signal.SIGALRM, signal.SIG_IGN)"))
    assert episode.score is None and "sets an alarm" in episode.error


def test_async_code_that_only_tries_to_handle_ctrl_c_is_scored():
    grade = grader("signal.signal(signal.SIGINT, signal.SIG_IGN)")
    assert scored_elsewhere("async", lambda: grade() + 1).score.reward == 1
