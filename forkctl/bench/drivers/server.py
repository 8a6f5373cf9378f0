"""llama-server, as people run it: sampling, streaming and upstream's slot settings."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forkctl.bench import arguments, environment
from forkctl.bench.child import CellError, Child
from forkctl.bench.drivers import Problem, _client, _common, _loops, _stream
from forkctl.bench.job import Job
from forkctl.runs.record import Clock, Sample, Stream, Window

PROGRAM = "llama-server"
OWN_FLAGS = (*_common.MODEL_FLAGS, "--host", "--port", "--api-key", "--api-key-file", "--log-disable")
CLOCK: Clock = "program"
SLOTS = ("-np", "--parallel")
CONTEXT = ("-c", "--ctx-size")

_GRAMMARS = ("--grammar", "--grammar-file", "-j", "--json-schema", "-jf", "--json-schema-file")
_VERBOSITY = ("-lv", "--verbosity", "--log-verbosity", "-v", "--verbose")
_UNIFIED = ("-kvu", "--kv-unified", "-no-kvu", "--no-kv-unified")
_WARM_UP_TOKENS = 32  # well past the step without a graph and the one that captures it


@dataclass(frozen=True)
class _Turn:
    start: int
    sent_ns: int
    generation: _stream.Generation

    @property
    def timings(self) -> dict[str, Any]:
        return dict(self.generation.final["timings"])


def unsupported(job: Job) -> str | None:
    return _common.unknown_flag(job, PROGRAM)


def check(jobs: Sequence[Job]) -> Iterator[Problem]:
    yield from _common.unservable(jobs)
    if environment.SYSTEM_CONFIG.exists():
        yield Problem(
            f"llama-server reads {environment.SYSTEM_CONFIG}, which would change every cell.",
            "Move it away for the run; no switch skips it.",
        )


def command(job: Job) -> list[str]:
    words = [str(job.target.program(PROGRAM)), "-m", str(job.model), "--host", "127.0.0.1", "--port", "0"]
    if job.target.takes(PROGRAM, "--cache-ram") and not job.sets(
        ("--cache-ram", "-cram"), "LLAMA_ARG_CACHE_RAM"
    ):
        words += ["--cache-ram", "0"]
    # The library's lines tell the pad in force, and where the weights are.
    has_levels = "4: trace" in (job.target.help(PROGRAM) or "4: trace")
    if has_levels and not job.sets(_VERBOSITY, "LLAMA_ARG_LOG_VERBOSITY"):
        words += ["-lv", "4"]
    return [*words, *_serving_flags(job)]


def usage(job: Job) -> str:
    return _common.through_exec(job, PROGRAM, _serving_flags(job))


def _serving_flags(job: Job) -> list[str]:
    """Those that decide how the model is served, and so belong in a recommendation too."""
    target, args, streams = job.target, job.settings.args, job.settings.concurrency
    # The versions that have a prompt cache also have four slots on one unified cache; earlier ones have one.
    unified = target.takes(PROGRAM, "--cache-ram") and not target.is_ik
    by_variable = job.settings.env.get("LLAMA_ARG_N_PARALLEL") or ""
    slots = arguments.number(args, SLOTS) or (int(by_variable) if by_variable.isdecimal() else 1)
    words = []
    if not job.sets(CONTEXT, "LLAMA_ARG_CTX_SIZE"):
        words += ["-c", str(job.context * max(streams, slots))]
    # Fitting would shrink the context or the offload in silence. ik_llama.cpp fits only when it is asked to.
    if target.takes(PROGRAM, "--fit") and not target.is_ik and not job.sets(arguments.FIT, "LLAMA_ARG_FIT"):
        words += ["--fit", "off"]
    if streams > (4 if unified else 1) and not job.sets(SLOTS, "LLAMA_ARG_N_PARALLEL"):
        words += ["-np", str(streams)]
        if unified and not job.sets(_UNIFIED, "LLAMA_ARG_KV_UNIFIED"):
            words.append("-kvu")
    return [*words, *job.placement(PROGRAM), *args]


def session(job: Job, log_file: Path) -> AbstractContextManager[Child]:
    return job.start(command(job), log_file)


def measure(job: Job, child: Child) -> Sample:
    s = job.settings
    with _client.connect(child) as client:
        load_time = time.monotonic() - child.started
        require_gpu(job, child)
        _generate(client, job, client.filler(max(s.prompt, 1), "warm-up"), _WARM_UP_TOKENS)
        prompt_rate = None
        if s.prompt:
            timings = _generate(client, job, client.filler(s.prompt, "prompt"), 1).timings
            prompt_rate = 1000 * timings["prompt_n"] / timings["prompt_ms"]
        prompts = [client.filler(max(s.depth, 1), f"stream {slot}") for slot in range(s.concurrency)]
        began = time.monotonic()
        if s.concurrency == 1:
            conversations = [_converse(client, job, prompts[0], 0)]
        else:
            pool = ThreadPoolExecutor(s.concurrency)
            futures = [
                pool.submit(_converse, client, job, prompt, slot) for slot, prompt in enumerate(prompts)
            ]
            pool.shutdown(wait=False)  # on a failure, ending the server is what ends the other streams
            conversations = [future.result() for future in futures]
        turns = [turn for conversation in conversations for turn in conversation]
        window = Window(began=began, ended=time.monotonic(), tokens=len(turns) * s.generate)
        drafted = sum(turn.timings.get("draft_n", 0) for turn in turns)
        accepted = sum(turn.timings.get("draft_n_accepted", 0) for turn in turns)
        repetition = _loops.repetition([turn.generation.tokens for turn in turns])
        return Sample.of(
            {
                "generation": _rate(conversations),
                "prompt": prompt_rate,
                "ttft": float(np.median([t.generation.times_ns[0] - t.sent_ns for t in turns])) / 1e6,
                "load_time": load_time,
                "acceptance": accepted / drafted if drafted else None,
            },
            clock=CLOCK if s.concurrency == 1 else "client",
            backend=_common.backend_in(child.log),
            window=window,
            repetition=repetition,
            loops=repetition >= _loops.FLAGGED,
            streams=tuple(_as_stream(turn) for turn in turns),
            speculative=any(turn.timings.get("draft_n") for turn in turns),
            pad=job.pad(PROGRAM, child.log),
        )


def require_gpu(job: Job, child: Child) -> None:
    named = "--device" in job.placement(PROGRAM)  # then the server would not have started without it
    if job.expects_gpu and not named and not re.search(r"CUDA\d\w* (model )?buffer size", child.log):
        raise CellError("this CUDA build did not put the model on a GPU")


def ignores_eos(job: Job) -> bool:
    """The server refuses that with a grammar, which then must not end before the tokens are counted."""
    return not arguments.has(job.settings.args, _GRAMMARS)


def _converse(client: _client.Client, job: Job, prompt: list[int], slot: int) -> list[_Turn]:
    """Each later turn adds its own tokens to all that came before, as an agent's tool results do."""
    s = job.settings
    turns = [_generate(client, job, prompt, s.generate, slot)]
    for number in range(1, s.turns):
        added = client.filler(max(s.prompt, 1), f"turn {slot} {number}", start=False)
        prompt = prompt + turns[-1].generation.tokens + added
        turns.append(_generate(client, job, prompt, s.generate, slot, cached=True))
    return turns


def _generate(
    client: _client.Client, job: Job, prompt: list[int], count: int, slot: int = 0, cached: bool = False
) -> _Turn:
    body = {"prompt": prompt, "n_predict": count, "ignore_eos": ignores_eos(job), "cache_prompt": cached}
    sent, chunks = client.stream(body | {"seed": (job.seed + slot) % (1 << 31), "id_slot": slot})
    turn = _Turn(len(prompt), sent, _stream.parse(chunks))
    timings = turn.timings
    if timings["predicted_n"] != count:
        guess = "is the context too small" if ignores_eos(job) else "does the grammar let the text end"
        raise CellError(f"it generated {timings['predicted_n']} of {count} tokens; {guess}?")
    if not cached and timings["prompt_n"] != len(prompt):
        raise CellError(f"it processed {timings['prompt_n']} of the prompt's {len(prompt)} tokens")
    if count > 1 and not turn.generation.counts:
        raise CellError("it streamed no token")
    return turn


def _rate(conversations: list[list[_Turn]]) -> float:
    if len(conversations) == 1:
        # The server's clock starts at the first token. Its own rate counts that token in some versions only.
        timings = [turn.timings for turn in conversations[0]]
        return float(
            1000 * sum(t["predicted_n"] - 1 for t in timings) / sum(t["predicted_ms"] for t in timings)
        )
    # Over the time in which every stream was running.
    start = max(turns[0].generation.times_ns[0] for turns in conversations)
    end = min(turns[-1].generation.times_ns[-1] for turns in conversations)
    if end <= start:
        raise CellError("the streams never ran at the same time; raise `generate`, or the slots (-np)")
    tokens = sum(
        np.diff(np.interp([start, end], turn.generation.times_ns, turn.generation.counts))[0]
        for turns in conversations
        for turn in turns
    )
    return float(1e9 * tokens / (end - start))


def _as_stream(turn: _Turn) -> Stream:
    times = (np.array(turn.generation.times_ns) - turn.sent_ns) // 1000
    return Stream(start=turn.start, counts=np.array(turn.generation.counts), times_us=times)
