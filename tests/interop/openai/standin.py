"""A loopback server that answers like an OpenAI-compatible one, with whatever a test writes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = object()


def call(name, arguments, id=None):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": written}}


def says(*calls, text=None, finish="stop"):
    message = {"role": "assistant", "content": text, "tool_calls": list(calls)}
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


def refuses(status, message="no", **headers):
    return status, {"error": {"message": message}}, {key.replace("_", "-"): value for key, value in headers.items()}


class StandIn(ThreadingHTTPServer):
    """`script` is a list whose last answer repeats, or a function of the request. An answer is `DROP`, or
    (status, body) with optional headers."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models, self.script, self.key = ["only"], [], None
        self.requests, self.headers = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, authorization, body):
        if self.key and authorization != f"Bearer {self.key}":
            return refuses(401, f"Incorrect key: {authorization}")
        if path == "/v1/models" and self.models is not None:
            return 200, {"data": [{"id": name} for name in self.models]}
        if path != "/v1/chat/completions":
            return 404, "Not Found"
        self.requests.append(body)
        if callable(self.script):
            return self.script(body)
        return self.script[min(len(self.requests), len(self.script)) - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.headers.append(str(self.headers))
        answer = self.server.answer(self.path, self.headers["Authorization"], json.loads(sent or "null"))
        if answer is DROP:
            return
        status, body, headers = (*answer, {})[:3]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
