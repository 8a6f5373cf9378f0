"""llama-bench: the decode alone, with no sampling and no server around it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from forkctl.measure import arguments, variables
from forkctl.measure.child import CellError, Child
from forkctl.measure.drivers import Problem, _common
from forkctl.measure.job import Job
from forkctl.runs.record import Clock, Sample, Settings

PROGRAM = "llama-bench"
OWN_FLAGS = (
    *_common.MODEL_FLAGS,
    *("-p", "--n-prompt", "-n", "--n-gen", "-pg", "-gp", "-d", "--n-depth"),
    *("-r", "--repetitions", "-o", "--output", "-oe", "--output-err"),
)
CLOCK: Clock = "program"
LEAST_CONTEXT = ("-fitc", "--fit-ctx")

_FITTING = (*LEAST_CONTEXT, "-fitt", "--fit-target")
_LOST_TO_FITTING = (
    *arguments.GPU_LAYERS,
    *("-ot", "--override-tensor", "-ncmoe", "--n-cpu-moe", "-ts", "--tensor-split"),
)


def unsupported(job: Job) -> str | None:
    return _common.single_stream_only(job) or _common.unknown_flag(job, PROGRAM)


def check(jobs: Sequence[Job]) -> Iterator[Problem | str]:
    """llama-bench's small context can clip a pad, or make two pads the same."""
    for job in jobs:
        if job.target.is_ik and job.settings.depth and job.settings.prompt:
            yield f"llama-bench of {job.settings.build} cannot time a prompt at a depth, so it has no prompt speed."
    padded = [
        (job.settings, job.chosen_pad, variables.pad_step(job.chosen_pad))
        for job in jobs
        if job.chosen_pad and variables.pad_variable(job.declared) in job.target.variables(PROGRAM)
    ]
    widest = max((step for _, _, step in padded), default=0)
    seen: dict[object, str] = {}
    for s, value, step in padded:
        other = seen.setdefault((s.workload, s.args, _attended(s, step)), value)
        if variables.pad_step(other) != step:
            least = variables.round_up(s.depth + s.generate, widest)
            placed = any(arguments.has(job.settings.args, _LOST_TO_FITTING) for job in jobs)
            yield Problem(
                f"llama-bench's context of {context(s)} tokens (depth {s.depth} + generate {s.generate}) "
                f"clips the pads {other} and {value} to the same thing.",
                "Raise `generate`, or use the server driver."
                if placed
                else f"Raise `generate`, add `-fitc {least}` to `args`, or use the server driver.",
            )
        if variables.round_up(s.depth + s.generate, step) > context(s):
            yield f"llama-bench's context clips the pad of {step} at {context(s)} tokens."
    yield from _fitting(jobs)


def _fitting(jobs: Sequence[Job]) -> Iterator[Problem | str]:
    for job in jobs:
        args = job.settings.args
        fit = next((flag for flag, value in arguments.pairs(args) if flag in _FITTING and value != "0"), None)
        for flag in (flag for flag in arguments.flags(args) if fit and flag in _LOST_TO_FITTING):
            yield Problem(
                f"With {fit} llama-bench places the model itself, and discards {flag}.",
                "Remove one of them. The server driver takes both a context and a placement.",
            )
        if fit and job.expects_gpu:
            yield f"With {fit} llama-bench leaves layers on the CPU if the model does not fit the GPU's free memory."


def _attended(settings: Settings, step: int) -> tuple[int, ...]:
    """The padded lengths that a cell goes through, one for each 256 tokens."""
    lengths = range(
        variables.round_up(settings.depth + 1, 256), settings.depth + settings.generate + 256, 256
    )
    return tuple(min(variables.round_up(length, step), context(settings)) for length in lengths)


def context(settings: Settings) -> int:
    """llama-bench makes its cache just large enough, and the pad is clipped to that."""
    least = arguments.number(settings.args, LEAST_CONTEXT) or 0
    return variables.round_up(max(settings.depth + settings.generate, least), variables.UPSTREAM_PAD)


def command(job: Job) -> list[str]:
    s = job.settings
    # Its own warm-up ends before the graph is captured, so the first repetition is dropped. In a long
    # generation the one capture is lost in the rest, and is not worth twice the time.
    repetitions = 2 if s.prompt or s.generate < 1024 else 1
    words = [
        str(job.target.program(PROGRAM)),
        "-m",
        str(job.model),
        "-o",
        "json" if job.target.is_ik else "jsonl",
    ]
    words += ["-r", str(repetitions), *_tests(job), *job.placement(PROGRAM)]
    if not re.search(r"--flash-attn <0\|1>", job.target.help(PROGRAM) or ""):
        return [*words, *s.args]
    # Older versions leave flash attention off, and read `on` as off.
    chosen = arguments.values(s.args, arguments.FLASH_ATTENTION) or ["on"]
    flash = "0" if chosen[-1] in ("0", "off") else "1"
    return [*words, "-fa", flash, *arguments.without(s.args, arguments.FLASH_ATTENTION)]


def _tests(job: Job) -> list[str]:
    """ik_llama.cpp has no `-d`. Its `-gp P,N` times N generated tokens after a prompt of P."""
    s = job.settings
    if not job.target.is_ik:
        return ["-p", str(s.prompt), "-n", str(s.generate), "-d", str(s.depth)]
    if s.depth:
        return ["-p", "0", "-n", "0", "-gp", f"{s.depth},{s.generate}"]
    return ["-p", str(s.prompt), "-n", str(s.generate)]


def usage(job: Job) -> str:
    return _common.through_exec(job, PROGRAM, [*job.placement(PROGRAM), *job.settings.args])


def session(job: Job, log_file: Path) -> AbstractContextManager[Child]:
    return job.start(command(job), log_file)


def measure(job: Job, child: Child) -> Sample:
    child.wait()
    try:
        rows = [_last_repetition(row) for row in _rows_in(child.log)]
        generation = [row for row in rows if row["n_gen"]]
        prompt = [row for row in rows if row["n_prompt"]]
    except (ValueError, KeyError, IndexError, TypeError, ZeroDivisionError) as error:
        raise CellError(f"its output cannot be read: {error!r}") from None
    if len(generation) > 1:
        raise CellError("the cell's `args` make llama-bench run several tests; give each value its own item")
    if not generation or generation[0]["n_gen"] != job.settings.generate:
        raise CellError(f"it printed no result for {job.settings.generate} generated tokens")
    if job.expects_gpu and not generation[0].get("gpu_info"):
        raise CellError("this CUDA build found no GPU and ran on the CPU")
    return Sample.of(
        {
            "generation": generation[0]["avg_ts"],
            "prompt": prompt[0]["avg_ts"] if prompt else None,
            "peak_ram": child.peak_ram,
        },
        clock=CLOCK,
        backend=_backend_of(generation[0], job),
        pad=job.pad(PROGRAM, child.log),
        rows=tuple(rows),
    )


def _rows_in(log: str) -> Iterator[dict[str, Any]]:
    """In upstream's form, whoever printed them."""
    for start in re.finditer(r'\{\s*"build_commit"', log):
        row = json.JSONDecoder().raw_decode(log, start.start())[0]
        after_prompt = "@pp" in row.get("test", "")
        depth = row["n_prompt"] if after_prompt else row.get("n_depth", 0)
        yield row | {"n_prompt": 0 if after_prompt else row["n_prompt"], "n_depth": depth}


def _backend_of(row: dict[str, Any], job: Job) -> str:
    """The row's `backends` names CUDA even if that failed to start, and then `gpu_info` is empty."""
    return job.target.backend if row.get("gpu_info") and row.get("n_gpu_layers") != 0 else "cpu"


def _last_repetition(row: dict[str, Any]) -> dict[str, Any]:
    time_ns = row["samples_ns"][-1]
    if not 0 < time_ns < 1e18:
        raise ValueError(f"a time of {time_ns} ns")
    rate = 1e9 * (row["n_prompt"] + row["n_gen"]) / time_ns
    return row | {
        "avg_ns": time_ns,
        "stddev_ns": 0,
        "samples_ns": [time_ns],
        "avg_ts": rate,
        "stddev_ts": 0.0,
        "samples_ts": [rate],
    }
