"""Refuses an experiment that cannot measure what it asks, before any time is spent on it."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import PurePath

from forkctl.errors import InputError, did_you_mean
from forkctl.host import gpu
from forkctl.measure import arguments, drivers, environment, variables
from forkctl.measure.drivers import Problem
from forkctl.measure.plan import effect
from forkctl.measure.plan.cells import Plan
from forkctl.runs.record import RECORDED, Settings
from forkctl.series.source import read_file
from forkctl.text import printable

_COMPILE_OPTIONS = (
    *("GGML_CUDA", "GGML_CUDA_GRAPHS", "GGML_CUDA_FORCE_MMQ", "GGML_CUDA_FORCE_CUBLAS", "GGML_CUDA_F16"),
    *("GGML_CUDA_FA", "GGML_CUDA_FA_ALL_QUANTS", "GGML_CUDA_FA_QUANTS", "GGML_CUDA_NO_VMM", "GGML_NATIVE"),
    *("LLAMA_CUBLAS", "LLAMA_CUDA"),
)
_SECRET_FLAGS = ("--api-key", "-hft", "--hf-token")


def enforce(plan: Plan, force: bool, gpus_elsewhere: bool = False) -> list[str]:
    """Returns what the run's readers should know, overridden problems included."""
    for args in plan.matrix.every_args:
        if arguments.has(args, _SECRET_FLAGS):
            raise InputError("`args` holds a key, and a matrix is stored with its results.", "Remove it.")
    _require_storable(plan)
    if all(cell.skipped for cell in plan.cells):
        raise InputError(f"No cell can be measured. {plan.cells[0].skipped}")
    finders = [_unread, _presence, _own_flags, _unusable, _pads, _traffic]
    finders += [] if gpus_elsewhere else [_no_gpu]
    found = dict.fromkeys(
        [*(problem for find in finders for problem in find(plan)), *effect.check(plan), *_by_drivers(plan)]
    )
    problems = [problem for problem in found if isinstance(problem, Problem)]
    if problems and not force:
        raise InputError(
            "\n".join(problem.cause for problem in problems),
            " ".join([*dict.fromkeys(problem.fix for problem in problems), "(--force runs it anyway.)"]),
        )
    notes = [f"Run with --force: {problem.cause}" for problem in problems]
    if left_out := environment.left_out():
        notes.append(
            f"Cells do not inherit {printable(', '.join(left_out))}; put what you want in the matrix."
        )
    return [*notes, *plan.notes, *(note for note in found if isinstance(note, str))]


def _require_storable(plan: Plan) -> None:
    texts = [str(model.path) for model in plan.models.values()]
    texts += [str(target.build.bin_dir) for target in plan.targets.values()]
    texts += [plan.matrix.description or "", *{word for cell in plan.cells for word in cell.settings.args}]
    for text in texts:
        if text != text.encode(errors="replace").decode():
            raise InputError(
                f"`{text}` is not UTF-8, so it cannot be stored with the results.",
                "If it is a path, rename the file or its folder.",
            )


def _measured(plan: Plan) -> list[Settings]:
    return [cell.settings for cell in plan.cells if not cell.skipped]


def _unread(plan: Plan) -> Iterator[Problem]:
    builds = ", ".join(plan.targets)
    programs = {drivers.get(driver).PROGRAM for driver in plan.matrix.driver}
    known = {name for t in plan.targets.values() for program in programs for name in t.variables(program)}
    for name in plan.unread:
        cause = f"No build in the matrix ({builds}) reads {name}"
        if name == variables.GRAPHS:
            yield Problem(
                f"The matrix has a graphs axis, and no build in it ({builds}) has CUDA graphs.",
                "Use a CUDA build with GGML_CUDA_GRAPHS on, or remove the axis.",
            )
        elif _is_compile_option(plan, name):
            yield Problem(
                f"{cause}: it is a compile option.", f"Put {name} under `cmake` in a build profile."
            )
        elif name in plan.declared:
            yield Problem(
                f"{cause}: it comes with the fork's patches.", "Add a patched build, such as cuda or cpu."
            )
        elif name.startswith("LLAMA_ARG_") and "llama-server" not in programs:
            yield Problem(f"{cause}: only llama-server reads LLAMA_ARG_*.", "Give the flag in `args`.")
        else:
            hint = did_you_mean(name, known | {variables.GRAPHS} - {name})
            yield Problem(f"{cause}.", hint or "Check its name, or remove it.")


def _is_compile_option(plan: Plan, name: str) -> bool:
    sources = [target.recipe.source for target in plan.targets.values() if target.recipe]
    scripts = [
        read_file(s, path) or b"" for s in sources[:1] for path in ("CMakeLists.txt", "ggml/CMakeLists.txt")
    ]
    return name in _COMPILE_OPTIONS or any(f"option({name} ".encode() in script for script in scripts)


def _presence(plan: Plan) -> Iterator[Problem]:
    for name, values in plan.matrix.env.items():
        present = {value for value in values if value is not None}
        if variables.acts_by_presence(name, plan.declared) and (
            present & {"0", "", "off", "no", "false"} or len(present) > 1
        ):
            yield Problem(
                f"llama.cpp tests only whether {name} is set, so every value, 0 too, switches it on.",
                f"Write `{name}: [null, 1]`"
                + (", or `graphs: [on, off]`." if name == variables.GRAPHS else "."),
            )


def _own_flags(plan: Plan) -> Iterator[Problem]:
    for driver, args in itertools.product(plan.matrix.driver, plan.matrix.every_args):
        for flag in set(arguments.flags(args)).intersection(drivers.get(driver).OWN_FLAGS):
            yield Problem(
                f"`args` has {flag}, which the {driver} driver sets itself.",
                "Remove it; the keys model, depth, prompt, generate and rounds set the workload.",
            )


def _unusable(plan: Plan) -> Iterator[Problem]:
    """Skipping some combinations is fine. A value that is skipped everywhere is a mistake."""
    for axis in ("driver", "build", "args", "concurrency", "turns", "prompts", "rate"):
        usable = {getattr(settings, axis) for settings in _measured(plan)}
        for cell in plan.cells:
            if cell.skipped and getattr(cell.settings, axis) not in usable:
                usable.add(getattr(cell.settings, axis))
                yield Problem(cell.skipped, "Correct the matrix, or remove that value.")


def _pads(plan: Plan) -> Iterator[Problem]:
    pad = variables.pad_variable(plan.declared)
    values = [value for value in dict.fromkeys(plan.matrix.env.get(pad, ())) if value]
    for first, second in itertools.combinations(values, 2):
        if variables.pad_step(first) == variables.pad_step(second):
            yield Problem(
                f"{pad} {first} and {second} both round up to {variables.pad_step(first)}.",
                "Use different multiples of 256.",
            )
    if "0" in values:
        yield Problem(f"The fork ignores {pad}=0.", "Write 256 for upstream's pad, null for the default.")


def _traffic(plan: Plan) -> Iterator[Problem | str]:
    for job in plan.jobs:
        s, traffic = job.settings, job.traffic
        name = PurePath(s.prompts or "filler").name
        if s.rate == RECORDED and (not traffic or traffic.seconds is None):
            raise InputError(
                f"`rate: recorded` needs the time of each request, and {name} lacks some.",
                "Give each line a `timestamp`, or use a number as the rate.",
            )
        if not traffic:
            continue
        if s.turns > 1 and traffic.longest.trace:
            raise InputError(f"{name} is a trace, which has its turns already.", "Leave `turns` out.")
        if traffic.file and job.conversations * (s.turns if traffic.most_turns == 1 else 1) < len(
            traffic.conversations
        ):
            yield (
                f"A measurement sends {job.conversations:,} conversations of {name}, which has "
                f"{len(traffic.conversations):,}, and the next round goes on from there. `requests` sets the number."
            )
        if 1 < s.turns < traffic.most_turns:
            yield f"`turns` ends the conversations of {name} after {s.turns} requests."
        if traffic.file and (cut := sum((request.length or 0) > s.generate for request in traffic.requests)):
            yield f"`generate` holds {cut:,} requests of {name} to {s.generate} tokens, though they ask for more."
        if traffic.file and traffic.seconds and s.rate != RECORDED:
            yield f"The times in {name} are not used. `--rate recorded` keeps to them."
        if s.prompts and (own := sorted(job.request.keys() & set(traffic.field_names))):
            yield f"`request` replaces the {', '.join(own)} of {name}."


def _by_drivers(plan: Plan) -> Iterator[Problem | str]:
    jobs = collections.defaultdict(list)
    for job in plan.jobs:
        jobs[drivers.of(job)].append(job)
    for driver, own in jobs.items():
        yield from driver.check(own)


def _no_gpu(plan: Plan) -> Iterator[Problem]:
    wanting = sorted({job.settings.build for job in plan.jobs if job.expects_gpu})
    if wanting and not gpu.devices():
        yield Problem(
            f"There is no NVIDIA GPU here for {', '.join(wanting)}.",
            "Use `--build cpu`, run it on a GPU machine, or send it to one with --slurm.",
        )
