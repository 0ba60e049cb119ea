import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.kit import drillyard
from tests.pipeline.export.test_export import trained


class Hub(BaseHTTPRequestHandler):
    """The four routes of an upload. `server.failures` are the answers that commits get first; 0 drops the line."""

    def do_GET(self):
        self.answer(200 if self.headers["Authorization"] == "Bearer good" else 401, {"name": "me"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        home = f"http://127.0.0.1:{self.server.server_port}/me/agent"
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer(
                200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        elif "/commit/" not in self.path:
            self.answer(200, {"url": home})
        elif self.server.failures:
            if status := self.server.failures.pop(0):
                self.answer(status, {"error": "not now"})
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer(200, {"commitUrl": f"{home}/commit/abc", "commitOid": "abc"})

    def answer(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def push(tiny, tmp_path):
    run = trained(tiny(), tmp_path / "run")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def command(token, failures=()):
            server.failures, server.files = list(failures), {}
            variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_XET": "1"}
            variables |= {"HF_TOKEN": token, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
            return drillyard("export", run.path, "--out", tmp_path / "out", "--push", "me/agent", **variables), server

        yield command
        server.shutdown()


@pytest.mark.slow
def test_a_refused_push_keeps_the_export_and_transient_errors_are_retried(push, tmp_path):
    done, server = push("good", [400, 400])
    assert (done.returncode, server.failures) == (1, [400]) and "Traceback" not in done.stderr
    local = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (tmp_path / "out" / "secrets.env").write_text("The user's own.")
    done, server = push("good", [503, 0])
    (tmp_path / "out" / "secrets.env").unlink()
    assert (done.returncode, server.failures) == (0, []), done.stderr
    assert "adapter_model.safetensors" in local
    assert server.files == local == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize(("token", "message"), [("bad", "refused your token"), ("", "hf auth login")])
def test_the_token_is_checked_before_anything_is_written(push, tmp_path, token, message):
    done, _ = push(token)
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "out").exists()
