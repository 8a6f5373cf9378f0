"""Everything that a driver needs to measure one cell once."""

import contextlib
import functools
import json
import math
import random
import re
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forkctl.builds import strangers
from forkctl.declaration import UNDECLARED, Declared
from forkctl.measure import arguments, child, environment, variables
from forkctl.measure.target import Target
from forkctl.measure.traffic import Conversation, Traffic
from forkctl.models.header import Header, split_files
from forkctl.runs.metrics import METRICS
from forkctl.runs.record import RECORDED, Settings
from forkctl.runs.served import LEAST_FOR_TAIL

_CONVERSATIONS = 4
_ARRIVAL_SECONDS = 10
_LOGGED_REQUESTS = 200
_MOST_ARRIVALS = 1000
_GRAMMARS = ("--grammar", "--grammar-file", "-j", "--json-schema", "-jf", "--json-schema-file")
_TEMPLATE_TOKENS = 256  # for a chat template's own text, in each turn


@dataclass(frozen=True)
class Job:
    settings: Settings
    target: Target
    model: Path
    seed: int = 0
    timeout: float | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    """Besides the cell's own: the device to use, or a profiler."""
    wrapper: tuple[str, ...] = ()
    """A program to start the command with."""
    cancel: threading.Event | None = None
    declared: Declared = field(default_factory=UNDECLARED.copy)
    """The fork's variables."""
    header: Header | None = None
    """The model's, while the run is planned, if the model is there."""
    round: int = 0
    traffic: Traffic | None = None
    """What `settings.prompts` names. None stands for filler."""
    mark: Callable[[], None] = field(default=lambda: None, compare=False)
    """A driver calls this just before and just after its timed requests, for what is measured from outside."""

    @functools.cached_property
    def conversations(self) -> int:
        """In one measurement. By default no prompt is used twice, unless the load needs more than there are."""
        s, traffic = self.settings, self.traffic
        available = len(traffic.conversations) if traffic else 0
        if s.rate == RECORDED:
            return min(s.requests or available, available)
        if s.requests:
            return max(s.requests, s.concurrency)
        each, has_tail = (
            self.requests_a_conversation,
            any(METRICS[limit.metric].tail_of for limit in s.limits),
        )
        least = max(s.concurrency, math.ceil(LEAST_FOR_TAIL / each) if s.rate or has_tail else 1)
        if s.rate:
            return max(min(math.ceil(_ARRIVAL_SECONDS * s.rate), _MOST_ARRIVALS), least)
        wanted = max(_CONVERSATIONS // s.turns, 2 * s.concurrency if s.concurrency > 1 else 1)
        if traffic and traffic.is_log:
            wanted = max(wanted, math.ceil(_LOGGED_REQUESTS / each))
        return max(min(wanted, available // self._chained), least)

    @property
    def requests_a_conversation(self) -> float:
        traffic, turns = self.traffic, self.settings.turns
        return len(traffic.requests) / len(traffic.conversations) if traffic and turns == 1 else turns

    @property
    def _chained(self) -> int:
        """How many of the prompts make one conversation."""
        return self.settings.turns if self.traffic and self.traffic.most_turns == 1 else 1

    @functools.cached_property
    def _order(self) -> list[Conversation]:
        """From this round's first on. A round goes on where the last one ended. A log keeps its order."""
        assert self.traffic
        found, used = list(self.traffic.conversations), self.conversations * self._chained
        if self.settings.rate == RECORDED:
            start = self.round % (len(found) // self.conversations) * self.conversations
        elif used >= len(found):
            start = 0
        else:
            start = self.round * used % len(found)
            if not self.traffic.is_log:
                random.Random(self.seed).shuffle(found)
        return found[start:] + found[:start]

    def conversation(self, number: int) -> tuple[Conversation, int]:
        """Its requests, and how often the prompts have all been used before it."""
        order, start = self._order, number * self._chained
        first, *later = (order[(start + turn) % len(order)] for turn in range(self._chained))
        asked = [
            replace(own, messages=({"role": "user", "content": own.messages[-1]["content"]},), follows=True)
            for (own,) in later
        ]
        turns = self.settings.turns
        return (*first, *asked)[: turns if turns > 1 else None], start // len(order)

    @property
    def request(self) -> dict[str, Any]:
        """The cell's own fields of each request."""
        return {name: value for name, value in self.settings.request.items() if value is not None}

    @property
    def request_comment(self) -> str:
        """For the end of a shell command, which has no other place for them."""
        return f"  # and in each request: {json.dumps(self.request)}" if self.request else ""

    @property
    def ignores_eos(self) -> bool:
        """Whether filler is asked for with `ignore_eos`, which the server refuses beside a grammar."""
        return not (self.sets(_GRAMMARS) or self.request.keys() & {"grammar", "json_schema"})

    @property
    def chosen_pad(self) -> str | None:
        """The cell's value for the fork's `pad` variable."""
        return self.settings.env.get(variables.pad_variable(self.declared))

    @property
    def context_needed(self) -> int:
        """By one stream. For real prompts it is the least that the longest can need."""
        s = self.settings
        if self.traffic:
            return max(s.depth + self.traffic.longest.words, s.prompt) + 2
        return max(max(s.depth, 1) + s.turns * s.generate + (s.turns - 1) * s.prompt, s.prompt + 64) + 1

    @property
    def context(self) -> int:
        """For one stream: enough that no pad is clipped by the end of the cache."""
        pad = variables.pad_step(self.chosen_pad or "0")
        return variables.round_up(self._context_expected, max(pad, variables.CUDA_PAD))

    @property
    def _context_expected(self) -> int:
        """Text is counted only once a server runs. Tokenizers rarely make more than a token of two bytes."""
        s = self.settings
        if not self.traffic:
            return self.context_needed + (s.turns * _TEMPLATE_TOKENS if s.clock == "client" else 0)
        prompts, answers = (
            self._chained * self.traffic.most_bytes // 2,
            self._chained + self.traffic.most_following,
        )
        return max(s.depth + prompts + answers * (s.generate + _TEMPLATE_TOKENS), s.prompt + _TEMPLATE_TOKENS)

    @property
    def expects_gpu(self) -> bool:
        args, env = self.settings.args, self.settings.env
        layers = [env.get("LLAMA_ARG_N_GPU_LAYERS"), *arguments.values(args, arguments.GPU_LAYERS)]
        devices = [env.get("LLAMA_ARG_DEVICE"), *arguments.values(args, ("-dev", "--device"))]
        declined = layers[-1] == "0" or devices[-1] == "none"
        return self.target.backend == "cuda" and not declined

    def sets(self, flags: Sequence[str], *names: str) -> bool:
        """Whether the cell has one of these flags or variables. A flag of the driver's would override either."""
        return arguments.has(self.settings.args, flags) or any(self.settings.env.get(name) for name in names)

    @property
    def fits(self) -> bool:
        """Whether the cell asks llama.cpp to choose the GPU layers, which it does only if none are given."""
        values = [
            self.settings.env.get("LLAMA_ARG_FIT"),
            *arguments.values(self.settings.args, arguments.FIT),
        ]
        if self.target.is_ik and arguments.has(self.settings.args, arguments.FIT):
            return values[-1] != "0"
        return (values[-1] or "off").lower() in ("on", "1", "true", "enabled")

    def placement(self, program: str) -> list[str]:
        """Flags that keep the work where it was meant to run, unless the cell has its own."""
        flags = []
        own_layers = self.sets(arguments.GPU_LAYERS, "LLAMA_ARG_N_GPU_LAYERS")
        if self.target.backend != "cpu" and not own_layers and not self.fits:
            flags += ["-ngl", "999"]
        # Without it, a CUDA build that finds no GPU runs on the CPU with a mere warning.
        if (
            self.expects_gpu
            and self.target.takes(program, "--device")
            and not self.sets(arguments.DEVICES, *variables.PLACING)
        ):
            flags += ["--device", "CUDA0"]
        # The default counts the host's cores, whatever the affinity or the cgroup allows.
        if self.target.thread_limit and not self.sets(arguments.THREADS, "LLAMA_ARG_THREADS"):
            flags += ["-t", str(self.target.thread_limit)]
        return flags

    def pad(self, program: str, log: str) -> int | None:
        """The step in force, where the log or the settings tell."""
        name, value = variables.pad_variable(self.declared), self.chosen_pad
        if name and (logged := re.search(rf"{name} = (\d+)", log)):
            return int(logged[1])
        if name not in self.target.variables(program):
            return variables.UPSTREAM_PAD
        return variables.pad_step(value) if value and value != "0" else None

    def in_shell(self, command: Sequence[str]) -> str:
        """The command after the cell's variables, as a shell would take them."""
        env = [
            f"{name}={shlex.quote(value)}" for name, value in self.settings.env.items() if value is not None
        ]
        return " ".join([*env, shlex.join(command)])

    @property
    def time_limit(self) -> float:
        """Generous even for a large model on a CPU, which makes a few tokens a second."""
        rate, traffic = self.settings.rate, self.traffic
        requests = self.conversations * (traffic.most_turns if traffic else 1)
        arriving = self.conversations / rate if rate and rate != RECORDED else 0
        if traffic and rate == RECORDED:
            arriving = traffic.seconds or 0
        return self.timeout or 300 + arriving + self._context_expected * requests // 2

    @contextlib.contextmanager
    def start(
        self, command: Sequence[str], log_file: Path, read: Sequence[Path] = ()
    ) -> Iterator[child.Child]:
        if self.cancel and self.cancel.is_set():
            raise child.Cancelled
        env = environment.controlled(self.target.library_path, self.env | self.settings.env)
        slow_to_end = self.wrapper or "CUDA_INJECTION64_PATH" in env
        build, grace = self.target.build, 120 if slow_to_end else 5
        if self.wrapper and build.foreign and not strangers.trusted():
            raise child.CellError(
                f"{self.wrapper[0]} cannot watch a confined ref; use `forkctl --trust-refs`"
            )
        read = [*split_files(self.model), *read]
        with child.start(
            [*self.wrapper, *command],
            env,
            log_file,
            self.time_limit,
            self.cancel,
            grace,
            build=build,
            read=read,
        ) as c:
            yield c
