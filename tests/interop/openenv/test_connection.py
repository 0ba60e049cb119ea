"""Lost, slow and full servers, which are openenv's own."""

import asyncio
import signal
import threading
import time

import pytest

from drillyard.core.episode import Outcome
from drillyard.core.errors import InputError, RunError
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client import connection
from drillyard.interop.sources import Source
from tests.interop.openenv.kit import ask, calling, eventually, play, results
from tests.interop.openenv.peers import Adder, peer


def add(amount):
    return calling("step", kind="add", amount=amount)


@pytest.fixture(autouse=True)
def steps():
    Adder.steps.clear()
    return Adder.steps


@pytest.mark.parametrize("how", ["restart", "drop"])
def test_an_episode_never_goes_on_in_a_new_session(how, steps):
    hosts = [peer(Adder)]

    def second_turn():
        if how == "restart":
            hosts[0].stop()
            hosts.append(peer(Adder, port=hosts[0].port))
        else:
            for accepted in list(hosts[0].server.server_state.connections):
                accepted.loop.call_soon_threadsafe(accepted.transport.abort)
            eventually(lambda: not hosts[0].env.living)
        return add(3)

    try:
        source = Source(hosts[0].url, {"unfinished_reward": 0})
        (lost,) = play(source, add(2), second_turn)
        assert (lost.outcome, lost.score) == (Outcome.ENV_ERROR, None) and "was lost" in lost.error
        assert steps == [(5, 2)]
        assert play(source, add(2), add(3))[0].score.solved
    finally:
        hosts[-1].stop()


def test_a_late_answer_is_never_taken_for_the_next(steps):
    with peer(Adder, sessions=4) as host:
        session = connection.Connection(Address.parse(host.url), 20)
        connection.start(session.open()).result()
        connection.start(session.ask("reset", {"seed": 5})).result()
        session.seconds = 0.1
        with pytest.raises(RunError, match=r"more than 0\.1 s"):
            connection.start(session.ask("step", {"kind": "add", "amount": 99})).result()
        session.seconds = 20
        with pytest.raises(RunError, match="was lost"):
            connection.start(session.ask("step", {"kind": "add", "amount": 1})).result()
        assert results(play(host.url, add(1))[0]) == ["Total 1"]
        assert steps == [(5, 99), (5, 1)]


def test_generation_may_block_for_longer_than_the_ping_timeout():
    def slowly():
        time.sleep(1.5)  # On the episodes' event loop.
        return add(3)

    with peer(Adder, ws_ping_interval=0.1, ws_ping_timeout=0.6) as host:
        assert play(host.url, add(2), slowly)[0].score.solved


@pytest.mark.parametrize("capacity", [None, 2])
def test_episodes_queue_and_leave_no_session_however_they_end(capacity):
    with peer(Adder, sessions=capacity) as host:
        source = Source(host.url, {})
        for amount, outcome in ((5, Outcome.FINISHED), (1, Outcome.OUT_OF_TURNS), (13, Outcome.ENV_ERROR)):
            played = play(source, add(0), add(amount), seeds=[5] * 8)
            assert [each.outcome for each in played] == [outcome] * 8
            assert all(results(each)[0] == "Total 0" for each in played) and host.env.living == 0


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_no_session_outlives_ctrl_c_or_a_crash_of_the_player(ending, steps):
    once = threading.Lock()

    def second_turn():
        if once.acquire(blocking=False):
            if ending is ZeroDivisionError:
                raise ending
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)
        return add(1)

    with peer(Adder, sessions=2) as host:
        with pytest.raises(ending):
            play(host.url, add(1), second_turn, seeds=[5] * 8)
        assert len(steps) < 16
        eventually(lambda: not host.env.living)
        assert play(host.url, add(5))[0].score.solved


def test_an_episode_cancelled_just_as_a_session_frees_does_not_take_it():
    async def cancel_in_the_queue(url):
        inside, queued = (connection.Connection(Address.parse(url), 20) for _ in "ab")
        await inside.open()
        opening = asyncio.create_task(queued.open())
        await asyncio.sleep(0.5)
        inside._drop()
        await asyncio.sleep(0)
        opening.cancel()
        await asyncio.wait([opening])
        await queued.close()
        return opening.cancelled()

    with peer(Adder) as host:
        assert connection.start(cancel_in_the_queue(host.url)).result()


def test_a_server_that_stays_full_or_down_is_given_up_on(monkeypatch):
    monkeypatch.setattr(connection, "FULL_SECONDS", 0.2)
    monkeypatch.setattr(connection, "DOWN_SECONDS", 0.2)
    with peer(Adder) as host:
        source = Source(host.url, {})
        with host.socket() as other:
            ask(other, "reset")
            assert all("had no free session" in each.error for each in play(source, add(5), seeds=[5] * 3))
    assert "cannot be reached" in play(source, add(5))[0].error
    with pytest.raises(InputError, match="Is the server running"):
        Source(host.url, {})
