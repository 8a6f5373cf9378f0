"""Carries httpx's requests over the standard library's client, which reads a streamed token in half the time."""

import contextlib
import http.client
import ssl
from collections.abc import Iterator

import httpx


class Transport(httpx.BaseTransport):
    """One connection for each request, since servers close idle ones."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, timeout = request.url, request.extensions["timeout"]["read"]
        connection = (
            http.client.HTTPSConnection(url.host, url.port or 443, timeout=timeout, context=self._tls)
            if url.scheme == "https"
            else http.client.HTTPConnection(url.host, url.port or 80, timeout=timeout)
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            with _failing_as(httpx.ConnectError):
                connection.connect()
            with _failing_as(httpx.RemoteProtocolError):
                connection.request(
                    request.method, url.raw_path.decode(), request.read() or None, request.headers
                )
                answer = connection.getresponse()
            on_failure.pop_all()
        return httpx.Response(answer.status, headers=answer.getheaders(), stream=_Body(connection, answer))


class _Body(httpx.SyncByteStream):
    def __init__(self, connection: http.client.HTTPConnection, answer: http.client.HTTPResponse) -> None:
        self._connection, self._answer = connection, answer

    def __iter__(self) -> Iterator[bytes]:
        with _failing_as(httpx.RemoteProtocolError):
            while piece := self._answer.read1(1 << 16):
                yield piece

    def close(self) -> None:
        self._answer.close()
        self._connection.close()


@contextlib.contextmanager
def _failing_as(kind: type[httpx.TransportError]) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise httpx.ReadTimeout("timed out") from None
    except (OSError, http.client.HTTPException) as error:
        raise kind(f"{error!s:.200}") from None
