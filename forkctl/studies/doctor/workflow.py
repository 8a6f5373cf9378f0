"""Examines the server that `serve` would start, and tells `serve` what it must turn off."""

import shlex
from dataclasses import replace

from forkctl import storage
from forkctl.errors import InputError
from forkctl.host import gpu
from forkctl.measure import arguments
from forkctl.measure.drivers.server import CONTEXT, PROGRAM, SLOTS
from forkctl.measure.fill import new_folder
from forkctl.measure.order import Order
from forkctl.measure.target import Target
from forkctl.series.template import bundled_fork
from forkctl.studies.answer import Answer
from forkctl.studies.doctor import settings, switches
from forkctl.studies.doctor.exam import Exam, works_for
from forkctl.studies.doctor.page import Page
from forkctl.studies.serve import memory
from forkctl.studies.serve.workflow import Request, prepare


def doctor(request: Request, format: str) -> Answer:
    server = prepare(request, with_ui=False)
    build, target, fork = server.build, Target(server.build), server.source.fork or bundled_fork()
    build.program("llama-perplexity")
    off = switches.all_off(fork.variables, target.variables(PROGRAM))
    if not off:
        raise InputError(
            f"{build.name} has no switch that fork.yaml declares, so it cannot be held against upstream's kernels.",
            f"Compare two builds instead: `forkctl quality --model {shlex.quote(request.model)} --build A,B`.",
        )
    flags, own = (
        settings.flags(server, target, request.flags),
        settings.variables(server, target, fork.variables),
    )
    slots, context = arguments.number(flags, SLOTS), arguments.number(flags, CONTEXT)
    on_cpu = build.backend == "cpu" or (build.backend == "cuda" and not gpu.devices())
    prompt = 128 if on_cpu else 512
    if context:  # slots may share it out
        prompt = min(prompt, context // (2 * (slots or 1)))
    keys = {
        "model": [str(server.model.path)],
        "build": [str(build.bin_dir)],
        "args": [shlex.join(flags)],
        "generate": [prompt // 4],
        "prompt": [prompt],
    }
    # What would spoil a comparison of settings, such as a system's config.ini, belongs to the server here.
    order = Order(fork, keys=keys, force=True, command=["forkctl", "doctor", request.model])
    results = request.fork or replace(fork, root=storage.cache_dir())
    with new_folder(Order(results), "doctor") as path:
        exam = Exam(replace(order, output=path), off, own, works_for(slots))
        result = exam.first()
    cure = exam.cure(result) if result.fault or result.slow else {}
    page = Page(result, build, flags, own, cure)
    scored = bool(result.quality and result.quality.verdict)
    if cure or scored:
        # A cure is taken back only by an exam of the very settings that needed it.
        examined = shlex.join([*(f"{name}={value}" for name, value in sorted(own.items())), *flags])
        cures = memory.recall(server.model.path, build).cures | {examined: cure}
        memory.remember(server.model.path, build, cures=cures)
    problems = [] if scored and not cure else [page.conclusion]
    return Answer(page.render(format), problems, f"The measurements and logs are in {path}.")
