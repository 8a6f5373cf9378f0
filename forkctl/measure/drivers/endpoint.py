"""A running OpenAI-compatible server, timed by the client. forkctl neither starts nor stops it."""

import contextlib
import functools
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import httpx

from forkctl import storage
from forkctl.builds import archive
from forkctl.builds.binaries import Build
from forkctl.errors import ForkctlError, InputError, suggest
from forkctl.measure import drivers, privacy
from forkctl.measure.child import MALFORMED, Cancelled, CellError
from forkctl.measure.drivers import Problem, _chat, _client, _keys, _load, _requests, _stream
from forkctl.measure.job import Job
from forkctl.measure.target import Target
from forkctl.runs.record import BuildFacts, Clock, Sample

PROGRAM = "llama-server"
OWN_FLAGS: tuple[str, ...] = ()
CLOCK: Clock = "client"

ResultT = TypeVar("ResultT")

_NAME = __name__.rpartition(".")[2]
_CHAT = "/chat/completions"
_VERSIONS = (
    ("/props", "build_info", f"{_requests.LLAMA} "),
    ("/api/version", "version", f"{_requests.OLLAMA} "),
    ("/version", "version", ""),
)


@dataclass(frozen=True)
class Connection:
    http: httpx.Client
    limit: float
    opened: float
    job: Job | None

    @property
    def time_left(self) -> float:
        return max(0.1, self.opened + self.limit - time.monotonic())

    def watch(self) -> None:
        """No child can be killed here to end the wait, so the wait itself is watched."""
        if self.job and self.job.cancel and self.job.cancel.is_set():
            raise Cancelled
        if time.monotonic() > self.opened + self.limit:
            raise httpx.ReadTimeout("")


class Introduction(NamedTuple):
    base: str
    """As OpenAI's clients take it."""
    models: list[str]
    version: str | None
    product: str


class Endpoint(Target):
    driver = _NAME
    backend = "remote"
    has_cuda_graphs = False
    is_ik = False

    def __init__(self, name: str, among: Sequence[str]) -> None:
        """`among` are all of the run's builds."""
        super().__init__(Build(name, Path(), None))
        self._bases = _bases_of(name)
        self.greetings: dict[str, tuple[str, dict[str, Any] | _client.Refused]] = {}
        self.url = self._bases[0].removesuffix("/v1")
        self._among = [_bases_of(other)[0].removesuffix("/v1") for other in (name, *among) if _is_url(other)]

    @functools.cached_property
    def key(self) -> str:
        return _keys.choose(self.url, self._among, _demand)

    @functools.cached_property
    def introduction(self) -> Introduction:
        return _briefly(self.url, self.key, self._introduce)

    def _introduce(self, client: _client.Client) -> Introduction:
        """A server need not list its models. Its base is then the one at which a chat is not unknown."""
        listings = ((base, found) for base in self._bases if (found := _models(client, base)))
        base, listed = next(listings, ("", []))
        answering = (base for base in self._bases[1:] if self._is_only_at(base, client))
        version = _version(client, self.url)
        is_vllm = any(model.get("owned_by") == "vllm" for model in listed)
        return Introduction(
            base or next(answering, self._bases[0]),
            [_stream.error_message(model["id"]) for model in listed],
            version and self.shown(version),
            _requests.VLLM if is_vllm else (version or "").partition(" ")[0],
        )

    def _is_only_at(self, base: str, client: _client.Client) -> bool:
        if not httpx.URL(base).path.strip("/"):
            return False
        first, own = (_refusal(partial(client.post, url + _CHAT, {})) for url in (self._bases[0], base))
        return bool(first and first.status == 404 and not (own and own.status == 404))

    @property
    def base(self) -> str:
        """Also of a server that is down."""
        try:
            return self.introduction.base
        except ForkctlError:
            return self._bases[0]

    def shown(self, name: str) -> str:
        return name.replace(self.key, "[key]") if self.key else name

    def facts(self) -> BuildFacts:
        _, models, version, _ = self.introduction
        # A server with several models may gain one without changing the others.
        fingerprint = storage.digest([self.url, version, models if len(models) == 1 else None])
        return BuildFacts(
            label=self.build.name, fingerprint=fingerprint, bin_dir="", backend=self.backend, version=version
        )

    def _help(self, program: str) -> None:
        return None

    def _variables(self, program: str) -> set[str]:
        return set()


def reach(build: str, among: Sequence[str]) -> Endpoint | None:
    return Endpoint(build, among) if _is_url(build) else None


def unsupported(job: Job) -> str | None:
    s = job.settings
    if not isinstance(job.target, Endpoint):
        return f"The {_NAME} driver needs a URL as its build, such as http://localhost:8080, not {s.build}."
    if s.driver not in (drivers.DEFAULT, _NAME):
        return f"{s.build} is a running server, which the {s.driver} driver cannot measure."
    if s.args:
        return (
            f"{s.build} is running already, so it takes no `args` or `flags`. Use `request`, or restart it."
        )
    return None


def check(jobs: Sequence[Job]) -> Iterator[Problem | str]:
    yield from _requests.check(jobs, _product, _checks_field)
    standing_for: dict[tuple[str, str], str] = {}
    for job in jobs:
        build, wanted, served = job.settings.build, job.settings.model, _endpoint(job).shown(_model_for(job))
        if served != wanted and "model" not in job.request:
            yield f"{build} was asked for its model `{served}`" + (
                "." if wanted == drivers.SERVED_MODEL else f", which is taken to be {wanted}."
            )
        if (other := standing_for.setdefault((build, served), wanted)) != wanted:
            yield Problem(
                f"{build} would answer for both {other} and {wanted} with `{served}`.", "Give it one model."
            )


def _product(job: Job) -> str:
    """A proxy such as llama-swap hides the pages by which a server is known, but not the marks on its answers."""
    if (product := _endpoint(job).introduction.product) in _requests.READ:
        return product
    answer = _greeted(job, {})[1]
    if isinstance(answer, _client.Refused):
        return product
    if answer.get("system_fingerprint") == "fp_ollama":
        return _requests.OLLAMA
    timings = answer.get("timings")
    return _requests.LLAMA if isinstance(timings, dict) and "predicted_per_token_ms" in timings else product


def _checks_field(job: Job, name: str) -> bool:
    """A server that reads a field refuses a value that makes no sense. One that ignores it has no complaint."""
    limit, plain = _greeted(job, {})
    answer = _greeted(job, {name: [[None]]}, [limit])[1]
    is_refused = isinstance(answer, _client.Refused) and answer.status in (400, 422, 500)
    return is_refused and not isinstance(plain, _client.Refused)


def _greeted(
    job: Job, fields: dict[str, Any], limits: Sequence[str] = ("max_tokens", "max_completion_tokens")
) -> tuple[str, dict[str, Any] | _client.Refused]:
    """The first name for the limit that the server takes, and its answer to a chat of one token."""
    target = _endpoint(job)
    chat = {"model": _model_for(job), "messages": [{"role": "user", "content": "Hi"}], **fields}

    def ask(client: _client.Client) -> tuple[str, dict[str, Any] | _client.Refused]:
        for limit in limits:
            try:
                with contextlib.suppress(httpx.RemoteProtocolError, *MALFORMED):
                    return limit, client.post(target.base + _CHAT, chat | {limit: 1})
                return limit, {}
            except _client.Refused as refusal:
                last = refusal
        return limits[-1], last

    if (key := repr((chat, limits))) not in target.greetings:
        target.greetings[key] = _briefly(target.url, target.key, ask, job.time_limit)
    return target.greetings[key]


def command(job: Job) -> list[str]:
    return ["POST", _endpoint(job).base + _CHAT]


def usage(job: Job) -> str:
    url = job.target.base if isinstance(job.target, Endpoint) else job.settings.build
    return f"export OPENAI_BASE_URL={shlex.quote(url)}" + job.request_comment


@contextlib.contextmanager
def session(job: Job, log_file: Path) -> Iterator[Connection]:
    """The server's own log is out of reach, so the cell's holds only the request and its outcome."""
    outcome = "done"
    try:
        with _connect(_endpoint(job).url, _endpoint(job).key, job.time_limit, job) as connection:
            yield connection
    except ForkctlError as error:
        outcome = error.message
        raise CellError(outcome) from None
    finally:
        log_file.parent.mkdir(exist_ok=True)
        log_file.write_text(f"{shlex.join(command(job))}\n{outcome}\n")


def measure(job: Job, child: Connection) -> Sample:
    client, target = _client.Client(child.http, child), _endpoint(job)
    running = _chat.Running(
        _model_for(job), target.base + _CHAT, target.introduction.product == _requests.LLAMA
    )
    (sample,) = _load.in_threads(lambda _: _chat.measure(job, client, running), 1, child.watch)
    return sample.model_copy(
        update={"failure": sample.failure and privacy.without_key(target.key, sample.failure)}
    )


def _endpoint(job: Job) -> Endpoint:
    assert isinstance(job.target, Endpoint)
    return job.target


def _is_url(build: str) -> bool:
    return build.lower().startswith(("http://", "https://"))


def _bases_of(name: str) -> list[str]:
    """People paste the server's address, its base URL or the whole path of a request. The likeliest comes first."""
    if re.search(r"://[^/]*@|[?#]", name):
        raise InputError(
            "A server's URL holds a user, a query or a fragment, and the URL is stored with the results.",
            f"Leave that out, and put the key in {_keys.VARIABLE}.",
        )
    if name.endswith(archive.SUFFIXES):
        raise InputError(f"{name} is an archive, not a server.", "Download it, and name the file.")
    try:
        url = httpx.URL(name)
        usable = url.host and (url.port or 80) < 65536 and not re.search(r"\s", name)
    except (httpx.InvalidURL, UnicodeError):
        usable = False
    if not usable:
        raise InputError("A build is not the URL of a server.", "Write it as http://HOST:PORT.")
    typed = str(url).rstrip("/")
    if base := re.fullmatch(rf"(.+//.+){_CHAT}|(.+//.+/v\d+)(/models)?", typed):
        return [base[1] or base[2]]
    return [f"{typed}/v1", typed]


@contextlib.contextmanager
def _connect(url: str, key: str, limit: float, job: Job | None = None) -> Iterator[Connection]:
    """Whatever goes wrong inside becomes a CellError, which never holds the key."""
    try:
        with _client.http_client(url, **({"Authorization": f"Bearer {key}"} if key else {})) as http:
            yield Connection(http, limit, time.monotonic(), job)
        return
    except httpx.TimeoutException:
        cause = f"it hung, or needs more than the time limit of {limit:g} s" + (
            " (key `timeout`)" if job else ""
        )
    except httpx.ConnectError as error:
        cause = f"it cannot be reached: {error}"
    except httpx.HTTPError as error:
        cause = f"the connection broke off: {_stream.error_message(error)}"
    except MALFORMED as error:
        cause = f"its answer is not OpenAI's: {error!a:.200}"
    except _client.Refused as error:
        hints = dict.fromkeys((401, 403), f" (its key belongs in {_keys.VARIABLE})")
        hints[404] = f" (at {command(job)[1]})" if job else ""
        cause = error.message + hints.get(error.status, "")
    except CellError as error:
        cause = error.message
    raise CellError(privacy.without_key(key, cause))


def _briefly(url: str, key: str, ask: Callable[[_client.Client], ResultT], seconds: float = 10) -> ResultT:
    try:
        with _connect(url, key, seconds) as connection:
            client = _client.Client(connection.http, connection)
            return _load.in_threads(lambda _: ask(client), 1, connection.watch)[0]
    except CellError as error:
        raise ForkctlError(
            f"The server at {url} cannot be measured: {error.message}.",
            "Start it and check its address; forkctl does not start it.",
        ) from None


def _refusal(ask: Callable[[], object]) -> _client.Refused | None:
    try:
        with contextlib.suppress(httpx.RemoteProtocolError, *MALFORMED):
            ask()
    except _client.Refused as refusal:
        return refusal
    return None


def _demand(url: str) -> _keys.Demand:
    """Some servers list their models to anyone, and want a key only for a chat."""

    def ask(client: _client.Client) -> _keys.Demand:
        for base in _bases_of(url):
            for request in (partial(client.get, f"{base}/models"), partial(client.post, base + _CHAT, {})):
                if (refusal := _refusal(request)) and refusal.status in (401, 403):
                    return _keys.Demand(True, refusal.server == _requests.LLAMA)
        return _keys.Demand(False, False)

    return _briefly(url, "", ask)


def _models(client: _client.Client, base: str) -> list[dict[str, Any]]:
    try:
        return [model for model in client.get(f"{base}/models")["data"] if model["id"]]
    except _client.Refused as refusal:
        if refusal.status not in (400, 404, 405, 501):
            raise
    except MALFORMED:
        pass
    return []


def _version(client: _client.Client, url: str) -> str | None:
    for path, key, product in _VERSIONS:
        with contextlib.suppress(CellError, httpx.RemoteProtocolError, *MALFORMED):
            return product + _stream.error_message(client.get(url + path)[key])
    return None


def _model_for(job: Job) -> str:
    """What the server calls the cell's model. Its only model may stand for a file, but not for another name."""
    wanted, served = job.settings.model, _endpoint(job).introduction.models
    if "model" in job.request or not served:
        return str(job.request.get("model", wanted))
    spellings = (
        wanted,
        f"{wanted}:latest",
        wanted.removeprefix("hf:"),
        str(job.model),
        PurePath(wanted).name,
    )
    is_file = job.model != Path(wanted) or os.access(job.model, os.F_OK)
    only = served[0] if len(served) == 1 and (is_file or wanted == drivers.SERVED_MODEL) else None
    if found := next((name for name in spellings if name in served), only):
        return found
    named = "was given no model" if wanted == drivers.SERVED_MODEL else f"has no model `{wanted}`"
    raise InputError(
        f"{job.settings.build} {named}. {suggest(wanted, map(_endpoint(job).shown, served[:40]))}",
        "Name one with --model, or with `--request model=NAME` beside a build that needs a file.",
    )
