"""A running OpenAI-compatible server on loopback, which keeps its requests and fails as it is told to."""

import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forkctl.measure.drivers._client import Client
from forkctl.measure.execute import lanes, schedule
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.key, self.fault = ["small"], None, None
        self.tokens_an_event, self.pause = 1, 0.001
        self.base, self.version, self.software, self.context = "/v1", None, "Chat", 10**6
        self.keys_seen, self.cache, self.slots = set(), [], 1000
        self._ends, self._queueing = [], threading.Lock()
        self.reads = {"top_k"}
        self.reading = 0  # the seconds that the prompt of a timed request takes
        self.requests, self.closing = [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for_slot(self, seconds):
        """How long a request that takes this long has to wait. Those that came first are served first."""
        with self._queueing:
            now = time.monotonic()
            start = max(now, sorted(self._ends)[-self.slots]) if len(self._ends) >= self.slots else now
            self._ends.append(start + seconds)
        return start - now

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that has given up


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def version_string(self):
        return self.server.software

    def answer(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() if content else b"")

    def event(self, **content):
        self.wfile.write(f"data: {json.dumps(content | {'due': self.due})}\n\n".encode())

    def denied(self):
        given = self.headers.get("Authorization")
        self.server.keys_seen.add(given)
        if refused := self.server.key and given != f"Bearer {self.server.key}":
            self.answer(401, {"error": {"message": f"wrong key: {given}"}})
        return refused

    def do_GET(self):
        pages = {
            f"{self.server.base}/models": {"data": [{"id": name} for name in self.server.models]},
            "/api/version": self.server.version and {"version": self.server.version},
        }
        if not self.denied():
            self.answer(200 if pages.get(self.path) else 404, pages.get(self.path))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = server.fault
        if self.denied():
            return
        if self.path != f"{server.base}/chat/completions" or not body:
            self.answer(400 if self.path == f"{server.base}/chat/completions" else 404)
            return
        if fault == "strict" and (
            body.keys() & {"cache_prompt", "max_tokens"} or len(body["stream_options"]) > 1
        ):
            self.answer(400, {"error": {"message": "unknown field"}})
            return
        if senseless := [name for name in server.reads if isinstance(body.get(name), list)]:
            self.answer(422, {"detail": [{"loc": ["body", *senseless], "msg": "must be a number"}]})
            return
        body.setdefault("max_tokens", body.get("max_completion_tokens"))
        server.requests.append(body | {"at": time.monotonic()})
        if "unwelcome" in body["messages"][-1]["content"]:
            self.answer(400, {"error": {"message": f"cannot take {body['messages'][-1]['content']}"}})
            return
        if fault == "quotes-key":
            self.answer(500, {"error": {"message": f"cannot bill {self.headers['Authorization']}"}})
            return
        self.answer(200, {"choices": [{"message": {"content": "all"}}]} if fault == "no-stream" else None)
        if fault == "silent":
            server.closing.wait()
        while fault == "trickle" and not server.closing.wait(0.05):
            self.wfile.write(b": ping\n\n")
        if fault in ("html", "wrong-shape"):
            self.wfile.write(b"data: <html>\n\n" if fault == "html" else b'data: {"choices": [7]}\n\n')
        if fault == "no-stream":
            return
        reading = server.reading if body["max_tokens"] == 12 else 0
        self.due = server.wait_for_slot(reading + body["max_tokens"] * server.pause) + reading
        self.generate(body, fault)

    def generate(self, body, fault):
        server, began, most = self.server, time.monotonic(), body["max_tokens"]
        most = min(most, 6) if fault == "ends-early" else most
        for number in range(0, most, server.tokens_an_event):
            self.due += server.pause * (1 if fault != "buffers" else 0.001 if number else most)
            time.sleep(max(0, began + self.due - time.monotonic()))
            counts = {"usage": {"completion_tokens": number + server.tokens_an_event}}
            self.event(
                choices=[{"delta": {"content": " again and" if fault == "loops" else f" w{number}"}}],
                **counts if server.tokens_an_event > 1 else {},
            )
        if fault != "cut":
            words = f"{body.get('tools', '')} {' '.join(m['content'] for m in body['messages'])}".split()
            cached = max(
                (sum(itertools.accumulate(map(str.__eq__, words, seen), min)) for seen in server.cache),
                default=0,
            )
            server.cache = [*server.cache[-40:], words]
            usage = {"prompt_tokens": min(len(words), server.context), "completion_tokens": most}
            self.event(
                choices=[{"delta": {}, "finish_reason": "stop" if fault == "ends-early" else "length"}]
            )
            self.event(choices=[], usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}})
            self.wfile.write(b"data: [DONE]\n\n")


def punctually(stream):
    """Each event arrives when the server meant to send it, so that a busy machine changes no figure."""

    def stream_(*args):
        sent, chunks = stream(*args)
        lines = b"".join(chunk for _, chunk in chunks).splitlines(keepends=True)
        dues = [re.search(rb'"due": ([\d.e-]+)', line) for line in lines]
        return sent, [
            (sent + int(1e9 * float(due[1] if due else 0)), line)
            for due, line in zip(dues, lines, strict=True)
        ]

    return stream_


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(Client, "stream", punctually(Client.stream))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    running = ChatServer()
    yield running
    running.stop()


@pytest.fixture
def create(server, tmp_path):
    """Makes the folder of a run on that server."""

    def create_(**keys):
        keys = {"build": server.url, "generate": 12, "prompts": "chat", "requests": 2, "rounds": 1} | keys
        keys.setdefault("seed", 1)  # it picks the prompts
        loaded = matrix.load(None, {key: value for key, value in keys.items() if value}, on_gpu=False)
        return Experiment(loaded, None).create(tmp_path / "run", ["forkctl", "run"])

    return create_


def measured(folder):
    schedule.measure(folder, [lanes.Lane()])
    return folder.read().measurements
