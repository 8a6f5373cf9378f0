"""A running OpenAI-compatible server, timed by the client. forkctl neither starts nor stops it."""

import contextlib
import functools
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import httpx

from forkctl import storage
from forkctl.builds import archive
from forkctl.builds.binaries import Build
from forkctl.errors import ForkctlError, InputError, suggest
from forkctl.measure import drivers
from forkctl.measure.child import Cancelled, CellError
from forkctl.measure.drivers import Problem, _chat, _client, _load, _requests, _stream
from forkctl.measure.job import Job
from forkctl.measure.target import Target
from forkctl.runs.record import BuildFacts, Clock, Sample

PROGRAM = "llama-server"
OWN_FLAGS: tuple[str, ...] = ()
CLOCK: Clock = "client"
KEY_VARIABLE = "FORKCTL_API_KEY"

_NAME = __name__.rpartition(".")[2]
_SECONDS_TO_INTRODUCE_ITSELF = 10
_VERSIONS = (
    ("/props", "build_info", "llama.cpp "),
    ("/api/version", "version", "Ollama "),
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


class Endpoint(Target):
    driver = _NAME
    backend = "remote"
    has_cuda_graphs = False
    is_ik = False

    def __init__(self, name: str) -> None:
        super().__init__(Build(name, Path(), None))
        self.url = _root_of(name)

    @contextlib.contextmanager
    def connect(self, limit: float, job: Job | None = None) -> Iterator[Connection]:
        """Whatever goes wrong inside becomes a CellError, which never holds the key."""
        key = _key_for(self.url)
        try:
            with _client.http_client(self.url, **({"Authorization": f"Bearer {key}"} if key else {})) as http:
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
        except _client.MALFORMED as error:
            cause = f"its answer is not OpenAI's: {error!a:.200}"
        except CellError as error:
            denied = isinstance(error, _client.Refused) and error.status in (401, 403)
            cause = error.message + (f" (its key belongs in {KEY_VARIABLE})" if denied else "")
        raise CellError(_hidden(key, cause))

    @functools.cached_property
    def introduction(self) -> tuple[list[str], str | None]:
        """The names of its models, and its version."""
        try:
            with self.connect(_SECONDS_TO_INTRODUCE_ITSELF) as connection:
                client = _client.Client(connection.http, connection)
                ((models, version),) = _load.in_threads(
                    lambda _: (_models(client), _version(client)), 1, connection.watch
                )
        except CellError as error:
            raise ForkctlError(
                f"The server at {self.build.name} cannot be measured: {error.message}.",
                "Start it and check its address; forkctl does not start it.",
            ) from None
        key = _key_for(self.url)
        return [_hidden(key, name) for name in models], version and _hidden(key, version)

    def facts(self) -> BuildFacts:
        models, version = self.introduction
        # A server with several models may gain one without changing the others.
        fingerprint = storage.digest([self.url, version, models if len(models) == 1 else None])
        return BuildFacts(
            label=self.build.name, fingerprint=fingerprint, bin_dir="", backend=self.backend, version=version
        )

    def _help(self, program: str) -> None:
        return None

    def _variables(self, program: str) -> set[str]:
        return set()


def reach(build: str) -> Endpoint | None:
    return Endpoint(build) if build.lower().startswith(("http://", "https://")) else None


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
    yield from _requests.check(jobs)
    standing_for: dict[tuple[str, str], str] = {}
    for job in jobs:
        build, wanted, served = job.settings.build, job.settings.model, _model_for(job)
        if served != wanted and "model" not in job.request:
            yield f"{build} was asked for its model `{served}`" + (
                "." if wanted == drivers.SERVED_MODEL else f", which is taken to be {wanted}."
            )
        if (other := standing_for.setdefault((build, served), wanted)) != wanted:
            yield Problem(
                f"{build} would answer for both {other} and {wanted} with `{served}`.", "Give it one model."
            )


def command(job: Job) -> list[str]:
    return ["POST", _endpoint(job).url + _chat.PATH]


def usage(job: Job) -> str:
    url = job.target.url if isinstance(job.target, Endpoint) else job.settings.build
    return f"export OPENAI_BASE_URL={shlex.quote(f'{url}/v1')}" + job.request_comment


@contextlib.contextmanager
def session(job: Job, log_file: Path) -> Iterator[Connection]:
    """The server's own log is out of reach, so the cell's holds only the request and its outcome."""
    outcome = "done"
    try:
        with _endpoint(job).connect(job.time_limit, job) as connection:
            yield connection
    except CellError as error:
        outcome = error.message
        raise
    finally:
        log_file.parent.mkdir(exist_ok=True)
        log_file.write_text(f"{shlex.join(command(job))}\n{outcome}\n")


def measure(job: Job, child: Connection) -> Sample:
    try:
        model = _model_for(job)
    except ForkctlError as error:
        raise CellError(error.message) from None
    client = _client.Client(child.http, child)
    return _load.in_threads(lambda _: _chat.measure(job, client, model), 1, child.watch)[0]


def _endpoint(job: Job) -> Endpoint:
    assert isinstance(job.target, Endpoint)
    return job.target


def _root_of(name: str) -> str:
    """People paste the server's address, its base URL or the whole path of a request."""
    if "@" in name or "?" in name:
        raise InputError(
            "A server's URL holds a user, a password or a query, and the URL is stored with the results.",
            f"Leave that out, and put the key in {KEY_VARIABLE}.",
        )
    if name.endswith(archive.SUFFIXES):
        raise InputError(f"{name} is an archive, not a server.", "Download it, and name the file.")
    try:
        url = httpx.URL(name)
        usable = url.host and (url.port or 80) < 65536 and not re.search(r"\s", name)
    except (httpx.InvalidURL, UnicodeError):
        usable = False
    if not usable:
        raise InputError(f"`{name}` is not the URL of a server.", "Write it as http://HOST:PORT.")
    return re.sub(r"(/v1(/chat/completions|/models)?)?/*$", "", str(url.copy_with(fragment=None)), count=1)


def _key_for(url: str) -> str:
    """OpenAI's variable is for the server that OpenAI's own clients would send it to, and for no other."""
    openai = (os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com").rstrip("/").removesuffix("/v1")
    names = (KEY_VARIABLE, "OPENAI_API_KEY" if url == openai else "LLAMA_API_KEY")
    name = next((name for name in names if os.environ.get(name, "").strip()), "")
    key = os.environ.get(name, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError(f"{name} holds a character that no key has.", "Set it again, to the key alone.")
    return key


def _hidden(key: str, text: str) -> str:
    """A server may quote the key, and a message may be cut in the middle of it."""
    if not key:
        return text
    ends = "|".join(re.escape(key[:size]) for size in range(len(key), min(len(key), 6) - 1, -1))
    return re.sub(ends, "[key]", text)


def _models(client: _client.Client) -> list[str]:
    """Empty if it has no list, which a server need not have."""
    try:
        return [_stream.error_message(model["id"]) for model in client.get("/v1/models")["data"]]
    except _client.Refused as refusal:
        if refusal.status not in (404, 405, 501):
            raise
    except _client.MALFORMED:
        pass
    return []


def _version(client: _client.Client) -> str | None:
    for path, key, product in _VERSIONS:
        with contextlib.suppress(CellError, httpx.RemoteProtocolError, *_client.MALFORMED):
            return product + _stream.error_message(client.get(path)[key])
    return None


def _model_for(job: Job) -> str:
    """What the server calls the cell's model. Its only model may stand for a file, but not for another name."""
    wanted, served = job.settings.model, _endpoint(job).introduction[0]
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
        f"{job.settings.build} {named}. {suggest(wanted, served[:40])}",
        "Name one with --model, or with `--request model=NAME` beside a build that needs a file.",
    )
