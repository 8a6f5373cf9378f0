"""Talks to a llama-server that forkctl has started."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import httpx

from forkctl.bench.child import CellError, Child
from forkctl.bench.drivers import _common, _stream

LISTENING = r"listening on http://127\.0\.0\.1:(\d+)\D"

_MAX_BYTES_A_TOKEN = 4096


class Client:
    def __init__(self, http: httpx.Client, child: Child) -> None:
        self._http = http
        self._child = child

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        response = self._http.post(path, json=body, timeout=self._child.time_left)
        answer: dict[str, Any] = _checked(response).json()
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

    def stream(self, body: dict[str, Any]) -> tuple[int, list[tuple[int, bytes]]]:
        """When the request was sent, and each piece of the answer with its arrival."""
        request = self._http.build_request(
            "POST", "/completion", json=body | {"stream": True}, timeout=self._child.time_left
        )
        chunks, room = [], (body["n_predict"] + 4 * len(body["prompt"]) + 256) * _MAX_BYTES_A_TOKEN
        sent = time.perf_counter_ns()
        with contextlib.closing(_checked(self._http.send(request, stream=True))) as response:
            for chunk in response.iter_raw():
                chunks.append((time.perf_counter_ns(), chunk))
                if (room := room - len(chunk)) < 0:
                    raise CellError("the stream did not end")
        return sent, chunks


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    message = response.text[:300]
    with contextlib.suppress(ValueError):
        message = _stream.error_message(response.json())
    raise CellError(f"the server answered HTTP {response.status_code}: {message}")


@contextlib.contextmanager
def connect(child: Child) -> Iterator[Client]:
    """Waits until the server is ready. Whatever goes wrong inside becomes the cell's failure."""
    port = child.wait_for(LISTENING)[1]
    # trust_env: no proxy. verify: loading certificates takes longer than a short measurement's requests.
    # Connections are not kept, since the server closes idle ones.
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        trust_env=False,
        verify=False,
        headers={"Accept-Encoding": "identity"},
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    ) as http:
        try:
            while http.get("/health", timeout=child.time_left).status_code == httpx.codes.SERVICE_UNAVAILABLE:
                time.sleep(0.02)
            yield Client(http, child)
        except httpx.HTTPError as error:
            raise child.failure(f"the connection broke off: {error}") from None
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise child.failure(f"the server's answer is not llama-server's: {error!r}") from None
        except CellError as error:
            raise child.failure(error.message) from None
