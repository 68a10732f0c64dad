"""An OpenAI-compatible server on loopback, which names the colour of the frames that it is sent."""

import base64
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from threading import Thread

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 170, 60), "blue": (40, 60, 200)}


def completion(text, finish_reason="stop", **message):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": text, **message}}]}


def frames_in(body):
    parts = [part for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return [np.asarray(Image.open(BytesIO(base64.b64decode(each["image_url"]["url"].split(",")[1])))) for each in parts]


def question_in(body):
    return body["messages"][0]["content"][-1]["text"]


def colour_of(frame):
    return list(COLOURS)[frame.mean((0, 1)).argmax()]


def describe(body):
    return completion(f"A {' and '.join(dict.fromkeys(map(colour_of, frames_in(body))))} wall.")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply("/v1/models", lambda: (200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body)
        self._reply("/v1/chat/completions", lambda: self.server.answer(body))

    def _reply(self, path, answer):
        sent = self.headers["Authorization"]
        if self.server.key and sent != f"Bearer {self.server.key}":
            status, document = 401, {"error": f"{sent} is wrong"}
        else:
            status, document = answer() if self.path == path else (404, {})
        content = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def chat_server():
    """Its `answer`, `models` and `key` may be set. `asked` lists the bodies of its requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.models, server.key, server.asked = describe, ["painter"], None, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
