"""llama-server, as people run it: sampling, streaming and upstream's slot settings."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from forkctl.measure import arguments, environment
from forkctl.measure.child import CellError, Child
from forkctl.measure.drivers import Problem, _chat, _client, _common, _completion, _requests
from forkctl.measure.job import Job
from forkctl.runs.record import NO_DRAFTS, Clock, FastPath, Sample

PROGRAM = "llama-server"
OWN_FLAGS = (*_common.MODEL_FLAGS, "--host", "--port", "--api-key", "--api-key-file", "--log-disable")
CLOCK: Clock = "program"
SLOTS = ("-np", "--parallel")
CONTEXT = ("-c", "--ctx-size")

_VERBOSITY = ("-lv", "--verbosity", "--log-verbosity", "-v", "--verbose")
_UNIFIED = ("-kvu", "--kv-unified", "-no-kvu", "--no-kv-unified")
_DRAFTING = ("--spec-type", "--spec-default", "-md", "--model-draft", "--spec-draft-model")
_DEFAULT_SLOTS = 4


def unsupported(job: Job) -> str | None:
    if job.target.driver:
        return "A running server cannot be started with other settings, and does not show its tokens."
    return _common.unknown_flag(job, PROGRAM)


def check(jobs: Sequence[Job]) -> Iterator[Problem | str]:
    yield from _common.unservable(jobs)
    yield from _requests.check(jobs)
    if environment.SYSTEM_CONFIG.exists():
        yield Problem(
            f"llama-server reads {environment.SYSTEM_CONFIG}, which would change every cell.",
            "Move it away for the run; no switch skips it.",
        )


def command(job: Job) -> list[str]:
    words = [str(job.target.program(PROGRAM)), "-m", str(job.model), "--host", "127.0.0.1", "--port", "0"]
    # The library's lines tell the pad in force, and where the weights are.
    has_levels = "4: trace" in (job.target.help(PROGRAM) or "4: trace")
    if has_levels and not job.sets(_VERBOSITY, "LLAMA_ARG_LOG_VERBOSITY"):
        words += ["-lv", "4"]
    return [*words, *_serving_flags(job)]


def usage(job: Job) -> str:
    return _common.through_exec(job, PROGRAM, _serving_flags(job)) + job.request_comment


def _serving_flags(job: Job) -> list[str]:
    """Those that decide how the model is served, and so belong in a recommendation too."""
    target, args, streams = job.target, job.settings.args, job.settings.concurrency
    # The versions that have a prompt cache also have four slots on one unified cache; earlier ones have one.
    unified = target.takes(PROGRAM, "--cache-ram") and not target.is_ik
    by_variable = job.settings.env.get("LLAMA_ARG_N_PARALLEL") or ""
    slots = arguments.number(args, SLOTS) or (int(by_variable) if by_variable.isdecimal() else 0)
    if not slots and job.settings.rate and streams == 1 and unified:  # arrivals may fill every slot
        slots = _DEFAULT_SLOTS
    words = []
    if not job.sets(CONTEXT, "LLAMA_ARG_CTX_SIZE"):
        words += ["-c", str(job.context * max(streams, slots))]
    # Real prompts meet the prompt cache as they would in use.
    if (
        not job.settings.prompts
        and job.target.takes(PROGRAM, "--cache-ram")
        and not job.sets(("--cache-ram", "-cram"), "LLAMA_ARG_CACHE_RAM")
    ):
        words += ["--cache-ram", "0"]
    # Fitting would shrink the context or the offload in silence. ik_llama.cpp fits only when it is asked to.
    if target.takes(PROGRAM, "--fit") and not target.is_ik and not job.sets(arguments.FIT, "LLAMA_ARG_FIT"):
        words += ["--fit", "off"]
    if streams > (_DEFAULT_SLOTS if unified else 1) and not job.sets(SLOTS, "LLAMA_ARG_N_PARALLEL"):
        words += ["-np", str(streams)]
        if unified and not job.sets(_UNIFIED, "LLAMA_ARG_KV_UNIFIED"):
            words.append("-kvu")
    return [*words, *job.placement(PROGRAM), *args]


def session(job: Job, log_file: Path) -> AbstractContextManager[Child]:
    return job.start(command(job), log_file)


def measure(job: Job, child: Child) -> Sample:
    with _client.connect(child) as client:
        load_time = time.monotonic() - child.started
        require_gpu(job, child)
        # A running server takes no token ids, and what is compared with one must get the same requests.
        as_chat = job.traffic or job.settings.clock == "client"
        if job.traffic and job.traffic.file:
            child.keep_private()
        sample = _chat.measure(job, client) if as_chat else _completion.measure(job, client)
    log, caveats = child.log, sample.caveats
    if _should_draft(job) and not sample.speculative:
        caveats += (NO_DRAFTS,)
    found = {
        "backend": _common.backend_in(log),
        "pad": job.pad(PROGRAM, log),
        "caveats": caveats,
        "fast_paths": fast_paths(log),
    }
    return sample.model_copy(update=found).with_metrics({"load_time": load_time, "peak_ram": child.peak_ram})


def fast_paths(log: str) -> tuple[FastPath, ...]:
    """The last word on each."""
    lines = re.findall(r"(?m)\bfast path ([\w -]{1,60}): (?:on|off \((.{1,300})\))\r?$", log)
    return tuple(FastPath(name=name, on=not why, reason=why or None) for name, why in dict(lines).items())


def _should_draft(job: Job) -> bool:
    declined = arguments.values(job.settings.args, ("--spec-type",)) == ["none"]
    return arguments.has(job.settings.args, _DRAFTING) and not declined


def require_gpu(job: Job, child: Child) -> None:
    named = "--device" in job.placement(PROGRAM)  # then the server would not have started without it
    if job.expects_gpu and not named and not re.search(r"CUDA\d\w* (model )?buffer size", child.log):
        raise CellError("this CUDA build did not put the model on a GPU")
