import socket
import time

import pytest

from drillyard.interop.openenv.server import arrival
from tests.interop.openenv.kit import ask, serve


def test_headers_that_trickle_in_are_cut_off(monkeypatch):
    with serve() as host:
        monkeypatch.setattr(arrival, "HEADER_SECONDS", 0.2)
        with socket.create_connection(("127.0.0.1", host.port)) as slow, pytest.raises(ConnectionError):
            slow.sendall(b"GET /health HTTP/1.1\r\nX: ")
            for _ in range(200):
                slow.sendall(b"a")
                time.sleep(0.05)


def test_a_connection_that_became_a_websocket_is_no_longer_timed(monkeypatch):
    monkeypatch.setattr(arrival, "HEADER_SECONDS", 1.0)
    with serve() as host, host.socket() as session:
        time.sleep(1.2)
        assert ask(session, "reset", seed=3)["done"] is False
