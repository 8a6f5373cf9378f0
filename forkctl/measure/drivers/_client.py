"""Talks to a server over HTTP, and connects to a llama-server that forkctl has started."""

import contextlib
import json
import ssl
import time
from collections.abc import Iterator
from typing import Any, Protocol

import httpx
import psutil

from forkctl.measure.child import MALFORMED, CellError, Child
from forkctl.measure.drivers import _common, _stream
from forkctl.measure.drivers._transport import Transport

LISTENING = r"listening on http://127\.0\.0\.1:(\d+)\D"

_LISTENING_SOMEWHERE = "HTTP server listening"  # ik_llama.cpp, which does not say what port 0 became
_MAX_BYTES_A_TOKEN = 4096
_MAX_ANSWER_BYTES = 64 << 20


class Deadline(Protocol):
    @property
    def time_left(self) -> float: ...


class Refused(CellError):
    """The server answered with an error status."""

    def __init__(self, status: int, message: str, server: str = "") -> None:
        super().__init__(f"the server answered HTTP {status}: {message}")
        self.status, self.server = status, server


class Client:
    def __init__(self, http: httpx.Client, child: Deadline) -> None:
        self._http = http
        self._deadline = child

    def get(self, path: str) -> Any:
        return json.loads(
            b"".join(chunk for _, chunk in self._exchange("GET", path, None, _MAX_ANSWER_BYTES)[1])
        )

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        chunks = self._exchange("POST", path, body, _MAX_ANSWER_BYTES)[1]
        answer = json.loads(b"".join(chunk for _, chunk in chunks))
        if not isinstance(answer, dict):
            raise CellError(f"the answer to {path} is not a JSON object")
        if "error" in answer:
            raise CellError(f"the server reported an error: {_stream.error_message(answer)}")
        return answer

    def tokenize(self, text: str, start: bool = False) -> list[int]:
        tokens: list[int] = self.post("/tokenize", {"content": text, "add_special": start})["tokens"]
        return tokens

    def filler(self, count: int, seed: str, start: bool = True) -> list[int]:
        """Exactly `count` tokens."""
        tokens = self.tokenize(_common.filler(count + 1, seed), start)[:count]
        if len(tokens) < count:
            raise CellError("the model's tokenizer made too few tokens of plain text")
        return tokens

    def stream(self, body: dict[str, Any], path: str = "/completion") -> tuple[int, list[tuple[int, bytes]]]:
        """When the request was sent, and each piece of the answer with its arrival."""
        # The last event of /completion repeats the prompt.
        tokens = (
            (body.get("n_predict") or body.get("max_tokens") or body["max_completion_tokens"])
            + 4 * len(body.get("prompt", ()))
            + 256
        )
        return self._exchange("POST", path, body | {"stream": True}, tokens * _MAX_BYTES_A_TOKEN)

    def _exchange(
        self, method: str, path: str, body: dict[str, Any] | None, room: int
    ) -> tuple[int, list[tuple[int, bytes]]]:
        request = self._http.build_request(method, path, json=body, timeout=self._deadline.time_left)
        chunks, sent = [], time.perf_counter_ns()
        with contextlib.closing(self._http.send(request, stream=True)) as response:
            # A gateway may compress although it was asked not to. Not decoding is the quicker way.
            for chunk in (
                response.iter_bytes() if "content-encoding" in response.headers else response.iter_raw()
            ):
                chunks.append((time.perf_counter_ns(), chunk))
                if (room := room - len(chunk)) < 0:
                    raise CellError("the stream did not end")
        if not response.is_success:
            content: Any = b"".join(chunk for _, chunk in chunks).decode(errors="replace")
            with contextlib.suppress(ValueError, RecursionError):
                content = json.loads(content)
            message = _stream.error_message(content) or response.reason_phrase
            raise Refused(response.status_code, message, response.headers.get("server", ""))
        return sent, chunks


def http_client(url: str, **headers: str) -> httpx.Client:
    """It uses no proxy, which would be timed too."""
    return httpx.Client(
        base_url=url,
        trust_env=False,
        transport=Transport(ssl.create_default_context() if url.startswith("https") else None),
        headers={"Accept-Encoding": "identity", **headers},
    )


@contextlib.contextmanager
def connect(child: Child) -> Iterator[Client]:
    """Waits until the server is ready. Whatever goes wrong inside becomes the cell's failure."""
    port = child.wait_for(f"{LISTENING}|{_LISTENING_SOMEWHERE}")[1] or _port_of(child)
    with http_client(f"http://127.0.0.1:{port}") as http:
        try:
            while http.get("/health", timeout=child.time_left).status_code == httpx.codes.SERVICE_UNAVAILABLE:
                time.sleep(0.02)
            yield Client(http, child)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise child.failure(f"the connection broke off: {error}") from None
        except MALFORMED as error:
            raise child.failure(f"the server's answer is not llama-server's: {error!a:.200}") from None
        except CellError as error:
            raise child.failure(error.message) from None


def _port_of(child: Child) -> int:
    """The server has bound its port by now, and is about to listen on it."""
    for _ in range(250):
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(child.pid)
            for process in (top, *top.children(recursive=True)):
                for connection in process.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN and connection.laddr:
                        return connection.laddr[1]
        time.sleep(0.02)
    raise child.failure("it said that it was listening, and has no open port")
