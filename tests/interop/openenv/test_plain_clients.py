"""Clients that were written for other servers, and clients that misbehave."""

import socket
from contextlib import ExitStack

from drillyard.interop.openenv.server import bodies
from drillyard.interop.sources import Source
from tests.interop.openenv.kit import ask, call, serve, step


def test_a_fix_sent_with_no_reset_is_scored():
    with serve("code") as host:
        answers = [
            host.http.post("/step", json=body).json()
            for body in ({"proposed_fix": "x"}, {"action": {"proposed_fix": "x"}})
        ]
    assert all(answer["done"] and isinstance(answer["reward"], float) for answer in answers)
    assert all("buggy_code" in answer["observation"] for answer in answers)


def test_the_rewards_of_steps_are_numbers_that_sum_to_the_episodes():
    with serve() as host, host.socket() as client:
        ask(client, "reset", seed=5)
        assert [step(client, call("add", amount=amount))["reward"] for amount in (2, 3)] == [0.0, 1.0]


def test_a_question_is_picked_by_its_text():
    question = Source("sql", {}).tasks("eval")[3].data["question"]
    with serve("sql") as host, host.socket() as client:
        assert ask(client, "reset", question_text=question)["observation"]["question"] == question
        assert "No task has" in ask(client, "reset", question_text="Why?")["message"]


def test_another_sites_name_is_refused_on_loopback():
    with serve() as host:
        named = {name: {"Host": name, "Origin": f"http://{name}"} for name in ("other.test", "localhost:1", "[::1]:1")}
        assert [host.http.post("/reset", headers=headers).status_code for headers in named.values()] == [403, 200, 200]


def test_bodies_that_stall_are_counted_and_timed_out(monkeypatch):
    monkeypatch.setattr(bodies, "ARRIVAL_SECONDS", 2)
    with serve(sessions=2) as host, ExitStack() as held:
        clients = [held.enter_context(socket.create_connection(("127.0.0.1", host.port), 20)) for _ in range(3)]
        for client in clients:
            client.sendall(b"POST /reset HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert host.http.post("/reset", json={}).status_code == 200
        assert sorted(client.recv(12)[-3:] for client in clients) == [b"408", b"408", b"503"]
