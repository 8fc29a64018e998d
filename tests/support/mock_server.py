"""A server on loopback whose replies a test writes, for commands that must be shown right and wrong answers."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(value, **details):
    """A reply that holds a value, with `details` as its `guiderail` object."""
    choice = {"message": {"content": json.dumps(value)}, "finish_reason": "stop", "guiderail": details}
    return 200, {"model": "mock", "choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 4}}


def refusal(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


class MockServer(ThreadingHTTPServer):
    """`answer` gets a request's last message and its body, and gives a status and a reply."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer, self.bodies, self.keys = f"http://127.0.0.1:{self.server_port}", None, [], set()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        status, reply = self.server.answer(body["messages"][-1]["content"], body)
        with suppress(ConnectionError):  # A command that fails drops its other requests.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
