"""A running OpenAI-compatible server on loopback, which keeps its requests and fails as it is told to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.key, self.fault = ["small"], None, None
        self.tokens_an_event, self.pause = 1, 0.001
        self.requests, self.closing = [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that has given up


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() if content else b"")

    def event(self, **content):
        self.wfile.write(f"data: {json.dumps(content)}\n\n".encode())

    def denied(self):
        given = self.headers.get("Authorization")
        if refused := self.server.key and given != f"Bearer {self.server.key}":
            self.answer(401, {"error": {"message": f"wrong key: {given}"}})
        return refused

    def do_GET(self):
        pages = {
            "/v1/models": {"data": [{"id": name} for name in self.server.models]},
            "/api/version": {"version": "0.9.1"},
        }
        if not self.denied():
            self.answer(200 if self.path in pages else 404, pages.get(self.path))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = server.fault
        if self.denied():
            return
        if fault == "strict" and "cache_prompt" in body:
            self.answer(400, {"error": {"message": "unknown field"}})
            return
        server.requests.append(body)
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
        for number in range(0, body["max_tokens"], server.tokens_an_event):
            time.sleep(server.pause)
            self.event(choices=[{"delta": {"content": " again and" if fault == "loops" else f" w{number}"}}])
        if fault != "cut":
            words = sum(len(message["content"].split()) for message in body["messages"])
            self.event(choices=[{"delta": {}, "finish_reason": "length"}])
            self.event(choices=[], usage={"prompt_tokens": words, "completion_tokens": body["max_tokens"]})
            self.wfile.write(b"data: [DONE]\n\n")
