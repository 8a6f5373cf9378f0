"""Examines the server that `serve` would start, and tells `serve` what it must turn off."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace

from forkctl import storage
from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure import arguments
from forkctl.measure.drivers.server import OWN_FLAGS, PROGRAM
from forkctl.measure.fill import new_folder
from forkctl.measure.order import Order
from forkctl.measure.target import Target
from forkctl.series.template import bundled_fork
from forkctl.studies.answer import Answer
from forkctl.studies.doctor import switches
from forkctl.studies.doctor.exam import Exam
from forkctl.studies.doctor.page import Page
from forkctl.studies.serve import given, memory
from forkctl.studies.serve.workflow import Request, Server, prepare

# They decide who can reach a server, and not what it computes.
_OF_ACCESS = (*OWN_FLAGS, *given.ALIAS, "--api-prefix", "--ssl-key-file", "--ssl-cert-file", "--log-file")
_SURELY_FITS = 0.8


def doctor(request: Request, format: str) -> Answer:
    server = prepare(request, with_ui=False)
    build, declared = server.build, (server.source.fork or bundled_fork()).variables
    build.program("llama-perplexity")
    off = switches.all_off(declared, Target(build).variables(PROGRAM))
    if not off:
        raise InputError(
            f"{build.name} has no switch that fork.yaml declares, so it cannot be held against upstream's kernels.",
            f"Compare two builds instead: `forkctl quality --model {shlex.quote(request.model)} --build A,B`.",
        )
    flags = _flags(server, request.flags)
    own = server.speed.env | {name: os.environ[name] for name in declared if os.environ.get(name)}
    on_gpu = build.backend != "cpu"
    keys = {
        "model": [str(server.model.path)],
        "build": [str(build.bin_dir)],
        "args": [shlex.join(flags)],
        "generate": [128 if on_gpu else 32],
        "prompt": [512 if on_gpu else 128],
    }
    order = Order(
        server.source.fork or bundled_fork(), keys=keys, command=["forkctl", "doctor", request.model]
    )
    results = request.fork or replace(bundled_fork(), root=storage.cache_dir())
    with new_folder(Order(results), "doctor") as path:
        exam = Exam(replace(order, output=path), off, own)
        result = exam.first()
    cure = exam.cure(result) if result.fault or result.slow else {}
    page = Page(result, build, flags, cure)
    scored = bool(result.quality and result.quality.verdict)
    if cure or scored:
        # A cure is taken back only by an exam of the very settings that needed it.
        settings = shlex.join([*(f"{name}={value}" for name, value in sorted(own.items())), *flags])
        cures = memory.recall(server.model.path, build).cures | {settings: cure}
        memory.remember(server.model.path, build, cures=cures)
    problems = [] if scored and not cure else [page.conclusion]
    return Answer(page.render(format), problems, f"The measurements and logs are in {path}.")


def _flags(server: Server, typed: Sequence[str]) -> list[str]:
    groups = arguments.grouped([*server.speed.args, *typed])
    flags = [word for group in groups if not arguments.has(group[:1], _OF_ACCESS) for word in group]
    cards, header = gpu.devices(), server.model.header
    weights = sum(tensor.size for tensor in header.tensors) if header else 0
    if server.build.backend != "cuda" or not cards:
        return flags
    # A run keeps to one GPU and to all layers unless it is told, and a server does not.
    if cards[1:] and not arguments.has(flags, arguments.DEVICES):
        flags += ["-sm", "layer"]
    tight = weights > _SURELY_FITS * sum(card.free_memory() for card in cards)
    if tight and not arguments.has(flags, (*arguments.FIT, *arguments.GPU_LAYERS)):
        flags += ["--fit", "on"]
    return flags
