"""Stands in for llama-server, to fail in the way that FAULT names. With no fault it answers correctly."""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAULT = os.environ.get("FAULT")
# JSON that replaces fields of each token's event, of the timings, or the whole of an answer that is not streamed.
EVENT, TIMINGS = (json.loads(os.environ.get(name, "{}")) for name in ("EVENT", "TIMINGS"))
ANSWER = os.environ.get("ANSWER", '{"tokens": [1, 2], "content": "ab"}')


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200):
        self.send_response(status)
        self.end_headers()

    def event(self, content):
        self.wfile.write(f"data: {json.dumps(content)}\n\n".encode())

    def do_GET(self):
        self.begin(503 if FAULT == "never-ready" else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.begin()
            self.wfile.write(json.dumps({"tokens": [7] * len(body["content"].split())}).encode())
            return
        self.begin(500 if FAULT == "http-error" else 200)
        if FAULT == "http-error":
            self.wfile.write(b'{"error": {"message": "no slot"}}')
            return
        if not body.get("stream"):
            self.wfile.write(ANSWER.encode())
            return
        count = body["n_predict"] - (FAULT == "short")
        for number in range(1, count + 1):
            self.event({"tokens": [number], "tokens_predicted": number} | EVENT)
            time.sleep(float(os.environ.get("PAUSE", 0)))
            if number == 3 and self.misbehave():
                return
        timings = {
            "predicted_n": count,
            "predicted_ms": count * float(os.environ.get("MS", 1)),
            "prompt_ms": 1,
        } | TIMINGS
        self.event(
            {"stop": True, "timings": timings | {"prompt_n": len(body["prompt"]) - (FAULT == "cached")}}
        )

    def misbehave(self):
        if FAULT == "crash":
            print("ggml.c:1: GGML_ASSERT(n > 0) failed", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        if FAULT == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "hang":
            signal.pause()
        if FAULT == "error-in-200":
            self.event({"error": {"message": "decode failed"}})
        if FAULT == "junk":
            self.wfile.write(b"data: <html>\n\n")
        while FAULT == "endless":
            self.wfile.write(b": ping\n" * 10_000)
        return FAULT in ("broken-stream", "error-in-200")


if "--help" in sys.argv:
    sys.exit()
print("environment:", dict(os.environ), "home:", list(Path.home().iterdir()), flush=True)
if FAULT == "once":
    if Path(os.environ["MARK"]).exists():
        sys.exit("GGML_ASSERT(first) failed")
    Path(os.environ["MARK"]).touch()
if FAULT == "no-memory":
    sys.exit("loading\ncudaMalloc failed: out of memory\nerror loading model")
while FAULT == "flood":
    print("x" * 100_000)
if FAULT == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
