"""The token reaches only the server that it is paired with, and is never shown."""

import json
import threading
from contextlib import contextmanager

import pytest
from websockets.sync.server import serve

from drillyard.core.errors import InputError
from drillyard.interop.sources import Source


@contextmanager
def listening(redirect=None):
    """A server that notes each request's path and token, and repeats the token in an error."""
    heard = []

    def note(connection, request):
        heard.append((request.path, request.headers.get("Authorization")))
        if redirect:
            response = connection.respond(307, "")
            response.headers["Location"] = redirect.replace("http", "ws" if request.path == "/ws" else "http")
            return response
        return None if request.path == "/ws" else connection.respond(200, "{}")

    def complain(socket):
        for _ in socket:
            socket.send(json.dumps({"type": "error", "data": {"message": f"I heard {heard[-1][1]}"}}))

    with serve(complain, "127.0.0.1", 0, process_request=note) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}", heard


def refusal(url):
    with pytest.raises(InputError) as caught:
        Source(url, {})
    return str(caught.value)


def test_the_token_goes_only_to_its_own_server_over_http_and_websocket(monkeypatch):
    monkeypatch.setenv("DRILLYARD_TOKEN", "sesame")
    with listening() as (paired, told), listening() as (other, overheard):
        monkeypatch.setenv("DRILLYARD_KEYS", f"{paired}=DRILLYARD_TOKEN")
        assert "I heard Bearer [key]" in refusal(paired) and "I heard None" in refusal(other)
    assert told == [("/metadata", "Bearer sesame"), ("/ws", "Bearer sesame")]
    assert overheard == [("/metadata", None), ("/ws", None)]


def test_no_redirect_is_followed(monkeypatch):
    monkeypatch.setenv("DRILLYARD_TOKEN", "sesame")
    with listening() as (other, overheard), listening(redirect=f"{other}/ws") as (paired, _):
        monkeypatch.setenv("DRILLYARD_KEYS", f"{paired}=DRILLYARD_TOKEN")
        assert "HTTP 307" in refusal(paired) and overheard == []
