"""From a MODEL and the user's flags to a running server, which takes this process's place."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from forkctl.builds import launch
from forkctl.builds.binaries import Build
from forkctl.builds.recipe import Overrides
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.host import gpu
from forkctl.measure import arguments
from forkctl.models import catalog, hub, names
from forkctl.models.catalog import Model
from forkctl.studies.serve import checks, given, memory, programs, settings
from forkctl.studies.serve.given import Given

log = logging.getLogger(__name__)

PROGRAM = "llama-server"
HOST, PORT = "127.0.0.1", "9931"
"""Upstream's own at the pin."""

_OTHER_MODEL = ("-m", "--model", "-mu", "--model-url", *given.REPOSITORY[:-1])
_NO_UI = ("--no-ui", "--no-webui", "--path", "LLAMA_ARG_NO_UI", "LLAMA_ARG_STATIC_PATH")
_SECRET_FLAGS = ("--api-key", *given.HUB_TOKEN)


@dataclass(frozen=True)
class Request:
    model: str
    flags: Sequence[str] = ()
    fork: Fork | None = None
    build: str | None = None
    overrides: Overrides = Overrides()  # noqa: RUF009
    tuned: bool = True
    force: bool = False


@dataclass(frozen=True)
class Server:
    build: Build
    model: Model
    own: tuple[str, ...]
    """The flags that name the model's files."""
    speed: memory.Setting
    cure: dict[str, str]
    source: programs.Source


def serve(request: Request) -> NoReturn:
    user = Given(request.flags)
    hosts, port = (
        [host.strip() for host in user.last(given.HOST, HOST).split(",")],
        user.last(given.PORT, PORT),
    )
    for host in () if user.has(["--reuse-port", "LLAMA_ARG_REUSE_PORT"]) else hosts:
        if not host.endswith(".sock"):
            checks.require_free(host, port)
    server = prepare(request, with_ui=not user.has(_NO_UI))
    log.info("%s", _in_shell(server, request.flags, hide_keys=True))
    for host in hosts:
        log.info("Serving %s at %s", request.model, _address(host, port, user))
        if not re.fullmatch(r"localhost|127\..*|::1|.*\.sock", host) and not any(user.values(given.KEY)):
            log.warning("Anyone who can reach %s can use it. --api-key-file asks them for a key.", host)
    launch.launch(server.build, PROGRAM, _args(server, request.flags), server.speed.env | server.cure)


def dry_run(request: Request) -> str:
    server = prepare(request, with_ui=not Given(request.flags).has(_NO_UI), make=False)
    return _in_shell(server, request.flags, hide_keys=False)


def prepare(request: Request, *, with_ui: bool, make: bool = True) -> Server:
    """Without `make` nothing is fetched or compiled, and paths say where it would be."""
    if arguments.has(request.flags, _OTHER_MODEL):
        raise InputError("The flags name a model too.", "Give it as MODEL, which takes what -m and -hf do.")
    user = Given(request.flags)
    model = catalog.locate(request.model)
    source = programs.choose(request.fork, request.build, request.overrides)

    def require_room() -> None:
        if model.header and not request.force:
            checks.require_room(request.model, model.header, user)

    require_room()
    was_here = model.path.exists()
    if make and not was_here:
        converts = request.model.startswith("synth:") or source.fork
        model = catalog.obtain(request.model, source.fork if converts else programs.bundled_copy())
        require_room()
    own = ["-m", str(model.path)]
    projector = None if user.has(given.ANY_PROJECTOR) else _projector(model, make, was_here)
    own += ["--mmproj", str(projector)] if projector else []
    own += ["--alias", model.name] if names.on_hub(model.name) and not user.has(given.ALIAS) else []
    if user.has(["--ui", "--webui"]):
        programs.retry_web_ui()

    def get(flags: Sequence[str]) -> Build:
        kernels = None
        if (gpu.devices() or request.overrides.cuda_architectures) and not source.finished and model.header:
            files = [str(model.path) if model.path.exists() else model.name]
            files += [str(projector)] if projector and projector.exists() else []
            kernels = settings.kernels(files, Given(flags), source.fork)
        return source.obtain(kernels, with_ui) if make else source.expected(kernels, with_ui)

    build = get(request.flags)
    known = memory.recall(model.path, build)
    speed = settings.for_speed(model, build, request.flags, known if request.tuned else memory.Known())
    if build.is_lean() and arguments.has(speed.args, (*given.CACHE_TYPES, *given.DRAFT_MODEL)):
        build = get([*speed.args, *request.flags])
    cure = {
        name: value for each in known.cures.values() for name, value in each.items() if name not in os.environ
    }
    if cure:
        log.info("`doctor` found that this model needs %s on this machine.", _assignments(cure))
    return Server(build, model, tuple(own), speed, cure, source)


def _projector(model: Model, fetch: bool, was_here: bool) -> Path | None:
    if not names.on_hub(model.name):
        return None
    try:
        return hub.projector(names.parse(model.name), model.path, fetch)
    except ForkctlError as error:
        if not was_here:
            raise
        log.warning(
            "The server will take only text, since the model's projector is not here. %s", error.message
        )
        return None


def _args(server: Server, flags: Sequence[str]) -> list[str]:
    user = Given(flags)
    address: list[str] = []
    for spellings, usual in ((given.HOST, HOST), (given.PORT, PORT)):
        unseen = server.build.foreign and not arguments.has(flags, spellings)  # a ref gets no config.ini
        if unseen or not user.has(spellings):
            address += [spellings[0], user.last(spellings, usual)]
    return [*server.own, *address, *server.speed.args, *flags]


def _in_shell(server: Server, flags: Sequence[str], hide_keys: bool) -> str:
    build, args, env = server.build, _args(server, flags), server.speed.env | server.cure
    if hide_keys:
        args = [
            "HIDDEN" if arguments.has([before], _SECRET_FLAGS) else word
            for before, word in zip(["", *args], args, strict=False)
        ]
    if build.foreign:
        program = ["forkctl", "exec", str(build.bin_dir), "--", PROGRAM]
    else:
        program = [str(build.bin_dir / PROGRAM)]
        needed = launch.needed_variables(build)
        env = {name: value for name, value in needed.items() if value != str(build.bin_dir)} | env
    return f"{_assignments(env)} {shlex.join([*program, *args])}".strip()


def _assignments(env: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())


def _address(host: str, port: str, user: Given) -> str:
    if host.endswith(".sock"):
        return host
    if int(port) == 0:
        return f"{host}, on the port that its log gives"
    scheme = "https" if user.has(["--ssl-cert-file", "LLAMA_ARG_SSL_CERT_FILE"]) else "http"
    prefix = user.last(["--api-prefix", "LLAMA_ARG_API_PREFIX"])
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{prefix}"
